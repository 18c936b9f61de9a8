"""What the supervisor's fork tells `why`, and the report of a hang."""

from __future__ import annotations

import contextlib
import json
import os
import resource
import signal
import time
from collections.abc import Callable, Iterable, Mapping

from bindlaunch import processes
from bindlaunch.control.folding import folded_report
from bindlaunch.control.suspect import suspect
from bindlaunch.job.cause import Cause, Ending
from bindlaunch.job.stacks import ANSWER_S, FORMAT, SPAN_S, RankView, from_json, to_json
from bindlaunch.launch.loop import Loop
from bindlaunch.launch.output.record import dump_prefixes
from bindlaunch.launch.output.writer import Output
from bindlaunch.launch.process.signalling import signal_each
from bindlaunch.launch.process.worker import Worker
from bindlaunch.launch.stacks.taking import take

ABORT_WAIT_S = 3.0
Fork = Callable[[Callable[[dict[int, int]], None]], None]


def answer(
    asker: int,
    output: Output,
    endings: Mapping[Worker, Ending],
    earlier: list[tuple[str, int, Cause | None]],
    memories: Mapping[int, int],
) -> None:
    """The question is a line with the seconds to watch for."""
    signal.alarm(ANSWER_S)
    span_s = float(os.read(asker, 64))
    signal.alarm(ANSWER_S + round(span_s))
    document = {
        "format": FORMAT,
        "earlier": [
            {"state": state, "status": status, "cause": cause and cause._asdict()} for state, status, cause in earlier
        ],
        "endings": [ending._asdict() for ending in endings.values()],
        "stacks": _look(endings, output, span_s, memories),
        "command": next((worker.rank.argv for worker in endings if not worker.rank.helper), ()),
        "started": min((worker.started for worker in endings), default=time.time()),
        "flight_recorder": dump_prefixes(worker.rank for worker in endings),
    }
    _send(asker, document)


def _take_stacks(
    loop: Loop, output: Output, workers: list[Worker], fork: Fork, interrupted: Callable[[], bool]
) -> list[RankView]:
    """Return what a fork has seen of the ranks, or nothing. The loop runs on meanwhile."""
    source, sink = os.pipe()
    fork(lambda memories: _send(sink, _look(workers, output, SPAN_S, memories)))
    os.close(sink)
    chunks: list[bytes] = []
    loop.watch(source, lambda: chunks.append(os.read(source, 1 << 16)))
    loop.until(lambda: b"" in chunks[-1:] or interrupted(), ANSWER_S)
    loop.forget(source)
    os.close(source)
    try:
        return [from_json(each) for each in json.loads(b"".join(chunks))]
    except ValueError:
        return []


def show_stacks(
    loop: Loop,
    output: Output,
    workers: list[Worker],
    fork: Fork,
    interrupted: Callable[[], bool],
    share: Callable[[list[RankView]], None] | None,
) -> tuple[list[object], Cause | None]:
    """Print the folded report. A Python that py-spy could not read aborts, and its faulthandler prints its stack."""
    views = _take_stacks(loop, output, workers, fork, interrupted)
    cause = suspect(views)
    if share:
        share(views)
    elif not interrupted():
        output.say(f"where the ranks stand:\n{folded_report(views, cause)}" if views else "no stack could be taken")
    for worker, view in zip(workers, views):
        # Aborting a wrapper may end what it started, and a rank raises an exception if its data loader dies first.
        for python in sorted(view.processes, key=lambda each: (each.is_fork, -each.pid)):
            process = processes.describe(python.pid)
            if python.problem and process and _has_faulthandler(python.pid) and not interrupted():
                output.say(f"stack of {worker.rank.name} (pid {python.pid}), which aborts to print it:")
                output.show_errors(worker.rank)
                _abort(process, loop, interrupted)
    return [to_json(view) for view in views], cause


def _look(workers: Iterable[Worker], output: Output, span_s: float, memories: Mapping[int, int]) -> list[object]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    views = []
    for worker in workers:
        heard, last_line = output.last_heard(worker.rank), output.last_line(worker.rank)
        silent_s = None if heard is None else round(time.monotonic() - heard, 1)
        rank = worker.rank.helper or worker.rank.rank
        views.append(RankView(rank, os.uname().nodename, worker.pid, worker.status, silent_s, last_line))
    return [to_json(view) for view in take(views, span_s, memories)]


def _send(descriptor: int, document: object) -> None:
    with open(descriptor, "w") as stream:
        stream.write(json.dumps(document) + "\n")


def _has_faulthandler(pid: int) -> bool:
    caught = processes.read(pid, "status").partition("SigCgt:")[2].split()
    return bool(caught and int(caught[0], 16) >> (signal.SIGABRT - 1) & 1)


def _abort(python: processes.Process, loop: Loop, interrupted: Callable[[], bool]) -> None:
    with contextlib.suppress(OSError):  # a core file of a training process can fill a disk
        resource.prlimit(python.pid, resource.RLIMIT_CORE, (0, 0))
    signal_each([python], signal.SIGABRT)
    signal_each([python], signal.SIGCONT)
    deadline = time.monotonic() + ABORT_WAIT_S
    while (
        (now := processes.describe(python.pid))
        and now.state != "Z"
        and time.monotonic() < deadline
        and not interrupted()
    ):
        loop.step(time.monotonic() + 0.02)
    loop.step(deadline=0)
