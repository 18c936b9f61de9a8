"""What a process may use: its affinity mask, and the cpusets and CPU quotas of its cgroup and all above it."""

from __future__ import annotations

import contextlib

from bindlaunch.errors import InputError
from bindlaunch.idlist import parse_ids, parse_mask, whole_number
from bindlaunch.topology.cpus import CPU
from bindlaunch.topology.model import Grant
from bindlaunch.topology.source import Source

Mount = tuple[str, str, list[str]]  # its root, its mount point and its controllers


def read_grant(source: Source, online: frozenset[int], nodes: frozenset[int]) -> Grant:
    cgroups = Cgroups(source)
    folders = cgroups.folders("cpuset")
    cpuset, memory_nodes = _cpuset(source, folders, "cpus", online), _cpuset(source, folders, "mems", nodes)
    status = source.read("proc/self/status") or ""
    mask, allowed_nodes = _status_ids(status, "Cpus_allowed"), _status_ids(status, "Mems_allowed")
    quotas = [quota for folder in cgroups.folders("cpu") if (quota := _quota(source, folder))]
    return Grant(
        cpus=cpuset if mask is None else cpuset & mask,
        memory_nodes=memory_nodes & (allowed_nodes or nodes),
        cpuset=cpuset,
        cpu_quota=min(quotas, default=None),
        isolated=source.ids(f"{CPU}/isolated") or frozenset(),
    )


class Cgroups:
    """Finds a process's cgroup folders, of version 1 or 2, wherever they are mounted."""

    def __init__(self, source: Source, process: str = "self") -> None:
        self._mounts = _mounts(source)
        self._paths: dict[str, str] = {}  # by controller; version 2 has the empty name
        for line in (source.read(f"proc/{process}/cgroup") or "").splitlines():
            controllers, _, path = line.partition(":")[2].partition(":")
            self._paths.update(dict.fromkeys(controllers.split(","), path))
        if not self._paths:
            path = source.read(f"proc/{process}/cpuset") or "/"
            self._paths = {"cpuset": path, "": path, "cpu": "/"}

    def folders(self, controller: str) -> list[str]:
        """Return the process's own folder first, then each parent's as far as they are mounted."""
        for name in (controller, ""):
            for root, mount_point, controllers in self._mounts:
                if name in controllers and name in self._paths:
                    # A container without a cgroup namespace mounts its own cgroup as the top.
                    below = f"{self._paths[name]}/".removeprefix(root.rstrip("/") + "/")
                    parts = [part for part in below.split("/") if part][:64]
                    if ".." in parts:
                        return []
                    return ["/".join([mount_point.strip("/"), *parts[:depth]]) for depth in range(len(parts), -1, -1)]
        return []


def _mounts(source: Source) -> list[Mount]:
    """Return the cgroup file systems: those that the kernel lists, or else the usual ones."""
    rows = [line.split() for line in (source.read("proc/self/mountinfo") or "").splitlines() if " - cgroup" in line]
    if mounts := [_mount(row[3], row[4], row[row.index("-") + 1], row[-1]) for row in rows if len(row) >= 10]:
        return mounts
    rows = [line.split() for line in (source.read("proc/mounts") or "").splitlines()]
    rows = [row for row in rows if len(row) >= 4 and row[2] in ("cgroup", "cgroup2", "cpuset")]
    if mounts := [_mount("/", row[1], row[2], f"{row[2]},{row[3]}") for row in rows]:
        return mounts
    version_1 = [name for name in ("cpu", "cpuset", "memory") if source.is_folder(f"sys/fs/cgroup/{name}")]
    return [("/", f"sys/fs/cgroup/{name}", [name]) for name in ("", *version_1)]


def _mount(root: str, mount_point: str, kind: str, options: str) -> Mount:
    return root, mount_point.replace("\\040", " "), [""] if kind == "cgroup2" else options.split(",")


def _cpuset(source: Source, folders: list[str], kind: str, allowed: frozenset[int]) -> frozenset[int]:
    for folder in folders:
        # An effective set has the parents' limits in it. Theirs leave out what they gave to a child partition.
        effective = source.ids(f"{folder}/cpuset.{kind}.effective") or source.ids(f"{folder}/cpuset.effective_{kind}")
        if effective:
            return allowed & effective
        allowed &= source.ids(f"{folder}/cpuset.{kind}") or source.ids(f"{folder}/{kind}") or allowed
    return allowed


def _status_ids(status: str, key: str) -> frozenset[int] | None:
    for name, parse in ((f"{key}_list:", parse_ids), (f"{key}:", parse_mask)):
        _, found, rest = status.partition(name)
        if found:
            with contextlib.suppress(InputError):
                return parse(rest.partition("\n")[0].strip())
    return None


def _quota(source: Source, folder: str) -> float | None:
    words = (source.read(f"{folder}/cpu.max") or "").split()
    if len(words) == 2:
        allowed, period = whole_number(words[0]), whole_number(words[1])
    else:
        allowed = whole_number(source.read(f"{folder}/cpu.cfs_quota_us"))
        period = allowed and whole_number(source.read(f"{folder}/cpu.cfs_period_us"))
    return allowed / period if allowed and period else None
