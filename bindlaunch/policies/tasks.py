"""The plan of one task of another launcher. Siblings plan alone, and must come to plans that fit together."""

from __future__ import annotations

from collections.abc import Mapping

from bindlaunch.context.model import Job, Task
from bindlaunch.errors import PlacementError, counted
from bindlaunch.idlist import format_ids
from bindlaunch.policies.cpus import granted_cores
from bindlaunch.policies.dealing import grouped, split
from bindlaunch.policies.devices import hold_devices
from bindlaunch.policies.environment import PLANNED_CPUS
from bindlaunch.policies.plan import Notes, Plan
from bindlaunch.policies.planner import finish, place
from bindlaunch.policies.request import BindMap, Command, Placement
from bindlaunch.topology.model import Topology


def with_step_cpus(topology: Topology, placement: Placement, task: Task) -> Topology:
    """Widen the grant from the slice that this task was pinned to, to the step's CPUs on this node."""
    grant = topology.grant
    if task.step_cpus is None or placement.cpu == "off" or not task.step_cpus <= grant.cpuset:
        return topology
    return topology._replace(grant=grant._replace(cpus=task.step_cpus))


def plan_task(
    topology: Topology, placement: Placement, job: Job, task: Task, command: Command, inherited: Mapping[str, str]
) -> Plan:
    notes, tasks = Notes(), len(job.ranks)
    step = with_step_cpus(topology, placement, task)
    private = tasks > 1 and task.private_devices
    is_bound_by_us = inherited.get(PLANNED_CPUS) == format_ids(topology.grant.cpus) and task.pinned
    keeps_mask = tasks > 1 and (is_bound_by_us or _has_own_cores(topology, task)) and (private or step is topology)
    if private and task.owns_devices:
        alone = job._replace(ranks=(task.rank,), physical_ids=None)
        holding = hold_devices(topology, placement._replace(nproc_per_node=None), alone, notes)[0]
    elif private:  # some siblings may see the same ones, so they are taken in turn
        holding = hold_devices(topology, placement, job._replace(physical_ids=None), Notes())[task.local_rank]
        holding = holding if holding.devices else holding._replace(ids=(0,))
    elif keeps_mask:
        holding = hold_devices(topology, placement, job, notes)[task.local_rank]
    else:
        ranks = place(step, placement, hold_devices(step, placement, job, notes), tasks, inherited, notes)
        return _own(finish(step, placement, job, command, ranks, inherited, notes), task)
    exclusive = placement.cpu in ("auto", "exclusive", "exclusive,nosmt", "l3")
    area = topology if keeps_mask and exclusive else step
    if exclusive and not keeps_mask:
        area = _part_of(step, placement, task.local_rank, tasks, notes)
    if exclusive and not is_bound_by_us:
        cause = "the tasks do not see the same devices" if private else "the CPUs of the other tasks are unknown"
        outcome = (
            f"keeps the cores that {task.launcher} gave it" if keeps_mask else "takes an even part of the step's cores"
        )
        advice = (
            "ask for GPUs per node, and let every task see them all"
            if private
            else "turn the launcher's own binding off"
        )
        notes.warn(f"{cause}, so each {outcome}, near its device or not; to do better, {advice}")
    lone = placement._replace(
        share="grant", cpu=_entry(placement.cpu, task), mem=placement.mem and _entry(placement.mem, task)
    )
    (rank,) = place(area, lone, [holding], tasks, inherited, notes)
    return finish(area, placement, job, command, [rank._replace(local_rank=task.local_rank)], inherited, notes)


def _own(plan: Plan, task: Task) -> Plan:
    return plan._replace(ranks=(plan.ranks[task.local_rank],))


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
            f"cannot give {tasks} tasks a core each: this step may use {counted(len(cores), 'core')}; "
            "ask for more, or let them share cores with --cpu node"
        )
    return step._replace(grant=step.grant._replace(cpus=frozenset(cpu for core in part for cpu in core.cpus)))


def _entry(policy: str | BindMap, task: Task) -> str | BindMap:
    """Move this task's entry of a map file to the front, where a plan for one rank looks."""
    if not isinstance(policy, BindMap):
        return policy
    if task.local_rank not in policy.entries:
        raise PlacementError(
            f"{policy.path}, {policy.array}[{task.local_rank}] is missing; add it, or start fewer ranks"
        )
    return policy._replace(entries={0: policy.entries[task.local_rank]})
