"""Run the coordinator in this process, and keep the job's journal."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from bindlaunch import processes
from bindlaunch.control.coordinator import JOURNAL, Coordinator
from bindlaunch.idlist import whole_number
from bindlaunch.job import events
from bindlaunch.job.events import NEVER, OWN, JobEnded, JobStarted, NodeEvent, Order, Record
from bindlaunch.job.local import Connection
from bindlaunch.launch.observer import Context
from bindlaunch.masking import masked_words
from bindlaunch.notes import warning
from bindlaunch.policies.plan import Plan

if TYPE_CHECKING:
    from bindlaunch.launch.hook import Hook

FORMAT = 1  # of journals
WRITE_AFTER_S = 0.1  # so that one write takes many records
RETRY_S = 60.0
HEARTBEAT_S = 60.0  # by it, `why` on another host tells a running job from one whose node has died
PROGRESS_EVERY_S, PROGRESS_SHARE = 15.0, 0.05  # of the attempt's age: what its account misses if this node dies
LAST_WRITE_S = 1.0  # how long the job's end waits for a slow disk
WRITER_LIMIT_S = 10
MOST_UNWRITTEN = 100_000


class LocalLink:
    """The link of a node whose own process runs the coordinator. `send_to` reaches the other nodes, if it has any."""

    def __init__(self, context: Context, send_to: Callable[[Sequence[str], Order], None] | None = None) -> None:
        self._context, self._send_to = context, send_to
        self._clock_offset = time.time() - time.monotonic()  # the job's clock is never set back
        start, now = _job_start(context), self._now()
        self.coordinator = Coordinator(start.id, start.rules, now)
        self._journal = JournalWriter(context, start, now)
        self._hook = _hook(context, start.id)
        self._inbox: deque[tuple[str, Record]] = deque()
        context.loop.call_later(self._heartbeat, HEARTBEAT_S)

    def open(self) -> None:
        self._context.hear(Connection("up"))

    def send(self, event: NodeEvent) -> None:
        self.receive(OWN, event)

    def receive(self, sender: str, event: Record) -> None:
        """An order to our own node may bring a further event at once, which then waits for its turn."""
        self._inbox.append((sender, event))
        if len(self._inbox) > 1:
            return
        while self._inbox:
            self._pass(*self._inbox[0])
            self._inbox.popleft()
        self._context.loop.cancel(self._tick)
        self._context.loop.call_later(self._tick, self.coordinator.deadline() - self._now())

    async def plan_for(self, start: events.Start) -> Plan:
        return self._context.spec.plan

    async def close(self, ended: JobEnded) -> None:
        if not self.coordinator.end:
            self.receive(OWN, events.Lost())
        await self._journal.close(ended.status)
        if self._hook:
            await self._hook.close()

    def _pass(self, sender: str, event: Record) -> None:
        mail = self.coordinator.hear(sender, event, now := self._now())
        if mail or not isinstance(event, events.Tick):
            self._journal.add(now, sender, event)
        for recipients, order in mail:
            if JOURNAL in recipients:
                self._journal.add(now, "", order)
                if self._hook:
                    self._hook.see(order)
            if isinstance(order, events.Stall):
                continue
            if self._send_to:
                self._send_to([each for each in recipients if each not in (OWN, JOURNAL)], order)
            if OWN in recipients:
                self._context.hear(order)

    def _tick(self) -> None:
        self.receive("", events.Tick())

    def _heartbeat(self) -> None:
        self._journal.add(self._now(), "", events.Tick())
        self._context.loop.call_later(self._heartbeat, HEARTBEAT_S)

    def _now(self) -> float:
        return time.monotonic() + self._clock_offset


class JournalWriter:
    """A fork does each write, one at a time, so a home that is full, read-only or hung costs the job nothing."""

    def __init__(self, context: Context, start: JobStarted, now: float) -> None:
        self._context, self._loop, self._id = context, context.loop, start.id
        self._start = now, "", start
        self._is_on = bool(context.spec.journal) or os.environ.get("BINDLAUNCH_HISTORY", "").lower() != "off"
        self._unwritten: list[tuple[float, str, Record]] = []
        self._progress: dict[str, tuple[float, str, Record]] = {}  # each node's latest, kept only now and then
        self._next_progress, self._attempt_started, self._has_step = 0.0, now, False
        self._size, self._obstacle = 0, ""
        self._writer, self._writer_started = 0, NEVER
        self._is_closed = False

    def add(self, now: float, sender: str, record: Record) -> None:
        if not self._is_on or self._is_closed:
            return
        if isinstance(record, events.Start):
            self._next_progress, self._attempt_started, self._has_step = 0.0, now, False
        entries = [(now, sender, record)]
        if isinstance(record, events.Progress):
            self._progress.pop(sender, None)
            if now < self._next_progress and (self._has_step or record.step is None):
                self._progress[sender] = entries[0]
                return
            self._next_progress = now + max(PROGRESS_EVERY_S, PROGRESS_SHARE * (now - self._attempt_started))
            self._has_step |= record.step is not None
        else:
            entries, self._progress = [*self._progress.values(), *entries], {}
        if len(self._unwritten) < MOST_UNWRITTEN or isinstance(record, JobEnded):
            self._unwritten += entries
        self._loop.call_later(self._write_soon, WRITE_AFTER_S)

    async def close(self, status: int) -> None:
        """A writer that takes too long is left to finish, or to reach its limit."""
        self._is_closed = True
        if not self._is_on:
            return
        stuck_s = max(0.0, time.monotonic() - self._writer_started)
        self._context.forks.kill(self._writer)
        await self._write(max(0.0, LAST_WRITE_S - stuck_s))
        if self._obstacle and (status or "BINDLAUNCH_HISTORY" in os.environ):
            text = f"this job has no whole journal, for `why` and `history`: {self._obstacle}"
            self._context.output.say(warning(text, remedy="set BINDLAUNCH_HISTORY to another folder, or to off"))

    def _write_soon(self) -> None:
        if not (self._writer or self._is_closed):
            self._loop.start(self._write(NEVER))

    async def _write(self, limit_s: float) -> None:
        count, size = len(self._unwritten), self._size
        try:
            writer, chunks = self._context.forks.with_output(self._append, outlives_us=True)
        except OSError:
            return self._loop.call_later(self._write_soon, RETRY_S)
        self._writer, self._writer_started = writer, time.monotonic()
        await self._loop.until(lambda: writer not in self._context.tree.own and b"" in chunks, limit_s)
        if self._writer == writer:
            self._writer, self._writer_started = 0, NEVER
            answer = b"".join(chunks).decode(errors="replace")
            self._size, self._obstacle = whole_number(answer) or size, "" if answer.isdigit() else answer
            del self._unwritten[: count if answer.isdigit() else 0]
            if self._unwritten:
                self._loop.call_later(self._write_soon, WRITE_AFTER_S if answer.isdigit() else RETRY_S)
        return None

    def _append(self, answer: int) -> None:
        """In the fork. Answer with the journal's new size, or with the obstacle."""
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(WRITER_LIMIT_S if self._is_closed else 0)
        from bindlaunch.job import journal

        entries, path = [self._start, *self._unwritten], self._context.spec.journal
        try:
            size = (
                journal.append(path, self._size, entries)
                if path
                else journal.append_in_history(self._id, self._size, entries)
            )
            text = str(size)
            if path and not self._size and not path.startswith("/proc/"):  # --hosts keeps that one elsewhere
                journal.link_in_history(self._id, path)
        except OSError as error:
            text = f"cannot write {error.filename or 'it'} ({error.strerror})"
        os.write(answer, os.fsencode(text))


