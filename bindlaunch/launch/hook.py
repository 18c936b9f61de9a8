"""--on-event: run the user's command with each event of the job, as JSON on its standard input."""

from __future__ import annotations

import json
import os
import signal
from collections import deque
from collections.abc import Iterator

from bindlaunch import processes
from bindlaunch.job import events
from bindlaunch.job.cause import Cause
from bindlaunch.launch.observer import Context
from bindlaunch.launch.tree import kill_now
from bindlaunch.notes import Message, warning
from bindlaunch.system import kernel

FORMAT = 1
LIMIT_S = 20.0
TURN_S = 2.0  # how long an event waits for the command of the one before
LAST_WAIT_S = 3.0  # Slurm and containers kill what a job leaves running
MOST_WAITING = 20
REMEDY = "to see why, send its output to a file"


class Hook:
    def __init__(self, context: Context, command: str, job: str) -> None:
        self._context, self._command, self._job = context, command, job
        self._waiting: deque[bytes] = deque(maxlen=MOST_WAITING)
        self._cause: Cause | None = None
        self._last_words = ""
        self._is_busy = self._has_complained = False

    def see(self, record: events.Record) -> None:
        self._waiting += self._events(record)
        if self._waiting and not self._is_busy:
            self._is_busy = True
            self._context.loop.start(self._take_turns())

    async def close(self) -> None:
        """A command that takes longer is left to finish, or to reach its limit."""
        await self._context.loop.until(lambda: not self._is_busy, LAST_WAIT_S)
        while self._waiting:
            self._start(self._waiting.popleft())

    def _events(self, record: events.Record) -> Iterator[bytes]:
        if isinstance(record, events.Stall):
            yield event("stall", self._job, record.text, record.cause, None)
        elif isinstance(record, events.AttemptEnded):
            decision, self._cause = record.decision, record.cause
            goes_on = decision and decision.action != "give-up"
            self._last_words = str(warning(decision.reason, remedy=decision.remedy)) if decision else ""
            if (record.state in ("failed", "hung") and not record.warning) or (goes_on and record.trouble == "signal"):
                yield event("failure", self._job, record.text or "an attempt has failed", record.cause, record.status)
            if goes_on:
                text = "; ".join(filter(None, ("the job restarts", self._last_words or record.text)))
                yield event("restart", self._job, text, record.cause, record.status)
            self._last_words = "" if goes_on else self._last_words or record.text
        # Whether a round is the last is for the batch script to say.
        elif isinstance(record, events.JobEnded) and not self._context.spec.supervision.warn_with:
            text = "; ".join(filter(None, (end_text(record.status), record.text or self._last_words)))
            yield event("end", self._job, text, self._cause, record.status)

    async def _take_turns(self) -> None:
        while self._waiting:
            chunks = self._start(self._waiting.popleft())
            await self._context.loop.until(lambda: b"" in chunks, TURN_S)  # noqa: B023
        self._is_busy = False

    def _start(self, line: bytes) -> list[bytes]:
        try:
            _, chunks = self._context.forks.with_output(lambda answer: self._run(line, answer), outlives_us=True)
        except OSError:
            return [b""]
        self._context.loop.start(self._complain(chunks))
        return chunks

    def _run(self, line: bytes, answer: int) -> None:
        """In the fork, which also ends whatever the command has put in the background."""
        kernel.adopt_orphans()
        kernel.unblock_signals()
        try:
            if complaint := run_hook(self._command, line):
                os.write(answer, complaint.text.encode())
        finally:
            kill_now(lambda: processes.descendants(os.getpid()))

    async def _complain(self, chunks: list[bytes]) -> None:
        await self._context.loop.until(lambda: b"" in chunks)
        if (text := b"".join(chunks).decode(errors="replace")) and not self._has_complained:
            self._has_complained = True
            self._context.output.say(warning(text, remedy=REMEDY))


def event(name: str, job: str, text: str, cause: Cause | None, status: int | None) -> bytes:
    from bindlaunch.control.folding import cause_line

    keys = ("rank", "host", "kind", "text", "certain", "fault", "remedy")
    told = {key: getattr(cause, key) for key in keys} if cause else None
    text = f"{text}; {cause_line(cause)}" if cause else text
    document = {"format": FORMAT, "event": name, "job": job, "text": text, "cause": told, "status": status}
    return json.dumps(document).encode() + b"\n"


def end_text(status: int) -> str:
    return f"the job has ended with status {status}" if status else "the job has succeeded"


def run_hook(command: str, line: bytes, limit_s: float = LIMIT_S) -> Message | None:
    """Return what went wrong. Neither the command nor its output is shown, since they may hold a secret."""
    import subprocess

    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # the command need not read its input
    quiet = subprocess.DEVNULL
    try:
        status = subprocess.run(command, shell=True, input=line, stdout=quiet, stderr=quiet, timeout=limit_s).returncode
    except subprocess.TimeoutExpired:
        return warning(f"the command of --on-event was ended after {limit_s:g} s", remedy=REMEDY)
    except OSError as error:
        return warning(f"the command of --on-event could not be started: {error.strerror}")
    return warning(f"the command of --on-event failed with status {status}", remedy=REMEDY) if status else None
