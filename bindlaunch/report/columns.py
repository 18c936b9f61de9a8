"""Plain tables. They wrap nothing, so that they can be searched and pasted into a report."""

from __future__ import annotations

import time
from collections.abc import Sequence


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() + "\n" for row in cells)


def printable(text: str) -> str:
    """Spell out line ends and escape codes, which would break a row or command the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def size(byte_count: int) -> str:
    return f"{byte_count / (1 << 30):.0f} GiB" if byte_count >= 4 << 30 else f"{byte_count / (1 << 20):.0f} MiB"


def cut(text: str, width: int = 100) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def moment(seconds: float) -> str:
    """Return the local time. A damaged file may give one that the calendar lacks."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(min(max(seconds, 0), 1 << 37)))
