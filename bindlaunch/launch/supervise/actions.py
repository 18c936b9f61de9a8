"""What the supervisor can be told to do. Deadlines are on the clock of the events, and infinite where there is none."""

# No `from __future__ import annotations`: NamedTuple would compile each one at every launch.
from typing import Any, NamedTuple, Optional, Union

from bindlaunch.notes import Message


class StartRanks(NamedTuple):
    attempt: int
    deadline: float


class Wait(NamedTuple):
    """Wait for the next event."""

    deadline: float


class SignalRanks(NamedTuple):
    """Signal each rank, and not its children, as soon as it has a handler."""

    number: int


class Suspend(NamedTuple):
    """Stop every process, or let all go on."""

    is_suspended: bool


class ShowStacks(NamedTuple):
    """Print where the running ranks stand."""


class Weigh(NamedTuple):
    """Judge the failure by what is known so far."""


class AskToEnd(NamedTuple):
    """Signal the ranks, and their helpers once they have gone."""

    number: int  # what stops the job; a rank that does not prefer it gets TERM. SIGCONT if they have it already


class KillAll(NamedTuple):
    """Send SIGKILL until all are gone, or one is stuck."""


class Say(NamedTuple):
    message: Message


class NameLeftovers(NamedTuple):
    """Say which processes are still there, if any is."""

    heading: str


class EndAttempt(NamedTuple):
    """Close the logs, report the rank that failed, and keep the record."""

    status: int
    failed: Optional[str]
    stopped: frozenset[str]


class Tell(NamedTuple):
    """Send a letter to the coordinator of several nodes."""

    letter: Any


class ReportEndings(NamedTuple):
    """Tell it how this node's ranks have ended."""

    stopped: frozenset[str]


Action = Union[
    StartRanks,
    Wait,
    SignalRanks,
    Suspend,
    ShowStacks,
    Weigh,
    AskToEnd,
    KillAll,
    Say,
    NameLeftovers,
    EndAttempt,
    Tell,
    ReportEndings,
]
