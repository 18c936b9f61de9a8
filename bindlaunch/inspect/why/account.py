"""What is known of a job, live or ended, and one verdict for nodes that have not agreed on one. Pure."""

from collections.abc import Sequence
from typing import NamedTuple, Optional

from bindlaunch.control.goodput import Goodput
from bindlaunch.control.suspect import suspects
from bindlaunch.control.verdict import culprits
from bindlaunch.errors import abridged
from bindlaunch.job.cause import Cause, Ending
from bindlaunch.job.events import AttemptEnded, Decision, Pace
from bindlaunch.job.stacks import RankView

INCONCLUSIVE = {"unresponsive": 1, "victim": 2}
GRAVITY = {"stopped": 1, "running": 2, "hung": 3, "failed": 4}
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)  # JSON of another shape


class Period(NamedTuple):
    """One attempt on the job's timeline."""

    state: str  # running, succeeded, failed, hung or stopped
    status: Optional[int] = None
    culprits: Sequence[Cause] = ()
    verdict: Optional[str] = None  # the coordinator's words, beyond the culprits
    started: Optional[float] = None
    ended: Optional[float] = None
    decision: Optional[Decision] = None
    pace: Pace = Pace()
    round: int = 1


class Account(NamedTuple):
    job: str  # a pid, a folder or an id
    host: str
    command: Sequence[str]
    state: str
    status: Optional[int]
    attempts: Sequence[Period]
    endings: Sequence[Ending]  # of the last attempt, as are the views
    views: Sequence[RankView]
    notes: Sequence[str]
    recorded: Sequence[Cause] = ()  # what the flight recorder says of the last attempt
    is_agreed: bool = False  # its verdict is that of all nodes
    id: Optional[str] = None  # of its journal
    time: Goodput = Goodput()

    @property
    def culprits(self) -> Sequence[Cause]:
        return self.attempts[-1].culprits if self.attempts else ()

    @property
    def cause(self) -> Optional[Cause]:
        return next(iter(self.culprits), None)

    def with_culprits(self, found: Sequence[Cause]) -> "Account":
        return self._replace(attempts=[*self.attempts[:-1], *(a._replace(culprits=found) for a in self.attempts[-1:])])


def period(attempt: AttemptEnded) -> Period:
    times = attempt.started, attempt.ended
    return Period(
        attempt.state, attempt.status, attempt.culprits, attempt.text or None, *times, attempt.decision, attempt.pace
    )


def weigh(endings: Sequence[Ending], views: Sequence[RankView], recorded: Sequence[Cause] = ()) -> Sequence[Cause]:
    """A rank's own failure comes first, then the flight recorder, then the stacks, and last what victims suggest."""
    return likeliest(culprits(endings), recorded, suspects(views))


def likeliest(*verdicts: Sequence[Cause]) -> Sequence[Cause]:
    found = filter(None, verdicts)
    return min(found, key=lambda each: (not each[0].certain, INCONCLUSIVE.get(each[0].kind, 0)), default=())


def merged(nodes: Sequence[Account], job: str) -> Account:
    """Return one account for the nodes of a job's last attempt."""
    if not nodes[1:]:
        return nodes[0]._replace(job=job)
    endings = sorted((each for node in nodes for each in node.endings), key=lambda each: f"{each.rank:>9}")
    views = sorted((each for node in nodes for each in node.views), key=lambda each: f"{each.rank:>9}")
    # The fullest story is that of a node which has seen most attempts, and the trouble itself.
    witness = max(nodes, key=lambda node: (len(node.attempts), node.is_agreed, GRAVITY.get(node.state, 0)))
    if not witness.is_agreed:
        broken = [cause for node in nodes for cause in node.culprits if cause.fault == "node" and cause.certain]
        # Every node may see all the dumps, and only the rank's own knows its host.
        recorded = max((node.recorded for node in nodes), key=lambda each: (bool(each), bool(each and each[0].host)))
        witness = witness.with_culprits(broken or weigh(endings, views, recorded))
    hosts = abridged(sorted({node.host for node in nodes}), 4)
    notes = list(dict.fromkeys(note for node in nodes for note in node.notes))
    return witness._replace(job=job, host=hosts, endings=endings, views=views, notes=notes)
