"""Ascend NPUs. Only npu-smi knows which PCI function a chip is: the order of the bus says nothing.

A chip has a physical id (/dev/davinciN, rank tables), a logical id (ASCEND_RT_VISIBLE_DEVICES) that counts the chips
of this host or container, and an index (set_device) that counts the visible ones.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence

from bindlaunch.idlist import numbered, whole_number
from bindlaunch.notes import Message, warning
from bindlaunch.topology.model import Accelerators, Device, Links, Location, Runtime
from bindlaunch.topology.pci import ACCELERATOR, VGA, Card
from bindlaunch.topology.source import Source
from bindlaunch.topology.tools import ToolError, ToolTimeoutError
from bindlaunch.topology.vendors.model import Search, Use, Vendor
from bindlaunch.topology.vendors.npu_smi import (
    Chip,
    parse_affinities,
    parse_board,
    parse_info,
    parse_mapping,
    parse_processes,
)
from bindlaunch.topology.vendors.visibility import cut_short

VARIABLE = "ASCEND_RT_VISIBLE_DEVICES"
RUNTIME = Runtime(
    (VARIABLE,), ascending_only=True, synonyms=(("ASCEND_DEVICE_ID", "DEVICE_ID"), ("DEVICE_NUM", "LOCAL_WORLD_SIZE"))
)
MODELS = {0xD100: "310", 0xD500: "310P", 0xD801: "910", 0xD802: "910B", 0xD803: "910C", 0xD806: "950"}


def discover(search: Search) -> Accelerators:
    source, notes = search.source, list[Message]()
    cards = [
        card
        for card in search.cards
        if card.pci_class == ACCELERATOR or (card.pci_class != VGA and card.device_id in MODELS)
    ]
    files = [number for number in numbered(source.names("dev"), "davinci") if source.opens(f"dev/davinci{number}")]
    locations = {card.address: search.pci.locate(card.address) for card in cards}
    if not files and (not cards or source.is_folder("dev")):
        if cards and not any(card.driver for card in cards):
            notes.append(warning("no Ascend driver is loaded, so the NPUs on the bus cannot be used"))
        return Accelerators((), tuple(locations.values()), RUNTIME, tuple(notes))
    try:
        chips = _ask(source, files, notes)
    except ToolError as error:
        chips = _guess(cards, files)
        left = (
            "it is unknown where each NPU sits" if files else "the NPUs are taken in the order of the PCI bus, a guess"
        )
        notes.append(warning(f"npu-smi {error}, so {left}"))
    all_chips = _with_physical_ids(chips, files)
    chips = [chip for chip in all_chips if not files or chip.physical_id in files]
    for chip in chips:
        if chip.address and chip.address not in locations:
            locations[chip.address] = search.pci.locate(chip.address)
    _add_affinities(search, all_chips, locations)
    logical_ids = list(range(len(chips)))
    if (value := search.env.get(VARIABLE)) is not None:
        logical_ids = _visible(value, len(chips))
        notes += cut_short(VARIABLE, value, len(logical_ids), len(chips))
    sharing, devices = Counter(chip.address for chip in all_chips), list[Device]()
    for logical_id in logical_ids:
        chip = chips[logical_id]
        parts = max(sharing[chip.address], chip.chip + 1) if chip.address and "310P" in chip.model else 1
        location = locations.get(chip.address or "", Location())
        part = chip.chip if parts > 1 else 0
        devices.append(
            Device(len(devices), search.vendor, location, str(logical_id), chip.model, chip.physical_id, part, parts)
        )
    return Accelerators(tuple(devices), tuple(locations.values()), RUNTIME, tuple(notes))


def _ask(source: Source, files: list[int], notes: list[Message]) -> list[Chip]:
    """Return the chips in logical order. One call does where the summary shows every chip with its address."""
    try:
        summary = parse_info(source.output(["npu-smi", "info"]))
    except ToolTimeoutError:
        raise
    except ToolError:
        summary = []
    if summary and len(summary) >= len(files) and all(chip.address for chip in summary):
        return sorted(summary, key=lambda chip: (chip.logical_id or 0, chip.physical_id or 0, chip.card, chip.chip))
    chips = parse_mapping(source.output(["npu-smi", "info", "-m"]))
    if not chips:
        raise ToolError("lists no NPU")
    addresses = {(chip.card, chip.chip): chip.address for chip in summary}
    try:
        for chip in chips:
            if not addresses.get((chip.card, chip.chip)):
                choice = [] if "950" in chip.model else ["-c", str(chip.chip)]
                board = source.output(["npu-smi", "info", "-t", "board", "-i", str(chip.card), *choice])
                addresses[chip.card, chip.chip] = parse_board(board)
    except ToolError as error:
        notes.append(warning(f"`npu-smi info -t board` {error}, so it is unknown where some NPUs sit"))
    located = [chip._replace(address=addresses.get((chip.card, chip.chip))) for chip in chips]
    return sorted(located, key=lambda chip: chip.logical_id or 0)


def _guess(cards: list[Card], files: list[int]) -> list[Chip]:
    model = MODELS.get(cards[0].device_id or 0, "NPU") if cards else "NPU"
    if files:
        return [Chip(number, 0, model) for number in files]
    return [Chip(number, 0, model, card.address) for number, card in enumerate(cards)]


def _with_physical_ids(chips: list[Chip], files: list[int]) -> list[Chip]:
    """Where npu-smi does not print them, take them from the device files, which rise with the logical ids."""
    if all(chip.physical_id is not None for chip in chips):
        return chips
    if len(files) == len(chips):
        ids = files
    elif all(chip.chip == 0 and "310" not in chip.model for chip in chips):
        ids = [chip.card for chip in chips]
    else:
        ids = list(range(len(chips)))
    return [chip._replace(physical_id=number) for chip, number in zip(chips, ids)]


def _add_affinities(search: Search, chips: list[Chip], locations: dict[str, Location]) -> None:
    """Ask the driver for what the firmware did not say."""
    lost = {chip.card: chip.address for chip in chips if chip.address in locations}
    lost = {card: address for card, address in lost.items() if address and locations[address].node is None}
    if lost and search.pci.has_several_nodes:
        with contextlib.suppress(ToolError):
            for card, cpus in parse_affinities(search.source.output(["npu-smi", "info", "-t", "topo"])).items():
                if address := lost.get(card):
                    locations[address] = locations[address]._replace(node=search.pci.node_holding(cpus))


def links(source: Source, devices: Sequence[Device]) -> Links:
    from bindlaunch.topology.matrix import links_among, read_matrix  # few launches ask for links

    rows = read_matrix(source.output(["npu-smi", "info", "-t", "topo"]))
    places = {f"{word}{each.physical_id}": each.location.pci for each in devices for word in ("NPU", "Phy-ID")}
    return links_among([(address, row) for name, row in rows if (address := places.get(name))])


def _visible(value: str, count: int) -> list[int]:
    kept: list[int] = []
    for entry in value.split(","):
        digits = entry[: len(entry) - len(entry.lstrip("0123456789"))]
        number = whole_number(digits)
        if number is None or number >= count:
            break
        if kept and number <= kept[-1]:
            return []
        kept.append(number)
        if digits != entry:  # the runtime stops at any other character, so 0-3 is device 0
            break
    return kept


def users(source: Source) -> Iterator[Use]:
    text = source.output(["npu-smi", "info"])
    addresses = {(chip.card, chip.chip): chip.address or "" for chip in parse_info(text)}
    return ((pid, addresses.get((card, chip), ""), memory) for card, chip, pid, memory in parse_processes(text))


ASCEND = Vendor("ascend", 0x19E5, ("davinci_manager",), (VARIABLE,), discover, links=links, users=users)
