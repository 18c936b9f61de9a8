"""Which of the nodes that are there run the next attempt, in which order, and which are odd. Pure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

from bindlaunch.errors import abridged, counted
from bindlaunch.idlist import format_ids
from bindlaunch.launch.join.letters import Ready, Terms, Trouble

REPEATEDLY = 2  # failures, from which on a node gives way to a spare


class Node:
    def __init__(self, box: str, offer: Ready, arrival: int, now: float) -> None:
        self.box, self.offer, self.arrival, self.heard = box, offer, arrival, now
        self.place: int | None = None  # in the latest attempt
        self.failures = 0
        self.departure: Trouble | None = None

    @property
    def name(self) -> str:
        number = self.offer.number if self.place is None else self.place
        return self.offer.host if number is None else f"node {number} ({self.offer.host})"


def chosen(nodes: Collection[Node], terms: Terms) -> list[Node]:
    """Return the members in the order of their ranks. Those who ran last stay, unless they keep failing."""
    wanted = sorted(
        nodes, key=lambda node: (node.failures >= REPEATEDLY and node.failures, node.place is None, _order(node))
    )
    if terms.is_numbered:
        wanted = list({node.offer.number: node for node in reversed(wanted)}.values())
    return sorted(wanted[: terms.most], key=_order)


def _order(node: Node) -> tuple[bool, int, int]:
    return node.offer.number is None, node.offer.number or 0, node.arrival


def missing(nodes: Collection[Node], terms: Terms, launchers: int | None) -> str:
    numbers = {node.offer.number for node in nodes}
    if (terms.is_numbered or launchers) and (absent := set(range(launchers or terms.most)) - numbers):
        return f"node{'s' * (len(absent) > 1)} {format_ids(absent)} of {launchers or terms.most}"
    return f"{counted(terms.fewest - len(nodes), 'more node')}, beside {abridged([node.offer.host for node in nodes])}"


def oddities(members: Sequence[Node]) -> Iterator[str]:
    """Name the nodes that differ from most. In a tie, the one with less is odd, or else the later."""
    counts: dict[str, Callable[[Ready], int]] = {
        "device": lambda offer: offer.devices,
        "rank": lambda offer: offer.ranks,
        "active network port": lambda offer: offer.active_ports,
    }
    for noun, count in counts.items():
        tally = Counter(count(node.offer) for node in members)
        usual = max((times, value) for value, times in tally.items())[1]
        odd = [f"{node.name} has {counted(count(node.offer), noun)}" for node in members if count(node.offer) != usual]
        if odd:
            yield f"{abridged(odd)}, where the others have {usual}"
    ((command, _),) = Counter(node.offer.command for node in members).most_common(1)
    if odd := [node.name for node in members if node.offer.command != command]:
        yield f"the command on {abridged(odd)} differs from the others'"
