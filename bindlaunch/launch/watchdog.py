"""The launcher stops a job itself if the job is to be over and its supervisor is blocked, as by a hung file system.

The supervisor writes logs and a console that is a file from its loop, and any import or open file may block too.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import termios
import time

from bindlaunch import processes
from bindlaunch.launch.loop import NEVER
from bindlaunch.launch.signals import PASSED_ON, PROBE
from bindlaunch.launch.stopping import first_to_stop
from bindlaunch.launch.tree import signal_each
from bindlaunch.messages import say
from bindlaunch.notes import Message

BLOCKED_S = 4.0
SAY_WAIT_S = 1.0


class Watchdog:
    def __init__(self, supervisor: int, pipe: int, grace_s: float) -> None:
        """`pipe` is the one through which the supervisor hears signals."""
        self._supervisor, self._pipe, self._grace_s = supervisor, pipe, grace_s
        self._last_answer, self._has_seen_ranks = NEVER, False
        self._grace_end: float | None = None  # once we have signalled the ranks

    def gives_up(self, number: int) -> bool:
        """Look again. Ask a blocked supervisor's ranks to end, and say whether they have or their grace is over."""
        now = time.monotonic()
        if not self._is_blocked() or self._last_answer == NEVER:
            self._last_answer = now
        if now < self._last_answer + BLOCKED_S:
            return False
        command = processes.read(self._supervisor, "cmdline")  # its forks have the same
        job = [
            each for each in processes.descendants(self._supervisor) if processes.read(each.pid, "cmdline") != command
        ]
        if self._grace_end is None:
            self._grace_end = now + self._grace_s
            for rank in (each for each in job if each.parent == self._supervisor):
                for process, chosen in first_to_stop(rank, number).items():
                    signal_each([process], chosen)
        self._has_seen_ranks |= bool(job)  # those of a warm trial are not below this process
        return (self._has_seen_ranks and not job) or now >= self._grace_end

    def _is_blocked(self) -> bool:
        """It sleeps, and has not read what we wrote. One that waits for a CPU is only slow."""
        if any(fcntl.ioctl(self._pipe, termios.FIONREAD, bytes(4))):
            supervisor = processes.describe(self._supervisor)
            return supervisor is not None and supervisor.state != "R"
        with contextlib.suppress(OSError):
            os.write(self._pipe, PASSED_ON.pack(PROBE, 0))
        return False


def say_if_possible(text: Message | str) -> None:
    """Standard error may be on the disk that hangs, or a pipe that nobody reads, so a fork does the writing."""
    with contextlib.suppress(OSError):
        if (pid := os.fork()) == 0:
            try:
                say(text)
            finally:
                os._exit(0)
        deadline = time.monotonic() + SAY_WAIT_S
        while not os.waitpid(pid, os.WNOHANG)[0]:
            if time.monotonic() > deadline:
                return os.kill(pid, signal.SIGKILL)
            time.sleep(0.01)
    return None
