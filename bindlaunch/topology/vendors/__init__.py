"""Accelerators. A vendor is one module with one record, which is listed here."""

from __future__ import annotations

from collections.abc import Mapping

from bindlaunch.errors import PlacementError
from bindlaunch.notes import Message, warning
from bindlaunch.topology.model import Accelerators, Topology
from bindlaunch.topology.pci import VGA, Card, PciTree, bus_order
from bindlaunch.topology.source import Source
from bindlaunch.topology.tools import ToolError
from bindlaunch.topology.vendors import ascend, gaudi, intel, kfd, nvidia
from bindlaunch.topology.vendors.model import Search, Vendor

VENDORS = (nvidia.NVIDIA, kfd.AMD, kfd.HYGON, ascend.ASCEND, intel.INTEL, gaudi.GAUDI)
BY_NAME = {vendor.name: vendor for vendor in VENDORS}
VISIBILITY_VARIABLES = tuple(dict.fromkeys(name for vendor in VENDORS for name in vendor.visibility_variables))
# Cards that a virtual machine or a display-only driver has taken.
FOREIGN_DRIVERS = ("vfio-pci", "pci-stub", "nouveau", "radeon")


def find_accelerators(
    source: Source, pci: PciTree, env: Mapping[str, str], wanted: str | None
) -> tuple[Accelerators, ...]:
    """Return each vendor's devices, or only the wanted one's. The likeliest to be meant for computing come first."""
    if wanted == "none":
        return ()
    cards, device_files, results = _in_service(pci.cards()), source.names("dev"), []
    for vendor in VENDORS:
        own = [card for card in cards if card.vendor_id == vendor.pci_id]
        if wanted in (None, vendor.name) and (own or _shows_driver(source, vendor, device_files)):
            search = Search(vendor.name, source, pci, own, env, is_named=wanted is not None)
            results.append(vendor.discover(search)._replace(vendor=vendor.name))
    headless = {card.address for card in cards if card.pci_class != VGA}

    def merit(found: Accelerators) -> tuple[bool, bool, bool, int, bool]:
        real = bool(found.devices or found.cards) and not found.integrated
        computes = any(card.pci in headless for card in found.cards)
        # Notes cast doubt on devices that were found, and explain why none was.
        return real, bool(found.devices), computes, len(found.devices), bool(found.notes) != bool(found.devices)

    return tuple(sorted(results, key=merit, reverse=True))


def _shows_driver(source: Source, vendor: Vendor, device_files: list[str]) -> bool:
    is_its_board = bool(vendor.release_file) and source.read(vendor.release_file) is not None
    has_file = any(name in device_files for name in vendor.device_files)
    return is_its_board or has_file or source.is_folder(f"proc/driver/{vendor.name}")


def with_vendor(topology: Topology, wanted: str | None) -> Topology:
    """Return the machine with the wanted vendor's devices in use, or else the likeliest one's."""
    kept = tuple(found for found in topology.by_vendor if wanted in (None, found.vendor))
    chosen = kept[0] if kept else Accelerators()
    if wanted not in (None, "none") and not chosen.devices:
        cause = f" ({chosen.notes[0]})" if chosen.notes else ""
        raise PlacementError(f"--vendor {wanted}: no such device can be used{cause}", remedy="see `bindlaunch topo`")
    cards = {*chosen.cards, *(device.location for device in chosen.devices)}
    with_cpus, outdated = {core.node for core in topology.cores}, _notes(topology.by_vendor)
    return topology._replace(
        nodes=tuple(
            node._replace(device_memory=chosen.memory_as_nodes and node.id not in with_cpus) for node in topology.nodes
        ),
        devices=chosen.devices,
        cards=tuple(sorted((card for card in cards if card.pci), key=lambda card: bus_order(card.pci))),
        runtime=chosen.runtime,
        messages=(*(message for message in topology.messages if message not in outdated), *_notes(kept)),
        by_vendor=kept,
    )


def with_links(topology: Topology, source: Source) -> Topology:
    """Add the links between the devices. A plain launch has no use for them, and NVML can take seconds to tell."""
    if topology.links is not None or len(topology.devices) < 2:
        return topology
    vendor = BY_NAME[topology.devices[0].vendor]
    if not vendor.links:
        return topology._replace(links={}, link_problem=f"bindlaunch cannot read the links of {vendor.name} devices")
    try:
        return topology._replace(links=vendor.links(source, topology.devices))
    except ToolError as error:
        return topology._replace(links={}, link_problem=f"the vendor's tool {error}")


def _notes(ranked: tuple[Accelerators, ...]) -> tuple[Message, ...]:
    if not ranked:
        return ()
    others = " or ".join(found.vendor for found in ranked[1:] if found.devices and not found.integrated)
    choice = warning(f"using the {ranked[0].vendor} devices, not the {others} ones", remedy="choose with --vendor")
    return (*ranked[0].notes, choice) if others else ranked[0].notes


def _in_service(cards: list[Card]) -> list[Card]:
    """Leave out the cards that no job can use: a foreign driver's, and those that their vendor's has passed over."""
    cards = [card for card in cards if card.driver not in FOREIGN_DRIVERS]
    with_driver = {card.vendor_id for card in cards if card.driver}
    return [card for card in cards if card.driver or card.vendor_id not in with_driver]
