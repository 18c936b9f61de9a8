"""The job of a node's launcher: which ranks it starts, by the options and the launcher above it."""

from __future__ import annotations

from bindlaunch.context.model import Job, Task
from bindlaunch.errors import InputError
from bindlaunch.options.launch import Nodes
from bindlaunch.options.rules import AROUND_EXEC
from bindlaunch.planning.master import (
    master_of_nodes,
    master_of_one_node,
    place_in_step,
)
from bindlaunch.planning.observe import Observed
from bindlaunch.policies.devices import count_ranks


def job_of_node(observed: Observed) -> Job:
    """Describe the job of which we start one node's ranks."""
    nodes, ranks = observed.options.nodes, count_ranks(observed.host.topology, observed.options.placement)
    task = None if nodes.standalone else observed.host.task
    if is_joined(observed, nnodes := _most_nodes(nodes, task)):
        return _joined_job(observed, task if task and task.size != 1 else None, nnodes, ranks)
    nnodes = count_nodes(nodes, task)
    if nnodes == 1 or (task and task.size == 1):
        task = None
    master = master_of_one_node(observed) if nnodes == 1 else master_of_nodes(observed, task)
    node_rank = node_number(nodes, task, nnodes, master.address)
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
    if observed.own_task or (task and task.has_agent):
        if nodes.join == "on":
            raise InputError(
                "--join on needs one launcher on each node, which starts the ranks itself", remedy="leave it out"
            )
        return False
    counts_itself = isinstance(options.placement.nproc_per_node, str) and not observed.table
    needs_numbers = (counts_itself and not options.program.follow) or not nodes.is_numbered
    return nodes.join == "on" or supervision.needs_joining or needs_numbers


def _most_nodes(nodes: Nodes, task: Task | None) -> int:
    return nodes.nnodes.most if nodes.nnodes else count_nodes(nodes, task)


def _joined_job(observed: Observed, task: Task | None, nnodes: int, ranks: int) -> Job:
    nodes, master = observed.options.nodes, master_of_nodes(observed, task)
    launchers = (task.size if task else None) or nnodes
    if task and nodes.node_rank is None and launchers < (nodes.nnodes.fewest if nodes.nnodes else nnodes):
        raise InputError(f"--nnodes is more than the {launchers} that {task.launcher} started", remedy="leave it out")
    if nodes.is_numbered:
        node_rank = node_number(nodes, task, max(nnodes, launchers), master.address)
    elif task:
        node_rank = node_number(Nodes(), task, launchers, master.address)
    else:
        node_rank = min(nodes.node_rank or 0, nnodes - 1)
    first = node_rank * ranks
    return Job(tuple(range(first, first + ranks)), nnodes * ranks, nnodes, node_rank, master, is_joined=True)


def count_nodes(nodes: Nodes, task: Task | None) -> int:
    if not nodes.nnodes:
        if task and task.rank and not (task.size or task.nnodes):
            raise InputError(f"{task.launcher} does not say how many nodes the job has", remedy="give --nnodes")
        return (task.size or task.nnodes or 1) if task else 1
    fewest, nnodes = nodes.nnodes
    if fewest != nnodes:
        raise InputError(
            f"--nnodes {fewest}:{nnodes} needs joined nodes, which exec and --join off rule out",
            remedy=f"give one number, or wrap torchrun's ranks: {AROUND_EXEC}",
        )
    if task and nnodes > 1 and task.size not in (nnodes, 1, None) and nodes.node_rank is None:
        raise InputError(f"--nnodes is {nnodes}, but {task.launcher} started {task.size}", remedy="leave --nnodes out")
    return nnodes


def node_number(nodes: Nodes, task: Task | None, nnodes: int, master: str | None) -> int:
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
