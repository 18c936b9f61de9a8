"""`submit`."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated, NamedTuple, Optional

from bindlaunch.cli.command import Command, require_target
from bindlaunch.cli.words import split
from bindlaunch.errors import InputError
from bindlaunch.jobs.submit.batch import Batch, submit_batch
from bindlaunch.jobs.submit.launch import JOBS_FOLDER, launch_batch
from bindlaunch.jobs.submit.queue import wait_for_sweep
from bindlaunch.jobs.submit.rounds import with_warning
from bindlaunch.jobs.submit.site import layered, site_defaults
from bindlaunch.jobs.submit.step import Step
from bindlaunch.jobs.submit.sweep import array_batch, is_array, single_batch
from bindlaunch.jobs.sweep.history import require_booleans
from bindlaunch.jobs.sweep.runner import SOME_FAILED
from bindlaunch.jobs.sweep.sources import open_sweep
from bindlaunch.masking import MASKED_SCRIPT
from bindlaunch.messages import say
from bindlaunch.notes import Notes
from bindlaunch.options.declaration import Given, Option, Options, among, flag_of, options_of, read, without
from bindlaunch.options.jobs import SLURM_OPTIONS, SWEEP_OPTIONS, TRIAL_OPTIONS, Array, Slurm, Source, SweepOptions
from bindlaunch.options.launch import LaunchOptions
from bindlaunch.options.supervision import Supervision
from bindlaunch.slurm import client

JOB_OPTIONS = without(SLURM_OPTIONS, options_of(Array))


class Mode(NamedTuple):
    print: Annotated[bool, Option(help="only show the script")] = False
    show_secrets: Annotated[bool, Option(help="with --print, mask nothing")] = False
    wait: Annotated[bool, Option(help="wait for the job, and return its status")] = False

    def list_nodes(self) -> list[dict[str, str]]:
        return client.nodes() if not self.print or client.is_configured() else []


class Place(NamedTuple):
    dir: Annotated[str, Option("DIR", "where scripts and logs go (bindlaunch-jobs), or the sweep")] = JOBS_FOLDER


class InJob(NamedTuple):
    """With these, the script has us run its step."""

    in_job: Annotated[Optional[str], Option("DIR")] = None
    warned: Annotated[bool, Option()] = False


def submit(given: Given, words: Sequence[str]) -> int:
    """Write an sbatch script, save it, submit it and print the job's id. The options of
    `bindlaunch run` keep their meaning. A job file (FILE.yaml) becomes a job array over
    its unfinished trials, and takes the options of `bindlaunch sweep`."""
    if (inner := read(InJob, given)).in_job:
        require_target(words)
        return Step(read(Slurm, given), read(Supervision, given), inner.warned).run(words, inner.in_job)
    site, source = site_defaults(os.environ), read(Source, given)
    if source.param_file or source.multirun:
        return _submit_sweep(site, given, words)
    require_target(words)
    if words[0].endswith((".yaml", ".yml")):
        later, target = split(submit_command, words[1:], "submit")
        return _submit_sweep(site, layered(given, later), [words[0], *target])
    mode, notes = read(Mode, given), Notes()
    slurm = with_warning(read(Slurm, layered(site, given)))
    _refuse_others(given, {**options_of(LaunchOptions, Place), **JOB_OPTIONS}, "a single launch")
    launch = among(given, options_of(LaunchOptions))
    return _print_or_submit(
        launch_batch(slurm, launch, words, read(Place, given).dir, mode.list_nodes, notes), mode, notes
    )


def _submit_sweep(site: Given, given: Given, words: Sequence[str]) -> int:
    mode, source, notes = read(Mode, given), read(Source, given), Notes()
    own = {**SWEEP_OPTIONS, **TRIAL_OPTIONS}
    _refuse_others(given, {**own, **SLURM_OPTIONS, **options_of(Source)}, "a sweep")
    job_name = read(Slurm, given).job_name if source.param_file else None
    file, sweep, _ = open_sweep(source, among(given, own), words, job_name)
    slurm = with_warning(read(Slurm, layered(site, file.slurm, given)))
    if not mode.print:
        require_booleans(sweep)
    if not is_array(slurm, sweep):
        return _print_or_submit(single_batch(slurm, sweep, mode.list_nodes, notes), mode, notes)
    status = 0
    if batch := array_batch(slurm, sweep, os.path.basename(file.path), mode.list_nodes, notes):
        status = _print_or_submit(batch, mode, notes)
    else:
        _say(notes)
        say("no trial is left to submit; --retry-failed runs failed ones again, and --rerun all")
    if mode.wait and not mode.print and not wait_for_sweep(sweep):
        return status or SOME_FAILED
    return status


def _print_or_submit(batch: Batch, mode: Mode, notes: Notes) -> int:
    if mode.print:
        if not mode.show_secrets and (masked := batch.masked(".")):
            batch = masked
            notes.warn(MASKED_SCRIPT)
        sys.stdout.write(batch.script("."))
        _say(notes)
        return 0
    folder = batch.new_folder()
    _say(notes)
    return submit_batch(batch, folder, mode.wait)


def _say(notes: Notes) -> None:
    for note in notes:
        say(note)


def _refuse_others(given: Given, options: Options, what: str) -> None:
    if others := without(given, {**options, **options_of(Mode)}):
        raise InputError(f"{flag_of(min(others))} does not apply to {what}", remedy="leave it out")


submit_command = Command(
    submit,
    "[OPTIONS] TARGET [ARGS...]\n       bindlaunch submit [OPTIONS] FILE.yaml [-- TARGET [ARGS...]]",
    {
        "What to do": options_of(Mode, Place),
        "Slurm": JOB_OPTIONS,
        "Job files and arrays": options_of(Source, Array),
    },
    "bindlaunch submit --nodes 2 --gpus 8 --cores 64 --time 48h --nproc_per_node 8 train.py\n"
    "bindlaunch submit --gres dcu:4 --nproc_per_node auto --modules pytorch --print train.py\n"
    "bindlaunch submit --gpus 1 --time 2h --max-running 10 grid.yaml",
    also=options_of(LaunchOptions, SweepOptions, InJob),
)
