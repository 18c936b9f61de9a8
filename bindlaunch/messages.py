"""bindlaunch's own messages, which all go to standard error."""

from __future__ import annotations

import contextlib
import os
import sys

from bindlaunch.notes import Message


def encoded(text: str) -> bytes:
    """Give back the bytes that the user typed. Text from a file that the locale cannot spell becomes UTF-8."""
    for encoding in (sys.getfilesystemencoding(), "utf-8"):
        with contextlib.suppress(UnicodeEncodeError):
            return text.encode(encoding, "surrogateescape")
    return text.encode("utf-8", "backslashreplace")


def message(text: Message | str) -> bytes:
    return encoded(f"bindlaunch: {text}\n")


def say(text: Message | str) -> None:
    with contextlib.suppress(OSError):  # there is nowhere left to complain
        os.write(2, message(text))
