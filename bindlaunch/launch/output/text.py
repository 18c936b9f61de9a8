"""What a rank's bytes say, once the colours and the redrawing meant for a terminal are taken out."""

from __future__ import annotations

import re

# Colours and cursor moves; titles and links; backspaces.
_CONTROLS = rb"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x08"


def latest_state(line: bytes) -> bytes:
    """Return the last thing that was drawn on a line, which a progress bar draws again after each carriage return."""
    states = re.sub(_CONTROLS, b"", line).split(b"\r")
    return next((state.rstrip() for state in reversed(states) if state.strip()), b"")


def plain_lines(data: bytes) -> list[str]:
    """Return the lines that are not blank, each in its latest state."""
    return [state.decode(errors="replace") for state in map(latest_state, data.split(b"\n")) if state]
