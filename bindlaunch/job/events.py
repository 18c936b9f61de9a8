"""What passes between the nodes of a job and its coordinator, and what its journal holds.

Journals are stored, so a field is only ever added here, with a default. Times are in seconds since 1970.
"""

# No `from __future__ import annotations`: NamedTuple would compile each one at every launch.
from collections.abc import Mapping, Sequence
from signal import Signals
from typing import Any, Literal, NamedTuple, Optional, Union

from bindlaunch.job.cause import Cause, Ending, Evidence
from bindlaunch.job.stacks import RankView
from bindlaunch.notes import Message

NEVER = float("inf")
OWN = "0"  # the node in whose process the coordinator runs
State = Literal["succeeded", "failed", "hung", "stopped"]
# signal: to the launcher. slurm: to every process. refusal: the ranks could not be started.
Departure = Literal["signal", "slurm", "lost", "timeout", "refusal"]
Counters = Mapping[str, tuple[int, int]]  # the first and the last value of each number that counts up in the output
NO_COUNTERS: Counters = {}
Heed = Literal["heeded", "unheeded"]  # whether a rank had a handler for the warning that the round is nearly over


def exit_status(returncode: int) -> int:
    """Return the status as a shell gives it."""
    return 128 - returncode if returncode < 0 else returncode


def rank_name(rank: Union[int, str]) -> str:
    return f"rank {rank}" if isinstance(rank, int) else rank


def signal_name(number: int) -> str:
    try:
        return Signals(number).name
    except ValueError:
        return f"signal {number}"


class Terms(NamedTuple):
    """What all nodes of a job must have been told alike."""

    fewest: int = 1
    most: int = 1
    max_restarts: int = 0
    is_numbered: bool = True  # each node has a number of its own. Otherwise a number only gives the order

    def __str__(self) -> str:
        is_range = self.fewest < self.most
        backend = "" if is_range or self.is_numbered else " --rdzv-backend c10d"
        return f"--nnodes {f'{self.fewest}:' * is_range}{self.most} --max-restarts {self.max_restarts}{backend}"


class Rules(NamedTuple):
    """All that the coordinator's decisions depend on, besides the events."""

    terms: Terms = Terms()
    launchers: Optional[int] = None  # how many a scheduler has started, so that no other will come
    join_s: float = 600.0  # how long to wait for enough nodes
    last_call_s: float = 10.0  # and for further ones
    on_failure: Literal["stop", "stacks", "wait"] = "stop"
    culprit_wait_s: float = 5.0
    hang_s: Optional[float] = None
    start_s: Optional[float] = None
    has_pattern: bool = False  # only lines that match count as progress
    is_warm: bool = False
    learns_limit: bool = False  # --hang-timeout auto
    restarts_on_any: bool = False
    give_up_statuses: Sequence[int] = ()
    restart_window_s: Optional[float] = None


# From a node to the coordinator


class Offer(NamedTuple):
    """The node is ready for the next attempt."""

    terms: Terms
    host: str
    number: Optional[int] = None
    ranks: int = 1
    devices: int = 0
    active_ports: int = 0
    command: str = ""  # a short digest
    console: str = ""  # equal for launchers whose messages end up in one place
    address: str = ""  # where the ranks would meet if it had rank 0
    port: int = 0


class RankProcess(NamedTuple):
    rank: Union[int, str]  # or the name of a helper
    pid: int
    started: float
    logs: Sequence[str] = ()


class Running(NamedTuple):
    """The node has started its ranks, or as many as it could."""

    ranks: Sequence[RankProcess]
    flight_recorder: Sequence[str] = ()  # the paths to which PyTorch appends a rank, to name its dump


class Progress(NamedTuple):
    """All that a node has seen of its ranks' progress in this attempt. The times are seconds before now."""

    idle_s: float = 0.0
    has_begun: bool = True  # the ranks have shown progress in their output
    step: Optional[int] = None  # the latest that they have printed
    step_s: float = 0.0
    first_step: Optional[int] = None
    first_step_s: float = 0.0
    stride: int = 1  # the fewest steps between two printed ones
    total_steps: Optional[int] = None  # of the bar that they were read from
    still_s: Optional[float] = None  # since any sign of life, where only lines that match a pattern are progress
    looks: int = 0  # how often it has looked for life, when asked
    beats: int = 0  # steps, or whatever else recurs
    longest_pause_s: float = 0.0  # between two of them


class Failed(NamedTuple):
    """Ranks have failed. The node's first such report has those that still run, too."""

    endings: Sequence[Ending]


class Stacks(NamedTuple):
    views: Sequence[RankView]


