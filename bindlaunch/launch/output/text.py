"""What a rank has said: its output without the colours and redrawing meant for a terminal, and its error file."""

from __future__ import annotations

import os
import re
from itertools import islice

TAIL_BYTES = 1 << 16  # room for an exception and the C++ frames, up to 64, that torch prints after it
KEPT_LINES, LINE_WIDTH = 40, 500
EXCEPTION_LINES = 8  # HCCL gives its code some lines down
ERROR_FILE_BYTES = 1 << 20
_CPP_FRAME = rb"(\[rank\d+\]: ?)?frame #\d+: "
# Colours and cursor moves; titles and links; backspaces.
_CONTROLS = rb"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x08"


def latest_state(line: bytes) -> bytes:
    """Return the last thing that was drawn on a line, which a progress bar draws again after each carriage return."""
    states = re.sub(_CONTROLS, b"", line).split(b"\r")
    return next((state.rstrip() for state in reversed(states) if state.strip()), b"")


def plain_states(data: bytes) -> list[str]:
    """Return the lines that are not blank, each in all its states."""
    states = re.sub(_CONTROLS, b"", data).decode(errors="replace").replace("\r", "\n").split("\n")
    return list(filter(None, map(str.rstrip, states)))


def last_lines(data: bytes, count: int = KEPT_LINES) -> list[str]:
    """Return the last of the plain lines. torch's C++ frames are left out, or they would be all that is kept."""
    states = map(latest_state, reversed(data.split(b"\n")))
    kept = islice((state for state in states if state and not re.match(_CPP_FRAME, state)), count)
    return [state.decode(errors="replace")[:LINE_WIDTH] for state in kept][::-1]


def recorded_exception(path: str) -> str | None:
    """Return the start of the exception that torch's @record has saved in this file."""
    if not os.path.isfile(path):
        return None
    import json

    try:
        with open(path, "rb") as file:
            message = json.loads(file.read(ERROR_FILE_BYTES))["message"]
        text = str(message["message"] if isinstance(message, dict) else message)
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return "an exception that cannot be read"
    return "\n".join(line[:LINE_WIDTH] for line in text.strip().splitlines()[:EXCEPTION_LINES]) or None
