"""What can explain a failure, and has to be set up before the ranks start."""

from __future__ import annotations

import contextlib
import os

from bindlaunch.idlist import whole_number
from bindlaunch.policies.plan import RankPlan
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


class Evidence:
    """Made once by the launcher; each supervisor forks a fresh copy."""

    def __init__(self) -> None:
        self._counter = oom_counter(LiveSource())
        self._oom_kills: int | None = None
        self._scratch: str | None = None

    def begin(self) -> None:
        self._oom_kills = oom_kills(LiveSource(), self._counter)

    def ran_out_of_memory(self) -> bool:
        return self._oom_kills is not None and (oom_kills(LiveSource(), self._counter) or 0) > self._oom_kills

    def error_file(self, rank: RankPlan, attempt: int, log_folder: str | None) -> str:
        """Return where torch's @record may write the rank's exception. Empty makes it print it instead."""
        if log_folder:
            return os.path.abspath(os.path.join(log_folder, "error.json"))
        if self._scratch is None:
            self._scratch = os.path.abspath(f"{os.environ.get('TMPDIR') or '/tmp'}/bindlaunch-{os.urandom(8).hex()}")
            try:
                os.mkdir(self._scratch, 0o700)
            except OSError:
                self._scratch = ""
        return self._scratch and f"{self._scratch}/{attempt}.{rank.helper or rank.rank}.json"

    def discard(self) -> None:
        if self._scratch:
            with contextlib.suppress(OSError):
                for name in os.listdir(self._scratch):
                    os.unlink(os.path.join(self._scratch, name))
                os.rmdir(self._scratch)
