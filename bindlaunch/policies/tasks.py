"""The plan of one task of another launcher. Siblings plan alone, and must come to plans that fit together."""

from __future__ import annotations

from collections.abc import Mapping

from bindlaunch.context.model import Job, Task
from bindlaunch.errors import PlacementError, counted
from bindlaunch.idlist import format_ids
from bindlaunch.notes import Notes
from bindlaunch.options.placement import BindMap, Placement
from bindlaunch.policies.cpus import granted_cores
from bindlaunch.policies.dealing import grouped, split
from bindlaunch.policies.devices import Holding, hold_devices
from bindlaunch.policies.mapfile import require_entries
from bindlaunch.policies.plan import PLANNED_CPUS, RankPlan
from bindlaunch.policies.planner import place, place_node
from bindlaunch.topology.model import Topology


def with_step_cpus(topology: Topology, placement: Placement, task: Task) -> Topology:
    """Widen the grant from the slice that this task was pinned to, to the step's CPUs on this node."""
    grant = topology.grant
    if task.step_cpus is None or placement.cpu == "off" or not task.step_cpus <= grant.cpuset:
        return topology
    return topology._replace(grant=grant._replace(cpus=task.step_cpus))


def place_task(
    topology: Topology, placement: Placement, job: Job, task: Task, inherited: Mapping[str, str], notes: Notes
) -> list[RankPlan]:
    """Return this task's rank, among its siblings' if it knows all that they know."""
    tasks = len(job.ranks)
    step = with_step_cpus(topology, placement, task)
    private = tasks > 1 and task.private_devices
    is_bound_by_us = inherited.get(PLANNED_CPUS) == format_ids(topology.grant.cpus) and task.pinned
    keeps_mask = tasks > 1 and (is_bound_by_us or _has_own_cores(topology, task)) and (private or step is topology)
    if not (private or keeps_mask):
        return place_node(step, placement, job, inherited, notes)
    if private:
        holding = _private_holding(topology, placement, job, task, notes)
    else:
        holding = hold_devices(topology, placement, job, notes)[task.local_rank]
    area = step
    if placement.gives_own_cores or placement.cpu == "l3":
        area = topology if keeps_mask else _part_of(step, placement, task.local_rank, tasks, notes)
        if not is_bound_by_us:
            _warn_not_local(task, keeps_mask, notes)
    if private and 0 < len(topology.devices) < tasks and not placement.virtual_local_rank:
        notes.warn(
            f"each task sees {counted(len(topology.devices), 'device')}, so set_device(LOCAL_RANK) will fail in some",
            remedy="use DEVICE_ID, or add --virtual-local-rank",
        )
    cpu, mem = placement.cpu, placement.mem
    lone = placement._replace(
        share="grant",
        cpu=_entry(cpu, task) if isinstance(cpu, BindMap) else cpu,
        mem=_entry(mem, task) if isinstance(mem, BindMap) else mem,
    )
    (rank,) = place(area, lone, [holding], tasks, inherited, notes)
    return [rank._replace(local_rank=task.local_rank)]


def _private_holding(topology: Topology, placement: Placement, job: Job, task: Task, notes: Notes) -> Holding:
    """Choose among devices that the launcher shows to this task, and perhaps to no other."""
    job = job._replace(table=None)
    if task.owns_devices:
        alone = job._replace(ranks=(task.rank,))
        return hold_devices(topology, placement._replace(nproc_per_node=None), alone, notes)[0]
    # Some siblings may see the same ones, so they are taken in turn.
    holding = hold_devices(topology, placement, job, Notes())[task.local_rank]
    return holding if holding.devices else holding._replace(ids=(0,))


def _warn_not_local(task: Task, keeps_mask: bool, notes: Notes) -> None:
    if task.private_devices:
        cause = "the tasks do not see the same devices"
        advice = "ask for GPUs per node, and let every task see them all"
    else:
        cause = "the CPUs of the other tasks are unknown"
        advice = "turn the launcher's own binding off"
    does = f"keeps the cores that {task.launcher} gave it" if keeps_mask else "takes an even part of the step's cores"
    notes.warn(f"{cause}, so each {does}, near its device or not", remedy=f"to do better, {advice}")


def _has_own_cores(topology: Topology, task: Task) -> bool:
    """All tasks must come to the same answer, or one would keep cores that another takes."""
    if not task.pinned:
        return False
    if task.masks:
        return all(sum(not mask.isdisjoint(core.cpus) for mask in task.masks) <= 1 for core in topology.cores)
    # Launchers that bind to a whole node or socket put several tasks on it.
    own, nodes = topology.grant.cpus, grouped(topology.cores, lambda core: core.node).values()
    return not any(all(own.issuperset(core.cpus) for core in cores) for cores in nodes)


def _part_of(step: Topology, placement: Placement, local_rank: int, tasks: int, notes: Notes) -> Topology:
    cores = granted_cores(step, placement)
    if len(cores) >= tasks:
        part = split(cores, tasks)[local_rank]
    elif placement.cpu == "auto":
        notes.warn(f"{tasks} ranks must share cores: this step may use {counted(len(cores), 'core')}")
        part = [cores[local_rank * len(cores) // tasks]]
    else:
        raise PlacementError(
            f"cannot give {tasks} tasks a core each: this step may use {counted(len(cores), 'core')}",
            remedy="ask for more, or let them share cores with --cpu node",
        )
    return step._replace(grant=step.grant._replace(cpus=frozenset(cpu for core in part for cpu in core.cpus)))


def _entry(policy: BindMap, task: Task) -> BindMap:
    """Move this task's entry of a map file to the front, where a plan for one rank looks."""
    require_entries(policy, [task.local_rank])
    return policy._replace(entries={0: policy.entries[task.local_rank]})
