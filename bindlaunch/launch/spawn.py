"""Fork the ranks. They are not waited for one by one: any that cannot become its program says so on a shared pipe."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Mapping, Sequence

from bindlaunch.errors import REFUSED, LaunchError
from bindlaunch.launch.command import RankCommand, restore_signals
from bindlaunch.launch.loop import Loop
from bindlaunch.messages import encoded
from bindlaunch.policies.plan import Plan
from bindlaunch.system import kernel

COMPLAINT_BYTES = 1024


class Spawner:
    """Starts ranks cold. For each attempt the agent calls `begin`, `spawn` for each rank, `confirm` and `end`."""

    def __init__(self, loop: Loop, limits: Sequence[Callable[[], None]], is_stopping: Callable[[], bool]) -> None:
        """`limits` are the calls that set a rank's resource limits. `is_stopping` ends any wait."""
        self._loop, self._limits, self._is_stopping = loop, limits, is_stopping
        self._open: list[int] = []
        # Blocked, these do us no harm, and a rank has only to unblock them.
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGPIPE, signal.SIGXFSZ))
        restore_signals()

    async def begin(self, plan: Plan, is_last: bool) -> None:
        """`is_last` says that no further attempt can follow."""
        self._open.append(os.open(os.devnull, os.O_RDONLY))
        self._open += os.pipe()
        self._nothing, self._complaints, self._complain = self._open
        os.set_blocking(self._complain, False)

    def end(self) -> None:
        while self._open:
            self._loop.forget(descriptor := self._open.pop())
            os.close(descriptor)

    async def spawn(self, command: RankCommand, has_stdin: bool, streams: Mapping[int, int]) -> int:
        """Start a rank in a process group of its own. Return its pid, which is ours to reap."""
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
                for set_limit in self._limits:
                    set_limit()
                kernel.unblock_signals()
                command.become()
        except BaseException as error:
            refusal = error if isinstance(error, LaunchError) else LaunchError(str(error))
            status, (_, text, remedy) = refusal.status, refusal.message
            os.write(self._complain, encoded(f"{status}\0{text}\0{remedy}")[: COMPLAINT_BYTES - 2] + b"\0\0")
        finally:
            os._exit(status)

    async def confirm(self) -> None:
        """Wait until the pipe closes, as it does when the last rank execs. Raise the first complaint."""
        os.close(self._open.pop())
        heard: list[bytes] = []
        self._loop.watch(self._complaints, lambda: heard.append(os.read(self._complaints, COMPLAINT_BYTES)))
        await self._loop.until(lambda: heard or self._is_stopping())
        if heard and heard[0]:
            status, text, remedy, *_ = heard[0].decode(errors="replace").split("\0")
            raise LaunchError(text, int(status), remedy=remedy)
