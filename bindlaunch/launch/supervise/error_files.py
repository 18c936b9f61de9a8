"""The files in which torch's @record saves a rank's exception."""

from __future__ import annotations

import contextlib
import os

from bindlaunch.launch.obstacles import absolute
from bindlaunch.policies.plan import RankPlan


class ErrorFiles:
    def __init__(self) -> None:
        self._scratch: str | None = None

    def path(self, rank: RankPlan, attempt: int, log_folder: str | None) -> str:
        """Return where the rank may write. Empty makes it print its exception instead."""
        if log_folder:
            return absolute(os.path.join(log_folder, "error.json"))
        if self._scratch is None:
            name = f"{os.environ.get('TMPDIR') or '/tmp'}/bindlaunch-{os.urandom(8).hex()}"
            try:
                self._scratch = os.path.abspath(name)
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
