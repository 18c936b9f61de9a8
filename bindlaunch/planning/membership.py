"""Which ranks of which job this node runs, by the options and the launcher above us."""

from __future__ import annotations

from bindlaunch.context.model import Job, Process, Task
from bindlaunch.errors import InputError, counted
from bindlaunch.notes import Notes
from bindlaunch.options.launch import Nodes
from bindlaunch.options.rules import AROUND_EXEC
from bindlaunch.planning.master import (
    master_of_nodes,
    master_of_one_node,
    master_of_tasks,
    place_in_step,
    with_rank_0_on_master,
)
from bindlaunch.planning.observe import Observed
from bindlaunch.policies.devices import count_ranks, job_devices


class TaskCountError(InputError):
    """It is unknown, or in dispute, how many tasks this node has."""


def job_of_node(observed: Observed) -> Job:
    """Describe the job of which we start one node's ranks."""
    nodes, ranks = observed.options.nodes, count_ranks(observed.host.topology, observed.options.placement)
    task = None if nodes.standalone else observed.host.task
    if is_joined(observed, nnodes := _most_nodes(nodes, task)):
        return _joined_job(observed, task if task and task.size != 1 else None, nnodes, ranks)
    nnodes = _count_nodes(nodes, task)
    if nnodes == 1 or (task and task.size == 1):
        task = None
    master = master_of_one_node(observed) if nnodes == 1 else master_of_nodes(observed, task)
    node_rank = _node_rank(nodes, task, nnodes, master.address)
    if nnodes > 1 and node_rank == 0:
        master = master._replace(claim="required")
    first = node_rank * ranks
    return Job(tuple(range(first, first + ranks)), nnodes * ranks, nnodes, node_rank, master)


def is_joined(observed: Observed, nnodes: int) -> bool:
    """Say whether the launchers of this many nodes are to act as one."""
    options, task = observed.options, observed.host.task
    nodes, supervision = options.nodes, options.supervision
    if nnodes == 1 or nodes.join == "off":
        return False
    if observed.own_task or options.program.follow or (task and task.has_agent):
        if nodes.join == "on":
            raise InputError(
                "--join on needs one launcher on each node, which starts the ranks itself", remedy="leave it out"
            )
        return False
    counts_itself = isinstance(options.placement.nproc_per_node, str) and not observed.table
    needs_it = supervision.max_restarts or supervision.shortest_silence_s or counts_itself or not nodes.is_numbered
    return nodes.join == "on" or bool(needs_it)


def _most_nodes(nodes: Nodes, task: Task | None) -> int:
    return nodes.nnodes.most if nodes.nnodes else _count_nodes(nodes, task)


def _joined_job(observed: Observed, task: Task | None, nnodes: int, ranks: int) -> Job:
    nodes, master = observed.options.nodes, master_of_nodes(observed, task)
    launchers = (task.size if task else None) or nnodes
    if task and nodes.node_rank is None and launchers < (nodes.nnodes.fewest if nodes.nnodes else nnodes):
        raise InputError(f"--nnodes is more than the {launchers} that {task.launcher} started", remedy="leave it out")
    if nodes.is_numbered:
        node_rank = _node_rank(nodes, task, max(nnodes, launchers), master.address)
    elif task:
        node_rank = _node_rank(Nodes(), task, launchers, master.address)
    else:
        node_rank = min(nodes.node_rank or 0, nnodes - 1)
    first = node_rank * ranks
    return Job(tuple(range(first, first + ranks)), nnodes * ranks, nnodes, node_rank, master, is_joined=True)


def completed(observed: Observed, task: Task, notes: Notes) -> Task:
    """Fill in from the options what the launcher does not say, and refuse options that contradict it."""
    nodes, local_size = observed.options.nodes, _count_local_tasks(observed, task, notes)
    task = with_rank_0_on_master(observed, task, notes)._replace(local_size=local_size)
    if not nodes.nnodes and nodes.node_rank is None:
        return task
    nnodes = _count_nodes(nodes, None) if nodes.nnodes else task.nnodes or 1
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
    node_rank = _node_rank(observed.options.nodes, None, nnodes, master.address)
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


def _count_nodes(nodes: Nodes, task: Task | None) -> int:
    if not nodes.nnodes:
        if task and task.rank and not (task.size or task.nnodes):
            raise InputError(f"{task.launcher} does not say how many nodes the job has", remedy="give --nnodes")
        return (task.size or task.nnodes or 1) if task else 1
    fewest, nnodes = nodes.nnodes
    if fewest != nnodes:
        raise InputError(
            f"--nnodes {fewest}:{nnodes} needs joined nodes, with one launcher on each",
            remedy=f"give one number, or wrap torchrun's ranks: {AROUND_EXEC}",
        )
    if task and nnodes > 1 and task.size not in (nnodes, 1, None) and nodes.node_rank is None:
        raise InputError(f"--nnodes is {nnodes}, but {task.launcher} started {task.size}", remedy="leave --nnodes out")
    return nnodes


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


def _node_rank(nodes: Nodes, task: Task | None, nnodes: int, master: str | None) -> int:
    if nodes.node_rank is not None:
        node_rank = nodes.node_rank
    elif task:
        # Rank 0 has to be on the master, whichever node of the step the user has named.
        shift = place_in_step(master, task) if master else 0
        node_rank = ((task.node_rank or 0) - shift) % nnodes if shift or task.rank_by_list is not None else task.rank
    elif nnodes > 1 and nodes.rdzv_backend not in (None, "static"):
        raise InputError("only joined nodes are numbered as they arrive", remedy="give each its --node-rank")
    else:
        node_rank = 0
    if node_rank >= nnodes:
        raise InputError(
            f"--node-rank {node_rank} needs --nnodes {node_rank + 1} or more, and it is {nnodes}",
            remedy="nodes count from 0",
        )
    return node_rank
