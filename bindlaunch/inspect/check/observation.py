"""Watch ranks for a moment. Any process or thread may end, or be closed to us, at any point."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bindlaunch import processes
from bindlaunch.inspect.check.discovery import Rank
from bindlaunch.inspect.check.waiting import Counters, Waiting, affinity, waiting
from bindlaunch.launch.warm.parent.protocol import INHERITED

SAMPLES = 5
BUSY_SAMPLES = 4
SHORTEST_TIMED_S = 0.1  # the kernel counts CPU time in hundredths of a second


class Thread(NamedTuple):
    pid: int
    tid: int
    name: str
    cpus: frozenset[int]
    busy: bool  # running, or waiting for a CPU, nearly whenever we looked


class Observation(NamedTuple):
    rank: Rank
    threads: Sequence[Thread]  # the main one first
    parent_cpus: frozenset[int]
    bytes_by_node: Mapping[int, int] | None  # None: we may not read them
    throttled_periods: int
    inherited_bytes: int = 0  # from a warm parent, on whose node they stay until they are written
    waiting: Waiting | None = None


def observe(ranks: Sequence[Rank], interval_s: float) -> list[Observation]:
    """Return what was seen of the ranks that are still there at the end."""
    before = Counters(ranks)
    runnable: Counter[int] = Counter()
    names: dict[tuple[int, int], str] = {}
    for sample in range(SAMPLES if ranks else 0):
        time.sleep(interval_s / (SAMPLES - 1) if sample else 0)
        for pid in (pid for rank in ranks for pid in rank.family):
            for tid in processes.threads(pid):
                head, _, tail = processes.read(pid, f"task/{tid}/stat").rpartition(") ")
                names[pid, tid] = head.partition("(")[2]
                runnable[tid] += tail.startswith("R")
    after, roots = Counters(ranks), {rank.pid for rank in ranks}
    seen: dict[int, list[Thread]] = {}
    for (pid, tid), name in sorted(names.items(), key=lambda item: item[0][0] != item[0][1]):
        if cpus := affinity(tid):
            seen.setdefault(pid, []).append(Thread(pid, tid, name, cpus, runnable[tid] >= BUSY_SAMPLES))
    return [
        Observation(
            rank,
            [thread for pid in rank.family for thread in seen.get(pid, ())],
            affinity(process.parent) if process.parent else frozenset(),
            _memory(rank.family),
            after.throttling[rank.pid].periods - before.throttling[rank.pid].periods,
            sum(
                int(size)
                for pid in rank.family
                for size in re.findall(rf"{INHERITED}([0-9]+)", processes.read(pid, "maps"))
            ),
            waiting(rank.pid, roots, before, after) if interval_s >= SHORTEST_TIMED_S else None,
        )
        for rank in ranks
        if rank.pid in seen and (process := processes.describe(rank.pid)) and process.state != "Z"
    ]


def _memory(pids: Sequence[int]) -> Counter[int] | None:
    """Count what the processes have written. Libraries and cached files lie wherever someone first read them."""
    found: Counter[int] | None = None
    for pid in pids:
        for line in processes.read(pid, "numa_maps").splitlines():
            found = Counter() if found is None else found
            if " anon=" in line or " huge" in line or "file=/dev/shm/" in line:
                page = re.search(r"kernelpagesize_kB=([0-9]+)", line)
                for node, pages in re.findall(r" N([0-9]+)=([0-9]+)", line):
                    found[int(node)] += int(pages) * 1024 * (int(page[1]) if page else 4)
    return found
