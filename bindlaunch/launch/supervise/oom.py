"""The kernel's count of the processes that it has killed for lack of memory."""

from __future__ import annotations

from bindlaunch.idlist import whole_number
from bindlaunch.topology.grant import Cgroups
from bindlaunch.topology.source import LiveSource, Source


def oom_counter(source: Source) -> str | None:
    """Return the file that counts the processes of our cgroup which the kernel has killed for lack of memory."""
    names = ("memory.events", "memory.oom_control")
    paths = (f"{folder}/{name}" for folder in Cgroups(source).folders("memory") for name in names)
    return next((path for path in paths if oom_kills(source, path) is not None), None)


def oom_kills(source: Source, counter: str | None) -> int | None:
    text = counter and source.read(counter)
    return whole_number((text or "").partition("oom_kill ")[2].partition("\n")[0])


class OomWatch:
    """Made once by the launcher; each supervisor forks a fresh copy."""

    def __init__(self) -> None:
        self._counter = oom_counter(LiveSource())
        self._kills_before: int | None = None

    def reset(self) -> None:
        self._kills_before = oom_kills(LiveSource(), self._counter)

    def saw_a_kill(self) -> bool:
        return self._kills_before is not None and (oom_kills(LiveSource(), self._counter) or 0) > self._kills_before
