"""Read what surrounds a launch: the machine, and the launcher above us."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from functools import cache

from bindlaunch import processes
from bindlaunch.context.detect import detect
from bindlaunch.context.model import Ancestor, Process, Task
from bindlaunch.errors import PlacementError
from bindlaunch.idlist import format_ids
from bindlaunch.planning.request import Options
from bindlaunch.topology.model import Topology
from bindlaunch.topology.probe import live_grant, open_source, probe
from bindlaunch.topology.vendors import VISIBILITY_VARIABLES


def read_topology(options: Options, env: Mapping[str, str], to_launch: bool) -> Topology:
    """Probe the machine or its stand-in. A launch keeps to what this process may really use, whatever a file says."""
    path = options.get("topology")
    topology = probe(open_source(path), env, options.get("vendor"))
    if path is None or not to_launch:
        return topology
    grant, described = live_grant(), {cpu for core in topology.cores for cpu in core.cpus}
    if not grant.cpus & described:
        raise PlacementError(
            f"{path} describes CPUs {format_ids(described)}, and this job may use {format_ids(grant.cpus)}",
            remedy="use `bindlaunch plan` to look at another machine",
        )
    return topology._replace(grant=grant)


def find_task(env: Mapping[str, str], topology: Topology, as_task: bool = False) -> Task | None:
    known = cache(lambda: list(_ancestors()))
    process = Process(env, frozenset(os.sched_getaffinity(0)), os.getpid(), known)
    task = detect(process, as_task)
    if task and not task.owns_devices and topology.devices and len(topology.cards) <= len(topology.devices):
        return task._replace(private_devices=False)  # it sees them all
    if task and not task.private_devices and len(topology.devices) < (task.local_size or 0):
        return task._replace(private_devices=_is_shown_own_devices(task, process, topology))
    return task


def _is_shown_own_devices(task: Task, process: Process, topology: Topology) -> bool:
    """A task sees fewer devices than there are tasks: do they all share those, or has each others?"""
    if not topology.devices:
        return False
    if task.devices_on_node:
        return task.devices_on_node > len(topology.devices)
    _, launcher = process.lineage(task.markers)
    set_for_us = [name for name in VISIBILITY_VARIABLES if name in process.env]
    return task.splits_devices or any(
        not launcher or launcher.env.get(name) != process.env[name] for name in set_for_us
    )


def _ancestors() -> Iterator[Ancestor]:
    for pid in processes.ancestors():
        try:
            cpus = frozenset(os.sched_getaffinity(pid))
        except OSError:
            return
        name, command = processes.read(pid, "comm").strip(), processes.read(pid, "cmdline")
        yield Ancestor(pid, name, processes.environment(pid), cpus, command)
