"""Apply the policies in turn."""

from __future__ import annotations

from collections.abc import Mapping

from bindlaunch.context.model import Job
from bindlaunch.errors import PlacementError
from bindlaunch.idlist import format_ids
from bindlaunch.notes import Notes
from bindlaunch.options.placement import Command, Placement
from bindlaunch.policies.cpus import place_cpus
from bindlaunch.policies.devices import Holding, hold_devices
from bindlaunch.policies.environment import (
    PLANNED_CPUS,
    PLANNED_DEVICES,
    fill,
    fill_words,
    identity_variables,
    placeholders,
)
from bindlaunch.policies.memory import place_memory
from bindlaunch.policies.nics import nccl_variable, nic_variables, place_nics
from bindlaunch.policies.plan import Plan, RankPlan, Variables
from bindlaunch.policies.threads import rebinding_warnings, thread_variables, usable_cores
from bindlaunch.topology.model import Topology


def plan_node(
    topology: Topology, placement: Placement, job: Job, command: Command, inherited: Mapping[str, str]
) -> Plan:
    """Plan all of this node's ranks. `inherited` is the environment that they start from."""
    notes = Notes()
    holdings = hold_devices(topology, placement, job, notes)
    ranks = place(topology, placement, holdings, len(job.ranks), inherited, notes)
    return finish(topology, placement, job, command, ranks, inherited, notes)


def place(
    topology: Topology,
    placement: Placement,
    holdings: list[Holding],
    local_size: int,
    inherited: Mapping[str, str],
    notes: Notes,
) -> list[RankPlan]:
    """Give each holder of devices its cores, memory, adapters and threads. It has no identity or command yet."""
    devices = [holding.devices for holding in holdings]
    seats = place_cpus(topology, placement, devices, notes)
    if placement.cpu == "off" and placement.mem is None and not any(devices):
        placement = placement._replace(mem="off")  # a rank that roams and has no device is near no memory
    memories = place_memory(topology, placement, seats, notes)
    adapters = place_nics(topology, placement, devices, seats, inherited, notes)
    quota = topology.grant.cpu_quota
    cores = usable_cores(seats, quota and quota / local_size)
    is_lone = local_size == 1 and not quota
    shared = nccl_variable(topology, placement, inherited, notes)
    _note_environment(topology, placement, inherited, notes)
    ranks = []
    for number, (holding, seat, memory, (nics, why)) in enumerate(zip(holdings, seats, memories, adapters)):
        cpus = tuple(sorted(cpu for core in seat.cores for cpu in core.cpus))
        runtime = dict(topology.runtime.defaults) if holding.devices else {}
        env = {
            **holding.env,
            **_unless_inherited({**runtime, **shared, **nic_variables(nics, topology)}, inherited, notes),
            **thread_variables(placement, cores[number], bool(holding.devices), is_lone, inherited),
            PLANNED_CPUS: format_ids(cpus),
        }
        if addresses := [device.location.pci for device in holding.devices if device.location.pci]:
            env[PLANNED_DEVICES] = ",".join(addresses)
        reason = "; ".join(filter(None, (seat.reason, why)))
        ranks.append(
            RankPlan(number, number, cpus, memory, holding.devices, holding.ids, nics, cores[number], reason, env)
        )
    return ranks


def _note_environment(topology: Topology, placement: Placement, inherited: Mapping[str, str], notes: Notes) -> None:
    if placement.cpu != "off":
        notes.add(*rebinding_warnings(inherited))
    is_mixed = len({device.model for device in topology.devices}) > 1
    for name, value in topology.runtime.defaults:
        if is_mixed and name not in inherited:
            notes.remark(
                "the devices are of different models",
                remedy=f"{name}={value} makes their runtime count as the plan does",
            )


def _unless_inherited(defaults: Mapping[str, str], inherited: Mapping[str, str], notes: Notes) -> dict[str, str]:
    for name, value in defaults.items():
        if inherited.get(name, value) != value:
            notes.remark(f"{name} was set already and is kept")
    return {name: value for name, value in defaults.items() if name not in inherited}


def finish(
    topology: Topology,
    placement: Placement,
    job: Job,
    command: Command,
    placed: list[RankPlan],
    inherited: Mapping[str, str],
    notes: Notes,
) -> Plan:
    """Make placed ranks members of `job` that run `command`."""
    ranks = []
    for rank in placed:
        env = {**identity_variables(job, rank.local_rank, rank.device_ids[0], inherited), **rank.env}
        if job.physical_ids or any(device.vendor == "ascend" for device in rank.devices):
            env.update(ASCEND_DEVICE_ID=env["DEVICE_ID"], DEVICE_NUM=env["LOCAL_WORLD_SIZE"])
        if placement.virtual_local_rank:
            env["LOCAL_RANK"] = "0"
        rank = rank._replace(rank=job.ranks[rank.local_rank], env=Variables(env))
        values = placeholders(rank, job.world_size)
        passed = [f"{command.local_rank_arg}={env['LOCAL_RANK']}"] if command.local_rank_arg and command.program else []
        arguments = fill_words(command.arguments, values) if command.expand else command.arguments
        folder = command.rank_dir and fill(command.rank_dir, values)
        ranks.append(rank._replace(argv=(*command.program, *passed, *arguments), folder=folder))
    if command.rank_dir:
        _check_folders(command.rank_dir, job, ranks, notes)
    messages = (*topology.messages, *job.remarks, *notes)
    return Plan(tuple(ranks), job.world_size, job.nnodes, placement.binder, messages)


def _check_folders(pattern: str, job: Job, ranks: list[RankPlan], notes: Notes) -> None:
    varies = any(f"{{{name}}}" in pattern for name in ("rank", "local_rank", "device_id", "device_ids"))
    if len({rank.folder for rank in ranks}) < len(ranks) or (len(job.ranks) > 1 and not varies):
        raise PlacementError(f"--rank-dir {pattern} would give two ranks one folder", remedy="put {rank} in it")
    if job.nnodes > 1 and "{rank}" not in pattern:
        notes.warn(
            f"--rank-dir {pattern} is the same on every node", remedy="on a shared file system, put {rank} in it"
        )
