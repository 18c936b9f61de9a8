"""Watch this node's ranks for a moment. It uses threads, and may block, so the supervisor forks to call it."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from bindlaunch import processes
from bindlaunch.errors import InputError
from bindlaunch.job.stacks import STATES, ProcessView, RankView
from bindlaunch.launch.stacks.spy import find_spy, read_threads
from bindlaunch.processes import Process

SAMPLE_EVERY_S, FEWEST_SAMPLES, MOST_SAMPLES = 0.1, 5, 100
ROUND_LIMIT_S = 15.0
AT_ONCE = 16
WAITS_FOR_A_CHILD = ("(subprocess.py:", "(multiprocessing/popen_")


def take(ranks: Sequence[RankView], span_s: float, memories: Mapping[int, int]) -> list[RankView]:
    """Fill in the processes, the CPU use and the samples. `memories` has descriptors of /proc/PID/mem, by pid."""
    spy, began = find_spy(), time.monotonic()
    families = [_family(rank.pid) if rank.status is None else [] for rank in ranks]
    cpu_before = [_cpu_seconds(family) for family in families]

    asleep: dict[tuple[int, str], ProcessView] = {}

    def look(process: Process) -> ProcessView:
        """A Python that has not woken since it was read stands where it stood."""
        nap = _nap(process.pid)
        view = asleep.get((process.pid, nap)) or _read(process, spy, memories.get(process.pid))
        if nap:
            asleep[process.pid, nap] = view
        return view

    everyone = {process.pid: process for family in families for process in family}
    seen = _look_at_all(look, list(everyone.values()))
    members = [sorted((seen[process.pid] for process in family), key=_remoteness) for family in families]
    trainers = [everyone[views[0].pid] for views in members if views and views[0].threads]
    rounds = [seen]
    count = min(max(round(span_s / SAMPLE_EVERY_S) + 1, FEWEST_SAMPLES), MOST_SAMPLES)
    while everyone and len(rounds) < count and time.monotonic() < began + span_s + ROUND_LIMIT_S:
        time.sleep(max(0.0, began + span_s * len(rounds) / (count - 1) - time.monotonic()))
        rounds.append(_look_at_all(look, trainers))
    elapsed_s = time.monotonic() - began
    return [
        rank._replace(
            cpu_percent=round(max(0.0, _cpu_seconds(family) - before) / elapsed_s * 100),
            processes=views,
            samples=[next(iter(each[views[0].pid].threads), ()) for each in rounds] if views[0].threads else (),
        )
        if views
        else rank
        for rank, family, before, views in zip(ranks, families, cpu_before, members)
    ]


def _read(process: Process, spy: str | None, memory: int | None) -> ProcessView:
    view = _plain(process)
    if "python" not in processes.read(process.pid, "maps"):
        return view
    command = processes.read(process.pid, "cmdline")
    is_fork = "from multiprocessing" in command or command == processes.read(process.parent, "cmdline")
    try:
        return view._replace(is_fork=is_fork, threads=read_threads(spy, process.pid, memory))
    except (InputError, OSError) as error:
        return view._replace(is_fork=is_fork, problem=str(error)) if _family(process.pid) else view


def _nap(pid: int) -> str:
    """Return what tells this sleep of the main thread from its others, or nothing if it is awake."""
    status = processes.read(pid, "status")
    count = status.partition("\nvoluntary_ctxt_switches:")[2].partition("\n")[0].strip()
    return count if "\nState:\tS" in status and count != "0" else ""  # a sandbox may not count


def _family(pid: int) -> list[Process]:
    own = processes.describe(pid) if processes.proc_is_ours() else None
    return [own, *processes.descendants(pid)] if own and own.state != "Z" else []


def _plain(process: Process) -> ProcessView:
    return ProcessView(process.pid, process.name, STATES.get(process.state, "sleeping"))


def _remoteness(view: ProcessView) -> tuple[bool, ...]:
    """The trainer is the topmost Python that is no data loader, and that does more than wait for a child."""
    innermost = view.threads[0][0] if view.threads and view.threads[0] else ""
    return not (view.threads or view.problem), view.is_fork, any(word in innermost for word in WAITS_FOR_A_CHILD)


def _cpu_seconds(family: Sequence[Process]) -> float:
    """Count the children that they have waited for, too."""
    ticks = (processes.read(process.pid, "stat").rpartition(") ")[2].split()[11:15] for process in family)
    return sum(int(count) for counts in ticks for count in counts) / os.sysconf("SC_CLK_TCK")


def _look_at_all(look: Callable[[Process], ProcessView], targets: Sequence[Process]) -> dict[int, ProcessView]:
    """A process that hangs in a driver can block whoever reads its memory, so no thread is awaited for long."""
    late = f"it could not be read within {ROUND_LIMIT_S:g} s"
    seen = {process.pid: _plain(process)._replace(problem=late) for process in targets}
    deadline, turns, threads = time.monotonic() + ROUND_LIMIT_S, threading.Semaphore(AT_ONCE), []

    def look_at(process: Process) -> None:
        try:
            seen[process.pid] = look(process)
        finally:
            turns.release()

    for process in targets:
        if turns.acquire(timeout=max(0.0, deadline - time.monotonic())):
            threads.append(threading.Thread(target=look_at, args=(process,), daemon=True))
            threads[-1].start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    return dict(seen)
