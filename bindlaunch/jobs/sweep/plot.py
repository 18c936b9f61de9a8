"""A metric against each axis, as SVG."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from bindlaunch.jobs.metrics import as_number
from bindlaunch.jobs.sweep.measuring import finite
from bindlaunch.report import svg
from bindlaunch.report.svg import Box

WIDTH, HEIGHT, MARGIN, LEFT = 300, 200, 14, 62
MOST_LABELS, LONGEST_NUMBER = 5, 7
DOT, BEST_DOT, GRID = "#2f6fb3", "#d1495b", "#e4e7eb"
Scale = tuple[Callable[[str], float], list[str]]  # where a cell lies, from 0 to 1, and the cells to label


def plot(metric: str, values: Sequence[float], axes: Mapping[str, Sequence[str]], best: int | None) -> str:
    """`axes` holds each trial's value on each axis, and `best` is the place of the trial to point out."""
    heights = [repr(value) for value in values]
    panels = [_panel(name, cells, heights, best) for name, cells in axes.items()]
    page = svg.flow([svg.text(metric, 15, bold=True), svg.flow(panels, 3 * (LEFT + WIDTH + 20), 20)], 0, 8)
    return svg.document(svg.framed(page, 16, "#ffffff"))


def _panel(name: str, cells: Sequence[str], heights: Sequence[str], best: int | None) -> Box:
    (across, columns), (up, rows) = _scale(cells), _scale(heights)

    def x(cell: str) -> float:
        return LEFT + 2 * MARGIN + across(cell) * (WIDTH - 4 * MARGIN)

    def y(cell: str) -> float:
        return HEIGHT - MARGIN - up(cell) * (HEIGHT - 2 * MARGIN)

    parts = [f'<rect x="{LEFT}" width="{WIDTH}" height="{HEIGHT}" fill="none" stroke="#9aa5b1"/>']
    for cell in rows:
        label = svg.text(f"{float(cell):.4g}", 10, LEFT)
        parts += [
            f'<path d="M{LEFT} {y(cell):.1f}h{WIDTH}" stroke="{GRID}"/>',
            svg.moved(label, LEFT - 4 - label.width, y(cell) - 7),
        ]
    for cell in columns:
        number = finite(as_number(cell)) if len(cell) > LONGEST_NUMBER else None
        label = svg.text(cell or "null" if number is None else f"{number:.2g}", 10, WIDTH / len(columns))
        parts.append(svg.moved(label, x(cell) - label.width / 2, HEIGHT + 3))
    dots = dict.fromkeys(
        f'<circle cx="{x(cell):.0f}" cy="{y(height):.0f}" r="3"/>' for cell, height in zip(cells, heights)
    )
    parts.append(f'<g fill="{DOT}" fill-opacity="0.6">{"".join(dots)}</g>')
    if best is not None:
        parts.append(f'<circle cx="{x(cells[best]):.0f}" cy="{y(heights[best]):.0f}" r="5" fill="{BEST_DOT}"/>')
    title = svg.text(name, 12, WIDTH, bold=True)
    parts.append(svg.moved(title, LEFT + (WIDTH - title.width) / 2, HEIGHT + 20))
    return Box(LEFT + WIDTH, HEIGHT + 38, "".join(parts))


def _scale(cells: Sequence[str]) -> Scale:
    """Numbers lie by their size, on a logarithmic scale if they span two decades, and anything else evenly."""
    distinct = list(dict.fromkeys(cells))
    numbers = {cell: number for cell in distinct if (number := finite(as_number(cell))) is not None}
    if len(numbers) < len(distinct):
        numbers = {cell: place for place, cell in enumerate(distinct)}
    elif 0 < 100 * min(numbers.values()) <= max(numbers.values()):
        numbers = {cell: math.log(number) for cell, number in numbers.items()}
    low, high = min(numbers.values()), max(numbers.values())
    places = {cell: (number - low) / (high - low) if high > low else 0.5 for cell, number in numbers.items()}
    labels: list[str] = []
    for cell in sorted(places, key=places.__getitem__):
        if not labels or places[cell] - places[labels[-1]] >= 1 / MOST_LABELS:
            labels.append(cell)
    return places.__getitem__, labels
