"""The files in which torch's @record saves a rank's exception."""

from __future__ import annotations

import contextlib
import os

from bindlaunch.control.verdict import MESSAGE_LINES
from bindlaunch.launch.output.text import LINE_WIDTH
from bindlaunch.policies.plan import RankPlan
from bindlaunch.userfile import absolute

MAX_BYTES = 1 << 20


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


def recorded_exception(path: str) -> str | None:
    """Return as much of the exception's message as the verdict takes from a traceback."""
    if not os.path.isfile(path):
        return None
    import json

    try:
        with open(path, "rb") as file:
            message = json.loads(file.read(MAX_BYTES))["message"]
        text = str(message["message"] if isinstance(message, dict) else message)
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return "an exception that cannot be read"
    return "\n".join(line[:LINE_WIDTH] for line in text.strip().splitlines()[:MESSAGE_LINES]) or None
