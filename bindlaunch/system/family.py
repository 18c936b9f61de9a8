"""Tell a rank's trainer, and the wrappers above it, from its background processes: loaders, compilers and writers."""

import os
from collections.abc import Collection, Mapping
from typing import NamedTuple, Optional

from bindlaunch import processes

TICK_S = 1 / os.sysconf("SC_CLK_TCK")
LOADER = "pt_data_worker"  # PyTorch's name for a DataLoader's worker
FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC
WORKING_SHARE = 0.1  # of a CPU; a wrapper that polls or relays output stays below it
MUCH_LARGER = 1.5


class Member(NamedTuple):
    pid: int
    parent: int
    name: str
    start_ticks: int
    ticks: int  # the CPU time of all its threads
    reaped_ticks: int  # that of its children that have ended
    pages: int  # resident
    is_fork: bool  # it runs its parent's program


def read_member(pid: int) -> Optional[Member]:
    """Return None for a thread, and for a process that is gone."""
    head, _, tail = processes.read(pid, "stat").rpartition(") ")
    fields = tail.split()
    if len(fields) < 36 or fields[35] == "-1":  # a thread has no exit signal
        return None
    user, system, reaped_user, reaped_system = map(int, fields[11:15])
    return Member(
        pid,
        parent=int(fields[1]),
        name=head.partition("(")[2],
        start_ticks=int(fields[19]),
        ticks=user + system,
        reaped_ticks=reaped_user + reaped_system,
        pages=int(fields[21]),
        is_fork=bool(int(fields[6]) & FORKED_WITHOUT_EXEC),
    )


def all_pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


class Family:
    """A process and its descendants at one moment, less the `spared` ones and all below those."""

    def __init__(self, root: int, table: Mapping[int, Member], spared: Collection[int] = ()) -> None:
        self._children: dict[int, list[Member]] = {}
        for member in table.values():
            if member.pid != root and member.pid not in spared:
                self._children.setdefault(member.parent, []).append(member)
        self.members = {member.pid: member for member in self._from(table[root])} if root in table else {}

    def _from(self, top: Member) -> list[Member]:
        found = [top]
        for member in found:
            found += self._children.get(member.pid, ())
        return found

    def background(self, earlier: "Family", elapsed_s: float, known: Collection[int] = ()) -> set[int]:
        """`known` were background before. A process in doubt is not: to miss a loader costs less than the reverse."""
        found: set[int] = set()
        for parent in self.members.values():
            children = self._children.get(parent.pid, [])
            if parent.pid in found:
                found.update(child.pid for child in children)
            elif children:
                found.update(child.pid for child in children if child.name == LOADER)
                # At first sight, a child may be between fork and exec, and its wrapper has just been at work.
                settled = [child for child in children if child.pid in earlier.members]
                if settled and _is_python(parent.pid):
                    ticks = parent.ticks - earlier.members.get(parent.pid, parent).ticks
                    works = ticks > 1 and ticks * TICK_S >= WORKING_SHARE * elapsed_s
                    helpers = settled if works else self._helpers_of_idle(parent, settled, known)
                    found.update(child.pid for child in helpers)
        return found

    def _helpers_of_idle(self, parent: Member, children: list[Member], known: Collection[int]) -> list[Member]:
        """An idle Python is a trainer that waits, or a wrapper. A wrapper is small, and seldom forks itself."""
        small = [child for child in children if self._is_small(child, parent)]
        has_forks = any(child.is_fork and child.pid not in self._children for child in small)
        return [child for child in small if has_forks or (child.pid in known and not child.is_fork)]

    def is_in_doubt(self, pid: int) -> bool:
        """Say whether a process that is not background would become so if its parent went to work."""
        parent = self.members.get(self.members[pid].parent)
        return parent is not None and self._is_small(self.members[pid], parent) and _is_python(parent.pid)

    def _is_small(self, child: Member, parent: Member) -> bool:
        return max(each.pages for each in self._from(child)) < MUCH_LARGER * parent.pages


def _is_python(pid: int) -> bool:
    """Any other program with children is taken for a wrapper: a shell, `timeout`, `uv` or a profiler."""
    try:
        return "python" in os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        return False
