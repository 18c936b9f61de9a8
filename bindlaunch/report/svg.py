"""Boxes that know their size, laid out in rows and written as SVG."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from bindlaunch.report.columns import printable

INK = "#1f2933"
LETTER_WIDTH = 0.6  # of the font's size: a cautious average


class Box(NamedTuple):
    width: float
    height: float
    markup: str


def text(content: str, size: int = 12, width: float = 10_000, colour: str = INK, bold: bool = False) -> Box:
    room = int(width / (size * LETTER_WIDTH))
    shown = content if len(content) <= room else content[: room - 3] + "..."
    weight = ' font-weight="bold"' if bold else ""
    markup = f'<text y="{size}" font-size="{size}" fill="{colour}"{weight}>{_escaped(shown)}</text>'
    return Box(len(shown) * size * LETTER_WIDTH, size + 3, markup)


def tile(
    width: float, height: float, fill: str, lines: Sequence[str], tooltip: str, colour: str = INK, radius: int = 3
) -> Box:
    """A filled rectangle with centred lines, of which the first is the largest."""
    markup = (
        f'<title>{_escaped(tooltip)}</title><rect width="{width:g}" height="{height:g}" rx="{radius}" fill="{fill}"/>'
    )
    for number, line in enumerate(lines):
        size = 9 if number else 11
        shown = line[: int(width / (size * LETTER_WIDTH)) + 1]
        baseline = height / 2 + 4 + 12 * number - 6 * (len(lines) - 1)
        markup += (
            f'<text x="{width / 2:g}" y="{baseline:g}" font-size="{size}" fill="{colour}" '
            f'text-anchor="middle">{_escaped(shown)}</text>'
        )
    return Box(width, height, markup)


def flow(boxes: Sequence[Box], width: float, gap: float) -> Box:
    """Set boxes side by side, starting a new row where `width` is used up. A width of 0 makes a column."""
    x = y = row_height = widest = 0.0
    parts = []
    for box in boxes:
        if x and x + box.width > width:
            x, y, row_height = 0, y + row_height + gap, 0
        parts.append(moved(box, x, y))
        widest, row_height = max(widest, x + box.width), max(row_height, box.height)
        x += box.width + gap
    return Box(widest, y + row_height, "".join(parts))


def framed(inner: Box, padding: float, fill: str, stroke: str = "none") -> Box:
    width, height = inner.width + 2 * padding, inner.height + 2 * padding
    frame = f'<rect width="{width:g}" height="{height:g}" rx="5" fill="{fill}" stroke="{stroke}"/>'
    return Box(width, height, frame + moved(inner, padding, padding))


def outlined(box: Box) -> Box:
    size = f'width="{box.width - 2:g}" height="{box.height - 2:g}"'
    outline = f'<rect x="1" y="1" {size} rx="3" fill="none" stroke="{INK}" stroke-width="2"/>'
    return box._replace(markup=box.markup + outline)


def document(box: Box) -> str:
    size = f'width="{box.width:g}" height="{box.height:g}" viewBox="0 0 {box.width:g} {box.height:g}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="Helvetica, Arial, sans-serif">\n'
        f"{box.markup}</svg>\n"
    )


def moved(box: Box, x: float, y: float) -> str:
    return f'<g transform="translate({x:g} {y:g})">{box.markup}</g>\n'


def _escaped(content: str) -> str:
    return escape(printable(content)).encode("ascii", "xmlcharrefreplace").decode()
