"""A sweep: what its trials have in common, and the trials themselves."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from bindlaunch.errors import InputError
from bindlaunch.jobs.jobfile import JobFile
from bindlaunch.jobs.sweep.grid import Parameters, grid_points, grid_size, random_points
from bindlaunch.options.jobs import SWEEP_OPTIONS, TRIAL_OPTIONS
from bindlaunch.options.launch import Given, parse
from bindlaunch.planning.request import Options

ID_DIGITS = 16
USUAL_SPELLING = {"style": "space", "booleans": "flag"}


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
    def options(self) -> Options:
        return parse(self.given, {**SWEEP_OPTIONS, **TRIAL_OPTIONS})


def trial_id(command: Sequence[str], parameters: Parameters, spelling: Mapping[str, str]) -> str:
    """Name a trial by what it runs, not by its place in the grid or its device, so that the file can be edited."""
    content = [command, {name: value for name, value in parameters.items() if value is not None}, spelling]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:ID_DIGITS]


def describe(file: JobFile, given: Given, target: Sequence[str]) -> Sweep:
    """Join a file with the command line, which wins."""
    given = {"dir": os.path.splitext(os.path.basename(file.path))[0] + ".sweep", **file.launch, **file.sweep, **given}
    command = tuple(target) or file.command
    if not target:
        given["expand"] = True
    options = parse(given, {**SWEEP_OPTIONS, **TRIAL_OPTIONS})
    spelling = {name: options[name] for name, usual in USUAL_SPELLING.items() if options.get(name, usual) != usual}
    is_random = options.get("search_type") == "random"
    if is_random != ("trials" in options):
        raise InputError(
            "a random search needs --trials N, and a grid takes none",
            remedy="give both --search-type random and --trials",
        )

    def points() -> Iterator[Parameters]:
        if is_random:
            return random_points(file.axes, options["trials"], options.get("seed", 0))
        return grid_points(file.axes)

    def trials() -> Iterator[Trial]:
        for point in points():
            parameters = {**point, **file.defaults}
            yield Trial(trial_id(command, parameters, spelling), parameters)

    count = options["trials"] if is_random else grid_size(file.axes)
    return Sweep(command, file.by_device, given, tuple(file.axes), count, trials)
