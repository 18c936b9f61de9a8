"""Apply the policies in turn."""

from __future__ import annotations

from collections.abc import Mapping

from bindlaunch.context.model import Job
from bindlaunch.notes import Notes
from bindlaunch.options.placement import Placement
from bindlaunch.policies.cpus import place_cpus
from bindlaunch.policies.devices import Holding, hold_devices
from bindlaunch.policies.memory import place_memory
from bindlaunch.policies.nics import place_nics
from bindlaunch.policies.plan import RankPlan
from bindlaunch.policies.threads import nccl_warnings, rebinding_warnings, thread_count, usable_cores
from bindlaunch.topology.model import Topology


def place_node(
    topology: Topology, placement: Placement, job: Job, inherited: Mapping[str, str], notes: Notes
) -> list[RankPlan]:
    """Place all of this node's ranks. `inherited` is the environment that they start from."""
    return place(topology, placement, hold_devices(topology, placement, job, notes), len(job.ranks), inherited, notes)


def place(
    topology: Topology,
    placement: Placement,
    holdings: list[Holding],
    local_size: int,
    inherited: Mapping[str, str],
    notes: Notes,
) -> list[RankPlan]:
    """Give each holder of devices its cores, memory, adapters and threads. It has no variables or command yet."""
    devices = [holding.devices for holding in holdings]
    seats = place_cpus(topology, placement, devices, notes)
    if placement.cpu == "off" and placement.mem is None and not any(devices):
        placement = placement._replace(mem="off")  # a rank that roams and has no device is near no memory
    memories = place_memory(topology, placement, seats, notes)
    adapters = place_nics(topology, placement, devices, seats, inherited, notes)
    quota = topology.grant.cpu_quota
    cores = usable_cores(seats, quota and quota / local_size)
    is_lone = local_size == 1 and not quota
    if placement.cpu != "off":
        notes.add(*rebinding_warnings(inherited), *nccl_warnings(topology, inherited))
    return [
        RankPlan(
            rank=number,
            local_rank=number,
            cpus=tuple(sorted(cpu for core in seat.cores for cpu in core.cpus)),
            memory=memory,
            devices=holding.devices,
            device_ids=holding.ids,
            nics=nics,
            cores=cores[number],
            reason="; ".join(filter(None, (seat.reason, why))),
            shielded=seat.shielded,
            visible_devices=holding.visible,
            threads=thread_count(placement, cores[number], bool(holding.devices), is_lone, inherited),
        )
        for number, (holding, seat, memory, (nics, why)) in enumerate(zip(holdings, seats, memories, adapters))
    ]
