"""The job of a task that is one rank, by its launcher and the options."""

from __future__ import annotations

from bindlaunch.context.model import Job, Process, Task
from bindlaunch.errors import InputError, counted
from bindlaunch.notes import Notes
from bindlaunch.planning.master import (
    master_of_nodes,
    master_of_tasks,
    with_rank_0_on_master,
)
from bindlaunch.planning.membership import count_nodes, node_number
from bindlaunch.planning.observe import Observed
from bindlaunch.policies.devices import count_ranks, job_devices


class TaskCountError(InputError):
    """It is unknown, or in dispute, how many tasks this node has."""


def completed_task(observed: Observed, task: Task, notes: Notes) -> Task:
    """Fill in from the options what the launcher does not say, and refuse options that contradict it."""
    nodes, local_size = observed.options.nodes, _count_local_tasks(observed, task, notes)
    task = with_rank_0_on_master(observed, task, notes)._replace(local_size=local_size)
    if not nodes.nnodes and nodes.node_rank is None:
        return task
    nnodes = count_nodes(nodes, None) if nodes.nnodes else task.nnodes or 1
    knows_no_other_node = task.size == local_size or (not task.size and task.is_bare)
    if nnodes > 1 and knows_no_other_node and task.rank == task.local_rank and not task.has_agent:
        return _among_nodes(observed, task, nnodes)
    node_rank = task.node_rank if nodes.node_rank is None else nodes.node_rank
    for flag, stated, known in (("--nnodes", nnodes, task.nnodes), ("--node-rank", node_rank, task.node_rank)):
        if known not in (None, stated) and not task.nodes_are_guessed:
            raise InputError(f"{flag} is {stated}, but {task.launcher} says {known}", remedy="leave the option out")
    return task._replace(nnodes=nnodes, node_rank=node_rank and min(node_rank, nnodes - 1))


def _among_nodes(observed: Observed, task: Task, nnodes: int) -> Task:
    """Number a task whose launcher was started on each node by itself."""
    master, local_size = master_of_nodes(observed, None), task.local_size or 1
    node_rank = node_number(observed.options.nodes, None, nnodes, master.address)
    rank, size = node_rank * local_size + task.local_rank, nnodes * local_size
    return task._replace(rank=rank, size=size, nnodes=nnodes, node_rank=node_rank, host_list="", job_key=None)


def job_of_task(observed: Observed, task: Task, notes: Notes) -> Job:
    """Describe the job of which we are one rank. Of its siblings' global ranks, none is used."""
    local_size = task.local_size or 1
    known_size = task.size or Process(observed.env).number("WORLD_SIZE") or (task.nnodes or 0) * local_size
    size = known_size or max(local_size, task.rank + 1)
    size_is_known = bool(known_size) or task.is_bare
    nnodes = task.nnodes or -(-size // local_size)
    master = master_of_tasks(observed, task, nnodes == 1 and size_is_known, notes)
    if not size_is_known:
        notes.warn(
            f"{task.launcher} does not say how large the job is, so WORLD_SIZE is not set", remedy="give --nnodes"
        )
    first = task.rank - task.local_rank
    return Job(
        ranks=tuple(range(first, first + local_size)),
        world_size=size,
        nnodes=nnodes,
        node_rank=min(task.rank // local_size, nnodes - 1) if task.node_rank is None else task.node_rank,
        master=master,
        size_is_known=size_is_known,
        under_torchrun=task.has_agent,
    )


def _count_local_tasks(observed: Observed, task: Task, notes: Notes) -> int:
    topology, placement = observed.host.topology, observed.options.placement
    stated = count_ranks(topology, placement) if placement.nproc_per_node else None
    if task.local_size and stated not in (None, 1, task.local_size):
        raise TaskCountError(
            f"this process is one of {counted(task.local_size, 'task')} on its node, not of {stated}",
            remedy="leave --nproc-per-node out, or start the ranks with `bindlaunch run`",
        )
    if task.local_size:
        return task.local_size
    count = stated or len(job_devices(topology, placement)) // (placement.devices_per_rank or 1) or task.size or 0
    if task.local_rank >= count:
        raise TaskCountError(
            f"cannot tell how many tasks run beside local rank {task.local_rank}", remedy="give --nproc-per-node"
        )
    if not stated:
        notes.warn("nothing says how many tasks this node has", remedy=f"taking {count}, or give --nproc-per-node")
    return count
