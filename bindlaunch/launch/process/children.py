"""The supervisor's children, ranks and adopted orphans alike: reap them, signal them, and see that none is left."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable

from bindlaunch import processes
from bindlaunch.launch.loop import Loop
from bindlaunch.launch.process.descendants import KILL_ROUND_S, KILL_WAIT_S, signal_each, signal_groups, stuck_report
from bindlaunch.launch.process.worker import Worker
from bindlaunch.processes import Process


class Children:
    def __init__(self, loop: Loop, on_exit: Callable[[Worker], None]) -> None:
        self._loop, self._on_exit = loop, on_exit
        self.running: dict[int, Worker] = {}
        self.are_gone = True

    def add(self, worker: Worker) -> None:
        self.running[worker.pid] = worker
        self.are_gone = False

    def everyone(self) -> list[Process]:
        return processes.descendants(os.getpid())

    def reap(self, first: int = -1) -> None:
        """Collect those that have ended. SIGCHLD names the earliest, which wait4 alone would not find."""
        if first > 0:
            with contextlib.suppress(ChildProcessError):
                self._collect(first)
        try:
            while self._collect(-1):
                pass
        except ChildProcessError:
            self.are_gone = True

    def _collect(self, which: int) -> bool:
        pid, wait_status, usage = os.wait4(which, os.WNOHANG)
        if worker := self.running.pop(pid, None):
            worker.returncode = os.waitstatus_to_exitcode(wait_status)
            worker.ended, worker.peak_memory_bytes = time.time(), usage.ru_maxrss * 1024
            self._on_exit(worker)
        return bool(pid)

    def mark_stopped(self) -> None:
        for worker in self.running.values():
            worker.was_stopped = True

    def signal_ranks(self, number: int) -> None:
        """Signal the ranks alone: their data loaders have no handler and would die."""
        for pid, worker in self.running.items():
            if not worker.rank.helper:
                with contextlib.suppress(OSError):
                    os.kill(pid, number)

    def signal_all(self, number: int, spared: frozenset[int] = frozenset()) -> frozenset[int]:
        """Signal, once each, the ranks' process groups and whatever has left them. Return the pids reached."""
        family = [process for process in self.everyone() if process.pid not in spared]
        signal_groups(self.running, number)
        signal_each([process for process in family if process.group not in self.running], number)
        if number == signal.SIGTERM:  # a stopped process would never see it
            signal_each([process for process in family if process.state == "T"], signal.SIGCONT)
        return frozenset(process.pid for process in family)

    def kill(self) -> str | None:
        """Return a report if something survives even that."""
        deadline = time.monotonic() + KILL_WAIT_S
        self.reap()
        while not self.are_gone:
            if time.monotonic() > deadline:
                return stuck_report(self.everyone())
            self.signal_all(signal.SIGKILL)
            self._loop.until(lambda: self.are_gone, KILL_ROUND_S)
        return None
