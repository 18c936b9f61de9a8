"""One attempt on all its nodes, as the coordinator knows it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Union

from bindlaunch.control.pace import HangClock
from bindlaunch.control.roster import Member
from bindlaunch.job.cause import Ending
from bindlaunch.job.events import NEVER, AttemptEnded, Ended, Leaving, Record, Rules
from bindlaunch.job.stacks import RankView


class Hang:
    def __init__(self, text: str) -> None:
        self.text = text


class Growth:
    def __init__(self, size: int) -> None:
        self.size = size


Trouble = Union[Ending, Leaving, Hang, Growth]  # an Ending is the first of a node's ranks to fail


class Attempt:
    def __init__(self, members: Sequence[Member], rules: Rules, history: Sequence[AttemptEnded], now: float) -> None:
        self.number, self.members, self.started = len(history), members, now
        self.starting = {node.id for node in members}
        self.running = set(self.starting)
        self.looking: set[str] = set()  # whose stacks are awaited
        self.clock = HangClock(rules, history)
        self.stall = ""  # what is to be said once the stacks have come
        self.endings: dict[int | str, tuple[Member, Ending]] = {}  # by rank; those that failed are in that order
        self.ended: dict[str, Ended] = {}
        self.views: list[RankView] = []
        self.findings: list[Record] = []  # whatever else the nodes have reported, for the verdict
        self.troubles: list[tuple[Member, Trouble]] = []  # in the order in which we heard of them
        self.has_failed = False
        self.halted: float | None = None  # when the ranks were to stop
        self.halt_by = NEVER  # while a victim has failed and the culprit has not shown itself
        self.weigh_at, self.has_news = -NEVER, False

    def note(self, node: Member, endings: Sequence[Ending]) -> None:
        """The nodes' clocks may differ, so the order of the ranks' ends is that in which they were reported."""
        for ending in sorted(endings, key=lambda each: each.ended or NEVER):
            if (known := self.endings.get(ending.rank)) and known[1].status is None:
                del self.endings[ending.rank]
            self.endings[ending.rank] = node, ending
        self.has_news = True

    def ordered_endings(self) -> list[Ending]:
        return [
            ending if ending.status is None else ending._replace(ended=float(place))
            for place, (_, ending) in enumerate(self.endings.values(), 1)
        ]

    def has_succeeded(self) -> bool:
        """Ranks that finish by themselves have not hung, and need no further node. Nor is their launcher missed."""
        ends = [self.ended.get(node.id) for node in self.members]
        if not all(end and end.endings and not end.is_stuck for end in ends):
            return False
        if any(isinstance(trouble, (Ending, Leaving)) for _, trouble in self.troubles):
            return False
        ranks = [ending for _, ending in self.endings.values() if isinstance(ending.rank, int)]
        return all(ending.status == 0 and not ending.stopped for ending in ranks)