class Findings(NamedTuple):
    """What else a node has found for the verdict."""

    dumps: Any = ()  # the flight recorder's, by rank, in JSON's types: control/collectives.py has their records
    were_requested: bool = False  # else the ranks wrote them when a collective timed out
    workers: Sequence[Ending] = ()  # those of a followed program, as far as its output tells
    target: Union[int, str] = 0  # that program


class Reading(NamedTuple):
    """What a rank's node has seen that bears on the next attempt or round."""

    rank: Union[int, str]
    counters: Counters = NO_COUNTERS
    fatal: str = ""  # what it did that --give-up-on names
    warning: Optional[Heed] = None


class Ended(NamedTuple):
    """Nothing of the attempt is left on the node."""

    endings: Sequence[Ending]
    peak_memory_bytes: Sequence[Optional[int]] = ()  # for each of them
    was_killed: bool = False  # something did not end within the grace
    is_stuck: bool = False  # nor of SIGKILL


class Leaving(NamedTuple):
    """The node will take part in no further attempt."""

    kind: Departure
    status: int
    text: str  # goes on from the node's name
    has_finished: bool = False  # its ranks had all succeeded


class Lost(NamedTuple):
    """The node's connection has closed."""

    text: str = "its launcher has gone"


class Signal(NamedTuple):
    """USR1 or USR2, on its way from a launcher to every rank."""

    number: int


class Tick(NamedTuple):
    """Time has passed."""


NodeEvent = Union[Offer, Running, Progress, Failed, Stacks, Evidence, Findings, Reading, Ended, Leaving, Signal]


# From the coordinator to the nodes


class Start(NamedTuple):
    """A node's place in an attempt."""

    attempt: int
    job: str = ""  # the journal's id
    first_rank: int = 0
    world_size: int = 1
    node_rank: int = 0
    nnodes: int = 1
    address: str = ""  # where the ranks meet
    port: int = 0
    neighbour: str = ""  # the address of another node
    are_restarts_used_up: bool = False


class Ask(NamedTuple):
    what: Literal["offer", "life", "stacks"]


class Stop(NamedTuple):
    failure: int = 0  # the status of the rank whose failure is the reason


class Decision(NamedTuple):
    action: Literal["restart", "replace", "give-up"]
    reason: str = ""
    remedy: str = ""
    restart: int = 0  # which of --max-restarts this is; 0 for a change of nodes, which is not counted
    pause_s: float = 0.0
    node: Optional[str] = None  # the one to replace


class Pace(NamedTuple):
    """How far an attempt came, and when. What is not known is None."""

    last_progress: Optional[float] = None
    first_step: Optional[int] = None
    first_step_at: Optional[float] = None
    last_step: Optional[int] = None
    last_step_at: Optional[float] = None
    total_steps: Optional[int] = None  # of the bar that they were read from; steps of unequal bars do not compare
    longest_pause_s: Optional[float] = None  # what --hang-timeout auto has learned
    stride: int = 1  # the fewest steps between two printed ones


class AttemptEnded(NamedTuple):
    attempt: int
    started: float
    ended: float
    state: State
    status: int
    trouble: Union[Departure, Literal["failure", "hang", "growth"], None] = None
    text: str = ""  # what happened, unless the cause says it all
    culprits: Sequence[Cause] = ()
    first_failed: Optional[Ending] = None  # it gives the status
    node: Optional[str] = None  # that of the cause, or the one that left
    hosts: Sequence[str] = ()  # by node rank. Only the journal has them
    pace: Pace = Pace()
    decision: Optional[Decision] = None  # None if there was nothing to decide
    counters: Counters = NO_COUNTERS
    fatal: str = ""  # what a rank did that --give-up-on names
    warning: Optional[Heed] = None

    @property
    def cause(self) -> Optional[Cause]:
        return self.culprits[0] if self.culprits else None


class JobEnded(NamedTuple):
    status: int
    state: State = "stopped"
    text: str = ""  # why, if its last attempt does not say
    was_interrupted: bool = False  # from outside, so that its status says nothing of the program


Order = Union[Start, Ask, Stop, Signal, Message, AttemptEnded, JobEnded]


# Only in the journal


class JobStarted(NamedTuple):
    format: int
    id: str
    command: Sequence[str]  # masked
    folder: str
    host: str
    rules: Rules
    supervisor: tuple[int, int]  # its pid, and the ticks from the boot to its start
    logs: Optional[str] = None  # the run's folder
    slurm_job: Optional[str] = None
    slurm_array: Optional[str] = None  # JOB_INDEX, for an element of an array
    slurm_step: Optional[str] = None
    round: int = 0  # how often Slurm has requeued the job
    unjoined_job: Optional[str] = None  # equal on the nodes of a job that have a journal each


class Stall(NamedTuple):
    """The job has stood still for long, and is left running."""

    attempt: int
    text: str
    cause: Optional[Cause] = None


Record = Union[JobStarted, Stall, NodeEvent, Lost, Tick, Order]
