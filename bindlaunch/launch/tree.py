"""All below the supervisor, ranks and adopted orphans alike: reap them, signal them, and see that none is left."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import time
from collections.abc import Callable, Iterable

from bindlaunch import processes
from bindlaunch.errors import abridged
from bindlaunch.launch.loop import Loop
from bindlaunch.messages import say
from bindlaunch.notes import Message, warning
from bindlaunch.processes import Process

KILL_WAIT_S = 5.0  # a process that outlasts SIGKILL this long is stuck in the kernel
KILL_ROUND_S = 0.05
OnExit = Callable[[int, resource.struct_rusage], None]  # takes the return code, which is negative for a signal


class ProcessTree:
    def __init__(self, loop: Loop, on_all_gone: Callable[[], None]) -> None:
        self._loop, self._on_all_gone = loop, on_all_gone
        self.running: dict[int, OnExit] = {}  # the ranks, by pid
        self.own: set[int] = set()  # children that work for us. They are left alone, with all below them
        self.on_reaped: Callable[[], None] | None = None  # until the tree is empty
        self._is_empty = True

    def add(self, pid: int, on_exit: OnExit) -> None:
        self.running[pid] = on_exit
        self._is_empty = False

    def everyone(self) -> list[Process]:
        return processes.descendants(os.getpid(), self.own)

    def names(self) -> str:
        return abridged([f"{process.name} (pid {process.pid})" for process in self.everyone()], limit=4)

    def reap(self, first: int = -1) -> None:
        """Collect those that have ended. SIGCHLD names the earliest, which wait4 alone would not find."""
        if first > 0:
            with contextlib.suppress(ChildProcessError):
                self._collect(first)
        try:
            while self._collect(-1):
                pass
            self._is_empty = self._has_only_our_own()
        except ChildProcessError:
            self._is_empty = True
        if self._is_empty:
            self.on_reaped = None
            self._on_all_gone()
        elif self.on_reaped:
            self.on_reaped()

    def _has_only_our_own(self) -> bool:
        if self.running or not self.own:
            return False
        return all(child.pid in self.own for child in processes.children(os.getpid()))

    def _collect(self, which: int) -> bool:
        pid, wait_status, usage = os.wait4(which, os.WNOHANG)
        self.own.discard(pid)
        if on_exit := self.running.pop(pid, None):
            on_exit(os.waitstatus_to_exitcode(wait_status), usage)
        return bool(pid)

    def signal_all(self, number: int) -> None:
        """Signal, once each, the ranks' process groups and whatever has left them."""
        targets = self.everyone()
        signal_groups(self.running, number)
        signal_each([process for process in targets if process.group not in self.running], number)

    async def kill(self) -> Message | None:
        """Send SIGKILL until all are gone. Return a report if something survives even that."""
        deadline = time.monotonic() + KILL_WAIT_S
        self.on_reaped = None
        self.reap()
        while not self._is_empty:
            if time.monotonic() > deadline:
                return stuck_report(self.everyone())
            self.signal_all(signal.SIGKILL)
            await self._loop.until(lambda: self._is_empty, KILL_ROUND_S)
        return None


def kill_now(find: Callable[[], list[Process]], say: Callable[[Message], None] = say) -> None:
    """Kill without the loop, after a supervisor has died or met an error of its own."""
    deadline = time.monotonic() + KILL_WAIT_S
    while found := find():
        if time.monotonic() > deadline:
            return say(stuck_report(found))
        signal_each(found, signal.SIGKILL)
        time.sleep(KILL_ROUND_S)
    return None


def signal_groups(leaders: Iterable[int], number: int) -> None:
    """Signal the groups of children that we have not reaped, whose numbers cannot have been given to others."""
    for leader in leaders:
        with contextlib.suppress(OSError):
            os.killpg(leader, number)


def signal_each(targets: Iterable[Process], number: int) -> None:
    for target in targets:
        with contextlib.suppress(OSError):
            _signal(target, number)


def _signal(target: Process, number: int) -> None:
    """The process may have ended since it was listed, and its pid gone to a stranger. A pidfd rules that out."""
    try:
        handle = os.pidfd_open(target.pid)
    except (OSError, AttributeError):  # an old kernel, or a Python built against one
        handle = None
    try:
        now = processes.describe(target.pid)
        if now is None or now.start_ticks != target.start_ticks:
            return
        if handle is None:
            os.kill(target.pid, number)
        else:
            signal.pidfd_send_signal(handle, number)
    finally:
        if handle is not None:
            os.close(handle)


def stuck_report(stuck: list[Process]) -> Message:
    def line(process: Process) -> str:
        place = processes.read(process.pid, "wchan").strip("0")
        return f"pid {process.pid} ({process.name}, state {process.state}{f' in {place}' if place else ''})"

    names = abridged(list(map(line, stuck))) or "a process"
    return warning(
        f"SIGKILL did not end {names}, which may still hold a device", remedy="look for a hung driver or file system"
    )
