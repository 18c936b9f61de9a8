"""What a vendor's module is given, and the one record with which it describes itself."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Optional

from bindlaunch.topology.model import Accelerators, Device, Links
from bindlaunch.topology.pci import Card, PciTree
from bindlaunch.topology.source import Source

Use = tuple[int, str, int]  # a pid, the address of a device, and how much memory it has there


class Search(NamedTuple):
    vendor: str
    source: Source
    pci: PciTree
    cards: Sequence[Card]  # this vendor's, in bus order
    env: Mapping[str, str]
    is_named: bool = False  # by --vendor


class Vendor(NamedTuple):
    name: str
    pci_id: int
    device_files: tuple[str, ...]  # in /dev; each shows the driver where the PCI bus is hidden
    visibility_variables: tuple[str, ...]  # all that its runtime reads
    discover: Callable[[Search], Accelerators]
    release_file: str = ""  # shows a board whose accelerator is on no bus
    # These may run a tool, and raise ToolError.
    links: Optional[Callable[[Source, Sequence[Device]], Links]] = None
    near_nodes: Optional[Callable[[Source], Mapping[str, frozenset[int]]]] = None  # by PCI address
    users: Optional[Callable[[Source], Iterable[Use]]] = None  # the driver's list of processes
    counters: Optional[Callable[[Source], Mapping[str, Mapping[str, int]]]] = None  # of its health, by PCI address
