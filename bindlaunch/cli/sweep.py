"""`sweep`."""

import os
import sys
import tempfile
from collections.abc import Sequence
from typing import Annotated, NamedTuple, Optional

from bindlaunch import userfile
from bindlaunch.cli.command import Command
from bindlaunch.errors import InputError, counted, excerpt
from bindlaunch.jobs.foreign import hydra
from bindlaunch.jobs.sweep import history
from bindlaunch.jobs.sweep.arguments import shell_line
from bindlaunch.jobs.sweep.description import Sweep
from bindlaunch.jobs.sweep.manifest import failures_so_far, load_part
from bindlaunch.jobs.sweep.placing import Placer, plan_sweep
from bindlaunch.jobs.sweep.printing import command_lines
from bindlaunch.jobs.sweep.results import SweepResults
from bindlaunch.jobs.sweep.runner import Runner, run_sweep
from bindlaunch.jobs.sweep.sources import open_sweep
from bindlaunch.jobs.sweep.store import stored_trials
from bindlaunch.jobs.sweep.words import Masks, without_secrets
from bindlaunch.masking import MASK, MASKED_SCRIPT_EXIT
from bindlaunch.messages import say
from bindlaunch.options import values
from bindlaunch.options.declaration import FORMAT, Given, Option, flag_of, given_by, options_of, read, without
from bindlaunch.options.jobs import (
    MAX_TRIALS,
    TRIAL_OPTIONS,
    Grid,
    Results,
    ResultsFormat,
    Running,
    Source,
    Stopping,
    SweepOptions,
)
from bindlaunch.options.launch import Program
from bindlaunch.planning.envfile import MAX_FILE_MIB
from bindlaunch.planning.host import described_topology
from bindlaunch.report.plan import plan_notes, plan_table
from bindlaunch.system.programs import find_program


def _svg_file(path: str) -> str:
    """A slip of the tab key must not replace the job file with a picture."""
    if not (path.lower().endswith(".svg") or path.startswith("/dev/")):
        raise InputError(f"{excerpt(path)} is no name for an SVG file", remedy="end it with .svg")
    return path


class Mode(NamedTuple):
    print: Annotated[bool, Option(help="print one command a line, and run nothing")] = False
    dry_run: Annotated[bool, Option(help="show the slots and the trials that are due")] = False
    detach: Annotated[bool, Option(help="run in the background")] = False


class View(NamedTuple):
    results: Annotated[bool, Option(help="show the results of FILE, or of a sweep's folder, and run nothing")] = False
    best: Annotated[bool, Option(help="print the best trial's command, and run nothing")] = False
    plot: Annotated[Optional[str], Option("FILE", "draw the metric as SVG, and run nothing", _svg_file)] = None
    show_secrets: Annotated[bool, Option(help="with --print, --best and --dry-run, mask nothing")] = False
    format: Annotated[ResultsFormat, FORMAT] = "table"

    @property
    def only_looks(self) -> bool:
        return self.results or self.best or bool(self.plot)


class Generator(NamedTuple):
    job_name: Annotated[Optional[str], Option("NAME", "pass --job_name NAME to each trial")] = None
    run: Annotated[bool, Option(help="run the commands of --param-file, which are otherwise printed")] = False


class ArrayElement(NamedTuple):
    manifest: Annotated[Optional[str], Option("FILE")] = None
    part: Annotated[int, Option("N", parse=values.integer(0, MAX_TRIALS))] = 0


def sweep(typed: Given, words: Sequence[str]) -> int:
    """Run a program over the grid in FILE, each trial bound in a slot of its own. FILE is a
    job file, a W&B sweep, or a Hydra config. The same command resumes, also after an edit.
    The placement options of `bindlaunch run`, and --timeout, --hang-timeout and --grace,
    apply to each trial."""
    mode, view = read(Mode, typed), read(View, typed)
    generator, element = read(Generator, typed), read(ArrayElement, typed)
    source, given = read(Source, typed), without(typed, options_of(Mode, View, Generator, ArrayElement, Source))
    if element.manifest:
        part = load_part(element.manifest, element.part)
        due, failures = history.unfinished_trials(part), failures_so_far(element.manifest)
        return Runner(part, due, beside_others=True, earlier_failures=failures).run(report=str)
    if len(words) == 1 and os.path.isdir(words[0]) and not source.param_file:
        if asked := without(typed, options_of(View, Results)):
            raise InputError(
                f"{flag_of(min(asked))} needs the job file, and {words[0]} is a folder",
                remedy="name the file, and the folder with --dir",
            )
        return _show_folder({**given, **given_by(Running(dir=words[0]))}, view)
    if view.only_looks and not (words or source.param_file) and read(Running, given).dir:
        return _show_folder(given, view)
    if _is_multirun(words):
        source = source._replace(multirun=True)
    _, described, shell_start = open_sweep(source, _with_pipes_read(given), words, generator.job_name)

    def results() -> SweepResults:
        return SweepResults(history.trials_to_show(described), described.options)

    if mode.print or (source.param_file and not (generator.run or mode.dry_run or view.only_looks)):
        return _print(described, shell_start, view)
    if mode.dry_run:
        return _dry_run(described, view)
    if view.only_looks:
        return _show(results(), view)
    return run_sweep(described, lambda: results().text(view.format), mode.detach)


