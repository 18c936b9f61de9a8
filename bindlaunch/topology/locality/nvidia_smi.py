"""The text of `nvidia-smi topo -m`. It has no PCI addresses: GPUs count in bus order, and adapters go by name."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence

from bindlaunch.errors import InputError, counted
from bindlaunch.idlist import parse_ids, whole_number
from bindlaunch.topology.locality.hints import Hints, below_switches
from bindlaunch.topology.matrix import links_among, read_matrix
from bindlaunch.topology.model import Accelerators, Nic
from bindlaunch.topology.pci import PciTree, bus_order

MAX_ROWS = 256
HEADINGS = (r"CPU\s+Affinity", r"NUMA\s+Affinity", r"GPU\s+NUMA\s+ID")


def from_matrix(text: str, found: Accelerators, nics: Sequence[Nic], pci: PciTree) -> Hints:
    rows = read_matrix(text)
    gpus = [name for name in rows if re.fullmatch(r"GPU[0-9]+", name)]
    if not gpus or len(rows) > MAX_ROWS:
        raise InputError(f"it is neither XML nor a matrix of GPUs with at most {MAX_ROWS} rows")
    width = len(rows[gpus[0]][0])
    if cut := next((name for name, (cells, _) in rows.items() if len(cells) != width or width < len(gpus)), None):
        raise InputError(f"its row {cut} is not as long as the matrix is wide, as when a terminal wraps lines")
    addresses = dict(zip(gpus, _addresses(found, len(gpus))))
    legend, by_name = dict(re.findall(r"\b(NIC[0-9]{1,9}):[ \t]*(\S+)", text)), {nic.name: nic for nic in nics}
    for name in rows:
        if (nic := by_name.get(legend.get(name, name))) and nic.location.pci:
            addresses[name] = nic.location.pci
    columns = {name: cells.index("X") for name, (cells, _) in rows.items()}
    cells = {(name, other): rows[name][0][column] for name in rows for other, column in columns.items()}
    headings = sum(bool(re.search(heading, text)) for heading in HEADINGS)
    nodes = {name: _node(rows[name][1], headings, pci) for name in gpus}
    for name in rows.keys() - nodes.keys():
        near = {nodes[gpu] for gpu in gpus if cells[name, gpu] in ("PIX", "PXB", "PHB", "NODE")}
        nodes[name] = near.pop() if len(near) == 1 else None
    levels = _switches(cells, ("PIX", "PXB")), _switches(cells, ("PIX",))
    places = {
        address: below_switches(address, nodes[name], tuple(level[name] for level in levels if name in level))
        for name, address in addresses.items()
    }
    links = links_among([(addresses[name], rows[name][0]) for name in gpus])
    return Hints("nvidia-smi's matrix", places, links or None)


def _addresses(found: Accelerators, count: int) -> list[str]:
    """The text may be of the whole machine, or of a container that has some of its GPUs."""
    for places in (found.cards, [device.location for device in found.devices]):
        addresses = sorted({place.pci for place in places if place.pci}, key=bus_order)
        if len(addresses) == count and found.vendor == "nvidia":
            return addresses
    here = len(found.cards) if found.vendor == "nvidia" else 0
    raise InputError(f"it has {counted(count, 'GPU')}, and this machine has {here} of NVIDIA's")


def _node(words: list[str], headings: int, pci: PciTree) -> int | None:
    """The CPUs' cell can be empty. The last, GPU NUMA ID, is the GPU's own memory and no place to bind to."""
    cpus, node, *_ = [*[""] * (len(words) < headings), *words, "", ""]
    if (number := whole_number(node)) is not None:
        return number
    with contextlib.suppress(InputError):
        return pci.node_holding(parse_ids(cpus))
    return None


def _switches(cells: dict[tuple[str, str], str], kinds: tuple[str, ...]) -> dict[str, str]:
    """Name a switch for each group that these cells connect. NVLink hides two GPUs' cell, so others must join them."""
    groups: dict[str, set[str]] = {}
    for (one, other), cell in cells.items():
        if cell in kinds and other not in groups.get(one, ()):
            group = groups.get(one, {one}) | groups.get(other, {other})
            groups.update(dict.fromkeys(group, group))
    return {name: f"{kinds[-1]}-{min(group)}" for name, group in groups.items()}
