"""`run.json`: this node's part of the journal, with its plan, in a form for other programs and other users."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable
from typing import Any

from bindlaunch import processes, userfile
from bindlaunch.errors import BindlaunchError, LaunchError
from bindlaunch.job import events
from bindlaunch.job.codec import plain
from bindlaunch.job.local import Action
from bindlaunch.job.stacks import to_json
from bindlaunch.launch.observer import Context, Observer, Seen
from bindlaunch.policies.document import plan_document
from bindlaunch.policies.plan import masked_plan

FORMAT = 1
LAST_WRITE_S = 5.0  # how long a job that is to be over waits for the disk
KEPT = (events.Start, events.Running, events.Stacks, events.Ended, events.AttemptEnded, events.JobEnded)
Document = dict[str, Any]


class RunRecord(Observer):
    """A fork does each write, one at a time."""

    def __init__(self, context: Context, folder: str) -> None:
        self._context, self._folder, self._cwd = context, folder, userfile.absolute(os.curdir)
        self._records: list[tuple[float, Seen]] = []
        own = processes.describe(os.getpid())
        self._head: Document = {
            "format": FORMAT,
            "host": os.uname().nodename,
            "folder": self._cwd,
            "started": time.time(),
            "supervisor": own and {"pid": own.pid, "start_ticks": own.start_ticks},
            "slurm_job": os.environ.get("SLURM_JOB_ID"),
        }
        self._is_writing = self._is_stale = self._has_warned = False
        self._write_soon()

    def see(self, record: Seen) -> None:
        if isinstance(record, KEPT):
            self._records.append((time.time(), record))
            if not isinstance(record, (events.Start, events.Stacks, events.Ended)):
                self._write_soon()

    async def before(self, action: Action) -> None:
        if isinstance(action, (events.Start, events.JobEnded)):
            loop = self._context.loop
            await loop.until(lambda: not self._is_writing or self._context.is_hurried())
            await loop.until(lambda: not self._is_writing, LAST_WRITE_S)

    def _write_soon(self) -> None:
        self._is_stale = True
        if not self._is_writing:
            self._context.loop.start(self._write_until_fresh())

    async def _write_until_fresh(self) -> None:
        self._is_writing = True
        await self._context.loop.sleep(0)  # one write takes all records of this moment
        while self._is_stale:
            self._is_stale = False
            try:
                if not await self._context.forks.call(self._write, bool):
                    raise LaunchError(
                        "the process that writes run.json cannot start, or has died", remedy="see `ulimit -a`"
                    )
            except BindlaunchError as error:
                if not self._has_warned:
                    self._has_warned = True
                    self._context.output.say(error.message)
        self._is_writing = False

    def _write(self) -> bool:
        workers, is_joined = self._context.workers, bool(self._context.spec.joining)
        run = run_document(self._records, is_joined)
        folder = os.path.join(self._cwd, self._folder)  # the working folder may have been deleted by now
        for rank in (rank for attempt in run["attempts"] for rank in attempt["ranks"]):
            rank["logs"] = [os.path.relpath(os.path.join(self._cwd, path), folder) for path in rank["logs"]]
        document = {**self._head, **run, "plan": plan_document(masked_plan(workers.plan, workers.inherited))}
        userfile.replace(os.path.join(self._folder, "run.json"), json.dumps(document, indent=1) + "\n")
        return True


def run_document(records: Iterable[tuple[float, Seen]], is_joined: bool) -> Document:
    run: Document = {"ended": None, "status": None, "flight_recorder": [], "attempts": []}
    attempt: Document = {}
    for when, record in records:
        if isinstance(record, events.Start):
            run.update({"journal": record.job, **({"job": record.job} if is_joined else {})})
            attempt = {"attempt": record.attempt, "state": "running", "status": None, "failed_rank": None}
            attempt.update(started=when, ended=None, stacks=None, ranks=[])
            run["attempts"].append(attempt)
        elif isinstance(record, events.JobEnded):
            run.update(ended=when, status=record.status)
        elif attempt:  # a spare hears of attempts in which it has no part
            if isinstance(record, events.Running):
                run["flight_recorder"] = record.flight_recorder
            _add(attempt, record, is_joined)
    return run


def _add(attempt: Document, record: Seen, is_joined: bool) -> None:
    if isinstance(record, events.Running):
        blank = {"ended": None, "status": None, "signal": None, "stopped": False, "peak_memory_bytes": None}
        attempt["ranks"] = [{**each._asdict(), **blank} for each in record.ranks]
    elif isinstance(record, events.Stacks):
        attempt["stacks"] = [to_json(view) for view in record.views]
    elif isinstance(record, events.Ended):
        for rank, ending, peak in zip(attempt["ranks"], record.endings, record.peak_memory_bytes):
            rank.update(ending._asdict(), error=plain(ending.error), peak_memory_bytes=peak)
    elif isinstance(record, events.AttemptEnded) and record.attempt == attempt["attempt"]:
        first, cause = record.first_failed, record.cause
        attempt.update(state=record.state, status=record.status, failed_rank=first and first.rank, ended=record.ended)
        attempt.update(cause=cause and cause._asdict(), **({"verdict": record.text} if is_joined else {}))
        if not record.status:
            for rank in attempt["ranks"]:
                rank.update(exception=None, last_lines=None, error=None)
