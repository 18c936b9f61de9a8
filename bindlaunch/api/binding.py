"""Bind a process that something else has started."""

from __future__ import annotations

import contextlib
import json
import os
import sys

from bindlaunch.context.model import LOOPBACK, MAX_LOCAL_RANKS, Task
from bindlaunch.errors import InputError
from bindlaunch.idlist import format_ids
from bindlaunch.messages import say
from bindlaunch.options import values
from bindlaunch.options.declaration import (
    as_given,
    given_by,
    options_of,
    read,
    without,
)
from bindlaunch.options.launch import LaunchOptions, Nodes
from bindlaunch.options.placement import Machine, Placement
from bindlaunch.planning.host import Host, host_with, usable_topology
from bindlaunch.planning.observe import observe
from bindlaunch.planning.plan import plan
from bindlaunch.planning.reserve import reserve
from bindlaunch.planning.task_job import TaskCountError
from bindlaunch.policies.plan import BEFORE_BINDING, PLANNED_CPUS, PLANNED_DEVICES, RankPlan
from bindlaunch.processes import require_linux
from bindlaunch.system import kernel
from bindlaunch.system.binding import bind_threads
from bindlaunch.topology.vendors import VISIBILITY_VARIABLES

_OPTIONS = without(
    options_of(Placement, Machine), given_by(Placement(nproc_per_node=1, binder="taskset", shield_cores=1))
)
# Rank numbers and addresses are left to whatever started the process.
_BINDING_VARIABLES = (
    *VISIBILITY_VARIABLES, PLANNED_CPUS, PLANNED_DEVICES, "CUDA_DEVICE_ORDER", "DEVICE_ID", "OMP_NUM_THREADS",
    "UCX_NET_DEVICES", "OMPI_MCA_btl_openib_if_include", "FI_CXI_DEVICE_NAME", "NCCL_IB_HCA",
    "HSA_OVERRIDE_CPU_AFFINITY_DEBUG", "CPU_AFFINITY_CONF",
)  # fmt: skip


def bind(local_rank: int | None = None, local_size: int | None = None, **options: object) -> RankPlan:
    """Bind this process, with the threads and pages that it has already, as one rank of this node.

    Without the two numbers, they are taken from srun, mpirun, torchrun or LOCAL_RANK; with none of those it is alone.
    """
    require_linux()
    wanted, task = read(LaunchOptions, as_given(options, _OPTIONS)), None
    if local_size is not None:
        local_size = _count("local_size", local_size, 1, MAX_LOCAL_RANKS)
    if local_rank is not None:
        local_rank = _count("local_rank", local_rank, 0, (local_size or MAX_LOCAL_RANKS) - 1)
        task = Task("the caller", (), local_rank, local_rank, local_size, local_size, nnodes=1)
    _undo_binding()
    # The rank's numbers and its master will not be used, so they need not be found.
    wanted = wanted._replace(
        placement=wanted.placement._replace(nproc_per_node=local_size), nodes=Nodes(master_addr=LOOPBACK)
    )
    topology = usable_topology(wanted.machine)
    host = (
        Host(topology, task, "rank", rank_table=os.environ.get("RANK_TABLE_FILE"))
        if task
        else host_with(topology, wanted, "rank")._replace(platform=None)
    )
    try:
        launch = reserve(plan(observe(wanted, (), host)))
    except TaskCountError as error:
        raise InputError(error.message.text, remedy="give bind both local_rank and local_size") from None
    for warning in launch.warnings:
        say(warning)
    (rank,) = launch.plan.ranks
    changes = {name: rank.env[name] for name in _BINDING_VARIABLES if name in rank.env}
    before = {"cpus": sorted(os.sched_getaffinity(0)), "env": {name: os.environ.get(name) for name in changes}}
    bind_threads(os.getpid(), rank.cpus)
    if rank.memory.policy != "off":
        kernel.memory_policy_setter(*rank.memory)()
        with contextlib.suppress(OSError):  # pages that cannot move still work where they are
            kernel.move_pages(topology.grant.memory_nodes - set(rank.memory.nodes), rank.memory.nodes)
    os.environ.update({**changes, BEFORE_BINDING: json.dumps(before)})
    torch = sys.modules.get("torch")
    if torch and "OMP_NUM_THREADS" in changes:  # it read the variable when it was imported
        torch.set_num_threads(int(changes["OMP_NUM_THREADS"]))
    return rank


def _count(name: str, value: object, lowest: int, highest: int) -> int:
    try:
        return values.integer(lowest, highest)(str(value))
    except InputError as error:
        raise error.about(name) from None


def _undo_binding() -> None:
    """Start again from what the first call found: a rank that was spawned by a bound one has inherited its share."""
    if BEFORE_BINDING in os.environ and format_ids(os.sched_getaffinity(0)) == os.environ.get(PLANNED_CPUS):
        before = json.loads(os.environ.pop(BEFORE_BINDING))
        bind_threads(os.getpid(), before["cpus"])
        for name, value in before["env"].items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
