"""What /proc says about processes. It is on the start-up path, where importing psutil would cost too much."""

import os
import sys
from collections.abc import Collection, Iterator
from typing import NamedTuple, Optional

from bindlaunch.errors import BindlaunchError
from bindlaunch.idlist import whole_number


class Process(NamedTuple):
    pid: int
    name: str
    state: str
    parent: int
    group: int
    session: int
    start_ticks: int  # with the pid, it tells a process from a later one that got the same number


def require_linux() -> None:
    if sys.platform != "linux":
        raise BindlaunchError(f"this is {sys.platform}, and bindlaunch needs Linux; use a Linux host, VM or container")


def read(pid: int, name: str) -> str:
    """Return a file of /proc/PID, or nothing if the process is gone or private."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return os.fsdecode(file.readall())
    except OSError:
        return ""


def link(pid: int, name: str) -> str:
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except OSError:
        return ""


def describe(pid: int) -> Optional[Process]:
    head, _, tail = read(pid, "stat").rpartition(") ")
    fields = tail.split()
    if len(fields) < 20:
        return None
    return Process(
        pid, head.partition("(")[2], fields[0], int(fields[1]), int(fields[2]), int(fields[3]), int(fields[19])
    )


def environment(pid: int) -> dict[str, str]:
    """Return the variables that the process was started with."""
    return dict(entry.split("=", 1) for entry in read(pid, "environ").split("\0") if "=" in entry)


def proc_is_ours() -> bool:
    """Say whether /proc numbers processes as we do. One mounted for another PID namespace names strangers."""
    try:
        return os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return False


def ancestors(of: int) -> Iterator[int]:
    """Yield the process's parent, its parent and so on."""
    process = describe(of) if proc_is_ours() else None
    pid = process.parent if process else 0
    while pid > 0 and (process := describe(pid)):
        yield pid
        pid = process.parent


def children(pid: int) -> list[Process]:
    if not proc_is_ours():
        return []
    if not _kernel_lists_children():
        return [process for process in _everyone() if process.parent == pid]
    pids = [int(child) for thread in threads(pid) for child in read(pid, f"task/{thread}/children").split()]
    return [process for process in map(describe, pids) if process and process.parent == pid]


def descendants(root: int, spared: Collection[int] = ()) -> list[Process]:
    """Return the living processes below `root`, parents first, leaving out the `spared` ones and all below them."""
    if not proc_is_ours():
        return []
    family: Optional[dict[int, list[Process]]] = None
    if not _kernel_lists_children():
        family = {}
        for process in _everyone():
            family.setdefault(process.parent, []).append(process)
    found: list[Process] = []
    parents = [root]
    for parent in parents:
        born = children(parent) if family is None else family.pop(parent, [])
        found += [process for process in born if process.pid not in spared]
        parents += [process.pid for process in born if process.pid not in spared]
    return list(filter(is_alive, found))


def is_alive(process: Process) -> bool:
    """A process whose first thread has ended looks like a zombie while its other threads run on."""
    return process.state != "Z" or len(threads(process.pid)) > 1


def threads(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def _kernel_lists_children() -> bool:
    return os.path.exists(f"/proc/self/task/{os.getpid()}/children")


def _everyone() -> Iterator[Process]:
    for name in os.listdir("/proc"):
        if (pid := whole_number(name)) and (process := describe(pid)):
            yield process
