"""Tell a process that is at work from one that only idles."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence

from bindlaunch import processes
from bindlaunch.job.local import Noticed
from bindlaunch.launch.loop import NEVER
from bindlaunch.launch.observer import Context
from bindlaunch.processes import Process

IDLE_S = 4.0
LOOK_EVERY_S = 0.1
QUIET_WAIT_S = 1.0  # before we say what we are waiting for
# What counts as work, since it was last seen: CPU time in hundredths of a second, and bytes read and written.
# A loop that only polls stays below the first two.
WORK = (20, 1 << 20, 1)


class WorkWatch:
    def __init__(self) -> None:
        self._counts: list[int] | None = None
        self._last_work = time.monotonic()
        self._was_running: set[int] = set()

    def idle_s(self, family: Sequence[Process]) -> float:
        """Look again, and return for how long these processes have done nothing."""
        now, counts = time.monotonic(), [sum(each) for each in zip((0, 0, 0), *map(_counts, family))]
        before = list(map(min, self._counts or counts, counts))  # the sums fall when one has ended
        running = {each.pid for each in family if each.state in "RD"}  # on a busy node it may get no CPU for a while
        is_busy = bool(running & self._was_running) or any(map(_is_sending, family))
        if is_busy or any(count - old >= least for count, old, least in zip(counts, before, WORK)):
            before, self._last_work = counts, now
        self._counts, self._was_running = before, running
        return now - self._last_work


async def watch_leftovers(context: Context, is_over: Callable[[], bool], on_wait: Callable[[], None]) -> None:
    """Once the ranks have gone, report when the rest is idle. `on_wait` is called if that takes a while."""
    loop, tree = context.loop, context.tree
    await loop.until(lambda: is_over() or not tree.running)
    watch, quiet_until = WorkWatch(), time.monotonic() + QUIET_WAIT_S
    while not await loop.until(is_over, LOOK_EVERY_S):
        if time.monotonic() >= quiet_until:
            quiet_until = NEVER
            on_wait()
        if any(stream.is_held_up for stream in context.output.streams()):
            watch = WorkWatch()
            context.hear(Noticed("held up"))
        elif watch.idle_s(tree.everyone()) >= IDLE_S:
            return context.hear(Noticed("idle"))
    return None


def _counts(process: Process) -> tuple[int, int, int]:
    """They include the children that the process has waited for."""
    ticks = processes.read(process.pid, "stat").rpartition(") ")[2].split()[11:15]
    read, written = processes.read(process.pid, "io").split()[1:4:2] or (0, 0)
    return sum(map(int, ticks)), int(read), int(written)


def _is_sending(process: Process) -> bool:
    """Say whether it has a TCP connection with data on its way: send() does not count as writing."""
    links: set[str] = set()
    with contextlib.suppress(OSError):
        links = {processes.link(process.pid, f"fd/{each}") for each in os.listdir(f"/proc/{process.pid}/fd")}
    if not any(link.startswith("socket:") for link in links):
        return False
    lines = (line for name in ("tcp", "tcp6") for line in processes.read(process.pid, f"net/{name}").splitlines()[1:])
    rows = (row for row in map(str.split, lines) if row[3] == "01" and not row[4].startswith("00000000:"))
    return any(f"socket:[{row[9]}]" in links for row in rows)
