"""Cores: their threads, socket, L3 cache and speed."""

from __future__ import annotations

from collections.abc import Mapping

from bindlaunch.idlist import numbered
from bindlaunch.topology.model import Core
from bindlaunch.topology.source import Source

CPU = "sys/devices/system/cpu"
# Cores of one kind differ by a few percent (favoured cores); efficiency cores are a fifth slower or more.
SLOW_BELOW = 0.82


def online_cpus(source: Source) -> frozenset[int]:
    listed = source.ids(f"{CPU}/online")
    if listed:
        return listed
    return frozenset(cpu for cpu in numbered(source.names(CPU), "cpu") if source.read(f"{CPU}/cpu{cpu}/online") != "0")


def read_cores(source: Source, online: frozenset[int], node_of: Mapping[int, int]) -> tuple[Core, ...]:
    threads = _threads_of_cores(source, online)
    firsts = [cpus[0] for cpus in threads]
    l3_of, slow = _l3_caches(source, firsts), _slow_cpus(source, firsts)
    cores = []
    for cpus in threads:
        first = cpus[0]
        node = node_of.get(first)
        socket = source.integer(f"{CPU}/cpu{first}/topology/physical_package_id")
        if socket is None or socket < 0:  # POWER partitions and some VMs name no package
            socket = node or 0
        cores.append(Core(cpus, socket, node, l3_of.get(first), first not in slow))
    return tuple(sorted(cores, key=lambda core: (core.socket, core.node or 0, core.l3 or 0, core.cpus)))


def _threads_of_cores(source: Source, online: frozenset[int]) -> list[tuple[int, ...]]:
    """Group the CPUs. Where the firmware's sibling lists overlap, the first claim holds."""
    unclaimed, cores = set(online), []
    for cpu in sorted(online):
        if cpu in unclaimed:
            folder = f"{CPU}/cpu{cpu}/topology"
            siblings = (
                source.ids(f"{folder}/thread_siblings_list", f"{folder}/thread_siblings")
                or source.ids(f"{folder}/core_cpus_list", f"{folder}/core_cpus")
                or frozenset()
            )
            cpus = (siblings & unclaimed) | {cpu}
            unclaimed -= cpus
            cores.append(tuple(sorted(cpus)))
    return cores


def _l3_caches(source: Source, cpus: list[int]) -> dict[int, int]:
    caches = f"{CPU}/cpu{cpus[0]}/cache"
    indexes = reversed(numbered(source.names(caches), "index"))
    index = next((index for index in indexes if source.read(f"{caches}/index{index}/level") == "3"), None)
    if index is None:
        return {}
    l3_of: dict[int, int] = {}
    for cpu in cpus:
        if cpu not in l3_of:
            folder = f"{CPU}/cpu{cpu}/cache/index{index}"
            for sharer in source.ids(f"{folder}/shared_cpu_list", f"{folder}/shared_cpu_map") or ():
                l3_of.setdefault(sharer, cpu)
    return l3_of


def _slow_cpus(source: Source, cpus: list[int]) -> frozenset[int]:
    if atoms := source.ids("sys/devices/cpu_atom/cpus"):
        return atoms
    for measure in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        if source.integer(f"{CPU}/cpu{cpus[0]}/{measure}"):
            speeds = {cpu: speed for cpu in cpus if (speed := source.integer(f"{CPU}/cpu{cpu}/{measure}"))}
            limit = SLOW_BELOW * max(speeds.values())
            if slow := frozenset(cpu for cpu, speed in speeds.items() if speed < limit):
                return slow
    return frozenset()
