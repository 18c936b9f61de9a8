"""bindlaunch's own messages, which all go to standard error."""

from __future__ import annotations

import contextlib
import os


def message(text: str) -> bytes:
    return f"bindlaunch: {text}\n".encode("utf-8", "backslashreplace")


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # there is nowhere left to complain
        os.write(2, message(text))
