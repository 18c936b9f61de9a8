"""From a command line to a sweep, whichever kind of file or overrides it names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from bindlaunch.errors import InputError, excerpt
from bindlaunch.jobs.foreign import hydra, wandb, wandb_agent
from bindlaunch.jobs.jobfile import JobFile, read_job, split_command
from bindlaunch.jobs.sweep import code
from bindlaunch.jobs.sweep.arguments import arguments
from bindlaunch.jobs.sweep.description import Sweep, describe
from bindlaunch.jobs.sweep.history import recalled
from bindlaunch.jobs.variables import PLACEHOLDER, no_such_variable
from bindlaunch.jobs.yamlfile import read_yaml
from bindlaunch.messages import say
from bindlaunch.options.declaration import Given, given_by
from bindlaunch.options.jobs import Source
from bindlaunch.options.launch import Program
from bindlaunch.options.placement import Placement

GENERATOR_COMMAND, GENERATOR_JOB_NAME = "deepspeed run_pretraining.py", "bert_large_experiment"
# Launchers, each with the option that says how many workers it starts.
WORKER_OPTIONS = {
    r"torchrun|torch\.distributed\.(?:run|launch)": r"--nproc[\w-]*",
    "deepspeed": "--num_(?:gpus|accelerators)",
    r"accelerate[ .-](?:commands\.)?launch": "--num[-_]processes",
    "mpirun|mpiexec": "--?np?",
}


class Opened(NamedTuple):
    file: JobFile
    sweep: Sweep
    shell_start: str | None  # the generator's command, which is printed as it was typed


def open_sweep(source: Source, given: Given, words: Sequence[str], job_name: str | None) -> Opened:
    if not (source.param_file or words):
        raise InputError("there is no grid", remedy="write `bindlaunch sweep FILE [OPTIONS] [-- TARGET...]`")
    path, *target = (source.param_file, *words) if source.param_file else ("", *words) if source.multirun else words
    if target and source.init_cmd:
        raise InputError("--init_cmd and TARGET both name the command", remedy="give one")
    if source.init_cmd and not source.param_file:
        target = list(split_command(source.init_cmd))
    file, target = _read(path, target, dict(source.set))
    for warning in file.warnings:
        say(warning)
    start = None
    if source.param_file:
        start = source.init_cmd or (None if target or file.command else GENERATOR_COMMAND)
        if not job_name and "job_name" not in {**file.axes, **file.defaults}:
            job_name = GENERATOR_JOB_NAME
    if job_name:
        file = _named(file, job_name)
    sweep = describe(file, given, [start] if start else target, adds_run_id=bool(source.param_file))
    _note_surprises(file, sweep)
    sweep = sweep._replace(given=recalled(sweep.given), command=_words_of(start) if start else sweep.command)
    return Opened(file, _with_workers(sweep), start)


def _read(path: str, target: list[str], changes: Mapping[str, str]) -> tuple[JobFile, list[str]]:
    """Return the file, and what is left of the target."""
    if path.endswith((".py", ".sh")):
        raise InputError(
            f"{path} is a script, and no job file",
            remedy="put the job file first, or --multirun if the grid is in Hydra's overrides",
        )
    document = read_yaml(path, "job file") if path else None
    keys = document.pairs(document.root, "the file") if document else {}
    if document and "hydra" not in keys and "parameters" not in keys:
        return read_job(document, changes), target
    for name in changes:
        raise no_such_variable(name, ())
    if document and "hydra" not in keys:
        return wandb.read_sweep(document, os.environ), list(wandb_agent.with_arguments(target)) if target else []
    return hydra.read_overrides(target, document), []


def _with_workers(sweep: Sweep) -> Sweep:
    """Give each trial a device for each worker that its own launcher starts, unless the user has said how many."""
    placement = sweep.launch.placement
    if not sweep.axes or placement.nproc_per_node or placement.devices_per_rank:
        return sweep
    scripts = (code.source(word) for word in sweep.command if word.endswith(".sh") and os.path.isfile(word))
    text = "\n".join([" ".join(sweep.command), *scripts]).replace("\\\n", " ")
    counts = []
    for count in _worker_counts(text):
        name = count[1:-1] if PLACEHOLDER.fullmatch(count) else ""
        values = sweep.recipe.axes.get(name, (sweep.recipe.defaults.get(name),)) if name else (count,)
        if type(values) is not tuple or not all(str(value).isdigit() for value in values):
            raise InputError(f"each trial starts {count} workers", remedy="give the most of them as --nproc-per-node")
        counts += [int(str(value)) for value in values]
    if max(counts, default=1) < 2:
        return sweep
    implied = given_by(Placement(nproc_per_node=max(counts)), Program(follow=True))
    return sweep._replace(given={**sweep.given, **implied})


def _worker_counts(text: str) -> Iterator[str]:
    """Yield each number or placeholder that stands before a launcher's script, and so is no option of the script's."""
    for launcher, option in WORKER_OPTIONS.items():
        before_script = r"(?: +(?!\S*\.py )\S+){0,40}?"
        pattern = rf"""(?<![\w.-])(?:{launcher}){before_script} +{option}[= ] *["']?([0-9]{{1,4}}\b|\{{[\w.-]+\}})"""
        for command in re.split(r"[\n;&|]", text):
            if (found := re.search(pattern, command)) and ".py " not in command[: found.start()]:
                yield found[1]


def _named(file: JobFile, name: str) -> JobFile:
    if "job_name" in file.axes:
        raise InputError(f"{file.path} sweeps job_name, which --job_name would cancel", remedy="leave it out")
    return file._replace(defaults={**file.defaults, "job_name": name})


def _words_of(line: str) -> tuple[str, ...]:
    """Return what runs as a shell would run this line, with the arguments that follow it."""
    return (
        tuple(line.split())
        if re.fullmatch(r"[\w./-]+( [\w./:,=@+ -]*)?", line)
        else ("bash", "-c", f'{line} "$@"', "bash")
    )


def _note_surprises(file: JobFile, sweep: Sweep) -> None:
    grid = sweep.options.grid
    for name, axis in file.axes.items() if file.dialect.origin == "bindlaunch" else ():
        odd = [value for value in (None, True, False, "true", "false", "null") if type(axis) is tuple and value in axis]
        if len({tuple(arguments({name: value}, grid.style, grid.booleans)) for value in odd}) < len(odd):
            say(f"two values of {excerpt(name)} give the same command; keep one, or see --booleans")
    known = {*file.variables, *sweep.axes, *file.defaults, "trial_id", "trial_dir"}
    unfilled = [name for word in sweep.command for name in PLACEHOLDER.findall(word) if name in known]
    if unfilled and not sweep.launch.program.expand and file.dialect.fills_parameters:
        say(f"{{{unfilled[0]}}} after `--` is passed on as text; --expand fills it in")
