"""What was seen of a running rank, as records that pass through JSON."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Optional, Union

# "function (file:line)", innermost first. That one adds " at .item()" if its line has a call that waits for a device.
Stack = Sequence[str]
FORMAT = 1  # of a supervisor's answer
SPAN_S = 0.4  # for how long the ranks are watched, unless the user says
ANSWER_S = 45  # beyond that
STATES = {"R": "running", "D": "disk wait", "T": "stopped", "t": "stopped"}


class ProcessView(NamedTuple):
    pid: int
    name: str
    state: str  # running, sleeping, disk wait or stopped
    is_fork: bool = False  # of a Python above it, or spawned by multiprocessing, as a data loader is
    threads: Sequence[Stack] = ()  # the main one first
    problem: Optional[str] = None  # why a Python has no threads here


class RankView(NamedTuple):
    rank: Union[int, str]  # or the name of a helper
    host: str
    pid: int
    status: Optional[int] = None  # None while it runs
    silent_s: Optional[float] = None  # None, as the last line, unless its output is relayed
    last_line: Optional[str] = None
    cpu_percent: Optional[float] = None  # with its children
    processes: Sequence[ProcessView] = ()  # the trainer first, even if it runs under a wrapper
    samples: Sequence[Stack] = ()  # of the trainer's main thread; empty where one failed

    @property
    def state(self) -> str:
        states = [process.state for process in self.processes]
        return "stopped" if "stopped" in states else states[0] if states else "ended"

    @property
    def usual_stack(self) -> Stack:
        stacks = [stack for stack in self.samples if stack]
        return max(stacks, key=stacks.count, default=())


def to_json(view: RankView) -> dict[str, Any]:
    return {**view._asdict(), "state": view.state, "processes": [process._asdict() for process in view.processes]}


def from_json(document: Mapping[str, Any]) -> RankView:
    """Keys that a later release has added are left out."""
    processes = [ProcessView(**_known(ProcessView._fields, each)) for each in document["processes"]]
    return RankView(**_known(RankView._fields, document))._replace(processes=processes)


def _known(fields: Sequence[str], document: Mapping[str, Any]) -> dict[str, Any]:
    return {name: document[name] for name in fields if name in document}
