"""Signal our descendants, and nobody else."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterable

from bindlaunch import processes
from bindlaunch.errors import abridged
from bindlaunch.notes import Message, warning
from bindlaunch.processes import Process

KILL_WAIT_S = 5.0  # a process that outlasts SIGKILL this long is stuck in the kernel
KILL_ROUND_S = 0.05


def signal_groups(leaders: Iterable[int], number: int) -> None:
    """Signal the groups of children that we have not reaped, whose numbers cannot have been given to others."""
    for leader in leaders:
        with contextlib.suppress(OSError):
            os.killpg(leader, number)


def signal_each(targets: Iterable[Process], number: int) -> None:
    for target in targets:
        with contextlib.suppress(OSError):
            _signal(target, number)


def _signal(target: Process, number: int) -> None:
    """The process may have ended since it was listed, and its pid gone to a stranger. A pidfd rules that out."""
    try:
        handle = os.pidfd_open(target.pid)
    except (OSError, AttributeError):  # an old kernel, or a Python built against one
        handle = None
    try:
        now = processes.describe(target.pid)
        if now is None or now.start_ticks != target.start_ticks:
            return
        if handle is None:
            os.kill(target.pid, number)
        else:
            signal.pidfd_send_signal(handle, number)
    finally:
        if handle is not None:
            os.close(handle)


def stuck_report(stuck: list[Process]) -> Message:
    def line(process: Process) -> str:
        place = processes.read(process.pid, "wchan").strip("0")
        return f"pid {process.pid} ({process.name}, state {process.state}{f' in {place}' if place else ''})"

    names = abridged(list(map(line, stuck))) or "a process"
    return warning(
        f"SIGKILL did not end {names}, which may still hold a device", remedy="look for a hung driver or file system"
    )
