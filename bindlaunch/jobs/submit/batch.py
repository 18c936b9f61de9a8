"""A batch job for one launch, or an array for a sweep's unfinished trials."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from bindlaunch import userfile
from bindlaunch.errors import InputError, counted
from bindlaunch.jobs.jobfile import split_command
from bindlaunch.jobs.submit.queue import SUBMISSIONS, queued_trials
from bindlaunch.jobs.submit.resources import device_count, directives, trials_at_once, with_table_shape
from bindlaunch.jobs.submit.script import Body, script_text
from bindlaunch.jobs.sweep.arguments import at_home
from bindlaunch.jobs.sweep.description import Sweep
from bindlaunch.jobs.sweep.manifest import save_manifest
from bindlaunch.jobs.sweep.placing import RANK_PLACEHOLDERS, no_command, trial_words
from bindlaunch.jobs.sweep.runner import due_trials, lock_sweep
from bindlaunch.messages import say
from bindlaunch.options.jobs import TRIAL_OPTIONS
from bindlaunch.options.launch import Given, as_words, parse
from bindlaunch.planning.request import Options, placement_from, supervision_from
from bindlaunch.planning.target import command_from, interpreter

JOBS_FOLDER = "bindlaunch-jobs"
USUAL_MAX_ARRAY_SIZE = 1000


class Batch(NamedTuple):
    directives: dict[str, str | None]
    text: str
    folder: str  # of the script and the logs


def launch_batch(slurm: Options, given: Given, target: Sequence[str], folder: str | None, save: bool) -> Batch:
    launch = parse(given)
    _check(slurm, launch, target)
    asked = directives(slurm, with_table_shape(slurm, launch))
    counted_by_slurm = ("nnodes", "nproc_per_node") if "mpi" in slurm else ("nnodes",)
    options = as_words({name: typed for name, typed in given.items() if name not in counted_by_slurm})
    words = ["exec" if "mpi" in slurm else "run", *options, "--", *target]
    return _batch(asked, slurm, os.path.basename(target[0]), folder or JOBS_FOLDER, lambda _: words, save)


def is_array(slurm: Options) -> bool:
    """Say whether a job file becomes a job array, whose trials the sweep's folder keeps track of."""
    return slurm.get("nodes", 1) == 1 and "mpi" not in slurm


def sweep_batch(slurm: Options, sweep: Sweep, name: str, save: bool) -> Batch | None:
    """Return nothing if no trial is left to do."""
    if not is_array(slurm):
        return _spanning_batch(slurm, sweep, save)
    options, due = sweep.options, due_trials(sweep)
    _check(slurm, options, [at_home(word) for word in sweep.command])
    submissions = os.path.join(options["dir"], SUBMISSIONS)
    if save and due:
        lock_sweep(options["dir"], beside_others=True).release()
    busy = queued_trials(submissions)
    if waiting := sum(trial.id in busy for trial in due):
        say(f"leaving out {counted(waiting, 'trial')} that Slurm has queued or running already")
    due = [trial for trial in due if trial.id not in busy]
    devices = device_count(slurm, options)
    room = trials_at_once(slurm, options, devices) if sweep.axes else 1
    size = max(slurm.get("trials_per_job", room), -(-len(due) // slurm.get("max_array_size", USUAL_MAX_ARRAY_SIZE)))
    asked = directives(slurm, options, min(room, size) if sweep.axes else None)
    if not due:
        return None
    sweep = sweep._replace(given={**sweep.given, **_implied_options(slurm, sweep, devices)})
    parts = [due[start : start + size] for start in range(0, len(due), size)]
    asked["array"] = f"0-{len(parts) - 1}" + (f"%{slurm['max_running']}" if "max_running" in slurm else "")

    def words(folder: str) -> list[str]:
        manifest = os.path.join(folder, "manifest.json")
        if save:
            save_manifest(manifest, sweep, parts)
        return ["sweep", f"--manifest={manifest}", "--part"]

    say(f"{counted(len(due), 'trial')} to do, in an array of {len(parts)}")
    return _batch(asked, slurm, name, submissions, words, save)


def _implied_options(slurm: Options, sweep: Sweep, devices: int) -> Given:
    implied, options = {}, sweep.options
    if devices and sweep.by_device and "devices_per_rank" not in options:
        # Accelerators were asked for, so a node that shows none must not fall back to its CPUs.
        implied["devices_per_rank"] = str(1 if sweep.axes or "nproc_per_node" in options else devices)
    if "signal" in slurm:  # the end is near: trials may save, count as interrupted, and are followed by no others
        name, _, lead_s = slurm["signal"].partition("@")
        implied.update(signals_to_handle=name, grace=str(options.get("grace", lead_s)))
    return implied


def _spanning_batch(slurm: Options, sweep: Sweep, save: bool) -> Batch:
    """A job file that is one run may span nodes, as an ordinary launch."""
    if sweep.axes or sweep.by_device:
        raise InputError(
            "a file with axes or device parameters runs each trial on one node", remedy="leave --nodes and --mpi out"
        )
    if not sweep.command:
        raise no_command()
    (trial,), options = sweep.trials(), sweep.options
    target = [at_home(word) for word in trial_words(sweep, options, sweep.command, trial, None, 1)]
    launch = {name: typed for name, typed in sweep.given.items() if name in TRIAL_OPTIONS}
    if any(name in word for word in target[len(sweep.command) :] for name in RANK_PLACEHOLDERS):
        launch["expand"] = True
    folder = os.path.abspath(os.path.join(options["dir"], trial.id))
    if save and any(folder in word for word in target):  # {trial_dir}
        with userfile.os_errors(f"cannot create {folder}"):
            os.makedirs(folder, exist_ok=True)
    return launch_batch(slurm, launch, target, None, save)


def _check(slurm: Options, launch: Options, target: Sequence[str]) -> None:
    """Refuse now what would otherwise fail after hours in the queue. Modules and images bring programs of their own."""
    placement_from(launch)
    supervision_from(launch, os.environ)
    is_here = "container_image" not in slurm and ("modules" not in slurm or target[0].endswith(".py"))
    command_from(target, launch, os.environ, must_exist=is_here)


def _batch(
    asked: dict[str, str | None], slurm: Options, name: str, parent: str, words: Callable[[str], list[str]], save: bool
) -> Batch:
    name = slurm.get("job_name", name)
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


def _launcher(slurm: Options) -> Sequence[str]:
    if "launcher" in slurm:
        return split_command(slurm["launcher"])
    return ["bindlaunch"] if "container_image" in slurm else [sys.executable, "-m", "bindlaunch"]


def _variables(slurm: Options) -> dict[str, str]:
    """Scripts run with the Python that the modules or the image bring, or else with the one that they would here."""
    if slurm.keys() & {"modules", "container_image"}:
        return {"PYTHON_EXEC": os.environ.get("PYTHON_EXEC") or "python3"}
    python = interpreter(os.environ)
    return {} if python == sys.executable else {"PYTHON_EXEC": python}
