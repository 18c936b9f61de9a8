"""What passes between a node's agent and its pure state, and goes no further. A rank goes by its name."""

# No `from __future__ import annotations`: NamedTuple would compile each one at every launch.
from typing import Literal, NamedTuple, Optional, Union

from bindlaunch.job.events import Ask, AttemptEnded, JobEnded, NodeEvent, Order, Signal, Start, Tick
from bindlaunch.notes import Message

# Events


class Started(NamedTuple):
    rank: str
    is_helper: bool = False


class Exited(NamedTuple):
    rank: str
    status: int
    may_be_slurms_doing: bool = False


class Signalled(NamedTuple):
    number: int
    ranks_have_it: bool = False  # Slurm has sent it to them too
    sender: str = ""


class Done(NamedTuple):
    """The action that was under way has ended."""

    obstacle: Optional[Message] = None  # why it has failed
    status: int = 0


class Connection(NamedTuple):
    """The connection to the coordinator is up, was lost and may come back, or cannot be had."""

    state: Literal["up", "down", "failed"]
    text: str = ""


class Noticed(NamedTuple):
    # all gone: no process of the job is left. idle: those that are left have done nothing for some seconds.
    # held up: they wait for the reader of our output.
    what: Literal["all gone", "idle", "held up", "launcher gone"]


Event = Union[Started, Exited, Signalled, Done, Connection, Noticed, Tick, Order]


# Actions. Each returns at once. Start, AskToEnd, KillAll, Report and JobEnded then end in Done.


class Wait(NamedTuple):
    """Wait for the next event."""

    deadline: float


class Tell(NamedTuple):
    event: NodeEvent


class Suspend(NamedTuple):
    """Stop every process, or let all go on."""

    is_suspended: bool


class WatchLeftovers(NamedTuple):
    """Report when what the ranks have left running is idle, and meanwhile say what is waited for."""


class AskToEnd(NamedTuple):
    """Signal the ranks, and their helpers once they have gone."""

    number: int  # what stops the job; a rank that does not prefer it gets TERM. SIGCONT if they have it already
    spares_work: bool = True  # a helper that is at work, and would die of TERM, gets it only when it is idle


class KillAll(NamedTuple):
    """Send SIGKILL until all are gone, or one is stuck."""


class NameLeftovers(NamedTuple):
    """Say which processes are still there, if any is."""

    heading: str


class Report(NamedTuple):
    """Tell the coordinator how these ranks have failed or, with none, how the attempt has ended here."""

    ranks: Optional[frozenset[str]]
    stopped: frozenset[str] = frozenset()
    was_killed: bool = False
    is_stuck: bool = False


Action = Union[
    Wait,
    Tell,
    Start,
    Signal,
    Ask,
    Suspend,
    WatchLeftovers,
    AskToEnd,
    KillAll,
    NameLeftovers,
    Report,
    Message,
    AttemptEnded,
    JobEnded,
]
