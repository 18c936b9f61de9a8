"""NCCL's topology XML, with which clouds tell a virtual machine where its devices really sit."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from xml.etree.ElementTree import Element, ParseError, fromstring

from bindlaunch.errors import InputError, excerpt
from bindlaunch.idlist import parse_mask, whole_number
from bindlaunch.topology.locality.hints import Hints, below_switches
from bindlaunch.topology.model import Location
from bindlaunch.topology.pci import PciTree, normal_address

MAX_ELEMENTS = 20_000
MAX_DEPTH = 32


def from_xml(text: str, pci: PciTree) -> Hints:
    if "<!ENTITY" in text or text.count("<") - text.count("</") > MAX_ELEMENTS:
        raise InputError(f"it defines entities, or has more than {MAX_ELEMENTS} elements")
    try:
        root = fromstring(re.sub(r"^\s*<\?xml[^>]*>", "", text))
    except (ParseError, ValueError) as error:
        raise InputError(f"its XML is damaged ({error})") from None
    if root.tag != "system":
        raise InputError(f"its root is {excerpt(root.tag)}, where NCCL's XML has 'system'")
    places: dict[str, Location] = {}
    masks = Counter(cpu.get("affinity") for cpu in root.findall("cpu"))
    for cpu in root.findall("cpu"):
        # The mask says more than the number, which may be the host's. But Azure's early files give all nodes one mask.
        mask = cpu.get("affinity")
        node = pci.node_holding(parse_mask(mask)) if mask and masks[mask] == 1 else whole_number(cpu.get("numaid"))
        places.update(_functions(cpu, node, ()))
    return Hints("NCCL's topology file", places)


def _functions(parent: Element, node: int | None, switches: tuple[str, ...]) -> Iterator[tuple[str, Location]]:
    if len(switches) > MAX_DEPTH:
        raise InputError(f"its switches nest more than {MAX_DEPTH} deep")
    for element in parent.findall("pci"):
        address = normal_address(element.get("busid", ""))
        if address is None:
            raise InputError(f"the busid {excerpt(element.get('busid', ''))} is no PCI address")
        yield address, below_switches(address, node, switches)
        yield from _functions(element, node, (*switches, address))
