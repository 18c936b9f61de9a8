"""Fill in what a virtual machine's sysfs hides: the nodes of devices and adapters, and which share a switch."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from bindlaunch.errors import InputError, abridged
from bindlaunch.notes import Message, remark, warning
from bindlaunch.topology.locality.hints import STORED, Hints, from_stored
from bindlaunch.topology.model import Accelerators, Location, Topology
from bindlaunch.topology.nccl import topology_file
from bindlaunch.topology.pci import PciTree
from bindlaunch.topology.source import Source
from bindlaunch.topology.tools import ToolError
from bindlaunch.topology.vendors import BY_NAME
from bindlaunch.userfile import MIB, read_text

MAX_FILE_MIB = 4
WAY_OUT = "--locality takes NCCL's topology XML, or the text of `nvidia-smi topo -m`, of this kind of machine"


def with_locality(
    topology: Topology, source: Source, pci: PciTree, env: Mapping[str, str], path: str | None
) -> Topology:
    """Take the first that there is of the user's file, what a capture has kept, NCCL's file and the vendor's word."""
    if path:
        return _with_named_file(topology, pci, path)
    if kept := source.read(STORED):
        return _filled(topology, from_stored(kept), "kept by the capture")
    strays = _strays(topology, pci)
    if (strays or not _shows_switches(topology)) and (file := topology_file(source, env)):
        try:
            return _filled(topology, _parsed(source.read(file), topology, pci), f"/{file}")
        except InputError as error:
            text = f"NCCL's topology file /{file} is ignored: {error}"
            topology = _noted(topology, warning(text, remedy="name a right one with --locality"))
    if strays and (ask := BY_NAME[_first(topology).vendor].near_nodes):
        with contextlib.suppress(ToolError):  # the plan says that the places are unknown
            with_cpus = topology.sockets_by_node().keys()
            near = {address: nodes & with_cpus for address, nodes in ask(source).items()}
            places = {address: Location(address, min(nodes)) for address, nodes in near.items() if len(nodes) == 1}
            return _filled(topology, Hints("the driver", places), "asked through its library")
    return topology


def _with_named_file(topology: Topology, pci: PciTree, path: str) -> Topology:
    text = read_text(path, "locality file", MAX_FILE_MIB)
    try:
        filled = _filled(topology, _parsed(text, topology, pci), path)
    except InputError as error:
        raise InputError(f"--locality {path} cannot be used: {error}", remedy=WAY_OUT) from None
    if strays := _strays(filled, pci):
        text = f"--locality {path} puts {abridged(strays)} on none of this machine's NUMA nodes"
        return _noted(filled, warning(text, remedy="is it whole, and of this kind of machine?"))
    return filled if filled != topology else _noted(topology, remark(f"{path} adds nothing to what sysfs says"))


def _strays(topology: Topology, pci: PciTree) -> list[str]:
    """Return the addresses of the cards whose NUMA node is unknown, if there is a choice."""
    return [card.pci for card in _first(topology).cards if card.pci and card.node is None and pci.has_several_nodes]


def _first(topology: Topology) -> Accelerators:
    return topology.by_vendor[0] if topology.by_vendor else Accelerators()


def _noted(topology: Topology, note: Message) -> Topology:
    return topology._replace(messages=(*topology.messages, note))


def _parsed(text: str | None, topology: Topology, pci: PciTree) -> Hints:
    # Few launches have such a file, and the XML parser takes long to import.
    from bindlaunch.topology.locality.nccl_xml import from_xml
    from bindlaunch.topology.locality.nvidia_smi import from_matrix

    if not text:
        raise InputError("it is empty or cannot be read")
    if len(text) > MAX_FILE_MIB * MIB:
        raise InputError(f"it is larger than {MAX_FILE_MIB} MiB")
    found = _first(topology)
    hints = from_xml(text, pci) if text.lstrip().startswith("<") else from_matrix(text, found, topology.nics, pci)
    if not any(_hint(hints, place) for place in found.cards or [nic.location for nic in topology.nics]):
        raise InputError("it matches none of this machine's devices")
    return hints


def _hint(hints: Hints, place: Location) -> Location | None:
    """NCCL lists only the first function of an adapter that has several."""
    return hints.places.get(place.pci) or hints.places.get(place.pci[:-1] + "0") if place.pci else None


def _shows_switches(topology: Topology) -> bool:
    """Some cards have a switch inside, so only one that two cards share counts."""
    places = (*_first(topology).cards, *(nic.location for nic in topology.nics))
    ports = {place.bridges for place in places if len(place.bridges) > 2}
    return len({bridges[:3] for bridges in ports}) < len(ports)


def _filled(topology: Topology, hints: Hints, whence: str) -> Topology:
    nodes, keeps_switches = {node.id for node in topology.nodes}, _shows_switches(topology)

    def moved(place: Location) -> Location:
        hint = _hint(hints, place) or place
        node = hint.node if place.node is None and hint.node in nodes else place.node
        return Location(place.pci, node, place.bridges if keeps_switches else hint.bridges or place.bridges)

    by_vendor = tuple(
        found._replace(
            devices=tuple(device._replace(location=moved(device.location)) for device in found.devices),
            cards=tuple(map(moved, found.cards)),
        )
        for found in topology.by_vendor
    )
    nics = tuple(nic._replace(location=moved(nic.location)) for nic in topology.nics)
    filled = topology._replace(by_vendor=by_vendor, nics=nics, links=hints.links)
    if filled == topology:
        return topology
    note = remark(f"where sysfs is silent, the devices' locality comes from {hints.origin} ({whence})")
    return _noted(filled._replace(locality=hints.origin), note)
