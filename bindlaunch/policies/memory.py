"""The `--mem` policies."""

from __future__ import annotations

from collections.abc import Sequence

from bindlaunch.errors import PlacementError
from bindlaunch.idlist import format_ids
from bindlaunch.notes import Notes
from bindlaunch.options.placement import BindMap, Placement
from bindlaunch.policies.cpus import Seat
from bindlaunch.policies.dealing import Distances
from bindlaunch.policies.mapfile import mapped_ids
from bindlaunch.policies.plan import Memory
from bindlaunch.topology.model import Topology

GIB = 1 << 30


def place_memory(topology: Topology, placement: Placement, seats: Sequence[Seat], notes: Notes) -> list[Memory]:
    policy = placement.mem or "preferred"
    if policy == "off":
        return [Memory()] * len(seats)
    allowed = [node for node in topology.nodes if node.id in topology.grant.memory_nodes and node.memory_bytes != 0]
    usable = frozenset(node.id for node in allowed if not node.device_memory)
    if isinstance(policy, BindMap):
        everything = frozenset(node.id for node in allowed)
        chosen = [mapped_ids(policy, rank, everything, "the memory of nodes") for rank in range(len(seats))]
        policy = "node"
    elif usable:
        distances = Distances(topology)
        nearest = {nodes: _nearest(nodes, usable, distances) for nodes in {seat.memory_nodes for seat in seats}}
        chosen = [nearest[seat.memory_nodes] for seat in seats]
    elif placement.mem:
        raise PlacementError(
            f"--mem {policy}: this job may use no NUMA node that has host memory", remedy="use --mem off"
        )
    else:
        notes.warn("this job may use no NUMA node that reports host memory, so memory is not bound")
        return [Memory()] * len(seats)
    if policy == "node":
        sizes = {node.id: node.memory_bytes or 0 for node in allowed}
        smallest = min(chosen, key=lambda nodes: sum(sizes[node] for node in nodes))
        if reach := sum(sizes[node] for node in smallest):
            notes.remark(
                f"memory is bound strictly: the ranks on node {format_ids(smallest)} can reach {reach / GIB:.1f} GiB "
                "and are killed beyond that",
                remedy="--mem preferred may spill",
            )
    return [Memory(policy, tuple(sorted(nodes))) for nodes in chosen]


def _nearest(nodes: frozenset[int], usable: frozenset[int], distances: Distances) -> frozenset[int]:
    if not nodes:
        return usable
    if nodes & usable:
        return nodes & usable

    def key(home: int, node: int) -> tuple[int, bool, int]:
        # At equal distance, memory beside cores is ordinary; the rest may be slow or scarce.
        return distances.nodes[home].distance(node), node not in distances.sockets, distances.key((home,), node)[0]

    best = {home: min(key(home, node) for node in usable) for home in nodes}
    return frozenset(node for node in usable for home in nodes if key(home, node) == best[home])
