"""`history`."""

import json
import shlex
import sys
import time
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from bindlaunch.cli.command import Command, exactly
from bindlaunch.job.history import Journal, journals, place
from bindlaunch.messages import encoded, say
from bindlaunch.options.declaration import FORMAT, Given, TableOrJson, options_of, read
from bindlaunch.report.columns import cut, duration, moment, table

HEADS = ("ID", "STARTED", "TOOK", "STATE", "STATUS", "SLURM", "COMMAND")


class HistoryOptions(NamedTuple):
    format: Annotated[TableOrJson, FORMAT] = "table"


def history(given: Given, words: Sequence[str]) -> int:
    """List your jobs, the newest first. `bindlaunch why ID` explains one. Their journals are in
    ~/.local/state/bindlaunch, or where BINDLAUNCH_HISTORY says."""
    exactly(0, words, "history [--format json]")
    options, jobs = read(HistoryOptions, given), journals()
    if options.format == "json":
        print(json.dumps({"format": 1, "jobs": list(map(_document, jobs))}))
    elif jobs:
        columns = [column for column in zip(HEADS, *map(_row, jobs)) if set(column[1:]) != {"-"}]
        sys.stdout.buffer.write(encoded(table(list(zip(*columns)))))
    else:
        say(f"there is no job in {place()}")
    return 0


def _document(job: Journal) -> dict[str, object]:
    return {
        "id": job.start.id,
        "started": job.started,
        "ended": job.written if job.end else None,
        "state": job.state,
        "status": job.end.status if job.end else None,
        **{key: getattr(job.start, key) for key in ("command", "folder", "host", "logs", "slurm_job", "slurm_array")},
        "round": job.start.round + 1,
    }


def _row(job: Journal) -> list[str]:
    start, state = job.start, job.state
    slurm = (start.slurm_array or start.slurm_job or "-") + (f" round {start.round + 1}" if start.round else "")
    took = duration(max(0.0, (time.time() if state == "running" else job.written) - job.started))
    status = str(job.end.status) if job.end else "-" if state == "running" else "unknown"
    return [start.id, moment(job.started), took, state, status, slurm, cut(shlex.join(start.command))]


history_command = Command(
    history,
    "[OPTIONS]",
    {"Options": options_of(HistoryOptions)},
    "bindlaunch history | head\nbindlaunch history --format json",
    runs_target=False,
)
