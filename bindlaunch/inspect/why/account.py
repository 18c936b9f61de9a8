"""What is known of a job, live or ended, and which witness to believe. Pure."""

from collections.abc import Sequence
from typing import NamedTuple, Optional

from bindlaunch.control.suspect import suspect
from bindlaunch.control.verdict import judge
from bindlaunch.errors import abridged
from bindlaunch.job.cause import Cause, Ending
from bindlaunch.job.stacks import RankView

INCONCLUSIVE = {"unresponsive": 1, "victim": 2}
GRAVITY = {"stopped": 1, "running": 2, "hung": 3, "failed": 4}
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)  # JSON of another shape


class Attempt(NamedTuple):
    state: str  # running, succeeded, failed, hung or stopped
    status: Optional[int]
    cause: Optional[Cause]
    verdict: Optional[str] = None  # as joined nodes have agreed on it


class Account(NamedTuple):
    job: str  # a pid or a folder
    host: str
    command: Sequence[str]
    state: str
    status: Optional[int]
    attempts: Sequence[Attempt]
    endings: Sequence[Ending]  # of the last attempt, as are the views
    views: Sequence[RankView]
    notes: Sequence[str]
    recorded: Optional[Cause] = None  # what the flight recorder says of the last attempt
    others: Sequence[Cause] = ()  # the last attempt's culprits, after its cause

    @property
    def cause(self) -> Optional[Cause]:
        return self.attempts[-1].cause if self.attempts else None


def weigh(endings: Sequence[Ending], views: Sequence[RankView], recorded: Optional[Cause]) -> Optional[Cause]:
    """A rank's own failure comes first, then the flight recorder, then the stacks, and last what victims suggest."""
    judged, seen = judge(endings), suspect(views)
    causes = [cause for cause in (judged, recorded, seen) if cause]
    return min(causes, key=lambda cause: (not cause.certain, INCONCLUSIVE.get(cause.kind, 0)), default=None)


def merged(nodes: Sequence[Account], job: str) -> Account:
    """Return one account for the nodes of a job's last attempt."""
    if not nodes[1:]:
        return nodes[0]._replace(job=job)
    endings = sorted((each for node in nodes for each in node.endings), key=lambda each: f"{each.rank:>9}")
    views = sorted((each for node in nodes for each in node.views), key=lambda each: f"{each.rank:>9}")
    # The fullest story is that of a node which has seen most attempts, and the trouble itself.
    witness = max(nodes, key=lambda node: (len(node.attempts), _weight(node)))
    attempts = list(witness.attempts)
    if attempts and attempts[-1].verdict is None:
        # Every node may see all the dumps, and only the rank's own knows its host.
        recorded = [node.recorded for node in nodes if node.recorded]
        own = [node.recorded for node in nodes if node.recorded and node.recorded.host == node.host]
        attempts[-1] = attempts[-1]._replace(cause=weigh(endings, views, next(iter(own + recorded), None)))
    hosts = abridged(sorted({node.host for node in nodes}), 4)
    notes = list(dict.fromkeys(note for node in nodes for note in node.notes))
    return witness._replace(job=job, host=hosts, attempts=attempts, endings=endings, views=views, notes=notes)


def _weight(node: Account) -> tuple[bool, int]:
    is_agreed = bool(node.attempts) and node.attempts[-1].verdict is not None
    return is_agreed, GRAVITY.get(node.state, 0)
