"""`sweep`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence

from bindlaunch.cli.command import Command, without
from bindlaunch.errors import InputError, counted
from bindlaunch.jobs.jobfile import JobFile, read_job_file, split_command
from bindlaunch.jobs.sweep.arguments import shell_line
from bindlaunch.jobs.sweep.description import Sweep, Trial, describe
from bindlaunch.jobs.sweep.manifest import failures_so_far, load_part
from bindlaunch.jobs.sweep.placing import Placer, command_lines
from bindlaunch.jobs.sweep.results import results
from bindlaunch.jobs.sweep.runner import due_trials, run_sweep
from bindlaunch.jobs.sweep.store import stored_trials
from bindlaunch.messages import say
from bindlaunch.options import values
from bindlaunch.options.jobs import GRID, MAX_TRIALS, RESULTS, RUNNING, SWEEP_OPTIONS, TRIAL_OPTIONS
from bindlaunch.options.launch import Given, Option, format_option, parse, parse_own
from bindlaunch.report.plan import plan_notes, plan_table

MODES = (
    Option("print", help="print one command a line, and run nothing"),
    Option("dry_run", help="show the slots and the trials that are due"),
    Option("results", help="show the results, and run nothing; FILE is optional"),
    format_option("table", "csv", "json"),
)
GENERATOR = (
    Option("param_file", "FILE", help="only print, adding --current_run_id and --job_name"),
    Option("init_cmd", "TEXT", help="the command, as one text"),
    Option("job_name", "NAME", help="pass --job_name NAME to each trial"),
)
ARRAY_ELEMENT = (Option("manifest", "FILE"), Option("part", "N", values.integer(0, MAX_TRIALS)))
GENERATOR_COMMAND, GENERATOR_JOB_NAME = "deepspeed run_pretraining.py", "bert_large_experiment"


def sweep(given: Given, words: Sequence[str]) -> int:
    """Run a program over the grid in FILE, each trial bound in a slot of its own.
    The same command resumes, also after the grid is edited. The placement options of
    `bindlaunch run`, and --timeout, --hang-timeout and --grace, apply to each trial."""
    own = (*MODES, *GENERATOR, *ARRAY_ELEMENT)
    options, given = parse_own(given, own), without(given, own)
    style = options.get("format", "table")
    if "manifest" in options:
        part = load_part(options["manifest"], options.get("part", 0))
        return run_sweep(part, beside_others=True, earlier_failures=failures_so_far(options["manifest"]))
    if "results" in options and not words and "dir" in given:
        sys.stdout.write(
            results(stored_trials(str(given["dir"])), parse(given, {**SWEEP_OPTIONS, **TRIAL_OPTIONS}), style)
        )
        return 0
    if "param_file" not in options and not words:
        raise InputError("there is no grid", remedy="write `bindlaunch sweep FILE [OPTIONS] [-- TARGET...]`")
    path, *target = (options["param_file"], *words) if "param_file" in options else words
    if target and "init_cmd" in options:
        raise InputError("--init_cmd and TARGET both name the command", remedy="give one")
    file = read_file(path)
    if "param_file" in options:
        start = options.get("init_cmd", None if target or file.command else GENERATOR_COMMAND)
        return _print(_as_generator(file, given, [start] if start else target, options.get("job_name")), start)
    if "job_name" in options:
        file = _named(file, options["job_name"])
    described = describe(file, given, split_command(options["init_cmd"]) if "init_cmd" in options else target)
    if "print" in options:
        return _print(described, None)
    if "dry_run" in options:
        return _dry_run(described)
    status = 0 if "results" in options else run_sweep(described)
    sys.stdout.write(results(_with_results(described), described.options, style))
    return status


def _with_results(described: Sweep) -> Iterable[Trial]:
    """Without the command, which is part of a trial's id, the stored trials are told by their parameters."""
    folder, trials = described.options["dir"], list(described.trials())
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


def _as_generator(file: JobFile, given: Given, target: Sequence[str], job_name: str | None) -> Sweep:
    """Add what academic-budget-bert's generator adds: a run id after the axes, and a job name."""
    if job_name or "job_name" not in {**file.axes, **file.defaults}:
        file = _named(file, job_name or GENERATOR_JOB_NAME)
    plain = describe(file, given, target)

    def with_run_id(trial: Trial) -> Trial:
        point = {name: trial.parameters[name] for name in plain.axes}
        return trial._replace(parameters={**point, "current_run_id": trial.id, **trial.parameters})

    return plain._replace(trials=lambda: map(with_run_id, plain.trials()))


def _print(described: Sweep, shell_start: str | None) -> int:
    for number, line in enumerate(command_lines(described, shell_start)):
        print(line, flush=not number)
    return 0


def _dry_run(described: Sweep) -> int:
    due = due_trials(described)
    placer = Placer(described._replace(count=len(due)), to_launch=False)
    print(f"{counted(len(due), 'trial')} to run, {len(placer.slots)} at a time, with these ranks:")
    sys.stdout.write(plan_table(placer.whole) + plan_notes(placer.whole))
    for number, trial in enumerate(due):
        print(trial.id, shell_line(placer.plan(trial, placer.slots[number % len(placer.slots)]).ranks[0].argv))
    return 0


sweep_command = Command(
    sweep,
    "FILE [OPTIONS] [-- TARGET [ARGS...]]",
    {"What to do": MODES, "Grid": GRID, "Running": RUNNING, "Results": RESULTS, "As the grid generator": GENERATOR},
    "bindlaunch sweep grid.yaml --print -- python train.py\n"
    "bindlaunch sweep grid.yaml --nproc-per-node 2 --timeout 2h -- train.py\n"
    "bindlaunch sweep grid.yaml --results --metric 'loss=loss (\\S+)' --sort loss",
    also={**TRIAL_OPTIONS, **{option.name: option for option in ARRAY_ELEMENT}},
    runs_target=False,
)
