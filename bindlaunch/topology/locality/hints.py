"""What a source other than sysfs says about where things sit, and how a capture keeps that."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from bindlaunch.idlist import whole_number
from bindlaunch.topology.model import Links, Location, Topology

STORED = "locality"


class Hints(NamedTuple):
    origin: str
    places: Mapping[str, Location]  # by PCI address
    links: Links | None = None


def below_switches(address: str, node: int | None, switches: tuple[str, ...]) -> Location:
    """Spell the place as sysfs would: a host bridge, a root port, the switches, and the card's own port."""
    return Location(address, node, ("host", switches[0], *switches, address[:-2]) if switches else ())


def stored_text(topology: Topology) -> str:
    """The files themselves may hold host hashes and GUIDs, so only what was learnt from them is kept."""
    places = {*topology.cards, *(nic.location for nic in topology.nics)}
    rows = [("place", place.pci, str(place.node), *place.bridges) for place in places if place.pci]
    rows += [("link", *ends, name) for ends, name in (topology.links or {}).items()]
    return "".join(f"{line}\n" for line in (topology.locality, *sorted(map(" ".join, rows))))


def from_stored(text: str) -> Hints:
    origin, *lines = text.splitlines()
    rows = [words for words in map(str.split, lines) if len(words) >= 3]
    places = {row[1]: Location(row[1], whole_number(row[2]), tuple(row[3:])) for row in rows if row[0] == "place"}
    return Hints(origin, places, {(row[1], row[2]): row[-1] for row in rows if row[0] == "link"} or None)
