"""The report of a failure, which the launcher of the rank at fault prints."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from bindlaunch.control.verdict import is_victim
from bindlaunch.errors import counted
from bindlaunch.job.cause import Ending
from bindlaunch.job.events import AttemptEnded, RankProcess, rank_name
from bindlaunch.notes import Message, warning
from bindlaunch.policies.plan import RankPlan

LIGHTNINGS_WORDS = "does not match the world size (1)"


def failure_report(
    attempt: AttemptEnded,
    endings: Sequence[Ending],
    ranks: Mapping[int | str, RankPlan],
    processes: Sequence[RankProcess],
) -> Message | None:
    """The last three are this node's. Return nothing if the rank at fault is on another."""
    first, cause = attempt.first_failed, attempt.cause
    worker = cause if cause and cause.started_by is not None else None
    at_fault = worker.started_by if worker else first and (cause or first).rank
    ending = next((each for each in endings if each.rank == at_fault), None)
    if not (first and ending):
        return None
    rank, process = ranks[ending.rank], next(each for each in processes if each.rank == ending.rank)
    place = [f"host {ending.host}", f"pid {process.pid}"]
    place += [
        f"{device.vendor} device {device.index}" + (f" at {device.location.pci}" if device.location.pci else "")
        for device in rank.devices
    ]
    what = cause.text if cause and not worker and ending.rank != first.rank else _how_it_ended(ending)
    what = cause.text if cause and not worker and cause.text.startswith(what) else what
    stopped = sum(each.stopped for each in endings if each is not ending)
    lines = [f"{rank.name} {what} ({', '.join(place)})" + (f"; stopped {counted(stopped, 'other')}" if stopped else "")]
    if worker:
        lines.append(f"its worker, {rank_name(worker.rank)}, {worker.text}")
    elif ending.rank != first.rank:
        lost = ", having lost a peer" if is_victim(first) else ""
        guess = "" if cause and cause.certain else f"; that {rank.name} is the cause is a guess"
        lines.append(f"{rank_name(first.rank)} {_how_it_ended(first)} first{lost}{guess}")
    elif cause and cause.kind == "victim":
        lines.append(f"it {cause.text}, so the cause is probably another rank, or the network")
    elif cause and cause.kind != "oom" and cause.text != what:
        lines.append(f"it {cause.text}")
    if ending.oom:
        strict = "; --mem node confines a rank to its own nodes" if rank.memory.policy == "node" else ""
        lines.append(f"out of memory: the kernel killed a process of this cgroup during the run{strict}")
    if rank.env.get("WORLD_SIZE") == "1" and any(LIGHTNINGS_WORDS in line.lower() for line in ending.last_lines or ()):
        lines.append("a Lightning script with several devices starts its own workers, so it needs --follow")
    elif cause and cause.remedy:
        lines.append(cause.remedy)
    lines += [f"log: {path}" for path in process.logs]
    lines += [f"| {line}" for line in ending.last_lines or ()]
    return warning("\n  ".join(lines))


def _how_it_ended(ending: Ending) -> str:
    return f"was killed by {ending.signal}" if ending.signal else f"exited with status {ending.status}"
