"""NUMA nodes: their CPUs, memory and distances."""

from __future__ import annotations

from bindlaunch.idlist import format_ids, numbered, whole_number
from bindlaunch.notes import Message, warning
from bindlaunch.topology.model import Node
from bindlaunch.topology.source import Source

NODE = "sys/devices/system/node"


def read_nodes(source: Source, online: frozenset[int], notes: list[Message]) -> tuple[tuple[Node, ...], dict[int, int]]:
    """Return the nodes, and the node of each CPU that has one."""
    ids = numbered(source.names(NODE), "node")
    if not ids:
        return (Node(0, _memory_bytes(source.read("proc/meminfo")), {}),), dict.fromkeys(online, 0)
    with_memory = source.ids(f"{NODE}/has_memory")
    nodes, duplicates = [], []
    node_of: dict[int, int] = {}
    for node in ids:
        folder = f"{NODE}/node{node}"
        cpus = (source.ids(f"{folder}/cpulist", f"{folder}/cpumap") or frozenset()) & online
        if cpus and all(cpu in node_of for cpu in cpus):
            duplicates.append(node)
            continue
        node_of.update({cpu: node for cpu in cpus if cpu not in node_of})
        memory = _memory_bytes(source.read(f"{folder}/meminfo"))
        if memory is None and with_memory and node not in with_memory:
            memory = 0
        row = [whole_number(word) or 0 for word in (source.read(f"{folder}/distance") or "").split()]
        nodes.append(Node(node, memory, dict(zip(ids, row)) if len(row) == len(ids) and all(row) else {}))
    if duplicates:
        text = f"the firmware gives NUMA nodes {format_ids(duplicates)} the CPUs of other nodes"
        notes.append(warning(text, remedy="ignoring them"))
    return tuple(nodes), node_of


def _memory_bytes(meminfo: str | None) -> int | None:
    words = (meminfo or "").partition("MemTotal:")[2].split(None, 1)
    kibibytes = whole_number(words[0]) if words else None
    return None if kibibytes is None else kibibytes * 1024
