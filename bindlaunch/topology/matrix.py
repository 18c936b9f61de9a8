"""The matrices that `nvidia-smi topo -m` and `npu-smi info -t topo` print, as they are or as people paste them."""

from __future__ import annotations

import re

# No blank is needed between two cells, since a terminal that wraps a long row can lose it.
CELL = re.compile(r"\s*(NV[0-9]{1,3}|HCCS_SW|HCCS|SIO|PIX|PXB|PHB|NODE|SYS|SOC|NA|X)")
FAST_LINKS = ("NV", "HCCS", "SIO")


def read_matrix(text: str) -> dict[str, tuple[list[str], list[str]]]:
    """Return each row by its name: its cells, of which X marks its own column, and the words that follow them."""
    rows = {}
    for line in re.sub(r"\x1b?\[[0-9;]{1,9}m", "", text).splitlines():
        name, rest = [*line.split(None, 1), "", ""][:2]
        cells, end = [], 0
        while cell := CELL.match(rest, end):
            cells.append(cell[1])
            end = cell.end()
        if cells.count("X") == 1:
            rows[name] = cells, rest[end:].split()
    return rows


def links_among(rows: list[tuple[str, list[str]]]) -> dict[tuple[str, str], str]:
    """From devices' PCI addresses and cells, return the links that are better than PCIe."""
    columns = {cells.index("X"): address for address, cells in rows}
    return {
        (address, columns[column]): cell
        for address, cells in rows
        for column, cell in enumerate(cells)
        if column in columns and cell.startswith(FAST_LINKS)
    }
