"""A sweep: what its trials have in common, and the trials themselves."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from bindlaunch.errors import InputError
from bindlaunch.jobs.grid import Parameters, grid_points, grid_size, random_points
from bindlaunch.jobs.jobfile import JobFile
from bindlaunch.options.declaration import (
    Given,
    given_by,
    read,
)
from bindlaunch.options.jobs import Grid, Running, SweepOptions
from bindlaunch.options.launch import LaunchOptions, Program

ID_DIGITS = 16


class Trial(NamedTuple):
    id: str
    parameters: Parameters  # those of the axes first, then the defaults


class Sweep(NamedTuple):
    command: tuple[str, ...]
    by_device: Mapping[str, Parameters]
    given: Given  # the options of the sweep and of its launches
    axes: tuple[str, ...]
    count: int  # type: ignore[assignment]
    trials: Callable[[], Iterable[Trial]]

    @property
    def options(self) -> SweepOptions:
        return read(SweepOptions, self.given)

    @property
    def launch(self) -> LaunchOptions:
        return read(LaunchOptions, self.given)


def trial_id(command: Sequence[str], parameters: Parameters, spelling: Given) -> str:
    """Name a trial by what it runs, not by its place in the grid or its device, so that the file can be edited."""
    content = [command, {name: value for name, value in parameters.items() if value is not None}, spelling]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:ID_DIGITS]


def describe(file: JobFile, given: Given, target: Sequence[str]) -> Sweep:
    """Join a file with the command line, which wins."""
    usual = Running(dir=os.path.splitext(os.path.basename(file.path))[0] + ".sweep")
    given = {**given_by(usual), **file.launch, **file.sweep, **given, **given_by(Program(expand=not target))}
    command, grid = tuple(target) or file.command, read(SweepOptions, given).grid
    read(LaunchOptions, given)  # a bad value is refused even where nothing is launched
    spelling = given_by(Grid(style=grid.style, booleans=grid.booleans))
    if (grid.search_type == "random") != bool(grid.trials):
        raise InputError(
            "a random search needs --trials N, and a grid takes none",
            remedy="give both --search-type random and --trials",
        )

    def points() -> Iterator[Parameters]:
        if grid.trials:
            return random_points(file.axes, grid.trials, grid.seed)
        return grid_points(file.axes)

    def trials() -> Iterator[Trial]:
        for point in points():
            parameters = {**point, **file.defaults}
            yield Trial(trial_id(command, parameters, spelling), parameters)

    count = grid.trials or grid_size(file.axes)
    return Sweep(command, file.by_device, given, tuple(file.axes), count, trials)
