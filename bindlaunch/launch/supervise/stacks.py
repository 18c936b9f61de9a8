"""Show where the ranks' Python code stands, with no change to it."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import sys
import time
from collections.abc import Callable

from bindlaunch import processes
from bindlaunch.launch.loop import Loop
from bindlaunch.launch.output.writer import Output
from bindlaunch.launch.process.programs import find_program
from bindlaunch.launch.process.signalling import signal_each
from bindlaunch.launch.process.worker import Worker
from bindlaunch.processes import Process

SPY_TIMEOUT_S = 5.0
ALL_SPIES_S = 30.0
ABORT_WAIT_S = 3.0
MOST_STACKS_A_RANK = 4


def dump_stacks(workers: list[Worker], output: Output, loop: Loop, interrupted: Callable[[], bool]) -> None:
    """Ask py-spy. Failing that, abort the rank, so that the faulthandler that it was started with prints its stack."""
    spy = find_program("py-spy") or find_program(os.path.join(os.path.dirname(sys.executable), "py-spy"))
    spies_end = time.monotonic() + ALL_SPIES_S
    for worker in workers:
        loop.step(deadline=0)
        if interrupted():
            return
        pythons = _pythons_of(worker)
        if not pythons:
            output.say(f"{worker.rank.name} (pid {worker.pid}) runs no Python whose stack could be shown")
        for python in reversed(pythons):  # innermost first, since aborting a wrapper may end what it started
            name = f"{worker.rank.name} (pid {python.pid})"
            if spy and time.monotonic() < spies_end and (stack := _spied(spy, python.pid)):
                output.say(f"stack of {name}:\n{stack}")
            elif _has_faulthandler(python):
                output.say(f"stack of {name}, which aborts to print it:")
                output.show_errors(worker.rank)
                _abort(python, loop, interrupted)
            elif processes.describe(python.pid):
                output.say(f"{name} ignores PYTHONFAULTHANDLER; install py-spy to see its stack")


def _pythons_of(worker: Worker) -> list[Process]:
    """Return the Python programs at and below the rank, without their data loaders, which are forks or spawns."""
    pythons: dict[str, Process] = {}
    for process in filter(None, [processes.describe(worker.pid), *processes.descendants(worker.pid)]):
        command = processes.read(process.pid, "cmdline")
        if "from multiprocessing" not in command and "python" in processes.read(process.pid, "maps"):
            pythons.setdefault(command, process)
    return list(pythons.values())[:MOST_STACKS_A_RANK]


def _has_faulthandler(process: Process) -> bool:
    caught = processes.read(process.pid, "status").partition("SigCgt:")[2].split()
    return bool(caught and int(caught[0], 16) >> (signal.SIGABRT - 1) & 1)


def _spied(spy: str, pid: int) -> str | None:
    import subprocess

    try:
        done = subprocess.run(
            [spy, "dump", "--nonblocking", "--pid", str(pid)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=SPY_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    lines = done.stdout.decode(errors="replace").splitlines()
    start = next((number for number, line in enumerate(lines) if line.startswith("Thread")), None)
    return None if done.returncode or start is None else "\n".join(f"  {line}" for line in lines[start:])


def _abort(python: Process, loop: Loop, interrupted: Callable[[], bool]) -> None:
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
