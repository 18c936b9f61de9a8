"""A sweep: what its trials have in common, and the trials themselves."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from bindlaunch.errors import InputError, excerpt
from bindlaunch.jobs.grid import Axes, Exclusion, Parameters, grid_points, grid_size, names_of, random_points
from bindlaunch.jobs.jobfile import NONE, Dialect, JobFile
from bindlaunch.jobs.variables import PLACEHOLDER, fill_list, fill_text
from bindlaunch.options.declaration import Given, among, as_given, flag_of, given_by, options_of, read, without
from bindlaunch.options.jobs import Grid, Running, Stopping, SweepOptions
from bindlaunch.options.launch import LaunchOptions, Program
from bindlaunch.options.placement import Placement

ID_DIGITS = 16
RUN_ID = "current_run_id"


class Trial(NamedTuple):
    id: str
    parameters: Parameters  # those of the axes first, then the defaults


class Recipe(NamedTuple):
    """Which points there are, and how one becomes a trial."""

    command: tuple[str, ...] = ()
    axes: Axes = NONE
    exclusions: tuple[Exclusion, ...] = ()
    defaults: Parameters = NONE
    spelling: Given = NONE  # what else is part of an id
    adds_run_id: bool = False

    def trial(self, point: Parameters) -> Trial:
        name = trial_id(self.command, {**point, **self.defaults}, self.spelling)
        return Trial(name, {**point, **({RUN_ID: name} if self.adds_run_id else {}), **point, **self.defaults})


class Sweep(NamedTuple):
    command: tuple[str, ...]
    by_device: Mapping[str, Parameters]
    given: Given  # the options of the sweep and of its launches
    axes: tuple[str, ...]
    count: int  # type: ignore[assignment]  # at most
    trials: Callable[[], Iterable[Trial]]  # none in a bayes search, which chooses them as it goes
    recipe: Recipe = Recipe()
    dialect: Dialect = Dialect()
    step: tuple[str, ...] = ()  # the srun and launcher that start a trial which spans nodes
    settings: Mapping[str, str] = NONE  # those that are no part of an id, and yet may change a result

    @property
    def options(self) -> SweepOptions:
        return read(SweepOptions, self.given)

    @property
    def launch(self) -> LaunchOptions:
        return read(LaunchOptions, self.given)

    @property
    def is_bayes(self) -> bool:
        return read(Grid, self.given).search_type == "bayes"


def trial_id(command: Sequence[str], parameters: Parameters, spelling: Given) -> str:
    """Name a trial by what it runs, not by its place in the grid or its device, so that the file can be edited."""
    content = [command, {name: value for name, value in parameters.items() if value is not None}, spelling]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:ID_DIGITS]


def describe(file: JobFile, given: Given, target: Sequence[str], adds_run_id: bool = False) -> Sweep:
    """Join a file with the command line, which wins."""
    usual = Running(dir=os.path.splitext(os.path.basename(file.path))[0] + ".sweep")
    env = (*file.env, *(f"{name}={value}" for each in (file.launch, given) for name, value in read(Program, each).env))
    given = {**given_by(usual), **file.launch, **file.sweep, **given, **given_by(Program(expand=not target))}
    folder = fill_text(read(Running, given).dir, file.variables)
    given = {**given, **given_by(Running(dir=folder)), **env_option(env)}
    options, launch = read(SweepOptions, given), read(LaunchOptions, given)  # refused even where nothing is launched
    command = fill_list(target, file.variables if launch.program.expand else {}) or file.command
    _check(options, file.dialect)
    grid = options.grid
    spelling = {**given_by(Grid(style=grid.style, booleans=grid.booleans)), **env_option(file.env)}
    recipe = Recipe(command, file.axes, file.exclusions, file.defaults, spelling, adds_run_id)
    names = tuple(name for key, axis in file.axes.items() for name in names_of(key, axis))
    size = grid_size(file.axes) if grid.search_type == "grid" else grid.trials or 0
    count = min(size, grid.trials or size)

    def trials() -> Iterable[Trial]:
        if grid.search_type == "grid":
            return map(recipe.trial, islice(grid_points(file.axes, file.exclusions), grid.trials))
        draws = count if grid.search_type == "random" else 0
        return map(recipe.trial, random_points(file.axes, file.exclusions, draws, grid.seed))

    for name in options.results.over:
        if name not in names:
            raise InputError(f"--over: {excerpt(name)} is not an axis", remedy=f"the axes are {', '.join(names)}")
    settings = settings_of(given, file.by_device)
    usable = {name.lstrip("-") for name in (*names, *file.defaults)}
    if file.dialect == Dialect() and usable & set(PLACEHOLDER.findall(json.dumps([command, file.defaults]))):
        settings["the file's format"] = "1"
    if target and not launch.program.expand and PLACEHOLDER.search(" ".join(target)):
        settings["--expand"] = "off"
    return Sweep(command, file.by_device, given, names, count, trials, recipe, file.dialect, settings=settings)


def settings_of(given: Given, by_device: Mapping[str, Parameters]) -> dict[str, str]:
    """Where a trial runs and how it is watched do not count."""
    launch = read(LaunchOptions, given)
    ranks, devices = launch.placement.nproc_per_node, launch.placement.devices_per_rank
    counts = Placement(nproc_per_node=None if ranks == 1 else ranks, devices_per_rank=None if devices == 1 else devices)
    program = without(among(given, options_of(Program)), dict.fromkeys(("env", "env_file", "expand")))
    typed = {**given_by(counts), **program}
    settings = {flag_of(name): str(value) for name, value in typed.items()}
    return {**settings, **({"device_parameters": json.dumps(by_device)} if by_device else {})}


def no_command() -> InputError:
    return InputError("there is nothing to run", remedy="put `command:` in the file, or the program after `--`")


def env_option(texts: tuple[str, ...]) -> Given:
    return as_given({"env": texts or None}, options_of(Program))


def _check(options: SweepOptions, dialect: Dialect) -> None:
    grid, stopping = options.grid, options.stopping
    if grid.search_type != "grid" and not grid.trials:
        raise InputError(f"a {grid.search_type} search has no end of its own", remedy="add --trials N")
    if grid.search_type == "grid" and grid.trials and dialect.origin != "wandb":  # W&B's run_cap cuts a grid short
        raise InputError("a grid runs all its points", remedy="leave --trials out, or add --search-type random")
    if grid.random_starts and grid.search_type == "grid":
        raise InputError("--random-starts is for a bayes search", remedy="leave it out, or add --search-type bayes")
    if not stopping.early_stop and stopping != Stopping(target=stopping.target):
        raise InputError("--early-stop-factor and --early-stop-strict need --early-stop", remedy="add --early-stop 2")
    if (grid.search_type == "bayes" or stopping.early_stop or stopping.target is not None) and not options.results.goal:
        raise InputError(
            "a bayes search, --early-stop and --target must know what is better",
            remedy="add one such as --goal loss=min",
        )
