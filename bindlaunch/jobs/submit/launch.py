"""The batch job of one launch."""

from __future__ import annotations

import os
from collections.abc import Sequence

from bindlaunch.jobs.submit.batch import Batch
from bindlaunch.jobs.submit.foresight import foresee
from bindlaunch.jobs.submit.nodes import ListNodes, cores_beside
from bindlaunch.jobs.submit.programs import launcher, launcher_outside_image
from bindlaunch.jobs.submit.resources import directives, with_table_shape
from bindlaunch.jobs.submit.rounds import saving_s
from bindlaunch.jobs.submit.script import Commands
from bindlaunch.notes import Notes
from bindlaunch.options.declaration import Given, as_words, given_by, read, without
from bindlaunch.options.jobs import Slurm
from bindlaunch.options.launch import LaunchOptions, Nodes
from bindlaunch.options.placement import Placement
from bindlaunch.options.supervision import Output, Supervision
from bindlaunch.options.values import NodeRange

JOBS_FOLDER = "bindlaunch-jobs"
STOPPING_SIGNALS = ("TERM", "INT")


def launch_batch(
    slurm: Slurm, given: Given, target: Sequence[str], parent: str, list_nodes: ListNodes, notes: Notes
) -> Batch:
    launch = with_table_shape(slurm, read(LaunchOptions, given))
    asked = directives(slurm, launch, cores_beside(slurm, launch.placement, list_nodes, notes))
    foresee(slurm, launch, target)
    srun_kills_others = asked["nodes"] != "1" and not (slurm.mpi or launch.nodes.is_elastic)
    if slurm.signal and slurm.signal.name in STOPPING_SIGNALS and srun_kills_others:
        notes.warn(
            f"once {slurm.signal.name} has stopped one node, srun gives the others only the site's KillWait to save",
            remedy="let the ranks wait for each other before they leave, or warn them with USR1",
        )

    def commands(folder: str) -> Commands:
        if not slurm.avoid_blamed:
            return Commands([*launch_words(slurm, given), "--", *target])
        logs = launch.supervision.output.log_dir or os.path.join(folder, "logs")  # the verdict needs each node's record
        return Commands(
            [*launch_words(slurm, {**given, **given_by(Output(log_dir=logs))}), "--", *target],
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
