"""The batch job of one launch, and the checks that it passes before it is queued."""

from __future__ import annotations

import os
from collections.abc import Sequence

from bindlaunch.context.model import MAX_LOCAL_RANKS, Task
from bindlaunch.environment.user import as_options
from bindlaunch.errors import BindlaunchError
from bindlaunch.jobs.submit.batch import Batch
from bindlaunch.jobs.submit.resources import (
    ListNodes,
    cores_for_devices,
    device_count,
    directives,
    node_count,
    with_table_shape,
)
from bindlaunch.jobs.submit.rounds import saving_s
from bindlaunch.jobs.submit.script import Commands, launcher, launcher_outside_image
from bindlaunch.notes import Notes
from bindlaunch.options.declaration import Given, as_words, given_by, options_of, read, without
from bindlaunch.options.jobs import Slurm
from bindlaunch.options.launch import Ascend, LaunchOptions, Nodes, Program
from bindlaunch.options.placement import Placement
from bindlaunch.options.rules import settled
from bindlaunch.options.supervision import Output, Supervision
from bindlaunch.options.values import NodeRange
from bindlaunch.planning.host import Host
from bindlaunch.planning.job import number_job
from bindlaunch.planning.observe import observe
from bindlaunch.topology.model import Grant, Topology

UNKNOWN_NODE = Topology((), (), Grant(frozenset(), frozenset(), frozenset()))
ENV_OPTION = {"env": options_of(Program)["env"]}
JOBS_FOLDER = "bindlaunch-jobs"
STOPPING_SIGNALS = ("TERM", "INT")


def launch_batch(
    slurm: Slurm, given: Given, target: Sequence[str], parent: str, list_nodes: ListNodes, notes: Notes
) -> Batch:
    launch = with_table_shape(slurm, read(LaunchOptions, given))
    asked = directives(slurm, launch, cores_for_devices(slurm, launch.placement, list_nodes, notes))
    check_launch(slurm, launch, target)
    srun_kills_others = asked["nodes"] != "1" and not (slurm.mpi or launch.nodes.is_elastic)
    if slurm.signal and slurm.signal.name in STOPPING_SIGNALS and srun_kills_others:
        notes.warn(
            f"once {slurm.signal.name} has stopped one node, srun gives the others only the site's KillWait to save",
            remedy="let the ranks wait for each other before they leave, or warn them with USR1",
        )

    env_options, carriers = as_options(dict(launch.program.env))
    given = without(given, ENV_OPTION)

    def commands(folder: str) -> Commands:
        if not slurm.avoid_blamed:
            return Commands([*launch_words(slurm, given), *env_options, "--", *target], carriers)
        logs = launch.supervision.output.log_dir or os.path.join(folder, "logs")  # the verdict needs each node's record
        return Commands(
            [*launch_words(slurm, {**given, **given_by(Output(log_dir=logs))}), *env_options, "--", *target],
            carriers,
            blame=[*launcher_outside_image(slurm), "submit", f"--blamed-in={logs}", "--since"],
        )

    return Batch(slurm, asked, os.path.basename(target[0]), parent, commands)


def launch_words(slurm: Slurm, given: Given) -> list[str]:
    """Return what each of srun's tasks runs, up to the target."""
    fixed = None if read(Nodes, given).is_elastic else NodeRange(1, 1)
    counted_by_slurm = given_by(Nodes(nnodes=fixed), Placement(nproc_per_node=1 if slurm.mpi else None))
    # Ranks that the warning stops have until the end to save, and so have the peers of one that leaves on it.
    is_stopped = slurm.signal and (slurm.signal.name in STOPPING_SIGNALS or slurm.continue_) and not slurm.mpi
    grace = given_by(Supervision(grace=saving_s(slurm) if is_stopped else None))
    return [*launcher(slurm), "exec" if slurm.mpi else "run", *as_words(without({**grace, **given}, counted_by_slurm))]


def check_launch(slurm: Slurm, launch: LaunchOptions, words: Sequence[str]) -> None:
    """Make the launch's own checks now, so that it does not fail after hours in the queue.

    Where only the node can tell how many ranks it has, it is enough that the least or the greatest number passes.
    """
    nodes, ranks = node_count(slurm, launch), _known_ranks(slurm, launch)
    try:
        _number_ranks(slurm, launch, words, nodes, ranks or 1)
    except BindlaunchError as refusal:
        if ranks:
            raise
        try:
            _number_ranks(slurm, launch, words, nodes, MAX_LOCAL_RANKS)
        except BindlaunchError:
            raise refusal from None


def _known_ranks(slurm: Slurm, launch: LaunchOptions) -> int | None:
    """Return how many ranks each node will have, unless only the node can tell."""
    placement, devices = launch.placement, device_count(slurm, launch.placement)
    wanted = placement.nproc_per_node or (None if launch.ascend.rank_table else 1)
    if wanted in ("auto", "gpu") and devices:
        return max(1, devices // (placement.devices_per_rank or 1))
    return wanted if isinstance(wanted, int) else 1 if slurm.mpi else None


def _number_ranks(slurm: Slurm, launch: LaunchOptions, words: Sequence[str], nodes: int, ranks: int) -> None:
    tasks = ranks if slurm.mpi else 1
    step = Task("srun", (), 0, 0, nodes * tasks, tasks, nodes, 0, host_list="first")
    launch = settled(launch, os.environ)
    launch = launch._replace(
        placement=launch.placement._replace(nproc_per_node=ranks, devices=None),
        nodes=launch.nodes if launch.nodes.is_elastic else launch.nodes._replace(nnodes=None),
        ascend=Ascend(msrun=launch.ascend.msrun),  # a table has given its counts; the rest is for the node to see
    )
    observed = observe(launch, words, Host(UNKNOWN_NODE, step, "rank" if slurm.mpi else "node"))
    # Modules, setup lines and images bring programs of their own.
    if not (slurm.container_image or slurm.setup) and (not slurm.modules or words[0].endswith(".py")):
        observed.target.require()
    env = {name: value for name, value in observed.env.items() if name not in ("MASTER_ADDR", "MASTER_PORT")}
    number_job(observed._replace(env=env), Notes())
