"""A trial's metrics, from the file that it wrote and from its log."""

from __future__ import annotations

import json
import math
import os
import re
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from bindlaunch.errors import InputError
from bindlaunch.jobs.foreign.wandb_log import Logged, find_log
from bindlaunch.jobs.metrics import Series, as_number, last_match
from bindlaunch.jobs.sweep.store import RUNNING, Document, TrialFolder, contents
from bindlaunch.messages import say
from bindlaunch.options.jobs import Results
from bindlaunch.userfile import decode

MAX_METRICS_MIB = 16
AFTER_A_NAME = r"""["']?[ \t]*[:= ][ \t]*([-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|nan\b|inf\b))"""


class MetricValues:
    """A metric's values in a trial's last attempt: those given to `wandb.log()`, or else those in its output."""

    def __init__(self, name: str, folder: TrialFolder, status: Document, options: Results) -> None:
        attempt, pattern = status["attempts"][-1], dict(options.metric).get(name)
        self._name, self._folder, self._since = name, folder, attempt["started"]
        self._may_be_logged = not pattern
        self._pattern, self._log = pattern or _usual_pattern(name), folder.file(attempt["log"])
        self._series: Series | Logged = Series(self._pattern, self._log)

    def new_numbers(self, is_complete: bool) -> Iterator[float]:
        self._look_for_wandb()
        return self._series.new_numbers(is_complete)

    def last(self) -> float | str | None:
        self._look_for_wandb()
        if isinstance(self._series, Logged) and (numbers := deque(self.new_numbers(is_complete=True), maxlen=1)):
            return numbers[0]
        text = last_match(self._pattern, self._log)
        return text if text is None or (number := as_number(text)) is None else number

    def _look_for_wandb(self) -> None:
        if (
            self._may_be_logged
            and os.access(self._folder.file("wandb"), os.F_OK)
            and (path := find_log(self._folder.path, self._since))
        ):
            self._series, self._may_be_logged = Logged(self._name, path), False


def measure(folder: TrialFolder, status: Document, options: Results) -> dict[str, Any]:
    metrics, signs = dict(_from_file(folder.file(options.metrics_file), status["state"] == RUNNING)), dict(options.goal)
    names = dict.fromkeys([*dict(options.metric), *(name for name in signs if name not in metrics)])
    for name in names if status["attempts"] else ():
        values, value = MetricValues(name, folder, status, options), None
        if options.reduce == "mean" or (options.reduce == "best" and name in signs):
            value = _reduced(values.new_numbers(is_complete=True), signs[name] if options.reduce == "best" else None)
        if (found := values.last() if value is None else value) is not None:
            metrics[name] = found
    return metrics


def finite(value: object) -> float | None:
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) < 1e308
    return value if is_number else None  # type: ignore[return-value]


@cache
def _usual_pattern(name: str) -> re.Pattern[str]:
    """`loss 0.5`, `loss: 0.5`, `loss=0.5` or `"loss": 0.5`, and not `val_loss`. A literal start is found fastest."""
    return re.compile(rf"{re.escape(name)}(?<![\w/.-]{re.escape(name)}){AFTER_A_NAME}")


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
