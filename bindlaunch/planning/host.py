"""The machine that a plan is for, and our place under the launcher that started us there."""

import os
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Literal, NamedTuple, Optional

from bindlaunch import processes
from bindlaunch.ascend.hccl import npus
from bindlaunch.context.detect import detect
from bindlaunch.context.model import Ancestor, Process, Task
from bindlaunch.errors import InputError, PlacementError
from bindlaunch.idlist import format_ids
from bindlaunch.options.launch import LaunchOptions
from bindlaunch.options.placement import Machine
from bindlaunch.options.rules import AROUND_EXEC
from bindlaunch.policies.devices import job_devices
from bindlaunch.topology.model import Topology
from bindlaunch.topology.probe import live_grant, open_source, probe
from bindlaunch.topology.vendors import VISIBILITY_VARIABLES, with_links

Role = Literal["node", "rank"]  # what this process stands for
LONE_TASK = Task("nothing", (), rank=0, local_rank=0, size=1, local_size=1, nnodes=1)


class Host(NamedTuple):
    """With nothing but its topology, it is a machine that is no part of any job."""

    topology: Topology
    task: Optional[Task] = None
    role: Role = "node"
    platform: Optional[Mapping[str, str]] = None  # the variables in which a platform may tell us our place
    rank_table: Optional[str] = None  # the one that the platform gives


def this_host(options: LaunchOptions, role: Role = "node") -> Host:
    """The machine that we are on. --topology stands in for its hardware, but not for what we may use of it."""
    return host_with(usable_topology(options.machine), options, role)


def described_host(options: LaunchOptions) -> Host:
    """The machine as --topology describes it, which may be any other."""
    host = host_with(described_topology(options.machine), options)
    if host.task and options.machine.topology:  # this step's CPUs say nothing about that machine
        return host._replace(task=host.task._replace(step_cpus=None, masks=(), pinned=False))
    return host


def host_with(topology: Topology, options: LaunchOptions, role: Role = "node") -> Host:
    env = os.environ
    task = find_task(env, topology, as_task=role == "rank")
    if task and role == "node":
        task, role = _role_under(task, options, env)
    platform = {**env, "HOSTNAME": env.get("HOSTNAME") or os.uname().nodename}
    return Host(topology, task or (LONE_TASK if role == "rank" else None), role, platform, env.get("RANK_TABLE_FILE"))


def inherited_table(options: LaunchOptions, host: Host) -> Optional[str]:
    return host.rank_table if host.rank_table and npus(job_devices(host.topology, options.placement)) else None


def described_topology(machine: Machine) -> Topology:
    return probe(open_source(machine.topology), os.environ, machine.vendor, machine.locality)


def linked(topology: Topology, machine: Machine) -> Topology:
    return with_links(topology, open_source(machine.topology))


def usable_topology(machine: Machine) -> Topology:
    topology = described_topology(machine)
    if machine.topology is None:
        return topology
    grant, described = live_grant(), {cpu for core in topology.cores for cpu in core.cpus}
    if not grant.cpus & described:
        raise PlacementError(
            f"{machine.topology} describes CPUs {format_ids(described)}, and this job may use {format_ids(grant.cpus)}",
            remedy="use `bindlaunch plan` to look at another machine",
        )
    return topology._replace(grant=grant)


def _role_under(task: Task, options: LaunchOptions, env: Mapping[str, str]) -> tuple[Optional[Task], Role]:
    """Return the task that `run` has to heed, and whether that is one rank or a whole node."""
    ranks = options.placement.nproc_per_node or 1
    if task.is_interactive:
        return task._replace(size=1, local_size=1, nnodes=1), "node"
    if task.has_agent and task.local_size in (1, None):
        if task.size in (1, None) or options.nodes.standalone:
            return None, "node"
        if ranks != 1 and env.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and options.nodes.master_port is None:
            raise InputError(
                "torchrun holds the port on which the ranks would meet",
                remedy=f"give --master-port, or use {AROUND_EXEC}",
            )
        return task, "rank" if ranks == 1 else "node"
    if task.alone_on_its_node:
        return task, "node"
    if ranks != 1:
        raise InputError(
            f"{task.launcher} has started several tasks on a node, and each would start --nproc-per-node {ranks} ranks",
            remedy="leave that option out to make each task a rank, or start one task a node",
        )
    return task, "rank"


def find_task(env: Mapping[str, str], topology: Topology, as_task: bool = False) -> Optional[Task]:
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
    for pid in processes.ancestors(os.getpid()):
        try:
            cpus = frozenset(os.sched_getaffinity(pid))
        except OSError:
            return
        name, command = processes.read(pid, "comm").strip(), processes.read(pid, "cmdline")
        yield Ancestor(pid, name, processes.environment(pid), cpus, command)
