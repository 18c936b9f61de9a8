"""What the trials gave, as a table, CSV or JSON."""

from __future__ import annotations

import csv
import io
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from bindlaunch.errors import InputError, excerpt
from bindlaunch.jobs.metrics import as_number, last_match
from bindlaunch.jobs.sweep.description import Trial
from bindlaunch.jobs.sweep.store import FORMAT, RUNNING, TrialFolder
from bindlaunch.messages import say
from bindlaunch.options.jobs import ResultsFormat, SweepOptions
from bindlaunch.report.columns import table
from bindlaunch.userfile import read_text

MAX_METRICS_MIB = 16
FACTS = ("id", "state", "status", "attempts", "seconds")
Result = dict[str, Any]


def results(trials: Iterable[Trial], options: SweepOptions, style: ResultsFormat) -> str:
    found = [_result(trial, options) for trial in trials]
    names = dict.fromkeys(name for result in found for name in result["parameters"])
    columns = {name: [result[name] for result in found] for name in FACTS}
    for name in names:
        values = [result["parameters"].get(name) for result in found]
        if len(set(values)) > 1 or options.results.sort.removeprefix("-") == name:
            columns[f"parameter.{name}" if name in columns else name] = values
    metrics = [
        *(name for name, _ in options.results.metric),
        *(name for result in found for name in result["metrics"]),
    ]
    for name in dict.fromkeys(metrics):
        columns[f"metric.{name}" if name in columns else name] = [result["metrics"].get(name) for result in found]
    order = _order(columns, options.results.sort, len(found))
    if style == "json":
        return json.dumps({"format": FORMAT, "trials": [_finite(found[row]) for row in order]}) + "\n"
    rows = [list(map(_cell, columns)), *([_cell(values[row]) for values in columns.values()] for row in order)]
    if style == "table":
        return table(rows)
    text = io.StringIO()
    csv.writer(text).writerows([map(_no_formula, row) for row in rows])
    return text.getvalue()


def _result(trial: Trial, options: SweepOptions) -> Result:
    folder = TrialFolder(options.running.dir, trial.id)
    status = folder.observed_status()
    last = status["attempts"][-1] if status["attempts"] else {}
    metrics = dict(_from_file(folder.file(options.results.metrics_file), status["state"] == RUNNING))
    for name, pattern in options.results.metric:
        if last and (text := last_match(pattern, folder.file(last["log"]))) is not None:
            metrics[name] = text if as_number(text) is None else as_number(text)
    return {
        "id": trial.id,
        "state": status["state"],
        "status": last.get("status"),
        "attempts": len(status["attempts"]),
        "seconds": round(last["ended"] - last["started"], 3) if last.get("ended") else None,
        "parameters": trial.parameters,
        "metrics": metrics,
    }


def _from_file(path: str, may_be_unfinished: bool) -> list[tuple[str, Any]]:
    if not os.path.isfile(path):
        return []
    try:
        content = json.loads(read_text(path, "metrics file", MAX_METRICS_MIB))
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
    if isinstance(value, bool):
        return str(value).lower()
    text = "" if value is None else " ".join(value) if isinstance(value, tuple) else str(value)
    return text.encode("utf-8", "backslashreplace").decode()  # JSON can hold halves of characters


def _no_formula(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    is_number = re.fullmatch(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?", cell)
    return f"'{cell}" if not is_number and (cell.lstrip()[:1] in tuple("=+-@") or cell[:1] in tuple("\t\r")) else cell


def _finite(result: Result) -> Result:
    """JSON has no NaN or infinity."""
    metrics = result["metrics"].items()
    return {
        **result,
        "metrics": {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in metrics},
    }
