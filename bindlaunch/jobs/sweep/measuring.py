"""A trial's metrics, from the file that it wrote and from its log."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from bindlaunch.errors import InputError, excerpt
from bindlaunch.jobs.foreign.wandb_log import Logged, find_logs
from bindlaunch.jobs.metrics import AmbiguousError, ByName, ByPattern, GrowingLog, Reading, as_number
from bindlaunch.jobs.sweep.store import RUNNING, Document, TrialFolder, contents
from bindlaunch.masking import masked_text
from bindlaunch.messages import say
from bindlaunch.options.jobs import Results
from bindlaunch.userfile import decode

MAX_METRICS_MIB = 16
_by_name = cache(ByName)


class Measured(NamedTuple):
    metrics: dict[str, Any]
    problems: dict[str, str]  # why a metric that the trial gave has no number, by its name


class MetricValues:
    """A metric's values in a trial's last attempt: those given to wandb, or else those in its output."""

    def __init__(self, name: str, folder: TrialFolder, status: Document, options: Results) -> None:
        attempt, self._pattern = status["attempts"][-1], dict(options.metric).get(name)
        self._name, self._folder, self._since = name, folder, attempt["started"]
        self._reader = ByPattern(self._pattern) if self._pattern else _by_name(name)
        self._path = folder.file(attempt["log"])
        self._log = GrowingLog(self._path)
        self._logged: Logged | None = None
        self._rank: str | None = None
        self._qualifiers: set[str] = set()

    def new_numbers(self, is_complete: bool) -> Iterator[float]:
        """Yield the values of a trial that may still run. Of several ranks, the first to print one counts."""
        if self._rank is None:  # a value that is both printed and logged must count once
            self._logged = self._logged or next((Logged(self._name, path) for path in self._wandb_logs()), None)
            yield from self._logged.new_numbers() if self._logged else ()
        for each in () if self._logged else self._new_readings(is_complete):
            self._rank = each.rank if self._rank is None else self._rank
            self._qualifiers.add(each.qualifier)
            is_meant = not each.qualifier or len(self._qualifiers) == 1
            if each.rank == self._rank and is_meant and each.number is not None:
                yield each.number

    def final(self, reduce: str, sign: int | None) -> Reading | None:
        """Return the last value, the best or the mean."""
        runs = self._wandb_logs()
        summaries = ((path, each) for path in reversed(runs) if (each := Logged(self._name, path).summary()))
        run, last = next(summaries, ("", None))
        last = last or self._reader.last(self._path)
        if (
            not last
            or reduce == "last"
            or (reduce == "best" and not sign)
            or (reduce == "mean" and last.number is None)
        ):
            return last
        printed = (each.number for each in self._new_readings(True) if each.qualifier == last.qualifier)
        numbers = Logged(self._name, run).new_numbers() if run else (each for each in printed if each is not None)
        number = _reduced(numbers, sign if reduce == "best" else None)
        return last if number is None else last._replace(number=number)

    def _new_readings(self, is_complete: bool) -> Iterator[Reading]:
        texts = self._log.new_text(is_complete)
        return (each for text in texts for each in self._reader.readings(text) if each.number is not None)

    def _wandb_logs(self) -> list[str]:
        may_exist = not self._pattern and os.access(self._folder.file("wandb"), os.F_OK)
        return find_logs(self._folder.path, self._since) if may_exist else []


def measure(folder: TrialFolder, status: Document, options: Results) -> Measured:
    if status["attempts"] and status["attempts"][-1].get("disk_full"):
        return Measured({}, {})
    metrics, signs = dict(_from_file(folder.file(options.metrics_file), status["state"] == RUNNING)), dict(options.goal)
    patterns, problems = dict(options.metric), {}
    for name in signs.keys() & metrics.keys():
        if isinstance(metrics[name], str) and (number := as_number(metrics[name])) is not None:
            metrics[name] = number
    names = dict.fromkeys([*patterns, *(name for name in signs if name not in metrics)])
    for name in names if status["attempts"] else ():
        try:
            found = MetricValues(name, folder, status, options).final(options.reduce, signs.get(name))
        except AmbiguousError as error:
            problems[name] = f"{excerpt(name)} is ambiguous, as the log has {error}; give one of them as the --goal"
            continue
        if found and (found.number is not None or name in patterns):  # a pattern may be meant to pick out text
            metrics[name] = found.text if found.number is None else found.number
        if found and found.number is None and name in signs:
            shown = excerpt(masked_text(found.text))
            problems[name] = f"the last {excerpt(name)} is {shown}, which is not one number; see --metric"
    return Measured(metrics, problems)


def finite(value: object) -> float | None:
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) < 1e308
    return value if is_number else None  # type: ignore[return-value]


def _reduced(numbers: Iterator[float], sign: int | None) -> float | None:
    """Return the best value, or without a direction the mean."""
    if sign:
        return min((each for each in numbers if not math.isnan(each)), key=lambda each: sign * each, default=None)
    count, total = 0, 0.0
    for number in numbers:
        count, total = count + 1, total + number
    return total / count if count else None


def _from_file(path: str, may_be_unfinished: bool) -> list[tuple[str, Any]]:
    try:
        if (data := contents(path, "metrics file", MAX_METRICS_MIB)) is None:
            return []
        content = json.loads(data if data.isascii() else decode(data, path))  # decoding would be most of the time
        if isinstance(content, dict):
            return list(_flat(content, ""))
    except (InputError, ValueError, RecursionError):
        if may_be_unfinished:
            return []
    say(f"{path} is not a JSON object of at most {MAX_METRICS_MIB} MiB, so its metrics are left out")
    return []


def _flat(content: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in content.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, json.dumps(value) if isinstance(value, list) else value
