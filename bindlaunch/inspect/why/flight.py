"""The flight recorder's verdict on a job whose ranks are known."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from bindlaunch.control.collectives import recorded_culprits
from bindlaunch.job.cause import Cause, Ending
from bindlaunch.launch.flight import dumps_between as dumps_between
from bindlaunch.launch.flight import read_dumps


def recorded_cause(paths: Iterable[str], endings: Sequence[Ending], notes: list[str]) -> Cause | None:
    hosts = {ending.rank: ending.host for ending in endings if isinstance(ending.rank, int)}
    return next(iter(recorded_culprits(read_dumps(paths, notes), hosts)), None)
