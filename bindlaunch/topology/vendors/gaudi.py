"""Intel Gaudi. Its runtime goes by module id, a place on the board; the number of a device file can change at boot."""

from __future__ import annotations

from bindlaunch.idlist import numbered, whole_number
from bindlaunch.notes import Message, warning
from bindlaunch.topology.model import Accelerators, Device, Runtime
from bindlaunch.topology.pci import normal_address
from bindlaunch.topology.vendors.model import Search, Vendor
from bindlaunch.topology.vendors.visibility import cut_short

VARIABLE = "HABANA_VISIBLE_MODULES"
# On new kernels and on old: where a device's attributes are, and its device file
LAYOUTS = (("sys/class/accel", "accel", "/device", "dev/accel/accel"), ("sys/class/habanalabs", "hl", "", "dev/hl"))
MODELS = {0x1000: "Gaudi", 0x1010: "Gaudi", 0x1020: "Gaudi 2", 0x1060: "Gaudi 3"}


def discover(search: Search) -> Accelerators:
    notes, models = list[Message](), {card.address: MODELS.get(card.device_id or 0) for card in search.cards}
    modules = _modules(search, notes)
    listed, value = sorted(modules), search.env.get(VARIABLE, "")
    if value.strip() not in ("", "all"):
        named = dict.fromkeys(whole_number(entry.strip()) for entry in value.split(","))
        listed = [module for module in named if module is not None and module in modules]
        notes += cut_short(VARIABLE, value, len(listed), len(modules))
    devices = tuple(
        Device(index, search.vendor, search.pci.locate(modules[module]), str(module), models[modules[module]], module)
        for index, module in enumerate(listed)
    )
    # Without the variable, local rank i asks for module i, which a container need not have.
    defaults = () if listed == list(range(len(listed))) else ((VARIABLE, ",".join(map(str, listed))),)
    runtime = Runtime((VARIABLE,), () if VARIABLE in search.env else defaults)
    return Accelerators(devices, tuple(map(search.pci.locate, models)), runtime, tuple(notes))


def _modules(search: Search, notes: list[Message]) -> dict[int, str]:
    """Return the PCI address of each module that this job may open."""
    listed = _listed_by_driver(search)
    if not listed and search.source.is_folder("dev"):
        notes.append(warning("no habanalabs driver is loaded, so the Gaudis on the bus cannot be used"))
        return {}
    modules = {module: address for address, (module, _) in listed.items() if module is not None}
    if not listed or len(modules) < len(listed):
        text = "the Gaudis' module ids are unknown, so they are taken in the order of the PCI bus, a guess"
        notes.append(warning(text))
        modules = dict(enumerate(card.address for card in search.cards))
    opening = {address for address, (_, opens) in listed.items() if opens}
    return {module: address for module, address in modules.items() if address in opening or not listed}


def _listed_by_driver(search: Search) -> dict[str, tuple[int | None, bool]]:
    """Return, by PCI address, each card's module id and whether its device file opens."""
    source, ours = search.source, {card.address for card in search.cards}
    listed: dict[str, tuple[int | None, bool]] = {}
    for folder, stem, inner, device_file in LAYOUTS:
        for number in numbered(source.names(folder), stem):
            attributes = f"{folder}/{stem}{number}{inner}"
            address = normal_address(source.read(f"{attributes}/pci_addr") or "")
            address = address or search.pci.locate_path(attributes).pci
            if address in ours and address not in listed:  # other vendors' drivers use the class too
                listed[address] = source.integer(f"{attributes}/module_id"), source.opens(f"{device_file}{number}")
    return listed


GAUDI = Vendor("gaudi", 0x1DA3, (), (VARIABLE,), discover)
