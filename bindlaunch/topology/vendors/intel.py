"""Intel GPUs, numbered as Level Zero numbers them: discrete cards in bus order, and each tile a device."""

from __future__ import annotations

from bindlaunch.idlist import numbered, whole_number
from bindlaunch.notes import warning
from bindlaunch.topology.model import Accelerators, Device, Runtime
from bindlaunch.topology.pci import DEVICES, Card
from bindlaunch.topology.source import Source
from bindlaunch.topology.vendors.model import Search, Vendor
from bindlaunch.topology.vendors.visibility import cut_short

MASK, HIERARCHY, SELECTOR = "ZE_AFFINITY_MASK", "ZE_FLAT_DEVICE_HIERARCHY", "ONEAPI_DEVICE_SELECTOR"
RUNTIME = Runtime((MASK,), ascending_only=True)  # the mask filters, and does not reorder
DRIVERS = ("i915", "xe")
INTEGRATED = "0000:00:02.0"
MAX_TILES = 4
MODELS = {
    0x0BD5: "Max 1550", 0x0BD6: "Max 1550", 0x0BD9: "Max 1100", 0x0BDA: "Max 1100", 0x0BDB: "Max 1100",
    0xE20B: "Arc B580", 0xE211: "Arc Pro B60",
}  # fmt: skip
Unit = tuple[Card, int, int]  # a card, one of its parts, and how many it has


def discover(search: Search) -> Accelerators:
    source, env = search.source, search.env
    cards = [card for card in search.cards if card.driver in DRIVERS or card.device_id in MODELS]
    # Most desktops have a GPU in their processor, and a job there seldom means it.
    wanted = [card for card in cards if card.address != INTEGRATED] or (cards if search.is_named else [])
    if not wanted:
        return Accelerators()
    if env.get("ZE_ENABLE_PCI_ID_DEVICE_ORDER") != "1":
        cards.sort(key=lambda card: card.address == INTEGRATED)
    tiled = [(card, _tiles(source, card)) for card in cards if _opens(source, card)]
    entries = [entry.strip() for entry in env.get(MASK, "").split(",") if entry.strip()]
    shown = (_composite if env.get(HIERARCHY) == "COMPOSITE" else _flat)(tiled, entries)
    devices = []
    for index, (selector, (card, part, parts)) in enumerate(shown.items()):
        if card in wanted:
            location, model = search.pci.locate(card.address), MODELS.get(card.device_id or 0)
            devices.append(Device(index, search.vendor, location, selector, model, part=part, parts=parts))
    notes = cut_short(MASK, env.get(MASK, ""), sum(selector.count(",") + 1 for selector in shown), len(tiled))
    if any(map(str.isdigit, env.get(SELECTOR, ""))):
        notes.append(warning(f"{SELECTOR} may number the GPUs otherwise than the plan does", remedy=f"use {MASK}"))
    places = tuple(search.pci.locate(card.address) for card in wanted)
    return Accelerators(tuple(devices), places, RUNTIME, tuple(notes))


def _opens(source: Source, card: Card) -> bool:
    minors = numbered(source.names(f"{DEVICES}/{card.address}/drm"), "renderD")
    return any(source.opens(f"dev/dri/renderD{minor}") for minor in minors) or not source.is_folder("dev")


def _tiles(source: Source, card: Card) -> int:
    if card.address == INTEGRATED:  # its second gt is for video
        return 1
    folder = f"{DEVICES}/{card.address}"
    stems = [
        f"{folder}/tile",
        *(f"{folder}/drm/card{n}/gt/gt" for n in numbered(source.names(f"{folder}/drm"), "card")),
    ]
    return max(sum(source.is_folder(f"{stem}{tile}") for tile in range(MAX_TILES)) for stem in stems) or 1


def _flat(cards: list[tuple[Card, int]], entries: list[str]) -> dict[str, Unit]:
    """Return the visible devices, each by the entry of a mask that would pick it."""
    units = [(card, tile, tiles) for card, tiles in cards for tile in range(tiles)]
    numbers = set(map(whole_number, entries))
    return {str(number): unit for number, unit in enumerate(units) if not entries or number in numbers}


def _composite(cards: list[tuple[Card, int]], entries: list[str]) -> dict[str, Unit]:
    """A card is one device, of which the mask can show some tiles only."""
    shown: dict[str, Unit] = {}
    for number, (card, tiles) in enumerate(cards):
        named = [tile for tile in range(tiles) if f"{number}.{tile}" in entries]
        if not entries or str(number) in entries:
            shown[str(number)] = card, 0, 1
        elif named:
            selector = ",".join(f"{number}.{tile}" for tile in named)
            shown[selector] = (card, named[0], tiles) if len(named) == 1 else (card, 0, 1)
    return shown


INTEL = Vendor("intel", 0x8086, (), (MASK,), discover)
