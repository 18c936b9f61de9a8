"""The batch job of one launch, and the checks that it passes before it is queued."""

from __future__ import annotations

import os
import re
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
from bindlaunch.jobs.submit.script import Commands, launcher
from bindlaunch.jobs.sweep.code import own_files, source
from bindlaunch.notes import Notes
from bindlaunch.options import values
from bindlaunch.options.declaration import Given, among, as_words, given_by, options_of, read, without
from bindlaunch.options.jobs import Slurm
from bindlaunch.options.launch import Ascend, LaunchOptions, Nodes, Program
from bindlaunch.options.placement import Placement
from bindlaunch.options.rules import settled
from bindlaunch.options.supervision import Supervision
from bindlaunch.options.values import NodeRange
from bindlaunch.planning.host import Host
from bindlaunch.planning.job import number_job
from bindlaunch.planning.observe import observe
from bindlaunch.topology.model import Grant, Topology

UNKNOWN_NODE = Topology((), (), Grant(frozenset(), frozenset(), frozenset()))
ENV_OPTION = {"env": options_of(Program)["env"]}
JOBS_FOLDER = "bindlaunch-jobs"
STOPPING_SIGNALS = ("TERM", "INT")
DECIDING_OPTIONS = dict.fromkeys(("restart_on", "give_up_on", "restart_window", "on_event"))
LIGHTNING = r"(?m)^[ \t]*(from +|import ([\w. ]*,)* *)(pytorch_)?lightning\b"


def launch_batch(
    slurm: Slurm, given: Given, target: Sequence[str], parent: str, list_nodes: ListNodes, notes: Notes
) -> Batch:
    launch = with_table_shape(slurm, read(LaunchOptions, given))
    asked = directives(slurm, launch, cores_for_devices(slurm, launch.placement, list_nodes, notes))
    check_launch(slurm, launch, target)
    env_options, carriers = as_options(dict(launch.program.env))
    given = without(given, ENV_OPTION)
    # Joined launchers notice a dead node, and end together, so that srun kills none that is still saving.
    joins = asked["nodes"] != "1" and not slurm.mpi
    given = {**given_by(Nodes(join="on" if joins else "auto")), **_for_rounds(slurm, launch, target, notes), **given}
    # A site may have no Python of ours outside an image.
    is_watched = slurm.continue_ or launch.nodes.is_elastic or (joins and not slurm.container_image)
    decides = as_words(among(given, DECIDING_OPTIONS if slurm.continue_ else {})) if is_watched else None
    commands = Commands([*launch_words(slurm, given), *env_options, "--", *target], carriers, decides=decides)
    return Batch(slurm, asked, os.path.basename(target[0]), parent, lambda _: commands)


def _for_rounds(slurm: Slurm, launch: LaunchOptions, target: Sequence[str], notes: Notes) -> Given:
    if slurm.mpi or not (slurm.signal and slurm.continue_):
        return {}
    program = Program()
    is_open = not (launch.program.framework or launch.program.follow or launch.nodes.is_elastic)
    if is_open and any(re.search(LIGHTNING, source(path)) for path in own_files(target, ())):
        notes.remark("the program imports Lightning, so it gets --framework lightning, under which that saves")
        program = Program(framework="lightning")
    return given_by(program, Supervision(warn_with=values.signals(slurm.signal.name)))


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
