"""Which of the nodes that are there run the next attempt, in which order, and which are odd or missing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

from bindlaunch.errors import abridged, counted
from bindlaunch.idlist import format_ids
from bindlaunch.job.events import Leaving, Offer, Terms

FIRST_REMINDER_S, REMINDER_S = 10.0, 60.0  # of who is missing


class Member:
    """A node, as the coordinator knows it. One that connects again is a new member."""

    def __init__(self, id: str, offer: Offer, arrival: int) -> None:
        self.id, self.offer, self.arrival = id, offer, arrival
        self.place: int | None = None  # in the latest attempt
        self.blamed = 0  # how often it was to be replaced
        self.leaving: Leaving | None = None

    @property
    def name(self) -> str:
        number = self.offer.number if self.place is None else self.place
        return self.offer.host if number is None else f"node {number} ({self.offer.host})"


class JoinWait:
    """One wait for missing nodes, with its reminders and its end."""

    def __init__(self, limit_s: float, now: float) -> None:
        self._limit_s, self._end = limit_s, now + limit_s
        self.due = min(now + FIRST_REMINDER_S, self._end)

    def is_over(self, now: float) -> bool:
        return now >= self._end

    def news(self, missing: str, now: float) -> str:
        """Return what to say, now that it is due."""
        if self.is_over(now):
            way_out = "check that each node runs its launcher and reaches the first, or wait longer"
            return f"waited {self._limit_s:g} s (--join-timeout) in vain for {missing}; {way_out}"
        self.due = min(now + REMINDER_S, self._end)
        return f"waiting up to {self._end - now:.0f} s more for {missing}"


def chosen(nodes: Collection[Member], terms: Terms) -> list[Member]:
    """Return the members in the order of their ranks. Those who ran last stay, unless they are to be replaced."""
    wanted = sorted(nodes, key=lambda node: (node.blamed, node.place is None, _order(node)))
    if terms.is_numbered:
        wanted = list({node.offer.number: node for node in reversed(wanted)}.values())
    return sorted(wanted[: min(terms.most, max(terms.fewest, sound(wanted)))], key=_order)


def sound(nodes: Collection[Member]) -> int:
    """Count those that stay, and were never to be replaced. The others run only if the job cannot do without."""
    return sum(not (node.blamed or node.leaving) for node in nodes)


def _order(node: Member) -> tuple[bool, int, int]:
    return node.offer.number is None, node.offer.number or 0, node.arrival


def missing(nodes: Collection[Member], terms: Terms, launchers: int | None) -> str:
    numbers = {node.offer.number for node in nodes}
    if (terms.is_numbered or launchers) and (absent := set(range(launchers or terms.most)) - numbers):
        return f"node{'s' * (len(absent) > 1)} {format_ids(absent)} of {launchers or terms.most}"
    return f"{counted(terms.fewest - len(nodes), 'more node')}, beside {abridged([node.offer.host for node in nodes])}"


def oddities(members: Sequence[Member]) -> Iterator[str]:
    """Name the nodes that differ from most. In a tie, the one with less is odd, or else the later."""
    counts: dict[str, Callable[[Offer], int]] = {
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
