"""The PCI tree: which functions might be accelerators, and where each is plugged in."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Optional

from bindlaunch.topology.model import Location
from bindlaunch.topology.source import Source

DEVICES = "sys/bus/pci/devices"
VGA, GPU_3D, DISPLAY, COPROCESSOR, ACCELERATOR = 0x0300, 0x0302, 0x0380, 0x0B40, 0x1200
CARD_CLASSES = (VGA, GPU_3D, DISPLAY, COPROCESSOR, ACCELERATOR)


class Card(NamedTuple):
    address: str
    vendor_id: Optional[int]
    device_id: Optional[int]
    pci_class: int
    driver: Optional[str]


def normal_address(text: str) -> Optional[str]:
    """Spell an address as sysfs does: vendors' tools use capitals, and domains of eight digits or none."""
    try:
        domain, bus, slot, function = (int(part, 16) for part in ["0", *text.replace(".", ":").split(":")][-4:])
    except ValueError:
        return None
    return f"{domain:04x}:{bus:02x}:{slot:02x}.{function:x}"


def bus_order(address: Optional[str]) -> tuple[int, str]:
    """Sort key under which domain 10000 follows domain ffff."""
    return len(address or ""), address or ""


class PciTree:
    def __init__(self, source: Source, node_of: Mapping[int, int], nodes: Collection[int]) -> None:
        self._source, self._node_of, self._nodes = source, node_of, nodes
        self.has_several_nodes = len(nodes) > 1

    def cards(self) -> list[Card]:
        """Return the functions whose class an accelerator may have, in bus order."""
        source, cards = self._source, []
        for address in sorted(source.names(DEVICES), key=bus_order):
            folder = f"{DEVICES}/{address}"
            pci_class = (source.integer(f"{folder}/class", 16) or 0) >> 8
            if pci_class in CARD_CLASSES:
                vendor, device = source.integer(f"{folder}/vendor", 16), source.integer(f"{folder}/device", 16)
                driver = (source.resolve(f"{folder}/driver") or "driver").rpartition("/")[2]
                cards.append(Card(address, vendor, device, pci_class, None if driver == "driver" else driver))
        return cards

    def locate(self, address: Optional[str]) -> Location:
        return self.locate_path(f"{DEVICES}/{address}") if address else Location()

    def locate_path(self, path: str) -> Location:
        """Find the PCI function at or above a sysfs path."""
        parts = (self._source.resolve(path) or "").split("/")
        steps = [depth for depth, part in enumerate(parts) if part.count(":") == 2 and normal_address(part) == part]
        if not steps:
            return Location()
        folders = ["/".join(parts[: depth + 1]) for depth in reversed(steps)]
        node = next((node for node in map(self._node_at, folders) if node is not None), None)
        top = next((depth for depth, part in enumerate(parts) if part.startswith("pci") and ":" in part), steps[-1])
        return Location(parts[steps[-1]], node, tuple(parts[top : steps[-1]]))

    def node_holding(self, cpus: Collection[int]) -> Optional[int]:
        """Return the node that has all these CPUs, if the machine has a choice of nodes."""
        nodes = {self._node_of[cpu] for cpu in cpus if cpu in self._node_of}
        return nodes.pop() if len(nodes) == 1 and self.has_several_nodes else None

    def _node_at(self, folder: str) -> Optional[int]:
        node = self._source.integer(f"{folder}/numa_node")
        if node in self._nodes:
            return node
        return self.node_holding(self._source.ids(f"{folder}/local_cpulist", f"{folder}/local_cpus") or ())
