"""How a rank ended, what else was found on its node, and what broke a job."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Optional, Union

Fault = Literal["program", "node", "passing", "unknown"]
# stop: no retry can help. once: retry, and stop if it recurs with no progress. swap: go on without the node.
Advice = Literal["stop", "once", "retry", "swap"]
# own: an error of the rank's. victim: a peer has gone or is late. interrupted: it was told to stop.
Role = Literal["none", "own", "victim", "interrupted"]


class RankError(NamedTuple):
    """What a rank's output says about its end. `control.rank_errors.read_error` makes it."""

    role: Role = "none"
    text: str = ""  # one line: "ValueError: bad batch"
    failure: Optional[str] = None  # the row of control.failures that it matches
    fingerprint: str = ""
    is_exception: bool = False  # else a line that a library has logged
    is_uncaught: bool = False  # else the program may have printed it, and gone on
    is_last: bool = True  # the rank did not go on working after it
    blames: Sequence[int] = ()  # the ranks that a victim says it waited for
    crashed_at: str = ""  # as faulthandler tells: "train.py:12 in step"


class Ending(NamedTuple):
    """What is known of one rank in one attempt, under the names of the run record."""

    rank: Union[int, str]  # or the name of a helper
    host: str
    status: Optional[int] = None  # None while it runs
    signal: Optional[str] = None
    ended: Optional[float] = None  # seconds since 1970
    stopped: bool = False  # it was still running when bindlaunch began to stop the job
    exception: Optional[str] = None  # as torch's @record saved it
    last_lines: Optional[Sequence[str]] = None  # of standard error; None if nobody saw it
    oom: bool = False  # the kernel killed a process of its cgroup for lack of memory
    error: Optional[RankError] = None  # if None, the verdict reads `exception` and `last_lines` itself


class Evidence(NamedTuple):
    """Something that is wrong on a node, whatever its ranks have printed."""

    host: str
    failure: str  # a row of control.failures
    text: str  # "/scratch is full"
    ranks: Sequence[Union[int, str]] = ()  # those that it concerns; empty for all of the host


class Cause(NamedTuple):
    rank: Union[int, str]  # the lowest, if all ranks failed alike
    host: Optional[str]  # None if no host is to blame, or it is not known
    kind: str  # how it showed: exception, oom, signal, exit, early-exit, unresponsive, victim, or a kind of hang
    text: str  # goes on from the rank's name: "raised ValueError: bad batch"
    certain: bool  # that this rank is the one; `fault` has "unknown" for doubts of its own
    fault: Fault = "unknown"
    remedy: str = ""
    failure: Optional[str] = None  # the row of control.failures, if one matches
    advice: Advice = "retry"
    fingerprint: str = ""  # equal when the same error recurs, on any rank; empty if there is too little to tell
    all_ranks: bool = False  # they all failed alike
    started_by: Union[int, str, None] = None  # the followed program, if the rank is a worker of one
