"""What is known of a job, live or ended, and which witness to believe. Pure."""

from collections.abc import Sequence
from typing import NamedTuple, Optional

from bindlaunch.launch.stacks.model import RankView
from bindlaunch.launch.stacks.suspect import suspect
from bindlaunch.launch.verdict import Cause, Ending, judge

INCONCLUSIVE = {"unresponsive": 1, "victim": 2}


class Attempt(NamedTuple):
    state: str  # running, succeeded, failed, hung or stopped
    status: Optional[int]
    cause: Optional[Cause]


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

    @property
    def cause(self) -> Optional[Cause]:
        return self.attempts[-1].cause if self.attempts else None


def weigh(endings: Sequence[Ending], views: Sequence[RankView], recorded: Optional[Cause]) -> Optional[Cause]:
    """A rank's own failure comes first, then the flight recorder, then the stacks, and last what victims suggest."""
    judged, seen = judge(endings), suspect(views)
    causes = [cause for cause in (judged, recorded, seen) if cause]
    return min(causes, key=lambda cause: (not cause.certain, INCONCLUSIVE.get(cause.kind, 0)), default=None)
