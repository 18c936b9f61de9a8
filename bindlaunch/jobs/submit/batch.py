"""A batch job for one launch, or an array for a sweep's unfinished trials."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from bindlaunch import userfile
from bindlaunch.environment.placeholders import RANK_PLACEHOLDERS
from bindlaunch.errors import InputError, counted
from bindlaunch.jobs.jobfile import split_command
from bindlaunch.jobs.submit.foresight import foresee
from bindlaunch.jobs.submit.queue import SUBMISSIONS, queued_trials
from bindlaunch.jobs.submit.resources import (
    device_count,
    directives,
    known_ranks,
    node_count,
    trials_at_once,
    with_table_shape,
)
from bindlaunch.jobs.submit.script import Body, script_text
from bindlaunch.jobs.sweep.arguments import expand_home
from bindlaunch.jobs.sweep.description import Sweep
from bindlaunch.jobs.sweep.manifest import save_manifest
from bindlaunch.jobs.sweep.placing import TrialWords, no_command
from bindlaunch.jobs.sweep.runner import due_trials, lock_sweep
from bindlaunch.messages import say
from bindlaunch.options import values
from bindlaunch.options.declaration import (
    Given,
    among,
    as_words,
    given_by,
    read,
    without,
)
from bindlaunch.options.jobs import TRIAL_OPTIONS, Slurm
from bindlaunch.options.launch import LaunchOptions, Nodes, Program
from bindlaunch.options.placement import Placement
from bindlaunch.options.supervision import Supervision
from bindlaunch.planning.target import interpreter

JOBS_FOLDER = "bindlaunch-jobs"


class Batch(NamedTuple):
    directives: dict[str, str | None]
    text: str
    folder: str  # of the script and the logs


def launch_batch(slurm: Slurm, given: Given, target: Sequence[str], folder: str, save: bool) -> Batch:
    launch = with_table_shape(slurm, read(LaunchOptions, given))
    asked = directives(slurm, launch)
    foresee(slurm, launch, target, node_count(slurm, launch), known_ranks(slurm, launch))
    fixed = None if read(Nodes, given).is_elastic else values.NodeRange(1, 1)
    counted_by_slurm = given_by(Nodes(nnodes=fixed), Placement(nproc_per_node=1 if slurm.mpi else None))
    words = ["exec" if slurm.mpi else "run", *as_words(without(given, counted_by_slurm)), "--", *target]
    return _batch(asked, slurm, os.path.basename(target[0]), folder, lambda _: words, save)


def is_array(slurm: Slurm) -> bool:
    """Say whether a job file becomes a job array, whose trials the sweep's folder keeps track of."""
    return slurm.nodes in (None, 1) and not slurm.mpi


