"""`submit`."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated, NamedTuple, Optional

from bindlaunch.cli.command import Command, require_target
from bindlaunch.cli.words import split
from bindlaunch.errors import InputError
from bindlaunch.jobs.submit import sbatch
from bindlaunch.jobs.submit.batch import JOBS_FOLDER, Batch, is_array, launch_batch, sweep_batch
from bindlaunch.jobs.submit.blame import blamed_node
from bindlaunch.jobs.submit.queue import wait_for_sweep
from bindlaunch.jobs.submit.rounds import with_warning
from bindlaunch.jobs.submit.site import layered, site_defaults
from bindlaunch.jobs.sweep.runner import SOME_FAILED
from bindlaunch.jobs.sweep.sources import open_sweep
from bindlaunch.messages import say
from bindlaunch.options import values
from bindlaunch.options.declaration import (
    Given,
    Option,
    Options,
    among,
    flag_of,
    options_of,
    read,
    without,
)
from bindlaunch.options.jobs import SLURM_OPTIONS, SWEEP_OPTIONS, TRIAL_OPTIONS, Array, Slurm, Source, SweepOptions
from bindlaunch.options.launch import LaunchOptions


class Mode(NamedTuple):
    print: Annotated[bool, Option(help="only show the script")] = False
    wait: Annotated[bool, Option(help="wait for the job, and return its status")] = False


class Place(NamedTuple):
    dir: Annotated[str, Option("DIR", "where scripts and logs go (bindlaunch-jobs), or the sweep")] = JOBS_FOLDER


class Blame(NamedTuple):
    """What the script of --avoid-blamed asks."""

    blamed_in: Annotated[Optional[str], Option("DIR")] = None
    since: Annotated[int, Option("TIME", parse=values.integer(0, 2**62))] = 0


def submit(given: Given, words: Sequence[str]) -> int:
    """Write an sbatch script, save it, submit it and print the job's id. The options of
    `bindlaunch run` keep their meaning. A job file (FILE.yaml) becomes a job array over
    its unfinished trials, and takes the options of `bindlaunch sweep`."""
    if (blame := read(Blame, given)).blamed_in:
        print(blamed_node(blame.blamed_in, blame.since) or "")
        return 0
    site, source = site_defaults(os.environ), read(Source, given)
    if source.param_file or source.multirun:
        return _submit_sweep(site, given, words)
    require_target(words)
    if words[0].endswith((".yaml", ".yml")):
        later, target = split(submit_command, words[1:], "submit")
        return _submit_sweep(site, layered(given, later), [words[0], *target])
    mode, slurm = read(Mode, given), with_warning(read(Slurm, layered(site, given)))
    launch = _only(without(given, options_of(Place)), options_of(LaunchOptions), "a single launch")
    return _hand_over(launch_batch(slurm, launch, words, read(Place, given).dir, save=not mode.print), mode)


def _submit_sweep(site: Given, given: Given, words: Sequence[str]) -> int:
    mode, source = read(Mode, given), read(Source, given)
    own = _only(without(given, options_of(Source)), {**SWEEP_OPTIONS, **TRIAL_OPTIONS}, "a sweep")
    file, sweep, _ = open_sweep(source, own, words, read(Slurm, given).job_name if source.param_file else None)
    slurm = with_warning(read(Slurm, layered(site, file.slurm, given)))
    batch = sweep_batch(slurm, sweep, os.path.basename(file.path), save=not mode.print)
    if batch is None:
        say("no trial is left to submit; --retry-failed runs failed ones again, and --rerun all")
    status = _hand_over(batch, mode) if batch else 0
    if mode.wait and not mode.print and is_array(slurm, sweep) and not wait_for_sweep(sweep):
        return status or SOME_FAILED
    return status


def _hand_over(batch: Batch, mode: Mode) -> int:
    if mode.print:
        sys.stdout.write(batch.text)
        return 0
    return sbatch.submit(batch, mode.wait)


def _only(given: Given, options: Options, what: str) -> Given:
    """Return these options, where nothing else is given but Slurm's and the command's own."""
    if others := without(given, {**options, **SLURM_OPTIONS, **options_of(Mode)}):
        raise InputError(f"{flag_of(min(others))} does not apply to {what}", remedy="leave it out")
    return among(given, options)


submit_command = Command(
    submit,
    "[OPTIONS] TARGET [ARGS...]\n       bindlaunch submit [OPTIONS] FILE.yaml [-- TARGET [ARGS...]]",
    {
        "What to do": options_of(Mode, Place),
        "Slurm": without(SLURM_OPTIONS, options_of(Array)),
        "Job files and arrays": options_of(Source, Array),
    },
    "bindlaunch submit --nodes 2 --gpus 8 --cores 64 --time 48h --nproc_per_node 8 train.py\n"
    "bindlaunch submit --gres dcu:4 --nproc_per_node auto --modules pytorch --print train.py\n"
    "bindlaunch submit --gpus 1 --time 2h --max-running 10 grid.yaml",
    also=options_of(LaunchOptions, SweepOptions, Blame),
)
