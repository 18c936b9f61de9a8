"""Gather what is known of the ranks' ends, and put the verdict on them in a few lines."""

from __future__ import annotations

import os

from bindlaunch.control.verdict import is_victim, judge
from bindlaunch.errors import counted
from bindlaunch.job.cause import Ending
from bindlaunch.launch.follow.hint import follow_hint
from bindlaunch.launch.output.writer import Output
from bindlaunch.launch.process.status import signal_name
from bindlaunch.launch.process.worker import Worker
from bindlaunch.launch.supervise.error_files import recorded_exception
from bindlaunch.notes import Message, warning

SHOWN_LINES = 5


def ending_of(worker: Worker, output: Output, out_of_memory: bool) -> Ending:
    returncode = worker.returncode or 0
    return Ending(
        rank=worker.rank.helper or worker.rank.rank,
        host=os.uname().nodename,
        status=worker.status,
        signal=signal_name(-returncode) if returncode < 0 else None,
        ended=worker.ended,
        stopped=worker.was_stopped,
        exception=recorded_exception(worker.error_file),
        last_lines=output.last_errors(worker.rank),
        oom=out_of_memory,
    )


def failure_report(first: Worker, endings: dict[Worker, Ending], output: Output) -> Message:
    """`first` failed first, and gives the job its status."""
    cause = judge(endings.values())
    culprit = next((worker for worker, each in endings.items() if cause and each.rank == cause.rank), first)
    rank, ending = culprit.rank, endings[culprit]
    place = [f"host {ending.host}", f"pid {culprit.pid}"]
    place += [
        f"{device.vendor} device {device.index}" + (f" at {device.location.pci}" if device.location.pci else "")
        for device in rank.devices
    ]
    what = cause.text if cause and culprit is not first else _how_it_ended(ending)
    stopped = sum(worker.was_stopped for worker in endings if worker is not culprit)
    lines = [f"{rank.name} {what} ({', '.join(place)})" + (f"; stopped {counted(stopped, 'other')}" if stopped else "")]
    if culprit is not first:
        lost = ", having lost a peer" if is_victim(endings[first]) else ""
        guess = "" if cause and cause.certain else f"; that {rank.name} is the cause is a guess"
        lines.append(f"{first.rank.name} {_how_it_ended(endings[first])} first{lost}{guess}")
    elif cause and cause.kind == "victim":
        lines.append(f"it {cause.text}, so the cause is probably another rank, or the network")
    if cause and not cause.certain and endings[first].last_lines is None:
        lines += _doubts(list(endings.values()))
    if ending.oom:
        strict = "; --mem node confines a rank to its own nodes" if rank.memory.policy == "node" else ""
        lines.append(f"out of memory: the kernel killed a process of this cgroup during the run{strict}")
    elif ending.signal == "SIGKILL" and not ending.stopped:
        lines.append("not by bindlaunch; possible senders are a user, the scheduler, and a host that is short of RAM")
    if ending.exception:
        kept = f" ({culprit.error_file})" if output.keeps_logs else ""
        lines.append(f"error file{kept}: {ending.exception.splitlines()[0]}")
    lines += follow_hint(rank, ending)
    lines += [f"log: {path}" for path in output.log_paths(rank)]
    lines += [f"| {line}" for line in (ending.last_lines or ())[-SHOWN_LINES:]]
    return warning("\n  ".join(lines))


def _how_it_ended(ending: Ending) -> str:
    return f"was killed by {ending.signal}" if ending.signal else f"exited with status {ending.status}"


def _doubts(endings: list[Ending]) -> list[str]:
    left = [each.rank for each in endings if each.status == 0 and not each.stopped and isinstance(each.rank, int)]
    hint = [f"rank {left[0]} had left with status 0, which breaks a job that still needs it"] if len(left) == 1 else []
    return [
        *hint,
        "the first to fail may only have lost a peer; with --label or --log-dir the ranks' errors would tell",
    ]
