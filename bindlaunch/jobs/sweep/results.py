"""What the trials gave, as a table, CSV, JSON or a picture, and which did best."""

from __future__ import annotations

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from bindlaunch.errors import InputError, abridged, counted, excerpt
from bindlaunch.jobs.metrics import as_number
from bindlaunch.jobs.sweep.arguments import shell_line
from bindlaunch.jobs.sweep.description import RUN_ID, Trial
from bindlaunch.jobs.sweep.measuring import finite, measure
from bindlaunch.jobs.sweep.store import FORMAT, SUCCEEDED, Document, TrialFolder
from bindlaunch.jobs.sweep.versions import numbered
from bindlaunch.messages import say
from bindlaunch.notes import warning
from bindlaunch.options.jobs import Results, ResultsFormat, SweepOptions
from bindlaunch.report.columns import printable, table

FACTS = ("id", "state", "status", "attempts", "seconds")
Result = dict[str, Any]
Columns = dict[str, list[Any]]


class Group(NamedTuple):
    """The trials that have succeeded and differ only on the axes of --over."""

    parameters: Mapping[str, Any]
    members: list[Result]

    def spread(self, metric: str) -> tuple[float | None, float | None]:
        """Return the mean and the standard deviation. One member without a number leaves both unknown."""
        values = [value for each in self.members if (value := finite(each["metrics"].get(metric))) is not None]
        if len(values) < len(self.members):
            return None, None
        if len(values) == 1:
            return values[0], None
        mean = sum(value / len(values) for value in values)
        deviation = math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - 1)
        return float(f"{mean:.10g}"), finite(float(f"{deviation:.4g}"))


class SweepResults:
    def __init__(self, trials: Iterable[Trial], options: SweepOptions) -> None:
        self._folder, self._options = options.running.dir, options.results
        if self._options.reduce == "best" and not self._options.goal:
            say(warning("--reduce best needs a goal, so the last values count", remedy="add one, as --goal loss=min"))
        self._problems: dict[str, list[str]] = {}
        self._attempts: list[Document] = []
        self._found = [self._result(trial) for trial in trials]
        numbers, self._differences = numbered(self._folder, self._attempts)
        for result, number in zip(self._found, numbers):
            result["version"] = number
        for number, names in enumerate(self._differences, 2):
            say(warning(f"not all trials ran alike: version {number} differs from {number - 1} in {abridged(names)}"))
        for first, *more in self._problems.values():
            say(warning(first + (f" (and so in {counted(len(more), 'more trial')})" if more else "")))
        named = (name for pairs in (self._options.goal, self._options.metric) for name, _ in pairs)
        self._metrics = list(dict.fromkeys([*named, *(name for each in self._found for name in each["metrics"])]))
        self._groups = _groups(self._found, self._options.over)
        self._best = _best(self._groups, self._options)

    def text(self, style: ResultsFormat) -> str:
        found, groups, options = self._found, self._groups, self._options
        goal = next((name if sign > 0 else f"-{name}" for name, sign in options.goal), "")
        columns = self._group_columns() if options.over and style != "json" else self._trial_columns()
        order = _order(columns, options.sort or goal, len(next(iter(columns.values()))))
        if style == "json":
            document: Result = {"format": FORMAT, "trials": [_for_json(found[row]) for row in order]}
            document["versions"] = [{"version": n, "changed": names} for n, names in enumerate(self._differences, 2)]
            document["best"] = self._best and {"id": self._best["id"], "command": self._best_words()}
            if options.over:
                document["groups"] = [self._group_document(group) for group in groups]
            return json.dumps(document) + "\n"
        unordered = list(zip(*(map(_cell, values) for values in columns.values())))
        rows = [tuple(map(_cell, columns)), *(unordered[row] for row in order)]
        if style == "table":
            line = printable(shell_line(self._best_words()))
            return table(rows) + (f"best: {self._best['id']}: {line}\n" if self._best and line else "")
        text = io.StringIO()
        csv.writer(text).writerows([map(_no_formula, row) for row in rows])
        return text.getvalue()

    def best_command(self) -> tuple[list[str], Sequence[str]]:
        """Return the best trial's command, unmasked, and the secrets in it."""
        if not self._options.goal:
            raise InputError("nothing says which trial is best", remedy="add one such as --goal loss=min")
        if not (self._best and self._best_words()):
            raise InputError(
                f"no trial has succeeded with a number for {self._options.goal[0][0]}", remedy="see --results"
            )
        return TrialFolder(self._folder, self._best["id"]).private_command()

    def picture(self) -> str:
        from bindlaunch.jobs.sweep.plot import plot

        metric = self._options.sort.removeprefix("-")
        if self._options.goal or metric not in self._metrics:
            metric = next(iter(self._metrics), "")  # the goals come first
        shown = [
            each
            for each in self._found
            if each["state"] == SUCCEEDED and finite(each["metrics"].get(metric)) is not None
        ]
        axes = {
            name: list(map(_cell, values)) for name, values in _varying([each["parameters"] for each in shown]).items()
        }
        if not axes:
            raise InputError(
                "a plot needs two trials that have succeeded with a metric", remedy="see --goal and --metric"
            )
        best = next((place for place, each in enumerate(shown) if each is self._best), None)
        return plot(metric, [each["metrics"][metric] for each in shown], axes, best)

    def _result(self, trial: Trial) -> Result:
        folder = TrialFolder(self._folder, trial.id)
        status = folder.observed_status()
        last = status["attempts"][-1] if status["attempts"] else {}
        self._attempts.append({key: last[key] for key in ("version", "wrote", "started") if key in last})
        metrics, problems = measure(folder, status, self._options)
        for name, text in problems.items():
            self._problems.setdefault(name, []).append(f"{trial.id}: {text}")
        return {
            "id": trial.id,
            "state": status["state"],
            "status": last.get("status"),
            "attempts": len(status["attempts"]),
            "seconds": round(last["ended"] - last["started"], 3) if last.get("ended") else None,
            "parameters": trial.parameters,
            "metrics": metrics,
        }

    def _best_words(self) -> list[str]:
        return TrialFolder(self._folder, self._best["id"]).command() if self._best else []

    def _trial_columns(self) -> Columns:
        found, facts = self._found, (*FACTS, "version") if self._differences else FACTS
        columns = {name: [result[name] for result in found] for name in facts}
        _add(columns, "parameter", _varying([each["parameters"] for each in found], self._options.sort))
        _add(columns, "metric", {name: [each["metrics"].get(name) for each in found] for name in self._metrics})
        return columns

    def _group_columns(self) -> Columns:
        columns: Columns = {"trials": [len(group.members) for group in self._groups]}
        _add(columns, "parameter", _varying([group.parameters for group in self._groups], self._options.sort))
        for name in self._metrics:
            spreads = [group.spread(name) for group in self._groups]
            _add(columns, "metric", {name: [each[0] for each in spreads], f"{name}.std": [each[1] for each in spreads]})
        return columns

    def _group_document(self, group: Group) -> Result:
        metrics = {name: dict(zip(("mean", "std"), group.spread(name))) for name in self._metrics}
        return {"parameters": group.parameters, "trials": [each["id"] for each in group.members], "metrics": metrics}


