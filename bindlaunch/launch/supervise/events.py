"""What can happen to a job. A rank goes by its name, so an event says nothing of where or how it was started."""

# No `from __future__ import annotations`: NamedTuple would compile each one at every launch.
from typing import Any, NamedTuple, Union

from bindlaunch.notes import Message


class Started(NamedTuple):
    rank: str
    is_helper: bool = False


class Refused(NamedTuple):
    """A rank could not be started."""

    status: int
    reason: Message


class Exited(NamedTuple):
    rank: str
    status: int
    may_be_slurms_doing: bool = False


class Weighed(NamedTuple):
    lacks_culprit: bool  # the first to fail is a victim, and it is not yet certain whose


class AllGone(NamedTuple):
    """No process of the job is left, rank or descendant."""


class Stuck(NamedTuple):
    """Something has survived SIGKILL."""

    report: Message


class Signalled(NamedTuple):
    number: int
    ranks_have_it: bool = False  # Slurm has sent it to them too


class LauncherGone(NamedTuple):
    """The launcher was killed, so nobody waits for the job."""


class Heard(NamedTuple):
    """A letter has come from the coordinator of several nodes."""

    letter: Any


class Tick(NamedTuple):
    """Time has passed. One follows every action."""

    silent_s: float = 0.0  # for how long no rank has written anything that counts as progress
    is_starting: bool = False  # --start-timeout still waits for the first


Event = Union[Started, Refused, Exited, Weighed, AllGone, Stuck, Signalled, LauncherGone, Heard, Tick]
