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
from bindlaunch.jobs.submit.resources import device_count, directives
from bindlaunch.jobs.submit.script import Body, script_text
from bindlaunch.jobs.sweep.arguments import NO_DEVICE, at_home
from bindlaunch.jobs.sweep.description import Sweep
from bindlaunch.jobs.sweep.manifest import save_manifest
from bindlaunch.jobs.sweep.runner import due_trials
from bindlaunch.jobs.sweep.store import RUNNING, TrialFolder
from bindlaunch.messages import say
from bindlaunch.prepare.options import Given, as_words, parse
from bindlaunch.prepare.request import Options, placement_from, supervision_from
from bindlaunch.prepare.target import command_from, interpreter

JOBS_FOLDER = "bindlaunch-jobs"
USUAL_MAX_ARRAY_SIZE = 1000


class Batch(NamedTuple):
    directives: dict[str, str | None]
    text: str
    folder: str  # of the script and the logs


def launch_batch(slurm: Options, given: Given, target: Sequence[str], folder: str | None, save: bool) -> Batch:
    launch = parse(given)
    _check(slurm, launch, target)
    asked = directives(slurm, launch, packs_trials=False)
    words = ["run", *as_words({name: typed for name, typed in given.items() if name != "nnodes"}), "--", *target]
    return _batch(asked, slurm, os.path.basename(target[0]), folder or JOBS_FOLDER, lambda _: words, save)


def sweep_batch(slurm: Options, sweep: Sweep, name: str, save: bool) -> Batch | None:
    """Return nothing if no trial is left to do."""
    options = sweep.options
    due = [
        trial
        for trial in due_trials(sweep)
        if TrialFolder(options["dir"], trial.id).observed_status()["state"] != RUNNING
    ]
    _check(slurm, options, [at_home(word) for word in sweep.command])
    if slurm.get("nodes", 1) > 1:
        raise InputError("each trial runs on one node, and the array spreads over the cluster; leave --nodes out")
    asked = directives(slurm, options, packs_trials=bool(sweep.axes))
    if not due:
        return None
    devices = device_count(slurm, options)
    per_trial = options.get("nproc_per_node", 1) if sweep.axes else devices
    if devices and NO_DEVICE in sweep.by_device and "devices_per_rank" not in options:
        # Accelerators were asked for, so a node that shows none must not fall back to its CPUs.
        each = 1 if sweep.axes or "nproc_per_node" in options else devices
        sweep = sweep._replace(given={**sweep.given, "devices_per_rank": str(each)})
    side_by_side = (
        devices // (per_trial * options.get("devices_per_rank", 1)) if devices and isinstance(per_trial, int) else 1
    )
    size = slurm.get("trials_per_job", max(1, side_by_side) * options.get("trials_per_device", 1))
    size = max(size, -(-len(due) // slurm.get("max_array_size", USUAL_MAX_ARRAY_SIZE)))
    parts = [due[start : start + size] for start in range(0, len(due), size)]
    asked["array"] = f"0-{len(parts) - 1}" + (f"%{slurm['max_running']}" if "max_running" in slurm else "")

    def words(folder: str) -> list[str]:
        manifest = os.path.join(folder, "manifest.json")
        if save:
            save_manifest(manifest, sweep, parts)
        return ["sweep", f"--manifest={manifest}", "--part"]

    say(f"{counted(len(due), 'trial')} to do, in an array of {len(parts)}")
    return _batch(asked, slurm, name, os.path.join(options["dir"], "submissions"), words, save)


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
            f"Slurm cannot write a log below {os.path.abspath(parent)}, which has a backslash; choose another --dir"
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
