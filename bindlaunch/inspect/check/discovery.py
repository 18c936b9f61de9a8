"""Find the processes that are ranks, whoever started them."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import struct
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import psutil

from bindlaunch import processes
from bindlaunch.context.detect import detect
from bindlaunch.context.model import Process
from bindlaunch.errors import InputError
from bindlaunch.idlist import whole_number
from bindlaunch.launch.follow.hook.sitecustomize import FOLLOW
from bindlaunch.launch.follow.wire import followed_workers
from bindlaunch.policies.plan import BEFORE_BINDING, PLANNED_CPUS

# Only launchers set these. Scripts often set MASTER_PORT, and their data loaders inherit that.
JOB_MARKERS = ("SLURM_JOB_ID", "SLURM_STEP_ID", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")
HEAP_BYTES = 256 << 20  # the copy is made when setproctitle is first used, which is early
VARIABLE = re.compile(rb"([^=\0]+)=([^\0]*)")


class Rank(NamedTuple):
    pid: int
    rank: int | None
    local_rank: int | None
    env: Mapping[str, str]
    family: tuple[int, ...]  # its own pid, then its descendants'


def find_ranks(pids: Sequence[int]) -> list[Rank]:
    """Return the ranks at or below these processes or, with none given, all of this user's."""
    everyone = _Processes()
    if not pids:
        mine = [pid for pid, info in everyone.infos.items() if info["uids"] and info["uids"].real == os.getuid()]
        ours = {parent.pid for parent in psutil.Process().parents()}
        found = [pid for pid in everyone.ranks_among(mine) if pid not in ours]
    else:
        found = [rank for pid in pids for rank in everyone.ranks_of(pid)]
    return sorted(
        map(everyone.rank, dict.fromkeys(found)),
        key=lambda rank: (rank.env.get("MASTER_PORT", ""), rank.rank or 0, rank.pid),
    )


class _Processes:
    def __init__(self) -> None:
        attributes = ["ppid", "name", "uids", "status", "environ", "cpu_affinity"]
        self.infos = {
            each.pid: each.info
            for each in psutil.process_iter(attributes)
            if each.info["status"] != psutil.STATUS_ZOMBIE
        }
        for pid, info in self.infos.items():
            if info["environ"] == {} and _is_retitled_python(pid):
                info["environ"] = _moved_environment(pid)
        self._children: dict[int, list[int]] = {}
        for pid, info in self.infos.items():
            self._children.setdefault(info["ppid"], []).append(pid)
        self._identities = {pid: _identity(self._env(pid)) for pid in self.infos}
        self._followed: set[int] = set()
        for job in {self._env(pid).get(FOLLOW) for pid in self.infos} - {None}:
            self._add_followed(followed_workers(job or ""))

    def _add_followed(self, workers: Mapping[int, Mapping[str, str]]) -> None:
        """Under --follow the supervisor knows the workers, and what they were given after their start."""
        for pid in workers.keys() & self.infos.keys():
            self._followed.add(pid)
            self.infos[pid]["environ"] = {**self._env(pid), **workers[pid]}
            self._identities[pid] = int(workers[pid]["RANK"]), int(workers[pid]["LOCAL_RANK"]), FOLLOW

    def ranks_of(self, pid: int) -> list[int]:
        if pid not in self.infos:
            raise InputError(f"there is no process {pid} on this node", remedy="has the job ended?")
        family = self._family(pid)
        tasks = [task for each in family if self.infos[each]["name"] == "srun" for task in self._tasks_of_srun(each)]
        found = self.ranks_among([*family, *(each for task in tasks for each in self._family(task))])
        return found if found or self.infos[pid]["name"] == "srun" else self._self_bound_children(pid) or [pid]

    def ranks_among(self, pids: Sequence[int]) -> list[int]:
        """A rank has an identity that its parent lacks. One with ranks below it is itself a launcher."""
        first_of: dict[object, int] = {}
        for pid in (pid for pid in pids if FOLLOW not in self._env(pid) and pid not in self._followed):
            identity = self._identities[pid]
            if identity and not self._has_parents_identity(pid):
                # An orphaned data loader has the identity too, and is still in its rank's process group.
                with contextlib.suppress(OSError):
                    group = os.getpgid(pid)
                    key = identity, group, self._env(pid).get(PLANNED_CPUS)
                    first_of[key] = pid if pid == group else first_of.get(key, pid)
        starts = set(first_of.values())
        followed = self._followed.intersection(pids)
        ranks = starts | followed
        return [
            *followed,
            *(pid for pid in starts if ranks.isdisjoint(self._family(pid)[1:]) and not self._is_helper(pid)),
        ]

    def rank(self, pid: int) -> Rank:
        identity = self._identities[pid] or (None, None)
        return Rank(
            pid,
            identity[0],
            identity[1],
            self._env(pid),
            tuple(each for each in self._family(pid, spared=self._followed) if each != os.getpid()),
        )

    def _has_parents_identity(self, pid: int) -> bool:
        """A launcher that binds gives its rank a new plan. What a rank passes on after `bind` is still that rank's."""
        parent, env = self.infos[pid]["ppid"], self._env(pid)
        if self._identities[pid] != self._identities.get(parent):
            return False
        return BEFORE_BINDING in env or env.get(PLANNED_CPUS) == self._env(parent).get(PLANNED_CPUS)

    def _is_helper(self, pid: int) -> bool:
        """MindSpore's scheduler is no rank, nor is a task of a step that runs this very check."""
        is_a_check = processes.read(pid, "cmdline") == processes.read(os.getpid(), "cmdline")
        return is_a_check or self._env(pid).get("MS_ROLE") == "MS_SCHED"

    def _self_bound_children(self, pid: int) -> list[int]:
        """Processes that call `bind` have nothing in their environment, and show only by masks of their own."""
        masks = {each: self.infos[each]["cpu_affinity"] for each in (pid, *self._children.get(pid, ()))}
        bound = [child for child, mask in masks.items() if mask != masks[pid]]
        return bound if len(bound) > 1 else []

    def _env(self, pid: int) -> Mapping[str, str]:
        return self.infos[pid]["environ"] or {}

    def _family(self, pid: int, spared: Collection[int] = ()) -> list[int]:
        family = [pid]
        for parent in family:
            family += [child for child in self._children.get(parent, ()) if child != pid and child not in spared]
        return family

    def _tasks_of_srun(self, pid: int) -> list[int]:
        """srun's tasks are slurmstepd's children. They know it by the port that it listens on."""
        try:
            process = psutil.Process(pid)
            connections = getattr(process, "net_connections", None) or process.connections  # renamed in psutil 6
            ports = {str(each.laddr.port) for each in connections("tcp") if each.status == psutil.CONN_LISTEN}
        except psutil.Error:
            return []
        return [each for each in self.infos if self._env(each).get("SLURM_SRUN_COMM_PORT") in ports]


