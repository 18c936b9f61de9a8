"""Divide a node among small jobs that run side by side, as the trials of a sweep do."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Optional

from bindlaunch.context.model import MAX_LOCAL_RANKS, Job
from bindlaunch.errors import PlacementError, counted
from bindlaunch.notes import Notes
from bindlaunch.options.placement import Placement
from bindlaunch.policies.cpus import granted_cores
from bindlaunch.policies.devices import count_ranks, hold_devices, job_devices
from bindlaunch.policies.plan import RankPlan
from bindlaunch.policies.planner import place
from bindlaunch.topology.model import Device, Topology

Slot = list[RankPlan]


class Packing(NamedTuple):
    jobs: int  # there is no use for more slots than this
    per_device: Optional[int] = None
    at_once: Optional[int] = None


def _groups(
    topology: Topology, placement: Placement, devices: Sequence[Device], width: int, notes: Notes
) -> Sequence[Sequence[Device]]:
    """Cut the user's own list of devices in its order, and choose among others."""
    if isinstance(placement.devices, tuple) or not 1 < width < len(devices):
        return [devices[start : start + width] for start in range(0, max(1, len(devices) - width + 1), width)]
    from bindlaunch.policies.groups import best_groups  # a plain launch does not choose

    if topology.link_problem:
        notes.remark(f"the slots' devices are chosen by PCIe alone: {topology.link_problem}")
    return list(best_groups(topology, devices, width))


def plan_slots(
    topology: Topology, placement: Placement, packing: Packing, inherited: Mapping[str, str], notes: Notes
) -> list[Slot]:
    """Return the placed ranks of each slot. `placement` describes one job, which sees only its slot's devices."""
    ranks, devices = count_ranks(topology, placement), job_devices(topology, placement)
    if devices:
        width = (
            ranks * (placement.devices_per_rank or 1)
            if placement.nproc_per_node or placement.devices_per_rank
            else len(devices)
        )
        groups = _groups(topology, placement, devices, width, notes)
        room = len(groups) * (packing.per_device or 1)
        if packing.at_once and packing.at_once > room:
            raise PlacementError(
                f"--parallel {packing.at_once}: {counted(len(devices), 'device')} have room for {room}",
                remedy="see --trials-per-device",
            )
        choices = [placement._replace(devices=tuple(device.index for device in group)) for group in groups]
    elif packing.per_device:
        raise PlacementError(
            "--trials-per-device needs an accelerator, and this job can use none", remedy="use --parallel"
        )
    else:
        cores = len(granted_cores(topology, placement))
        room = max(1, int(min(cores, topology.grant.cpu_quota or cores)) // (ranks * (placement.cores_per_rank or 1)))
        choices = [placement]
    count = max(1, min(packing.at_once or room, packing.jobs, MAX_LOCAL_RANKS // ranks))
    job = Job(tuple(range(ranks)), ranks)
    holdings = [
        held for slot in range(count) for held in hold_devices(topology, choices[slot % len(choices)], job, notes)
    ]
    placed = place(topology, placement, holdings, len(holdings), inherited, notes)
    return [
        [rank._replace(local_rank=local_rank) for local_rank, rank in enumerate(placed[start : start + ranks])]
        for start in range(0, len(placed), ranks)
    ]