def _with_pipes_read(given: Given) -> Given:
    """A pipe such as `--env-file <(vault ...)` can be read once, and both the plan and the versions need it."""

    def lasting(path: str) -> str:
        if os.path.isfile(path):
            return path
        with tempfile.TemporaryFile() as copy:  # it is private, and has no name
            copy.write(userfile.read_bytes(path, "file of variables", MAX_FILE_MIB))
            return f"/proc/self/fd/{os.dup(copy.fileno())}"

    return {**given, **given_by(Program(env_file=tuple(map(lasting, read(Program, given).env_file))))}


def _is_multirun(words: Sequence[str]) -> bool:
    """Say whether the words are a program with Hydra's own -m, and no job file."""
    if not hydra.own_options(words) or words[0].endswith((".yaml", ".yml")):
        return False
    return words[0].endswith(".py") or bool(find_program(words[0]))


def _show_folder(given: Given, view: View) -> int:
    folder = read(Running, given).dir
    if not (trials := list(stored_trials(folder))):
        say(f"no trial has run in {folder}")
    return _show(SweepResults(trials, read(SweepOptions, history.recalled(given))), view)


def _show(results: SweepResults, view: View) -> int:
    if view.plot:
        userfile.replace(view.plot, results.picture())
    if view.best:
        words, secrets = results.best_command()
        if not view.show_secrets and (masked := without_secrets(words, secrets)) != words:
            say(f"what may be secret is printed as {MASK}; for a command that runs, add --show-secrets")
            words = masked
        print(shell_line(words))
    elif view.results or not view.plot:
        sys.stdout.write(results.text(view.format))
    return 0


def _print(described: Sweep, shell_start: Optional[str], view: View) -> int:
    if secrets := [] if view.show_secrets else Masks(described).named_secrets:
        print(MASKED_SCRIPT_EXIT)
    for number, line in enumerate(command_lines(described, shell_start, secrets)):
        print(line, flush=not number)
    return 0


def _dry_run(described: Sweep, view: View) -> int:
    due = history.due_trials(described)
    count = len(due) + history.yet_to_propose(described)
    topology = described_topology(described.launch.machine)
    placer = Placer(described, plan_sweep(described._replace(count=count), topology))
    print(f"{counted(count, 'trial')} to run, {len(placer.slots)} at a time, with these ranks:")
    sys.stdout.write(plan_table(placer.whole) + plan_notes(placer.whole))
    secrets = () if view.show_secrets else Masks(described).secrets
    for number, trial in enumerate(due):
        plan = placer.plan(trial, placer.slots[number % len(placer.slots)])
        print(trial.id, shell_line(without_secrets(plan.ranks[0].argv, secrets)))
    return 0


sweep_command = Command(
    sweep,
    "FILE [OPTIONS] [-- TARGET [ARGS...]]",
    {
        "What to do": options_of(Mode, View),
        "Grid": options_of(Source, Grid),
        "Running": options_of(Running),
        "Results": options_of(Results),
        "Stopping early": options_of(Stopping),
        "As the grid generator": options_of(Generator),
    },
    "bindlaunch sweep grid.yaml --print -- python train.py\n"
    "bindlaunch sweep grid.yaml --nproc-per-node 2 --timeout 2h -- train.py\n"
    "bindlaunch sweep grid.yaml --search-type bayes --trials 40 --goal loss=min --early-stop 2\n"
    "bindlaunch sweep -- app.py --multirun lr=0.1,0.01 model=small,large\n"
    "bindlaunch sweep grid.sweep --results --over seed",
    also={**TRIAL_OPTIONS, **options_of(ArrayElement)},
    runs_target=False,
)