def _hook(context: Context, job: str) -> Hook | None:
    if not (command := context.spec.supervision.on_event):
        return None
    from bindlaunch.launch.hook import Hook

    return Hook(context, command, job)


def _job_start(context: Context) -> JobStarted:
    spec, env, folder = context.spec, os.environ, ""
    with contextlib.suppress(OSError):
        folder = os.getcwd()
    first, own = spec.plan.ranks[0], processes.describe(os.getpid())
    is_part = not spec.joining and spec.plan.world_size > len(spec.plan.ranks) and not spec.plan.following
    array = env.get("SLURM_ARRAY_JOB_ID")
    return JobStarted(
        FORMAT,
        id=f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}",
        command=masked_words(first.argv, context.workers.secrets),
        folder=folder,
        host=os.uname().nodename,
        rules=spec.rules,
        supervisor=(os.getpid(), own.start_ticks if own else 0),
        logs=spec.run_folder and os.path.join(folder, spec.run_folder),
        slurm_job=env.get("SLURM_JOB_ID"),
        slurm_array=array and f"{array}_{env.get('SLURM_ARRAY_TASK_ID')}",
        slurm_step=env.get("SLURM_STEP_ID"),
        round=whole_number(env.get("SLURM_RESTART_COUNT")) or 0,
        unjoined_job=f"{first.env.get('MASTER_ADDR')}:{first.env.get('MASTER_PORT')}" if is_part else None,
    )