def _identity(env: Mapping[str, str]) -> tuple[int, int | None, object] | None:
    """Return rank, local rank, and what else tells one job's rank from another's."""
    job = tuple(map(env.get, JOB_MARKERS))
    with contextlib.suppress(InputError):
        if task := detect(Process(env)):
            return task.rank, task.local_rank, (task.launcher, job)
    rank = whole_number(env.get("RANK_ID"))
    return None if rank is None else (rank, None, job)


def _is_retitled_python(pid: int) -> bool:
    """setproctitle writes over what /proc/PID/environ shows, which keeps its length."""
    return bool(processes.read(pid, "environ")) and "python" in processes.read(pid, "maps")


def _moved_environment(pid: int) -> dict[str, str]:
    """Return the copy that setproctitle has made on the heap: an array of pointers, one of which leads to PATH."""
    heaps = re.findall(r"^(\w+)-(\w+) .*\[heap\]$", processes.read(pid, "maps"), re.MULTILINE)
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/mem", "rb", 0) as memory:
        start = int(heaps[0][0], 16)
        heap = os.pread(memory.fileno(), min(int(heaps[-1][1], 16) - start, HEAP_BYTES), start)
        words = memoryview(heap).cast("P")

        def variable(index: int) -> tuple[str, str] | None:
            found = VARIABLE.match(heap, words[index] - start) if 0 <= words[index] - start < len(heap) else None
            return (os.fsdecode(found[1]), os.fsdecode(found[2])) if found else None

        def around(index: int) -> dict[str, str]:
            sides = (itertools.count(index, step) for step in (-1, 1))
            return dict(each for side in sides for each in iter(map(variable, side).__next__, None))

        # The array has grown by moving, and its shorter copies still lie about.
        pointers = (struct.pack("P", start + path.start()) for path in re.finditer(rb"PATH=(?<=\0PATH=)", heap))
        places = (found.start() for pointer in pointers for found in re.finditer(re.escape(pointer), heap))
        arrays = (around(place // words.itemsize) for place in places if place % words.itemsize == 0)
        return max(arrays, key=len, default={})
    return {}
