"""`sweep`."""

import os
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple, Optional

from bindlaunch.cli.command import Command
from bindlaunch.errors import InputError, counted
from bindlaunch.jobs.jobfile import JobFile, read_job_file, split_command
from bindlaunch.jobs.sweep.arguments import shell_line
from bindlaunch.jobs.sweep.description import Sweep, Trial, describe
from bindlaunch.jobs.sweep.manifest import failures_so_far, load_part
from bindlaunch.jobs.sweep.placing import Placer, command_lines, plan_sweep
from bindlaunch.jobs.sweep.results import results
from bindlaunch.jobs.sweep.runner import due_trials, run_sweep
from bindlaunch.jobs.sweep.store import stored_trials
from bindlaunch.messages import say
from bindlaunch.options import values
from bindlaunch.options.declaration import (
    FORMAT,
    Given,
    Option,
    options_of,
    read,
    without,
)
from bindlaunch.options.jobs import MAX_TRIALS, TRIAL_OPTIONS, Grid, Results, ResultsFormat, Running, SweepOptions
from bindlaunch.planning.host import described_topology
from bindlaunch.report.plan import plan_notes, plan_table

GENERATOR_COMMAND, GENERATOR_JOB_NAME = "deepspeed run_pretraining.py", "bert_large_experiment"


class Mode(NamedTuple):
    print: Annotated[bool, Option(help="print one command a line, and run nothing")] = False
    dry_run: Annotated[bool, Option(help="show the slots and the trials that are due")] = False
    results: Annotated[bool, Option(help="show the results, and run nothing; FILE is optional")] = False
    format: Annotated[ResultsFormat, FORMAT] = "table"


class Generator(NamedTuple):
    param_file: Annotated[Optional[str], Option("FILE", "only print, adding --current_run_id and --job_name")] = None
    init_cmd: Annotated[Optional[str], Option("TEXT", "the command, as one text")] = None
    job_name: Annotated[Optional[str], Option("NAME", "pass --job_name NAME to each trial")] = None


class ArrayElement(NamedTuple):
    manifest: Annotated[Optional[str], Option("FILE")] = None
    part: Annotated[int, Option("N", parse=values.integer(0, MAX_TRIALS))] = 0


def sweep(given: Given, words: Sequence[str]) -> int:
    """Run a program over the grid in FILE, each trial bound in a slot of its own.
    The same command resumes, also after the grid is edited. The placement options of
    `bindlaunch run`, and --timeout, --hang-timeout and --grace, apply to each trial."""
    mode, generator, element = read(Mode, given), read(Generator, given), read(ArrayElement, given)
    given = without(given, options_of(Mode, Generator, ArrayElement))
    if element.manifest:
        part = load_part(element.manifest, element.part)
        return run_sweep(part, beside_others=True, earlier_failures=failures_so_far(element.manifest))
    options = read(SweepOptions, given)
    if mode.results and not words and options.running.dir:
        sys.stdout.write(results(stored_trials(options.running.dir), options, mode.format))
        return 0
    if not (generator.param_file or words):
        raise InputError("there is no grid", remedy="write `bindlaunch sweep FILE [OPTIONS] [-- TARGET...]`")
    path, *target = (generator.param_file, *words) if generator.param_file else words
    if target and generator.init_cmd:
        raise InputError("--init_cmd and TARGET both name the command", remedy="give one")
    file = read_file(path)
    if generator.param_file:
        start = generator.init_cmd or (None if target or file.command else GENERATOR_COMMAND)
        return _print(_as_generator(file, given, [start] if start else target, generator.job_name), start)
    if generator.job_name:
        file = _named(file, generator.job_name)
    described = describe(file, given, split_command(generator.init_cmd) if generator.init_cmd else target)
    if mode.print:
        return _print(described, None)
    if mode.dry_run:
        return _dry_run(described)
    status = 0 if mode.results else run_sweep(described)
    sys.stdout.write(results(_with_results(described), described.options, mode.format))
    return status


def _with_results(described: Sweep) -> Iterable[Trial]:
    """Without the command, which is part of a trial's id, the stored trials are told by their parameters."""
    folder, trials = described.options.running.dir, list(described.trials())
    if any(os.path.isdir(os.path.join(folder, trial.id)) for trial in trials):
        return trials
    stored = list(stored_trials(folder))
    if described.command:
        say(f"none of these trials has run in {folder}; `--results --dir {folder}` shows the {len(stored)} that have")
        return trials
    places = {frozenset(trial.parameters.items()): place for place, trial in enumerate(trials)}
    placed = ((places.get(frozenset(trial.parameters.items())), trial) for trial in stored)
    return [trial for _, trial in sorted(pair for pair in placed if pair[0] is not None)]


def read_file(path: str) -> JobFile:
    file = read_job_file(path)
    for warning in file.warnings:
        say(warning)
    return file


def _named(file: JobFile, name: str) -> JobFile:
    if "job_name" in file.axes:
        raise InputError(f"{file.path} sweeps job_name, which --job_name would cancel", remedy="leave it out")
    return file._replace(defaults={**file.defaults, "job_name": name})


def _as_generator(file: JobFile, given: Given, target: Sequence[str], job_name: Optional[str]) -> Sweep:
    """Add what academic-budget-bert's generator adds: a run id after the axes, and a job name."""
    if job_name or "job_name" not in {**file.axes, **file.defaults}:
        file = _named(file, job_name or GENERATOR_JOB_NAME)
    plain = describe(file, given, target)

    def with_run_id(trial: Trial) -> Trial:
        point = {name: trial.parameters[name] for name in plain.axes}
        return trial._replace(parameters={**point, "current_run_id": trial.id, **trial.parameters})

    return plain._replace(trials=lambda: map(with_run_id, plain.trials()))


def _print(described: Sweep, shell_start: Optional[str]) -> int:
    for number, line in enumerate(command_lines(described, shell_start)):
        print(line, flush=not number)
    return 0


def _dry_run(described: Sweep) -> int:
    due = due_trials(described)
    topology = described_topology(described.launch.machine)
    placer = Placer(described, plan_sweep(described._replace(count=len(due)), topology))
    print(f"{counted(len(due), 'trial')} to run, {len(placer.slots)} at a time, with these ranks:")
    sys.stdout.write(plan_table(placer.whole) + plan_notes(placer.whole))
    for number, trial in enumerate(due):
        print(trial.id, shell_line(placer.plan(trial, placer.slots[number % len(placer.slots)]).ranks[0].argv))
    return 0


sweep_command = Command(
    sweep,
    "FILE [OPTIONS] [-- TARGET [ARGS...]]",
    {
        "What to do": options_of(Mode),
        "Grid": options_of(Grid),
        "Running": options_of(Running),
        "Results": options_of(Results),
        "As the grid generator": options_of(Generator),
    },
    "bindlaunch sweep grid.yaml --print -- python train.py\n"
    "bindlaunch sweep grid.yaml --nproc-per-node 2 --timeout 2h -- train.py\n"
    "bindlaunch sweep grid.yaml --results --metric 'loss=loss (\\S+)' --sort loss",
    also={**TRIAL_OPTIONS, **options_of(ArrayElement)},
    runs_target=False,
)
