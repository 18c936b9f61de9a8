"""Choose devices that work well together: joined by fast links, of one model, and near each other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bindlaunch.idlist import whole_number
from bindlaunch.policies.nics import closeness
from bindlaunch.topology.model import Device, Topology

# What a pair scores. A link outweighs any nearness on the PCI bus, and two parts of one card beat any link.
SAME_CARD, LINK, SAME_MODEL, NEARNESS = 10_000, 100, 50, 10


def best_groups(topology: Topology, devices: Sequence[Device], size: int) -> Iterator[list[Device]]:
    """Yield the best group of this size, then the best of the rest, and so on. Among equals, low numbers come first."""
    sockets, left = topology.sockets_by_node(), list(range(len(devices)))

    def score(one: Device, other: Device) -> int:
        if one.location.pci and one.location.pci == other.location.pci:
            return SAME_CARD
        near = sum(map(bool, closeness(one.location, other.location, sockets)))
        return LINK * _width(topology.link(one, other)) + SAME_MODEL * (one.model == other.model) + NEARNESS * near

    scores = [[score(one, other) for other in devices] for one in devices]
    while len(left) >= size:
        _, group = max((_grown(seed, left, scores, size) for seed in left), key=lambda grown: grown[0])
        yield [devices[member] for member in sorted(group)]
        left = [place for place in left if place not in group]


def _width(link: str | None) -> int:
    """In half links. A link whose name has no number leads over a switch or another device, but for SIO in a card."""
    count = whole_number((link or "").lstrip("NVXGMI"))
    return 2 * count if count else 2 if link == "SIO" else int(link is not None)


def _grown(seed: int, left: list[int], scores: list[list[int]], size: int) -> tuple[int, list[int]]:
    """Add the device that suits the group best until it is full. Trying every subset would not end for 64 devices."""
    total, group = 0, [seed]
    gains = {place: scores[seed][place] for place in left if place != seed}
    while len(group) < size:
        group.append(max(gains, key=gains.__getitem__))
        total += gains.pop(group[-1])
        gains = {place: gain + scores[group[-1]][place] for place, gain in gains.items()}
    return total, group
