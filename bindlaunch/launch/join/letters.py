"""What the nodes and their coordinator tell each other, as JSON. Anybody may write to the store, so all is checked."""

import json
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal, NamedTuple, Optional, Union, get_args, get_origin, get_type_hints

from bindlaunch.job.cause import Cause, Ending
from bindlaunch.job.stacks import RankView

MAX_NUMBER = 1 << 40
ADDRESS = re.compile(r"[\w:][\w.:%-]{0,254}")
CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class Terms(NamedTuple):
    """What all nodes of a job must have been told alike."""

    fewest: int
    most: int
    max_restarts: int
    is_numbered: bool  # each node has a number of its own. Otherwise a number only gives the order

    def __str__(self) -> str:
        is_range = self.fewest < self.most
        backend = "" if is_range or self.is_numbered else " --rdzv-backend c10d"
        return f"--nnodes {f'{self.fewest}:' * is_range}{self.most} --max-restarts {self.max_restarts}{backend}"


class Ready(NamedTuple):
    """A node offers its ranks for the next attempt."""

    terms: Terms
    host: str
    number: Optional[int]
    ranks: int
    devices: int
    active_ports: int
    command: str  # a short digest
    address: str = ""  # where the ranks would meet if it had rank 0
    port: int = 0


class Beat(NamedTuple):
    """The node lives. The coordinator answers in kind."""


class Welcome(NamedTuple):
    run: str  # the same in the records of all nodes of this job, and of no other


class Progressed(NamedTuple):
    """The attempt's start-up is over."""


class Quiet(NamedTuple):
    """The node's own hang clock has run out, or has been reset since."""

    reason: Optional[str]


class Trouble(NamedTuple):
    kind: Literal["failure", "hang", "refusal", "timeout", "signal", "slurm", "lost", "growth"]
    status: int
    text: str = ""  # goes on from the node's name


class Stacks(NamedTuple):
    views: Sequence[RankView]


class Ended(NamedTuple):
    """Nothing of the attempt is left on the node."""

    endings: Sequence[Ending]


class Gone(NamedTuple):
    """The helper's last word, once its supervisor has exited or was killed."""


class Start(NamedTuple):
    """A node's place in an attempt."""

    attempt: int
    first_rank: int
    world_size: int
    node_rank: int
    nnodes: int
    address: str
    port: int


class Look(NamedTuple):
    """Send your stacks, and touch no rank until all nodes have."""


class Stop(NamedTuple):
    failure: int  # the status of the rank whose failure is the reason, or 0


class Note(NamedTuple):
    text: str


class Verdict(NamedTuple):
    status: int
    text: str = ""
    cause: Optional[Cause] = None
    restart: Optional[int] = None  # None ends the job, and 0 is a change of members, which is not counted
    state: str = "stopped"  # as `why` has it


class Knocking(NamedTuple):
    """The helper has yet to reach the store."""

    obstacle: str


class Connected(NamedTuple):
    hosts_the_store: bool
    address: str


class Disconnected(NamedTuple):
    kind: Literal["lost", "error", "died", "stranger", "other job"]
    detail: str = ""


Letter = Union[
    Ready,
    Welcome,
    Beat,
    Progressed,
    Quiet,
    Trouble,
    Stacks,
    Ended,
    Gone,
    Start,
    Look,
    Stop,
    Note,
    Verdict,
    Knocking,
    Connected,
    Disconnected,
]
HELPERS_OWN = (Knocking, Connected, Disconnected)
KINDS = {kind.__name__: kind for kind in get_args(Letter)}


def sealed(sender: str, letter: Letter) -> bytes:
    return json.dumps([sender, type(letter).__name__, letter]).encode()


def opened(line: bytes) -> Optional[tuple[str, Letter]]:
    """Return the sender and the letter, or None if it is none."""
    try:
        sender, kind, fields = json.loads(line)
        letter = checked(fields, KINDS[kind])
        return (sender, letter) if re.fullmatch(r"[a-z0-9]{1,32}", sender) and _is_possible(letter) else None
    except (ValueError, TypeError, KeyError, RecursionError):
        return None


def _is_possible(letter: Letter) -> bool:
    if isinstance(letter, (Ready, Start)):
        return letter.port <= 65535 and bool(ADDRESS.fullmatch(letter.address))
    return not isinstance(letter, (Trouble, Verdict)) or letter.status <= 255


def checked(value: Any, kind: Any) -> Any:
    """Return JSON's value as one of this type, or raise TypeError or ValueError."""
    if get_origin(kind) is Union:
        return checked(value, next((each for each in get_args(kind) if each is type(value)), get_args(kind)[0]))
    if get_origin(kind) is Literal and value in get_args(kind):
        return value
    if isinstance(value, list) and get_origin(kind) is Sequence:
        return tuple(checked(each, get_args(kind)[0]) for each in value)
    if isinstance(value, list) and hasattr(kind, "_fields"):
        return kind(*map(checked, value, _field_types(kind)))
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise TypeError(kind)
    if isinstance(value, (int, float)) and not 0 <= value < MAX_NUMBER:
        raise ValueError(value)
    return CONTROL_CHARACTERS.sub(" ", value) if isinstance(value, str) else value


@cache
def _field_types(record: type) -> tuple[object, ...]:
    return tuple(get_type_hints(record).values())
