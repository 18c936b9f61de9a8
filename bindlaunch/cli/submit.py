"""`submit`."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence

from bindlaunch.cli.command import Command, require_target
from bindlaunch.cli.sweep import read_file
from bindlaunch.errors import InputError
from bindlaunch.jobs.submit import sbatch
from bindlaunch.jobs.submit.batch import Batch, is_array, launch_batch, sweep_batch
from bindlaunch.jobs.submit.queue import wait_for_sweep
from bindlaunch.jobs.submit.site import layered, site_defaults
from bindlaunch.jobs.sweep.description import describe
from bindlaunch.jobs.sweep.runner import SOME_FAILED
from bindlaunch.messages import say
from bindlaunch.options.jobs import ARRAY, SLURM, SLURM_OPTIONS, SWEEP_OPTIONS, TRIAL_OPTIONS
from bindlaunch.options.launch import OPTIONS, Given, Option, flag_of, parse

MODES = (
    Option("print", help="only show the script"),
    Option("wait", help="wait for the job, and return its status"),
    Option("dir", "DIR", help="where scripts and logs go (bindlaunch-jobs), or the sweep"),
)


def submit(given: Given, words: Sequence[str]) -> int:
    """Write an sbatch script, save it, submit it and print the job's id. The options of
    `bindlaunch run` keep their meaning. A job file (FILE.yaml) becomes a job array over
    its unfinished trials, and takes the options of `bindlaunch sweep`."""
    require_target(words)
    if str(given.get("mem"))[:1].isdigit():
        raise InputError("--mem is the memory policy", remedy="ask Slurm for an amount with --memory")
    site = site_defaults(os.environ)
    if words[0].endswith((".yaml", ".yml")):
        return _submit_file(site, given, words)
    slurm = parse(layered(site, _among(given, SLURM_OPTIONS)), SLURM_OPTIONS)
    launch = _among(_rest(given, {**OPTIONS, "dir": MODES[2]}, "a single launch"), OPTIONS)
    folder = str(given["dir"]) if "dir" in given else None
    return _hand_over(launch_batch(slurm, launch, words, folder, save="print" not in given), given)


def _submit_file(site: Given, given: Given, words: Sequence[str]) -> int:
    file = read_file(words[0])
    later, target = submit_command.split(words[1:], "submit")
    given = layered(given, later)
    slurm = parse(layered(site, file.slurm, _among(given, SLURM_OPTIONS)), SLURM_OPTIONS)
    sweep = describe(file, _rest(given, {**SWEEP_OPTIONS, **TRIAL_OPTIONS}, "a sweep"), target)
    batch = sweep_batch(slurm, sweep, os.path.basename(file.path), save="print" not in given)
    if batch is None:
        say("no trial is left to submit; --retry-failed runs failed ones again")
    status = _hand_over(batch, given) if batch else 0
    if "wait" in given and "print" not in given and is_array(slurm) and not wait_for_sweep(sweep):
        return status or SOME_FAILED
    return status


def _hand_over(batch: Batch, given: Given) -> int:
    if "print" in given:
        sys.stdout.write(batch.text)
        return 0
    return sbatch.submit(batch, "wait" in given)


def _among(given: Given, options: Mapping[str, Option]) -> Given:
    return {name: typed for name, typed in given.items() if name in options}


def _rest(given: Given, options: Mapping[str, Option], what: str) -> Given:
    if others := given.keys() - {*options, *SLURM_OPTIONS, "print", "wait"}:
        raise InputError(f"{flag_of(min(others))} does not apply to {what}", remedy="leave it out")
    return _among(given, options)


submit_command = Command(
    submit,
    "[OPTIONS] TARGET [ARGS...]\n       bindlaunch submit [OPTIONS] FILE.yaml [-- TARGET [ARGS...]]",
    {"What to do": MODES, "Slurm": SLURM, "Job arrays": ARRAY},
    "bindlaunch submit --nodes 2 --gpus 8 --cores 64 --time 48h --nproc_per_node 8 train.py\n"
    "bindlaunch submit --gres dcu:4 --nproc_per_node auto --modules pytorch --print train.py\n"
    "bindlaunch submit --gpus 1 --time 2h --max-running 10 grid.yaml",
    also={**OPTIONS, **SWEEP_OPTIONS},
)