def sweep_batch(slurm: Slurm, sweep: Sweep, name: str, save: bool) -> Batch | None:
    """Return nothing if no trial is left to do."""
    if not is_array(slurm):
        return _spanning_batch(slurm, sweep, save)
    running, launch, array, due = sweep.options.running, sweep.launch, slurm.array, due_trials(sweep)
    foresee(slurm, launch, [expand_home(word) for word in sweep.command], nodes=1, ranks=known_ranks(slurm, launch))
    submissions = os.path.join(running.dir, SUBMISSIONS)
    if save and due:
        lock_sweep(running.dir, beside_others=True).release()
    busy = queued_trials(submissions)
    if waiting := sum(trial.id in busy for trial in due):
        say(f"leaving out {counted(waiting, 'trial')} that Slurm has queued or running already")
    due = [trial for trial in due if trial.id not in busy]
    devices = device_count(slurm, launch.placement)
    room = trials_at_once(array, running, launch.placement, devices) if sweep.axes else 1
    size = max(array.trials_per_job or room, -(-len(due) // array.max_array_size))
    asked = directives(slurm, launch, min(room, size) if sweep.axes else None)
    if not due:
        return None
    sweep = sweep._replace(given={**sweep.given, **_implied_options(slurm, sweep, devices)})
    parts = [due[start : start + size] for start in range(0, len(due), size)]
    asked["array"] = f"0-{len(parts) - 1}" + (f"%{array.max_running}" if array.max_running else "")

    def words(folder: str) -> list[str]:
        manifest = os.path.join(folder, "manifest.json")
        if save:
            save_manifest(manifest, sweep, parts)
        return ["sweep", f"--manifest={manifest}", "--part"]

    say(f"{counted(len(due), 'trial')} to do, in an array of {len(parts)}")
    return _batch(asked, slurm, name, submissions, words, save)


def _implied_options(slurm: Slurm, sweep: Sweep, devices: int) -> Given:
    placement, grace = sweep.launch.placement, sweep.launch.supervision.grace
    implied: list[NamedTuple] = []
    if devices and sweep.by_device and not placement.devices_per_rank:
        # Accelerators were asked for, so a node that shows none must not fall back to its CPUs.
        implied.append(Placement(devices_per_rank=1 if sweep.axes or placement.nproc_per_node else devices))
    if end := slurm.signal:  # the end is near: trials may save, count as interrupted, and are followed by no others
        signals = values.signals(end.name)
        implied.append(Supervision(signals_to_handle=signals, grace=end.lead_s if grace is None else grace))
    return given_by(*implied)


def _spanning_batch(slurm: Slurm, sweep: Sweep, save: bool) -> Batch:
    """A job file that is one run may span nodes, as an ordinary launch."""
    if sweep.axes or sweep.by_device:
        raise InputError(
            "a file with axes or device parameters runs each trial on one node", remedy="leave --nodes and --mpi out"
        )
    if not sweep.command:
        raise no_command()
    (trial,) = sweep.trials()
    target = [expand_home(word) for word in TrialWords(sweep).of(trial, sweep.command)]
    launch = among(sweep.given, TRIAL_OPTIONS)
    if any(name in word for word in target[len(sweep.command) :] for name in RANK_PLACEHOLDERS):
        launch.update(given_by(Program(expand=True)))
    folder = os.path.abspath(os.path.join(sweep.options.running.dir, trial.id))
    if save and any(folder in word for word in target):  # {trial_dir}
        with userfile.os_errors(f"cannot create {folder}"):
            os.makedirs(folder, exist_ok=True)
    return launch_batch(slurm, launch, target, JOBS_FOLDER, save)


def _batch(
    asked: dict[str, str | None], slurm: Slurm, name: str, parent: str, words: Callable[[str], list[str]], save: bool
) -> Batch:
    name = slurm.job_name or name
    folder = os.path.join(parent, f"{time.strftime('%Y%m%d-%H%M%S')}-{re.sub(r'[^A-Za-z0-9_.-]', '_', name)[:40]}")

    def made(folder: str, command: list[str]) -> Batch:
        home = os.path.abspath(folder) if save else "."
        # Slurm reads % in a log's name as a pattern, and does not create its folder.
        logs = home.replace("%", "%%")
        log = f"{logs}/slurm-{'%A_%a' if 'array' in asked else '%j'}.out"
        everything: dict[str, str | None] = {"job-name": name, "output": log, **asked}
        body = Body(os.getcwd(), home, _variables(slurm), [*_launcher(slurm), *command], "array" in asked)
        return Batch(everything, script_text(everything, slurm, body), folder)

    if "\\" in os.path.abspath(folder):
        raise InputError(
            f"Slurm cannot write a log below {os.path.abspath(parent)}, which has a backslash",
            remedy="choose another --dir",
        )
    made(folder, [])  # whatever cannot be written is refused before a folder is left behind
    if save:
        folder = userfile.new_folder(folder)
    return made(folder, words(os.path.abspath(folder)))


def _launcher(slurm: Slurm) -> Sequence[str]:
    if slurm.launcher:
        return split_command(slurm.launcher)
    return ["bindlaunch"] if slurm.container_image else [sys.executable, "-m", "bindlaunch"]


def _variables(slurm: Slurm) -> dict[str, str]:
    """Scripts run with the Python that the modules or the image bring, or else with the one that they would here."""
    if slurm.modules or slurm.container_image:
        return {"PYTHON_EXEC": os.environ.get("PYTHON_EXEC") or "python3"}
    python = interpreter(os.environ)
    return {} if python == sys.executable else {"PYTHON_EXEC": python}
