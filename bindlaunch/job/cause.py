"""How a rank ended, and what broke a job."""

from collections.abc import Sequence
from typing import NamedTuple, Optional, Union


class Ending(NamedTuple):
    """What is known of one rank in one attempt. `_asdict()` is JSON, under the names of the run record."""

    rank: Union[int, str]  # or the name of a helper
    host: str
    status: Optional[int] = None  # None while it runs
    signal: Optional[str] = None
    ended: Optional[float] = None  # seconds since 1970
    stopped: bool = False  # it was still running when bindlaunch began to stop the job
    exception: Optional[str] = None  # as torch's @record saved it
    last_lines: Optional[Sequence[str]] = None  # of standard error; None if nobody saw it
    oom: bool = False  # the kernel killed a process of its cgroup for lack of memory


class Cause(NamedTuple):
    rank: Union[int, str]
    host: str
    kind: str  # exception, oom, signal, exit, early-exit, unresponsive, or victim if the culprit is not among the ranks
    text: str  # goes on from the rank's name: "raised ValueError: bad batch"
    certain: bool
