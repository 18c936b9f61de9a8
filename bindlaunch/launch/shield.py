"""`--shield-cores`: keep each rank's background processes off some of its cores. The trainer keeps them all."""

from __future__ import annotations

import contextlib
import os
import time
from typing import NamedTuple

from bindlaunch import processes
from bindlaunch.errors import LaunchError
from bindlaunch.job.events import Ended, Running
from bindlaunch.launch.observer import Context, Observer, Seen
from bindlaunch.notes import warning
from bindlaunch.policies.plan import RankPlan
from bindlaunch.system.binding import bind_threads
from bindlaunch.system.family import Family, Member, all_pids, read_member

LOOK_S = 0.2  # a process is judged at the second look, so within twice this
FULL_LOOK_S = 5.0  # for what shows without a birth: a child that has grown, or has widened its mask
DOUBT_S = 30.0  # a spawned loader imports for a while, before it has a name or its trainer a batch
MOST_TRIED_PIDS = 100


class Judged(NamedTuple):
    family: Family
    time: float
    moved: frozenset[int] = frozenset()
    last_birth: float = 0
    is_settled: bool = False


class Descendants:
    """Notices new processes below us without reading all of /proc, which is slow on a large machine."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._last_pid = 0
        self.members: dict[int, Member] = {}

    def born(self, is_thorough: bool) -> list[Member]:
        last_pid = _last_pid()
        if is_thorough or not last_pid or not 0 <= last_pid - self._last_pid <= MOST_TRIED_PIDS:
            listed = all_pids()
            new, self._seen = listed - self._seen, listed
            self.members = {pid: member for pid, member in self.members.items() if pid in listed}
        else:
            new = set(range(self._last_pid + 1, last_pid + 1))
        self._last_pid, born, us = last_pid, [], os.getpid()
        for member in sorted(filter(None, map(read_member, new)), key=lambda member: (member.start_ticks, member.pid)):
            self._seen.add(member.pid)
            if member.parent == us or member.parent in self.members:
                self.members[member.pid] = member
                born.append(member)
        return born

    def family(self, root: int, spared: set[int]) -> Family:
        """Read a rank's processes anew. One whose number has gone to a stranger has another parent."""
        known = Family(root, self.members, spared).members
        self.members.update(fresh := {pid: member for pid in known if (member := read_member(pid))})
        for pid in known.keys() - fresh.keys():
            del self.members[pid]
        return Family(root, fresh)

    def rank_of(self, pid: int, ranks: set[int]) -> int:
        while pid not in ranks and pid in self.members:
            pid = self.members[pid].parent
        return pid


class Shield(Observer):
    def __init__(self, context: Context) -> None:
        self._context, self._descendants = context, Descendants()
        self._judged: dict[int, Judged] = {}
        self._full_look = 0.0
        self._has_complained = False

    def see(self, record: Seen) -> None:
        if isinstance(record, Running):
            if processes.proc_is_ours():
                self._context.loop.call_later(self._look, LOOK_S)
            else:
                self._complain("/proc does not show our processes", "mount it for this PID namespace")
        elif isinstance(record, Ended):
            self._context.loop.cancel(self._look)

    def _look(self) -> None:
        now = time.monotonic()
        is_full = now >= self._full_look
        self._full_look = now + FULL_LOOK_S if is_full else self._full_look
        born = self._descendants.born(is_full)
        if born or is_full or not all(judged.is_settled for judged in self._judged.values()):
            ranks = self._ranks()
            roots = set(ranks)
            grown = {self._descendants.rank_of(member.pid, roots) for member in born}
            self._judged = {pid: judged for pid, judged in self._judged.items() if pid in roots}
            for pid, rank in ranks.items():
                if is_full or pid in grown or pid not in self._judged or not self._judged[pid].is_settled:
                    self._judge(pid, rank, roots, now)
        self._context.loop.call_later(self._look, LOOK_S)

    def _ranks(self) -> dict[int, RankPlan]:
        workers = self._context.workers
        running = workers.followed() if workers.plan.following else workers.all
        return {each.pid: each.rank for each in running if each.returncode is None and not each.rank.helper}

    def _judge(self, root: int, rank: RankPlan, roots: set[int], now: float) -> None:
        family = self._descendants.family(root, roots)
        earlier, then, moved, last_birth, _ = self._judged.get(root) or Judged(Family(root, {}), now)
        background = family.background(earlier, now - then, moved)
        others = set(rank.cpus).difference(rank.shielded)
        for pid in background:
            self._move(pid, others, within=True)
        # One that was taken for a helper has turned out to be the trainer.
        for pid in (moved & family.members.keys()) - background:
            self._move(pid, set(rank.cpus), within=False)
        last_birth = last_birth if family.members.keys() <= earlier.members.keys() else now
        is_open = now < last_birth + DOUBT_S and any(map(family.is_in_doubt, family.members.keys() - background))
        self._judged[root] = Judged(family, now, frozenset(background), last_birth, not is_open)

    def _move(self, pid: int, cpus: set[int], within: bool) -> None:
        """With `within`, a process that has chosen some of these CPUs keeps its choice."""
        with contextlib.suppress(ProcessLookupError):
            mask = os.sched_getaffinity(pid)
            if (wanted := (within and mask & cpus) or cpus) != mask:
                try:
                    bind_threads(pid, sorted(wanted))
                except LaunchError as error:
                    self._complain(f"process {pid} stays, as we {error.message.text}", error.message.remedy)

    def _complain(self, text: str, remedy: str) -> None:
        if not self._has_complained:
            self._has_complained = True
            self._context.output.say(warning(f"--shield-cores: {text}", remedy=remedy))


def _last_pid() -> int:
    """Return the number of the newest process or thread, or 0 where a sandbox does not tell."""
    try:
        with open("/proc/loadavg", "rb", buffering=0) as file:
            return int(file.read(200).split()[-1])
    except OSError:
        return 0
