"""The text of `nvidia-smi topo -m`. It has no PCI addresses: GPUs count in bus order, and adapters go by name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import islice

from bindlaunch.errors import InputError, counted, excerpt
from bindlaunch.idlist import parse_ids, whole_number
from bindlaunch.topology.locality.hints import Hints, below_switches
from bindlaunch.topology.matrix import Row, links_among, read_matrix
from bindlaunch.topology.model import Accelerators, Nic
from bindlaunch.topology.pci import PciTree, bus_order

MAX_ROWS = 256
GPU, NIC = re.compile(r"GPU[0-9]{1,9}"), re.compile(r"NIC[0-9]{1,9}")
HEADINGS = (r"CPU\s+Affinity", r"NUMA\s+Affinity", r"GPU\s+NUMA\s+ID")


def from_matrix(text: str, found: Accelerators, nics: Sequence[Nic], pci: PciTree) -> Hints:
    rows = _rows(text)
    gpus = list(filter(GPU.fullmatch, rows))
    addresses = {**dict(zip(gpus, _gpu_addresses(found, len(gpus)))), **_adapter_addresses(text, rows, nics)}
    cells = {(name, other): rows[name].cells[rows[other].column] for name in rows for other in rows}
    headings = sum(bool(re.search(heading, text)) for heading in HEADINGS)
    nodes = {name: _node(rows[name].words, headings, pci) for name in gpus}
    for name in rows.keys() - nodes.keys():
        near = {nodes[gpu] for gpu in gpus if cells[name, gpu] in ("PIX", "PXB", "PHB", "NODE")}
        nodes[name] = near.pop() if len(near) == 1 else None
    levels = _switches(cells, ("PIX", "PXB")), _switches(cells, ("PIX",))
    places = {
        address: below_switches(address, nodes[name], tuple(level[name] for level in levels if name in level))
        for name, address in addresses.items()
    }
    links = links_among([(addresses[name], rows[name]) for name in gpus])
    return Hints("nvidia-smi's matrix", places, links or None)


def _rows(text: str) -> dict[str, Row]:
    # A title such as "Dell XE9680" looks like a row of one cell.
    found = ((name, row) for name, row in read_matrix(text) if GPU.fullmatch(name) or len(row.cells) > 1)
    rows = dict(islice(found, MAX_ROWS + 1))
    gpus = list(filter(GPU.fullmatch, rows))
    if not gpus:
        raise InputError("it is neither XML nor a matrix of GPUs")
    if len(rows) > MAX_ROWS:
        raise InputError(f"its matrix has more than {MAX_ROWS} rows")
    width = max(len(gpus), len(rows[gpus[0]].cells))
    if cut := next((name for name, row in rows.items() if len(row.cells) != width), None):
        raise InputError(f"its row {excerpt(cut)} is not as long as the matrix is wide, as when a terminal wraps lines")
    return rows


def _gpu_addresses(found: Accelerators, count: int) -> list[str]:
    """The text may be of the whole machine, or of a container that has some of its GPUs."""
    for places in (found.cards, [device.location for device in found.devices]):
        addresses = sorted({place.pci for place in places if place.pci}, key=bus_order)
        if len(addresses) == count and found.vendor == "nvidia":
            return addresses
    here = len(found.cards) if found.vendor == "nvidia" else 0
    raise InputError(f"it has {counted(count, 'GPU')}, and this machine has {here} of NVIDIA's")


def _adapter_addresses(text: str, rows: Iterable[str], nics: Sequence[Nic]) -> dict[str, str]:
    """Old drivers print an adapter's own name. New ones print NIC0, and explain that in a legend."""
    legend = dict(re.findall(rf"\b({NIC.pattern}):[ \t]*(\S+)", text))
    names = {row: legend.get(row, row) for row in rows}
    if nics and (unnamed := next(filter(NIC.fullmatch, names.values()), None)):
        raise InputError(f"it lacks the line of its NIC Legend that says which adapter {unnamed} is")
    known = {nic.name: nic.location.pci for nic in nics}
    return {row: address for row, name in names.items() if (address := known.get(name))}


def _node(words: list[str], headings: int, pci: PciTree) -> int | None:
    """Go by the CPUs, as the text may be of a machine with other NUMA settings. Their cell can be empty, or N/A."""
    cpus, node, *_ = [*(["N/A"] if len(words) < headings else []), *words, "N/A", "N/A"]
    try:
        return pci.node_holding(parse_ids(cpus))
    except InputError:
        return whole_number(node)


def _switches(cells: dict[tuple[str, str], str], kinds: tuple[str, ...]) -> dict[str, str]:
    """Name a switch for each group that these cells connect. NVLink hides two GPUs' cell, so others must join them."""
    groups: dict[str, set[str]] = {}
    for (one, other), cell in cells.items():
        if cell in kinds and other not in groups.get(one, ()):
            group = groups.get(one, {one}) | groups.get(other, {other})
            groups.update(dict.fromkeys(group, group))
    return {name: f"{kinds[-1]}-{min(group)}" for name, group in groups.items()}
