"""How long a rank's main thread waits for a CPU, and who has its CPUs meanwhile."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from bindlaunch import processes
from bindlaunch.inspect.check.discovery import Rank
from bindlaunch.system.family import TICK_S, Family, Member, all_pids, read_member
from bindlaunch.topology.grant import Cgroups
from bindlaunch.topology.source import LiveSource


class Takers(NamedTuple):
    """The CPU time that each had on the main thread's CPUs, in CPUs."""

    loaders: float  # and the rank's other processes
    threads: float  # the trainer's other ones
    others: float
    interrupts: float
    quota: float  # for which the kernel paused the cgroup


class Waiting(NamedTuple):
    pid: int  # the trainer's, which may be below a wrapper
    waited: float  # the share of the interval
    ran: float
    takers: Takers
    busiest_other: Member | None

    @property
    def taker(self) -> str:
        """A quota stops all of the cgroup, so it outranks those that have used it up."""
        shares = self.takers._asdict()
        return "quota" if self.takers.quota > self.waited / 2 else max(shares, key=shares.__getitem__)


class Counters:
    """What the kernel has counted up to now."""

    def __init__(self, ranks: Sequence[Rank]) -> None:
        self.table = {pid: member for pid in all_pids() - {os.getpid()} if (member := read_member(pid))}
        self.throttling = {rank.pid: _throttling(rank.pid) for rank in ranks}
        self.cpus = _cpu_ticks()
        self.schedules = {pid: times for rank in ranks for pid in rank.family if (times := _schedule(pid))}
        self.time = time.monotonic()


def waiting(root: int, ranks: Collection[int], before: Counters, after: Counters) -> Waiting | None:
    """Return None if the kernel keeps no such times, or the rank has gone."""
    elapsed_s = after.time - before.time
    earlier, family = Family(root, before.table, ranks), Family(root, after.table, ranks)
    foreground = family.members.keys() - family.background(earlier, elapsed_s)
    times = {
        pid: [(now - then) / elapsed_s for then, now in zip(before.schedules[pid], after.schedules[pid])]
        for pid in sorted(foreground & before.schedules.keys() & after.schedules.keys() & earlier.members.keys())
    }
    if not times:
        return None
    main = max(times, key=lambda pid: (round(sum(times[pid]), 2), family.members[pid].pages))
    (ran, waited), cpus, per_tick = times[main], affinity(main), TICK_S / elapsed_s
    trainer = (family.members[main].ticks - earlier.members[main].ticks) * per_tick
    whole = (_ticks(family) - _ticks(earlier)) * per_tick
    busy, interrupts = (
        sum(after.cpus[cpu][kind] - before.cpus[cpu][kind] for cpu in cpus if cpu in before.cpus and cpu in after.cpus)
        for kind in (0, 1)
    )
    paused = (after.throttling[root].seconds - before.throttling[root].seconds) / elapsed_s
    shares = whole - trainer, trainer - ran, busy * per_tick - whole, interrupts * per_tick, paused
    takers = Takers(*(max(0.0, share) for share in shares))
    others = {
        pid: each.ticks - before.table.get(pid, each._replace(ticks=0)).ticks for pid, each in after.table.items()
    }
    rivals = [pid for pid, ticks in others.items() if ticks > 0 and pid not in family.members and cpus & affinity(pid)]
    busiest = after.table[max(rivals, key=others.__getitem__)] if rivals else None
    return Waiting(main, min(1.0, waited), min(1.0, ran), takers, busiest)


def affinity(tid: int) -> frozenset[int]:
    with contextlib.suppress(OSError):
        return frozenset(os.sched_getaffinity(tid))
    return frozenset()


def _ticks(family: Family) -> int:
    return sum(member.ticks + member.reaped_ticks for member in family.members.values())


def _schedule(pid: int) -> tuple[float, float] | None:
    """Return the seconds for which the main thread has run and waited. A kernel that does not count gives zeros."""
    fields = list(map(int, processes.read(pid, "schedstat").split()))
    return (fields[0] / 1e9, fields[1] / 1e9) if any(fields) else None


def _cpu_ticks() -> Mapping[int, tuple[int, int]]:
    """Return each CPU's time in processes, and in interrupts."""
    rows = re.findall(r"^cpu([0-9]+) (.*)", LiveSource().read("proc/stat") or "", re.MULTILINE)
    ticks = {int(cpu): list(map(int, fields.split())) for cpu, fields in rows}
    return {cpu: (sum(each[:3]), sum(each[5:7])) for cpu, each in ticks.items()}


class Throttling(NamedTuple):
    periods: int
    seconds: float


def _throttling(pid: int) -> Throttling:
    source = LiveSource()
    text = "\n".join(source.read(f"{folder}/cpu.stat") or "" for folder in Cgroups(source, str(pid)).folders("cpu"))

    def total(key: str) -> int:
        return sum(map(int, re.findall(rf"^{key} ([0-9]+)", text, re.MULTILINE)))

    return Throttling(total("nr_throttled"), total("throttled_usec") / 1e6 + total("throttled_time") / 1e9)
