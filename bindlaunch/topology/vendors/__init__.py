"""Accelerators. Each vendor has a module with `discover(search) -> Found` and a row in VENDORS."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import NamedTuple

from bindlaunch.errors import PlacementError
from bindlaunch.notes import Message, warning
from bindlaunch.topology.model import Device, Location, Runtime
from bindlaunch.topology.pci import VGA, Card, PciTree
from bindlaunch.topology.source import Source

# name: (module, PCI vendor id, a file in /dev that shows the driver where the PCI bus is hidden)
VENDORS = {
    "nvidia": ("nvidia", 0x10DE, "nvidiactl"),
    "amd": ("kfd", 0x1002, "kfd"),
    "hygon": ("kfd", 0x1D94, "mkfd"),
    "ascend": ("ascend", 0x19E5, "davinci_manager"),
}
VISIBILITY_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ASCEND_RT_VISIBLE_DEVICES",
)
# Cards that a virtual machine or a display-only driver has taken.
FOREIGN_DRIVERS = ("vfio-pci", "pci-stub", "nouveau", "radeon")


class Search(NamedTuple):
    vendor: str
    source: Source
    pci: PciTree
    cards: Sequence[Card]  # this vendor's, in bus order
    env: Mapping[str, str]


class Found(NamedTuple):
    devices: tuple[Device, ...] = ()
    cards: tuple[Location, ...] = ()
    runtime: Runtime = Runtime()
    notes: tuple[Message, ...] = ()
    integrated: bool = False  # all it has is a processor's built-in GPU
    memory_as_nodes: bool = False  # NUMA nodes without CPUs may be its devices' memory


def find_accelerators(source: Source, pci: PciTree, env: Mapping[str, str], wanted: str | None) -> Found:
    """Return one vendor's devices: those asked for, or the likeliest to be meant for computing."""
    if wanted == "none":
        return Found()
    cards = _in_service(pci.cards())
    device_files = source.names("dev")
    results: dict[str, Found] = {}
    for vendor, (module, vendor_id, device_file) in VENDORS.items():
        own = [card for card in cards if card.vendor_id == vendor_id]
        if wanted in (None, vendor) and (
            own or device_file in device_files or source.is_folder(f"proc/driver/{vendor}")
        ):
            results[vendor] = import_module(f"{__name__}.{module}").discover(Search(vendor, source, pci, own, env))
    headless = {card.address for card in cards if card.pci_class != VGA}

    def merit(vendor: str) -> tuple[bool, bool, bool, int, bool]:
        found = results[vendor]
        real = bool(found.devices or found.cards) and not found.integrated
        computes = any(card.pci in headless for card in found.cards)
        # Notes cast doubt on devices that were found, and explain why none was.
        return real, bool(found.devices), computes, len(found.devices), bool(found.notes) != bool(found.devices)

    ranked = sorted(results, key=merit, reverse=True)
    best = results[ranked[0]] if ranked else Found()
    if wanted and not best.devices:
        cause = f" ({best.notes[0]})" if best.notes else ""
        raise PlacementError(f"--vendor {wanted}: no such device can be used{cause}", remedy="see `bindlaunch topo`")
    others = [vendor for vendor in ranked[1:] if results[vendor].devices and not results[vendor].integrated]
    if others:
        note = warning(
            f"using the {ranked[0]} devices, not the {' or '.join(others)} ones", remedy="choose with --vendor"
        )
        best = best._replace(notes=(*best.notes, note))
    return best


def _in_service(cards: list[Card]) -> list[Card]:
    """Leave out the cards that no job can use: a foreign driver's, and those that their vendor's has passed over."""
    cards = [card for card in cards if card.driver not in FOREIGN_DRIVERS]
    with_driver = {card.vendor_id for card in cards if card.driver}
    return [card for card in cards if card.driver or card.vendor_id not in with_driver]
