"""Read the output of Ascend's npu-smi, whose layout differs from chip to chip."""

import contextlib
import re
from typing import NamedTuple, Optional

from bindlaunch.errors import InputError
from bindlaunch.idlist import parse_ids, whole_number
from bindlaunch.topology.pci import normal_address


class Chip(NamedTuple):
    card: int
    chip: int
    model: str
    address: Optional[str] = None
    logical_id: Optional[int] = None
    physical_id: Optional[int] = None


def parse_info(text: str) -> list[Chip]:
    """Read `npu-smi info`: two rows a chip, above a table of processes that has rows much like them."""
    rows = [
        [cell.split() for cell in line.strip().strip("|").split("|")]
        for line in text.partition("Process id")[0].splitlines()
        if line.lstrip().startswith("|")
    ]
    if any(row[:2] == [["NPU", "ID"], ["Name"]] for row in rows):
        # The 950 has the id and the name in cells of their own, and below them no chip's id.
        rows = [[row[0] + row[1] or ["0"], *row[2:]] for row in rows if len(row) > 1]
    second_id = next((row[0][1] for row in rows if row[0][:1] == ["Chip"] and len(row[0]) > 1), None)
    chips = []
    for upper, lower in zip(rows, rows[1:]):
        if len(upper) < 3 or len(lower) < 3 or len(upper[0]) < 2 or not lower[0] or not lower[1]:
            continue
        card, ids = whole_number(upper[0][0]), [whole_number(word) for word in lower[0]]
        address = normal_address(lower[1][0])
        if card is not None and ids[0] is not None and None not in ids and (address or lower[1] == ["NA"]):
            extra = ids[1] if len(ids) > 1 else None
            logical, physical = (None, extra) if second_id == "Phy-ID" else (extra, None)
            chips.append(Chip(card, ids[0], " ".join(upper[0][1:]), address, logical, physical))
    return chips


def parse_processes(text: str) -> list[tuple[int, ...]]:
    """Return card, chip, pid and memory of each row in the table at the end of `npu-smi info`."""
    row = r"(?m)^\| *([0-9]+) +([0-9]+) *\| *([0-9]+) *\|[^|]*\| *([0-9]+)"
    return [tuple(map(int, numbers)) for numbers in re.findall(row, text.partition("Process id")[2])]


def parse_mapping(text: str) -> list[Chip]:
    """Read `npu-smi info -m`, by the names of its columns."""
    rows = [re.split(r"\s{2,}|\t", line.strip()) for line in text.splitlines()]
    header = next((row for row in rows if "NPU ID" in row), [])
    chips = []
    for row in rows:
        cells = dict(zip(header, row))
        card, chip = whole_number(cells.get("NPU ID")), whole_number(cells.get("Chip ID"))
        logical = whole_number(cells.get("Chip Logic ID", cells.get("NPU ID")))
        model = cells.get("Chip Name", "")
        if card is not None and chip is not None and logical is not None and model != "Mcu":
            chips.append(Chip(card, chip, model, None, logical, whole_number(cells.get("Chip Phy-ID"))))
    return chips


def parse_board(text: str) -> Optional[str]:
    """Return the PCI address in `npu-smi info -t board`."""
    found = re.search(r"PCIe Bus Info[ \t]*:[ \t]*(\S+)", text)
    return normal_address(found[1]) if found else None


def parse_affinities(text: str) -> dict[int, frozenset[int]]:
    """Return the CPUs near each NPU from `npu-smi info -t topo`. The 910C names none."""
    near = {}
    for words in map(str.split, text.splitlines()):
        if words and words[0].startswith("NPU") and (number := whole_number(words[0][3:])) is not None:
            with contextlib.suppress(InputError):
                near[number] = parse_ids(words[-1])
    return near
