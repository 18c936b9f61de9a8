"""Refuse now what would otherwise fail after hours in the queue, by the checks that the launch itself will make."""

from __future__ import annotations

import os
from collections.abc import Sequence

from bindlaunch.context.model import MAX_LOCAL_RANKS, Task
from bindlaunch.errors import BindlaunchError
from bindlaunch.jobs.submit.resources import device_count, node_count
from bindlaunch.notes import Notes
from bindlaunch.options.jobs import Slurm
from bindlaunch.options.launch import Ascend, LaunchOptions
from bindlaunch.options.rules import settled
from bindlaunch.planning.host import Host
from bindlaunch.planning.job import number_job
from bindlaunch.planning.observe import observe
from bindlaunch.topology.model import Grant, Topology

UNSEEN = Topology((), (), Grant(frozenset(), frozenset(), frozenset()))


def foresee(slurm: Slurm, launch: LaunchOptions, words: Sequence[str]) -> None:
    """Where only the node can tell how many ranks it has, either end of the range may be right."""
    nodes, ranks = node_count(slurm, launch), _known_ranks(slurm, launch)
    try:
        _number(slurm, launch, words, nodes, ranks or 1)
    except BindlaunchError as refusal:
        if ranks:
            raise
        try:
            _number(slurm, launch, words, nodes, MAX_LOCAL_RANKS)
        except BindlaunchError:
            raise refusal from None


def _known_ranks(slurm: Slurm, launch: LaunchOptions) -> int | None:
    """Return how many ranks each node will have, unless only the node can tell."""
    placement, devices = launch.placement, device_count(slurm, launch.placement)
    wanted = placement.nproc_per_node or (None if launch.ascend.rank_table else 1)
    if wanted in ("auto", "gpu") and devices:
        return max(1, devices // (placement.devices_per_rank or 1))
    return wanted if isinstance(wanted, int) else 1 if slurm.mpi else None


def _number(slurm: Slurm, launch: LaunchOptions, words: Sequence[str], nodes: int, ranks: int) -> None:
    tasks = ranks if slurm.mpi else 1
    step = Task("srun", (), 0, 0, nodes * tasks, tasks, nodes, 0, host_list="first")
    launch = settled(launch, os.environ)
    launch = launch._replace(
        placement=launch.placement._replace(nproc_per_node=ranks, devices=None),
        nodes=launch.nodes if launch.nodes.is_elastic else launch.nodes._replace(nnodes=None),
        ascend=Ascend(msrun=launch.ascend.msrun),  # a table has given its counts; the rest is for the node to see
    )
    observed = observe(launch, words, Host(UNSEEN, step, "rank" if slurm.mpi else "node"))
    # Modules, setup lines and images bring programs of their own.
    if not (slurm.container_image or slurm.setup) and (not slurm.modules or words[0].endswith(".py")):
        observed.target.require()
    env = {name: value for name, value in observed.env.items() if name not in ("MASTER_ADDR", "MASTER_PORT")}
    number_job(observed._replace(env=env), Notes())