def _groups(found: Sequence[Result], over: Sequence[str]) -> list[Group]:
    for name in over:
        if found and not any(name in each["parameters"] for each in found):
            raise InputError(f"--over: no trial has the parameter {excerpt(name)}", remedy="name an axis")
    succeeded = [each for each in found if each["state"] == SUCCEEDED]
    if not over:
        return [Group(each["parameters"], [each]) for each in succeeded]
    groups: dict[object, Group] = {}
    for each in succeeded:
        rest = {name: value for name, value in each["parameters"].items() if name not in (*over, RUN_ID)}
        groups.setdefault(frozenset(rest.items()), Group(rest, [])).members.append(each)
    return list(groups.values())


def _best(groups: Sequence[Group], options: Results) -> Result | None:
    """Return the best trial of the group that is best on average."""
    for name, sign in options.goal[:1]:
        costs = [(sign * mean, group) for group in groups if (mean := group.spread(name)[0]) is not None]
        if costs:
            return min(min(costs, key=lambda pair: pair[0])[1].members, key=lambda each: sign * each["metrics"][name])
    return None


def _varying(rows: Sequence[Mapping[str, Any]], sort: str = "") -> Columns:
    columns = ((name, [row.get(name) for row in rows]) for name in dict.fromkeys(name for row in rows for name in row))
    return {
        name: values
        for name, values in columns
        if name == sort.removeprefix("-") or (len(set(values)) > 1 and name != RUN_ID)
    }


def _add(columns: Columns, kind: str, more: Columns) -> None:
    for name, values in more.items():
        columns[f"{kind}.{name}" if name in columns else name] = values


def _order(columns: Mapping[str, Sequence[Any]], sort: str | None, rows: int) -> list[int]:
    """Numbers go by value and before text. What is missing or NaN comes last, in either direction."""
    if not sort:
        return list(range(rows))
    name = sort.removeprefix("-")
    if name not in columns:
        say(f"cannot sort by {excerpt(name)}; the columns are {', '.join(columns)}")
        return list(range(rows))
    cells = [_cell(value) for value in columns[name]]
    numbers = {row: number for row, cell in enumerate(cells) if (number := as_number(cell)) is not None}
    ranked = sorted(
        (row for row in numbers if not math.isnan(numbers[row])), key=numbers.__getitem__, reverse=name != sort
    )
    ranked += sorted(
        (row for row in range(rows) if cells[row] and row not in numbers), key=cells.__getitem__, reverse=name != sort
    )
    return list(dict.fromkeys([*ranked, *range(rows)]))


def _cell(value: object) -> str:
    if isinstance(value, str):  # JSON can hold halves of characters
        return value if value.isascii() else value.encode("utf-8", "backslashreplace").decode()
    if isinstance(value, tuple):
        return _cell(" ".join(value))
    return "" if value is None else str(value).lower()


def _no_formula(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    is_number = re.fullmatch(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?", cell)
    return f"'{cell}" if not is_number and (cell.lstrip()[:1] in tuple("=+-@") or cell[:1] in tuple("\t\r")) else cell


def _for_json(result: Result) -> Result:
    """JSON has no NaN or infinity."""
    metrics = result["metrics"].items()
    return {
        **result,
        "metrics": {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in metrics},
    }
