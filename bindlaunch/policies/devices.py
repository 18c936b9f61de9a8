"""How many ranks there are, which devices each has."""

from collections.abc import Sequence
from typing import NamedTuple

from bindlaunch.context.model import Job
from bindlaunch.errors import PlacementError, counted
from bindlaunch.idlist import format_ids
from bindlaunch.notes import Notes
from bindlaunch.options.placement import Placement
from bindlaunch.policies.cpus import granted_cores
from bindlaunch.topology.model import Device, Topology


class Holding(NamedTuple):
    devices: tuple[Device, ...]
    ids: tuple[int, ...]  # their numbers under the rank's visibility variables
    visible: tuple[Device, ...] = ()  # if it is to see others than we do


def job_devices(topology: Topology, placement: Placement) -> Sequence[Device]:
    if placement.devices is None:
        return topology.devices
    if isinstance(placement.devices, str):
        return _best(topology, placement.best_devices or 1)
    by_index = {device.index: device for device in topology.devices}
    if missing := [index for index in placement.devices if index not in by_index]:
        if not by_index:
            raise _no_devices(topology, "--devices")
        raise PlacementError(
            f"--devices: there is no device {format_ids(missing)}",
            remedy=f"this job sees {format_ids(by_index)}, counted within its visibility variables",
        )
    indexes = sorted(placement.devices) if topology.runtime.ascending_only else placement.devices
    return [by_index[index] for index in indexes]


def _best(topology: Topology, count: int) -> Sequence[Device]:
    from bindlaunch.policies.groups import best_groups  # a plain launch does not choose

    if not topology.devices:
        raise _no_devices(topology, "--devices")
    if count > len(topology.devices):
        raise PlacementError(
            f"--devices best:{count}: this job has {counted(len(topology.devices), 'device')}", remedy="ask for fewer"
        )
    return next(best_groups(topology, topology.devices, count))


def count_ranks(topology: Topology, placement: Placement) -> int:
    wanted = placement.nproc_per_node or 1
    if isinstance(wanted, int):
        return wanted
    if wanted in ("auto", "gpu"):
        devices = job_devices(topology, placement)
        if wanted == "gpu" and not devices:
            raise _no_devices(topology, "--nproc-per-node gpu")
        return max(1, len(devices) // (placement.devices_per_rank or 1))
    cores = granted_cores(topology, placement)
    return len(cores if wanted == "cpu" else {core.node if wanted == "numa" else core.socket for core in cores})


def hold_devices(topology: Topology, placement: Placement, job: Job, notes: Notes) -> list[Holding]:
    devices, ranks = job_devices(topology, placement), len(job.ranks)
    physical_ids = job.table.physical_ids if job.table else ()
    isolate = placement.isolate_devices or placement.virtual_local_rank
    if not devices:
        if placement.devices_per_rank or placement.isolate_devices:
            raise _no_devices(topology, "--devices-per-rank" if placement.devices_per_rank else "--isolate-devices")
        if physical_ids:
            notes.warn("no NPU can be seen here, so the rank table's device ids are taken on trust")
        return [Holding((), (0 if isolate else number,)) for number in physical_ids or range(ranks)]
    held = _by_table(devices, physical_ids, notes) if physical_ids else _in_turn(devices, placement, ranks, notes)
    if placement.best_devices:
        notes.remark(f"--devices {placement.devices} chose {format_ids(device.index for device in devices)}")
        if topology.link_problem:
            notes.warn(f"--devices {placement.devices} goes by PCIe alone: {topology.link_problem}")
    elif placement.devices and [device.index for device in devices] != list(placement.devices):
        notes.warn(f"{devices[0].vendor} devices can only be used in rising order, so --devices is sorted")
    if placement.devices is None and not physical_ids:
        _warn_of_unlike(devices, held, notes)
    holdings = []
    for own in held:
        visible = own if isolate else devices if placement.devices else ()
        visible = sorted(visible) if topology.runtime.ascending_only else visible
        ids = tuple(visible.index(device) if visible else device.index for device in own)
        holdings.append(Holding(own, ids, tuple(visible)))
    return holdings


def _warn_of_unlike(devices: Sequence[Device], held: list[tuple[Device, ...]], notes: Notes) -> None:
    """A GPU for the display can sit amid the others, as on a DGX Station."""
    if len(models := {device.model for own in held for device in own if device.model}) > 1:
        usual = max(sorted(models), key=[device.model for device in devices].count)
        alike = format_ids(device.index for device in devices if device.model == usual)
        notes.warn(
            f"the job's devices are of different models ({', '.join(sorted(models))})",
            remedy=f"choose with --devices: {alike} would give only {usual}",
        )


def _in_turn(devices: Sequence[Device], placement: Placement, ranks: int, notes: Notes) -> list[tuple[Device, ...]]:
    each = placement.devices_per_rank or (len(devices) if ranks == 1 and placement.nproc_per_node is None else 1)
    if each > len(devices):
        raise PlacementError(
            f"--devices-per-rank {each}: this job has {counted(len(devices), 'device')}", remedy="ask for fewer"
        )
    if ranks * each > len(devices):
        wish = f"{ranks} ranks" + (f" of {each} devices" if each > 1 else "")
        notes.warn(
            f"{wish} share {counted(len(devices), 'device')}", remedy="each rank should use DEVICE_ID, not LOCAL_RANK"
        )
    return [tuple(devices[(rank * each + step) % len(devices)] for step in range(each)) for rank in range(ranks)]


def _by_table(devices: Sequence[Device], physical_ids: Sequence[int], notes: Notes) -> list[tuple[Device, ...]]:
    by_id = {device.index if device.physical_id is None else device.physical_id: device for device in devices}
    if missing := [number for number in physical_ids if number not in by_id]:
        raise PlacementError(
            f"the rank table names device_id {format_ids(missing)}, but this job can use the physical devices "
            f"{format_ids(by_id)}",
            remedy="make a table for those with `bindlaunch ranktable new`",
        )
    if any(by_id[number].index != number for number in physical_ids):
        pairs = ", ".join(f"{number} is {by_id[number].index}" for number in physical_ids)
        notes.remark(f"the table's physical ids have other numbers in this job: {pairs}")
    return [(by_id[number],) for number in physical_ids]


def _no_devices(topology: Topology, option: str) -> PlacementError:
    if topology.notes:
        cause = topology.notes[-1]
    elif topology.cards:
        cause = f"the machine has {len(topology.cards)}, but a visibility variable or the container hides them"
    else:
        cause = "the machine has none"
    return PlacementError(
        f"{option} needs an accelerator, and this job can use none ({cause})", remedy="leave the option out"
    )
