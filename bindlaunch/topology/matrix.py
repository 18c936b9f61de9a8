"""The matrices that `nvidia-smi topo -m` and `npu-smi info -t topo` print, as they are or as people paste them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

# No blank is needed between two cells, since a terminal that wraps a long row can lose it.
CELL = re.compile(r"\s*(NV[0-9]{1,3}|HCCS_SW|HCCS|SIO|PIX|PXB|PHB|NODE|SYS|SOC|NA|X)")
FAST_LINKS = ("NV", "HCCS", "SIO")


class Row(NamedTuple):
    cells: list[str]
    column: int  # its own, which X marks
    words: list[str]  # those that follow the cells


def read_matrix(text: str) -> Iterator[tuple[str, Row]]:
    """Yield each row with its name."""
    for line in re.sub(r"\x1b?\[[0-9;]{1,9}m", "", text).splitlines():
        name, rest = [*line.split(None, 1), "", ""][:2]
        cells, end = [], 0
        while cell := CELL.match(rest, end):
            cells.append(cell[1])
            end = cell.end()
        if cells.count("X") == 1:
            yield name, Row(cells, cells.index("X"), rest[end:].split())


def links_among(rows: list[tuple[str, Row]]) -> dict[tuple[str, str], str]:
    """From devices' PCI addresses and rows, return the links that are better than PCIe."""
    columns = {row.column: address for address, row in rows}
    return {
        (address, columns[column]): cell
        for address, row in rows
        for column, cell in enumerate(row.cells)
        if column in columns and cell.startswith(FAST_LINKS)
    }
