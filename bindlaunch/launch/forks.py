"""Work that may be slow or hang is done in a fork, so that the loop always answers a signal."""

import contextlib
import os
import signal
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Optional

from bindlaunch.errors import BindlaunchError, LaunchError
from bindlaunch.launch.loop import NEVER, Loop
from bindlaunch.launch.tree import ProcessTree, signal_groups
from bindlaunch.system import kernel


class Forks:
    def __init__(self, loop: Loop, tree: ProcessTree) -> None:
        self._loop, self._tree = loop, tree
        self.outliving: set[int] = set()  # those that are left to finish when the job has ended

    def start(self, work: Callable[[], object], keep: Collection[int] = (), outlives_us: bool = False) -> int:
        """Return the pid of a fork that has only these descriptors, so that it holds no pipe or connection open."""
        if (pid := os.fork()) == 0:
            try:
                os.setpgid(0, 0)
                if not outlives_us:
                    kernel.die_with_parent()
                _close_all_but(keep)
                work()
            finally:
                os._exit(0)
        self._tree.own.add(pid)
        self.outliving = {*self.outliving, pid} if outlives_us else self.outliving - {pid}
        self.outliving &= self._tree.own
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        return pid

    def kill(self, pid: int) -> None:
        """Kill a fork and what it has started, unless it has ended."""
        signal_groups({pid} & self._tree.own, signal.SIGKILL)

    def with_output(
        self, work: Callable[[int], object], keep: Collection[int] = (), outlives_us: bool = False
    ) -> tuple[int, list[bytes]]:
        """`work` gets a descriptor. Return the pid, and a list that grows by what is written there and ends in b""."""
        source, sink = os.pipe()
        try:
            pid = self.start(lambda: work(sink), {sink, *keep}, outlives_us)
        except OSError:
            os.close(source)
            raise
        finally:
            os.close(sink)
        chunks: list[bytes] = []

        def read() -> None:
            chunks.append(os.read(source, 1 << 16))
            if not chunks[-1]:
                self._loop.forget(source)
                os.close(source)

        self._loop.watch(source, read)
        return pid, chunks

    async def call(
        self,
        work: Callable[[], object],
        kind: Any,
        unless: Callable[[], object] = bool,
        limit_s: float = NEVER,
        keep: Collection[int] = (),
    ) -> Any:
        """Return the result, which is of type `kind`, or raise its error. Return None if the fork gives neither."""
        from bindlaunch.job.codec import decode, encode, typed

        def answer(sink: int) -> None:
            try:
                outcome = Outcome(work())
            except BindlaunchError as error:
                outcome = Outcome(None, error.message.text, error.message.remedy, error.status)
            with open(sink, "wb") as pipe:
                pipe.write(encode(outcome))

        try:
            pid, chunks = self.with_output(answer, keep)
        except OSError:
            return None
        if not await self._loop.until(lambda: b"" in chunks[-1:] or unless(), limit_s) or b"" not in chunks[-1:]:
            self.kill(pid)
        try:
            outcome: Outcome = decode(b"".join(chunks), Outcome)
        except ValueError:
            return None
        if outcome.error is not None:
            raise LaunchError(outcome.error, outcome.status, remedy=outcome.remedy)
        return typed(outcome.result, kind)


class Outcome(NamedTuple):
    result: Any
    error: Optional[str] = None
    remedy: str = ""
    status: int = 0


def _close_all_but(keep: Collection[int]) -> None:
    kept = sorted({0, 1, 2, *keep})
    for below, above in zip(kept, [*kept[1:], _descriptor_limit()]):
        os.closerange(below + 1, above)
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in {0, 1, 2}.difference(keep):
        os.dup2(nothing, stream)


def _descriptor_limit() -> int:
    """Without close_range each number costs a call, and a container may allow a billion."""
    try:
        return max(map(int, os.listdir("/proc/self/fd"))) + 1
    except OSError:
        return 1 << 16
