"""Which ranks of which job this node runs, by the options and the launcher above us."""

from __future__ import annotations

from bindlaunch.context.model import Job, Process, Task
from bindlaunch.errors import InputError, counted
from bindlaunch.planning.master import master_of_nodes, master_of_one_node, master_of_tasks, place_in_step, require_free
from bindlaunch.planning.request import AROUND_EXEC, Options
from bindlaunch.planning.situation import Situation
from bindlaunch.policies.devices import count_ranks, job_devices


class TaskCountError(InputError):
    """It is unknown, or in dispute, how many tasks this node has."""


def job_of_node(situation: Situation, task: Task | None) -> Job:
    """Describe the job of which we start one node's ranks. `task` is ours if every node has one."""
    options, ranks = situation.options, count_ranks(situation.topology, situation.placement)
    task = None if "standalone" in options else task
    nnodes = _count_nodes(options, task)
    if nnodes == 1 or (task and task.size == 1):
        task = None
    address, port = master_of_one_node(situation) if nnodes == 1 else master_of_nodes(situation, task)
    node_rank = _node_rank(options, task, nnodes, address)
    if nnodes > 1 and node_rank == 0 and situation.to_launch:
        require_free(port)
    first = node_rank * ranks
    return Job(tuple(range(first, first + ranks)), nnodes * ranks, nnodes, node_rank, address, port)


def completed(situation: Situation, task: Task) -> Task:
    """Fill in from the options what the launcher does not say, and refuse options that contradict it."""
    options, local_size = situation.options, _count_local_tasks(situation, task)
    task = task._replace(local_size=local_size)
    if not options.keys() & {"nnodes", "node_rank"}:
        return task
    nnodes = _count_nodes(options, None) if "nnodes" in options else task.nnodes or 1
    knows_no_other_node = task.size == local_size or (not task.size and task.is_bare)
    if nnodes > 1 and knows_no_other_node and task.rank == task.local_rank and not task.has_agent:
        return _joined(situation, task, nnodes)
    node_rank = options.get("node_rank", task.node_rank)
    for flag, stated, known in (("--nnodes", nnodes, task.nnodes), ("--node-rank", node_rank, task.node_rank)):
        if known not in (None, stated) and not task.nodes_are_guessed:
            raise InputError(f"{flag} is {stated}, but {task.launcher} says {known}", remedy="leave the option out")
    return task._replace(nnodes=nnodes, node_rank=node_rank and min(node_rank, nnodes - 1))


def _joined(situation: Situation, task: Task, nnodes: int) -> Task:
    """Number a task whose launcher was started on each node by itself."""
    address, _ = master_of_nodes(situation, None)
    node_rank, local_size = _node_rank(situation.options, None, nnodes, address), task.local_size or 1
    rank, size = node_rank * local_size + task.local_rank, nnodes * local_size
    return task._replace(rank=rank, size=size, nnodes=nnodes, node_rank=node_rank, host_list="", job_key=None)


def job_of_task(situation: Situation, task: Task) -> Job:
    """Describe the job of which we are one rank. Of its siblings' global ranks, none is used."""
    local_size = task.local_size or 1
    known_size = task.size or Process(situation.env).number("WORLD_SIZE") or (task.nnodes or 0) * local_size
    size = known_size or max(local_size, task.rank + 1)
    size_is_known = bool(known_size) or task.is_bare
    nnodes = task.nnodes or -(-size // local_size)
    address, port = master_of_tasks(situation, task, on_one_node=nnodes == 1 and size_is_known)
    if not size_is_known:
        situation.warn(
            f"{task.launcher} does not say how large the job is, so WORLD_SIZE is not set", remedy="give --nnodes"
        )
    first = task.rank - task.local_rank
    return Job(
        ranks=tuple(range(first, first + local_size)),
        world_size=size,
        nnodes=nnodes,
        node_rank=min(task.rank // local_size, nnodes - 1) if task.node_rank is None else task.node_rank,
        master_addr=address,
        master_port=port,
        size_is_known=size_is_known,
        under_torchrun=task.has_agent,
    )


def _count_nodes(options: Options, task: Task | None) -> int:
    if "nnodes" not in options:
        if task and task.rank and not (task.size or task.nnodes):
            raise InputError(f"{task.launcher} does not say how many nodes the job has", remedy="give --nnodes")
        return (task.size or task.nnodes or 1) if task else 1
    fewest, nnodes = options["nnodes"]
    if fewest != nnodes:
        raise InputError(
            f"--nnodes {fewest}:{nnodes} is elastic, which only torchrun can do",
            remedy=f"wrap its ranks: {AROUND_EXEC}",
        )
    if task and nnodes > 1 and task.size not in (nnodes, 1, None) and "node_rank" not in options:
        raise InputError(f"--nnodes is {nnodes}, but {task.launcher} started {task.size}", remedy="leave --nnodes out")
    return int(nnodes)


def _count_local_tasks(situation: Situation, task: Task) -> int:
    topology, placement = situation.topology, situation.placement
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
        situation.warn("nothing says how many tasks this node has", remedy=f"taking {count}, or give --nproc-per-node")
    return count


def _node_rank(options: Options, task: Task | None, nnodes: int, master: str) -> int:
    node_rank: int
    if "node_rank" in options:
        node_rank = options["node_rank"]
    elif task:
        # Rank 0 has to be on the master, whichever node of the step the user has named.
        shift = place_in_step(master, task)
        node_rank = ((task.node_rank or 0) - shift) % nnodes if shift else task.rank
    elif nnodes > 1 and options.get("rdzv_backend", "static") != "static":
        raise InputError(
            "only torchrun numbers nodes as they arrive", remedy=f"give --node-rank, or wrap its ranks: {AROUND_EXEC}"
        )
    else:
        node_rank = 0
    if node_rank >= nnodes:
        raise InputError(
            f"--node-rank {node_rank} needs --nnodes {node_rank + 1} or more, and it is {nnodes}",
            remedy="nodes count from 0",
        )
    return node_rank
