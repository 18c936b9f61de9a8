"""A topology as a tree, and as a matrix of devices and adapters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from bindlaunch.errors import counted
from bindlaunch.idlist import format_ids
from bindlaunch.policies.dealing import grouped
from bindlaunch.policies.nics import closeness
from bindlaunch.report.columns import printable, size, table
from bindlaunch.topology.model import Core, Device, Location, Nic, Node, Topology
from bindlaunch.topology.processor import Processor


class Branch(NamedTuple):
    text: str
    twigs: Sequence[Branch] = ()


def by_switch(topology: Topology, node: int | None) -> dict[str | None, list[Device | Nic]]:
    """Group a node's devices and adapters by the outermost PCIe switch above them; None holds those below none."""
    groups: dict[str | None, list[Device | Nic]] = {}
    things: list[Device | Nic] = [*topology.devices, *topology.nics]
    for thing in things:
        if thing.location.node == node:
            groups.setdefault(_switch(thing.location), []).append(thing)
    return groups


def _switch(location: Location) -> str | None:
    return location.bridges[2] if len(location.bridges) > 2 else None


def machine_tree(topology: Topology, processor: Processor) -> str:
    cores, grant = topology.cores, topology.grant
    nodes = {node.id: node for node in topology.nodes}
    branches, shown = [], set[object]()
    for socket, on_socket in grouped(cores, lambda core: core.socket).items():
        twigs = []
        for number, on_node in grouped(on_socket, lambda core: core.node).items():
            things = [] if number in shown or number is None else _things(topology, number)
            twigs.append(Branch(_node_text(nodes.get(-1 if number is None else number), on_node), things))
            shown.add(number)
        branches.append(Branch(f"socket {socket}", twigs))
    kinds: dict[str, list[int]] = {}
    for node in topology.nodes:
        if node.id not in shown and (things := _things(topology, node.id)):
            branches.append(Branch(_node_text(node, []), things))
        elif node.id not in shown:
            kind = "GPU memory" if node.device_memory else "memory only" if node.memory_bytes != 0 else "empty"
            kinds.setdefault(kind, []).append(node.id)
    branches += [Branch(f"node {format_ids(ids)}: no CPUs, {kind}") for kind, ids in kinds.items()]
    if things := _things(topology, None):
        branches.append(Branch("node unknown", things))
    features = f" ({' '.join(processor.features)})" if processor.features else ""
    lines = [f"{processor.model or 'machine'}{features}", *_drawn(branches, "")]
    allowed = f"this job may use CPUs {format_ids(grant.cpus)} and the memory of node {format_ids(grant.memory_nodes)}"
    lines.append(allowed + (f", with a quota of {grant.cpu_quota:g} CPUs" if grant.cpu_quota else ""))
    if hidden := len(topology.cards) - len({device.location.pci for device in topology.devices} - {None}):
        lines.append(f"{counted(hidden, 'more accelerator')} on the bus cannot be used or located by this job")
    return "".join(f"{printable(line)}\n" for line in [*lines, *(f"note: {note}" for note in topology.notes)])


def _node_text(node: Node | None, cores: Sequence[Core]) -> str:
    facts = []
    if cores:
        slow = sum(not core.fast for core in cores)
        facts.append(counted(len(cores), "core") + (f" ({slow} slow)" if slow else ""))
        facts.append(f"CPUs {format_ids(cpu for core in cores for cpu in core.cpus)}")
    if caches := Counter(Counter(core.l3 for core in cores if core.l3 is not None).values()):
        facts.append("L3 " + " + ".join(f"{number} x {counted(width, 'core')}" for width, number in caches.items()))
    if node and node.memory_bytes is not None:
        facts.append(size(node.memory_bytes) if node.memory_bytes else "no memory")
    return f"{f'node {node.id}' if node else 'no node'}: {', '.join(facts)}"


def _things(topology: Topology, node: int | None) -> list[Branch]:
    branches = []
    for switch, things in by_switch(topology, node).items():
        leaves = [Branch(_thing_text(thing)) for thing in things]
        branches += [Branch(f"PCIe switch {switch}", leaves)] if switch else leaves
    return branches


def _thing_text(thing: Device | Nic) -> str:
    facts: list[str | None]
    if isinstance(thing, Device):
        physical = None if thing.physical_id is None else f"physical id {thing.physical_id}"
        facts = [f"{thing.vendor} {thing.index}", thing.location.pci, thing.model, physical]
    else:
        rate = f"{thing.gbps:g} Gb/s" if thing.gbps and thing.active else None
        facts = [thing.label, thing.location.pci, thing.kind, rate, None if thing.active else thing.obstacle]
    return "  ".join(filter(None, facts))


def _drawn(branches: Sequence[Branch], margin: str) -> Iterator[str]:
    for place, branch in enumerate(branches, 1):
        last = place == len(branches)
        yield f"{margin}{'`-' if last else '|-'} {branch.text}"
        yield from _drawn(branch.twigs, margin + ("   " if last else "|  "))


def machine_matrix(topology: Topology) -> str:
    sockets, nics = topology.sockets_by_node(), topology.nics

    def cells(location: Location) -> Iterable[str]:
        for nic in nics:
            near = closeness(location, nic.location, sockets)
            yield "?" if not near.switch_depth and None in (location.node, nic.location.node) else near.name

    origins = [(f"{device.vendor} {device.index}", device.location) for device in topology.devices]
    origins = origins or [("cores", Location(node=node)) for node in sockets]
    rows = [[name, "?" if location.node is None else location.node, *cells(location)] for name, location in origins]
    header = ["", "NODE", *(nic.label + ("" if nic.active else f"({nic.obstacle})") for nic in nics)]
    legend = "each cell names the nearest thing that the two share; far: not even a socket; ?: unknown"
    none = "there is no InfiniBand, RoCE, Omni-Path, EFA or Slingshot adapter"
    return f"{table([header, *rows])}{legend if nics else none}\n{_link_matrix(topology)}"


def _link_matrix(topology: Topology) -> str:
    names = {device: f"{device.vendor} {device.index}" for device in topology.devices}
    if topology.link_problem:
        return f"the links between the devices are unknown: {printable(topology.link_problem)}\n"
    if not any(topology.link(one, other) for one in names for other in names):
        return ""
    rows = [[name, *(topology.link(one, other) or "-" for other in names)] for one, name in names.items()]
    legend = "the links between the devices, such as NV4 for four NVLinks; -: none but PCIe"
    return f"\n{table([['', *names.values()], *rows])}{legend}\n"
