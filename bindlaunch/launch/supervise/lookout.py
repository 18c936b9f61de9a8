"""Look at the ranks, for `bindlaunch why` and for the report of a hang.

A fork of the supervisor does the looking, so the loop never blocks and imports nothing for it. Until somebody asks, all
that this costs is a listening socket. That is abstract, so it leaves no file behind.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from bindlaunch import processes
from bindlaunch.control.verdict import judge
from bindlaunch.job.cause import Cause, Ending
from bindlaunch.launch.loop import Loop
from bindlaunch.launch.output.writer import Output
from bindlaunch.launch.process.signalling import signal_groups
from bindlaunch.launch.process.worker import Worker
from bindlaunch.options.supervision import TIMED_OUT
from bindlaunch.system import kernel

if TYPE_CHECKING:
    from bindlaunch.job.stacks import RankView

AF_UNIX, SOCK_STREAM, SOL_SOCKET, BACKLOG = 1, 1, 1, 16
SO_PEERCRED = 21 if os.uname().machine.startswith("ppc") else 17
_libc = ctypes.CDLL(None)  # importing socket would add a twentieth to every launch


def address(uid: int, supervisor: int) -> str:
    """The time of its start tells a supervisor from one with the same pid in another container."""
    process = processes.describe(supervisor)
    return f"bindlaunch/{uid}/{supervisor}/{process.start_ticks if process else 0}"


class Lookout:
    def __init__(self, loop: Loop, output: Output, endings: Callable[[], dict[Worker, Ending]]) -> None:
        self._loop, self._output, self._endings = loop, output, endings
        self._earlier: list[tuple[str, int, Cause | None]] = []  # each ended attempt's state, status and cause
        self._stacks: list[object] | None = None  # as JSON, if this attempt's have been shown
        self._suspect: Cause | None = None
        self._forks: list[processes.Process] = []
        name = AF_UNIX.to_bytes(2, sys.byteorder) + b"\0" + address(os.geteuid(), os.getpid()).encode()
        self._socket: int = _libc.socket(AF_UNIX, SOCK_STREAM | os.O_NONBLOCK | os.O_CLOEXEC, 0)
        # Where a sandbox forbids this the job runs all the same, and `why` says that it gets no answer.
        if _libc.bind(self._socket, name, len(name)) == 0 == _libc.listen(self._socket, BACKLOG):
            loop.watch(self._socket, self._accept)

    def show_stacks(
        self, interrupted: Callable[[], bool], share: Callable[[list[RankView]], None] | None = None
    ) -> None:
        """With `share`, they are handed over instead of printed."""
        from bindlaunch.launch.supervise.looking import show_stacks

        self._stacks, self._suspect = show_stacks(
            self._loop, self._output, list(self._endings()), self._fork, interrupted, share
        )
        self.call_off()

    def end_attempt(self, status: int, has_failed: bool) -> tuple[str, list[object] | None]:
        """Return the attempt's state, and its stacks if they were shown."""
        if has_failed:
            state = "failed"
        elif status == TIMED_OUT:
            state = "stopped" if self._stacks is None else "hung"  # --timeout takes no stacks
        else:
            state = "succeeded" if not status else "stopped" if status > 128 else "failed"
        self._earlier.append((state, status, judge(self._endings().values()) if has_failed else self._suspect))
        stacks, self._stacks, self._suspect = self._stacks, None, None
        return state, stacks

    def overrule(self, state: str, status: int, cause: Cause | None) -> None:
        """Take the verdict of all nodes for that of the last attempt."""
        self._earlier[-1] = (state, status, cause)

    def call_off(self) -> None:
        """End the forks and their py-spies, which would count as processes that the ranks left behind."""
        signal_groups(self._living_forks(), signal.SIGKILL)

    def _living_forks(self) -> list[int]:
        self._forks = [
            fork
            for fork in self._forks
            if (now := processes.describe(fork.pid)) and now.start_ticks == fork.start_ticks
        ]
        return [fork.pid for fork in self._forks]

    def _accept(self) -> None:
        asker: int = _libc.accept4(self._socket, None, None, os.O_CLOEXEC)
        if asker < 0:  # out of descriptors: the socket stays readable, and the loop must not spin on it
            self._loop.forget(self._socket)
            self._loop.call_soon(lambda: self._loop.watch(self._socket, self._accept), 1.0)
            return

        def answer(memories: dict[int, int]) -> None:
            from bindlaunch.launch.supervise.looking import answer

            answer(asker, self._output, self._endings(), self._earlier, memories)

        peer = (ctypes.c_uint * 3)()  # pid, uid, gid
        is_known = _libc.getsockopt(asker, SOL_SOCKET, SO_PEERCRED, peer, ctypes.byref(ctypes.c_uint(12))) == 0
        if is_known and peer[1] == os.geteuid():
            self._fork(answer)
        os.close(asker)

    def _fork(self, work: Callable[[dict[int, int]], None]) -> None:
        """Lend the fork the memory of our descendants, which under Yama only we may open."""
        memories = {}
        for process in processes.descendants(os.getpid(), self._living_forks()):
            with contextlib.suppress(OSError):
                memories[process.pid] = os.open(f"/proc/{process.pid}/mem", os.O_RDONLY)
        with contextlib.suppress(OSError):  # the other end sees its stream close
            if (pid := os.fork()) == 0:
                try:
                    os.setpgid(0, 0)
                    kernel.die_with_parent()
                    kernel.unblock_signals()
                    work(memories)
                finally:
                    os._exit(0)
            self._forks += filter(None, [processes.describe(pid) if processes.proc_is_ours() else None])
            os.setpgid(pid, pid)
        for descriptor in memories.values():
            os.close(descriptor)
