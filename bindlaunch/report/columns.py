"""Plain tables. Nothing is cut or wrapped, so that they can be searched and pasted into a report."""

from __future__ import annotations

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
