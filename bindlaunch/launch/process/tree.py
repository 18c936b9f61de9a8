"""All below the supervisor, ranks and adopted orphans alike: reap them, signal them, and see that none is left."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection

from bindlaunch import processes
from bindlaunch.launch.loop import Loop
from bindlaunch.launch.process.signalling import KILL_ROUND_S, KILL_WAIT_S, signal_each, signal_groups, stuck_report
from bindlaunch.launch.process.worker import Worker
from bindlaunch.notes import Message
from bindlaunch.processes import Process

FOLLOWED_POLL_S = 0.05


class ProcessTree:
    def __init__(self, loop: Loop, on_exit: Callable[[Worker], None], on_all_gone: Callable[[], None]) -> None:
        self._loop, self._on_exit, self._on_all_gone = loop, on_exit, on_all_gone
        self.running: dict[int, Worker] = {}
        self.followed: Callable[[], Collection[int]] = tuple  # the workers that a followed target has started
        self.residents: set[int] = set()  # children that outlast an attempt, and are left alone with all below them
        self._is_empty = True
        self._descend: Callable[[], None] | None = None

    def add(self, worker: Worker) -> None:
        self.running[worker.pid] = worker
        self._is_empty = False

    def everyone(self) -> list[Process]:
        return processes.descendants(os.getpid(), self.residents)

    def reap(self, first: int = -1) -> None:
        """Collect those that have ended. SIGCHLD names the earliest, which wait4 alone would not find."""
        if first > 0:
            with contextlib.suppress(ChildProcessError):
                self._collect(first)
        try:
            while self._collect(-1):
                pass
            is_empty = self._has_only_residents()
        except ChildProcessError:
            is_empty = True
        if is_empty:
            self._is_empty, self._descend = True, None
            self._on_all_gone()
        if self._descend:
            self._descend()

    def _has_only_residents(self) -> bool:
        if self.running or not self.residents:
            return False
        return all(child.pid in self.residents for child in processes.children(os.getpid()))

    def _collect(self, which: int) -> bool:
        pid, wait_status, usage = os.wait4(which, os.WNOHANG)
        self.residents.discard(pid)
        if worker := self.running.pop(pid, None):
            worker.returncode = os.waitstatus_to_exitcode(wait_status)
            worker.ended, worker.peak_memory_bytes = time.time(), usage.ru_maxrss * 1024
            self._on_exit(worker)
        return bool(pid)

    def notify(self, rank: str, number: int) -> bool:
        """Signal a rank's program if it has a handler, and never its data loaders, which have none."""
        pid = next((pid for pid, worker in self.running.items() if worker.rank.name == rank), None)
        if pid and not processes.proc_is_ours():
            os.kill(pid, number)
            return True
        from bindlaunch.launch.process.listeners import ready_for

        tops = filter(None, map(processes.describe, {pid, *self.followed()} if pid else ()))
        ready = list({process.pid: process for top in tops for process in ready_for(top, number)}.values())
        signal_each(ready, number)
        return bool(ready)

    def ask_to_end(self, number: int) -> None:
        """Signal the ranks, and what is below each once it has gone."""
        if processes.proc_is_ours():
            from bindlaunch.launch.process.descent import Descent  # a job that ends by itself needs none of it

            self._descend = Descent(self.running, number, self.everyone, self.followed()).go_on
            self._await_followed()
        else:
            signal_groups(self.running, number if number == signal.SIGCONT else signal.SIGTERM)

    def _await_followed(self) -> None:
        """They are not our children, so no signal tells of their end."""
        if self._descend and self.followed():
            self._loop.call_soon(self._await_followed, FOLLOWED_POLL_S)
        elif self._descend:
            self._descend()

    def signal_all(self, number: int) -> None:
        """Signal, once each, the ranks' process groups and whatever has left them."""
        targets = self.everyone()
        signal_groups(self.running, number)
        signal_each([process for process in targets if process.group not in self.running], number)

    def evict(self) -> None:
        """Kill the residents, at the end of the job."""
        if self.residents:
            self.residents.clear()
            self._is_empty = False
            self.kill()

    def kill(self) -> Message | None:
        """Return a report if something survives even that."""
        deadline = time.monotonic() + KILL_WAIT_S
        self._descend = None
        self.reap()
        while not self._is_empty:
            if time.monotonic() > deadline:
                return stuck_report(self.everyone())
            self.signal_all(signal.SIGKILL)
            self._loop.until(lambda: self._is_empty, KILL_ROUND_S)
        return None
