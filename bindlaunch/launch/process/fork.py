"""Fork the ranks. They are not waited for one by one: any that cannot become its program says so on a shared pipe."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Mapping, Sequence

from bindlaunch.errors import REFUSED, LaunchError
from bindlaunch.launch.loop import Loop
from bindlaunch.launch.process.command import RankCommand, restore_signals
from bindlaunch.messages import encoded
from bindlaunch.system import kernel

COMPLAINT_BYTES = 1024


class Forker:
    """Starts one attempt's ranks. The supervisor asks only for `spawn` and `confirm`, and for pids that it can reap."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        # Blocked, these do us no harm, and a rank has only to unblock them.
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGPIPE, signal.SIGXFSZ))
        restore_signals()
        self._nothing = os.open(os.devnull, os.O_RDONLY)
        self._complaints, self._complain = os.pipe()
        os.set_blocking(self._complain, False)
        self._open = [self._nothing, self._complaints, self._complain]

    def __enter__(self) -> Forker:
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.forget(self._complaints)
        for descriptor in self._open:
            os.close(descriptor)

    def spawn(
        self, command: RankCommand, has_stdin: bool, streams: Mapping[int, int], limits: Sequence[Callable[[], None]]
    ) -> int:
        """Start a rank in a process group of its own."""
        supervisor = os.getpid()
        if pid := os.fork():
            with contextlib.suppress(OSError):  # both sides set the group, so that neither has to wait for the other
                os.setpgid(pid, pid)
            return pid
        status = REFUSED
        try:
            os.setpgid(0, 0)
            kernel.die_with_parent()
            if os.getppid() == supervisor:
                if not has_stdin:
                    os.dup2(self._nothing, 0)
                for target, descriptor in streams.items():
                    os.dup2(descriptor, target)
                for set_limit in limits:
                    set_limit()
                kernel.unblock_signals()
                command.become()
        except BaseException as error:
            refusal = error if isinstance(error, LaunchError) else LaunchError(str(error))
            status, (_, text, remedy) = refusal.status, refusal.message
            os.write(self._complain, encoded(f"{status}\0{text}\0{remedy}")[: COMPLAINT_BYTES - 2] + b"\0\0")
        finally:
            os._exit(status)

    def confirm(self, interrupted: Callable[[], bool], limit_s: float) -> None:
        """Wait until the pipe closes, as it does when the last rank execs. Raise the first complaint."""
        os.close(self._open.pop())
        heard: list[bytes] = []
        self._loop.watch(self._complaints, lambda: heard.append(os.read(self._complaints, COMPLAINT_BYTES)))
        self._loop.until(lambda: heard or interrupted(), limit_s)
        if heard and heard[0]:
            status, text, remedy, *_ = heard[0].decode(errors="replace").split("\0")
            raise LaunchError(text, int(status), remedy=remedy)
