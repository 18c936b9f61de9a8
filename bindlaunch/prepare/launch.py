"""Everything that is decided before a rank starts."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bindlaunch.context.kubeflow import pod_options
from bindlaunch.context.model import Job, Task
from bindlaunch.errors import InputError, LaunchError, counted
from bindlaunch.idlist import format_ids
from bindlaunch.launch.supervision import Supervision
from bindlaunch.policies.devices import count_ranks, job_devices
from bindlaunch.policies.plan import Plan
from bindlaunch.policies.planner import plan_node
from bindlaunch.policies.request import Command, Placement
from bindlaunch.policies.tasks import plan_task, with_step_cpus
from bindlaunch.prepare.membership import AROUND_EXEC, job_of_node, job_of_task
from bindlaunch.prepare.options import Given, parse
from bindlaunch.prepare.request import Options, needs_supervisor, placement_from, supervision_from
from bindlaunch.prepare.surroundings import find_task, read_topology
from bindlaunch.prepare.target import command_from
from bindlaunch.topology.model import Topology

LONE_TASK = Task("nothing", (), rank=0, local_rank=0, size=1, local_size=1, nnodes=1)


class TaskCountError(InputError):
    """It is unknown, or in dispute, how many tasks this node has."""


class Launch(NamedTuple):
    plan: Plan
    supervision: Supervision
    topology: Topology
    replaces_us: bool  # the plan's one rank is to be exec'd
    speaks: bool  # for the node: of several tasks, only the first does
    warnings: tuple[str, ...]  # those that this process should print


def prepare(
    given: Given,
    target: Sequence[str],
    *,
    as_task: bool = False,
    to_launch: bool = True,
    topology: Topology | None = None,
    task: Task | None = None,
) -> Launch:
    """Plan a launch. Without `to_launch`, nothing has to exist, and nothing is tried, reserved or written."""
    env = os.environ
    options = parse(given)
    command = command_from(target, options, env, must_exist=to_launch)
    supervision = supervision_from(options, env)
    topology = topology or read_topology(options, env, to_launch)
    task = task or find_task(env, topology, as_task)
    if task and "topology" in options and not to_launch:  # this step's CPUs say nothing about that machine
        task = task._replace(step_cpus=None, masks=(), pinned=False)
    if task and not as_task:
        task, as_task = _role_under(task, options)
    if as_task:
        task = task or LONE_TASK
    else:
        options = {**parse(pod_options(env)), **options}
    placement, warnings = placement_from(options), [*(task.warnings if task else ()), *_typed_shape(options, topology)]
    if task and not as_task:
        topology = with_step_cpus(topology, placement, task)
    job, own = _job(options, env, topology, placement, task, as_task, to_launch, warnings)
    if own or job.physical_ids:
        placement = placement._replace(nproc_per_node=len(job.ranks) if job.ranks[1:] else placement.nproc_per_node)
    plan = _plan(options, env, topology, placement, job, own, command, to_launch)
    plan = plan._replace(warnings=(*warnings, *plan.warnings))
    check_supervision(supervision, plan)
    if to_launch:
        from bindlaunch.launch.binding import feasible

        plan = feasible(plan, memory_was_asked_for=placement.mem is not None)
    speaks = not own or own.local_rank == 0
    own_notes = [f"rank {own.rank}: {note}" for note in topology.notes] if own and own.private_devices else []
    replaces_us = as_task and not needs_supervisor(options)
    return Launch(plan, supervision, topology, replaces_us, speaks, plan.warnings if speaks else tuple(own_notes))


def _role_under(task: Task, options: Options) -> tuple[Task | None, bool]:
    """Return the task that `run` has to heed, and whether it is one rank and not a whole node."""
    if task.launcher == "torchrun" and task.local_size in (1, None):
        return None, False
    if task.alone_on_its_node:
        return task, False
    if options.get("nproc_per_node", 1) != 1:
        raise InputError(
            f"{task.launcher} has started several tasks on a node, and each would start --nproc-per-node "
            f"{options['nproc_per_node']} ranks; leave that option out to make each task a rank, "
            "or start one task a node"
        )
    return task, True


def _job(
    options: Options,
    env: Mapping[str, str],
    topology: Topology,
    placement: Placement,
    task: Task | None,
    as_task: bool,
    to_launch: bool,
    warnings: list[str],
) -> tuple[Job, Task | None]:
    """Return the job, and our task in it if we are one rank."""
    own = task if as_task else None
    npus = [device.physical_id or 0 for device in job_devices(topology, placement) if device.vendor == "ascend"]
    table = options.get("rank_table") or (env.get("RANK_TABLE_FILE") if npus and "msrun" not in options else None)
    if table and "msrun" in options:
        raise InputError("--msrun starts MindSpore without a rank table; give only one of the two")
    if table:
        from bindlaunch.prepare.ascend import job_of_table

        job, own = job_of_table(table, options, env, topology, placement, own, to_launch, warnings)
    elif "server_id" in options:
        raise InputError("--server-id chooses a server of a rank table; add --rank-table FILE")
    elif own:
        own = _with_local_size(own, topology, placement, warnings)
        job = job_of_task(options, env, own, to_launch, warnings)
    else:
        job = job_of_node(options, env, task, count_ranks(topology, placement), to_launch, warnings)
    variables = {}
    if table or npus or "hccl_connect_timeout" in options:
        from bindlaunch.policies.hccl import base_port_variable, timeout_variable

        variables = timeout_variable(options.get("hccl_connect_timeout"), env)
        variables.update(base_port_variable(min(npus), env) if npus else {})
    if "rank_dir" in options:  # what Python would have found in this folder, it must still find from the rank's
        variables["PYTHONPATH"] = os.pathsep.join(
            [*(os.path.abspath(path) for path in env.get("PYTHONPATH", "").split(os.pathsep) if path), os.getcwd()]
        )
    return job._replace(env=(*variables.items(), *job.env)), own


def _with_local_size(task: Task, topology: Topology, placement: Placement, warnings: list[str]) -> Task:
    stated = placement.nproc_per_node and count_ranks(topology, placement)
    if task.local_size and stated not in (None, 1, task.local_size):
        raise TaskCountError(
            f"this process is one of {counted(task.local_size, 'task')} on its node, not of {stated}; "
            "leave --nproc-per-node out, or start the ranks with `bindlaunch run`"
        )
    if task.local_size:
        return task
    size = stated or len(job_devices(topology, placement)) // (placement.devices_per_rank or 1) or task.size or 0
    if task.local_rank >= size:
        raise TaskCountError(
            f"cannot tell how many tasks run beside local rank {task.local_rank}; give --nproc-per-node"
        )
    if not stated:
        warnings.append(f"nothing says how many tasks this node has; taking {size}, or give --nproc-per-node")
    return task._replace(local_size=size)


def _plan(
    options: Options,
    env: Mapping[str, str],
    topology: Topology,
    placement: Placement,
    job: Job,
    own: Task | None,
    command: Command,
    to_launch: bool,
) -> Plan:
    plan = (
        plan_task(topology, placement, job, own, command, env)
        if own
        else plan_node(topology, placement, job, command, env)
    )
    if "msrun" not in options:
        return plan
    import socket

    from bindlaunch.policies.msrun import with_scheduler

    host = job.master_addr or ""
    try:
        return with_scheduler(plan, job, socket.gethostbyname(host) if to_launch and ":" not in host else host, env)
    except (OSError, UnicodeError) as error:
        raise LaunchError(
            f"MindSpore needs the address of {host}, which does not resolve; give it with --master-addr"
        ) from error


def _typed_shape(options: Options, topology: Topology) -> list[str]:
    """Check the counts that bind_launch made its users type."""
    sockets = len({core.socket for core in topology.cores})
    real = {"nsockets_per_node": sockets, "ncores_per_socket": len(topology.cores) // sockets}
    wrong = [f"--{name} {options[name]}" for name in real if options.get(name, real[name]) != real[name]]
    shape = f"{counted(sockets, 'socket')} of {counted(real['ncores_per_socket'], 'core')}"
    return [f"{' '.join(wrong)} does not match this machine, which has {shape}; going by the machine"] if wrong else []


def check_supervision(supervision: Supervision, plan: Plan) -> None:
    if supervision.max_restarts and plan.world_size > len(plan.ranks):
        raise InputError(
            "--max-restarts cannot be agreed between the launchers of several nodes or tasks; use Slurm's requeue "
            f"(sbatch --requeue), or let torchrun restart: {AROUND_EXEC}"
        )
    named = {
        "--stdin-rank": {supervision.stdin_rank or 0},
        "--local-ranks-filter": supervision.local_ranks_filter or {0},
    }
    local_size = int(plan.ranks[0].env["LOCAL_WORLD_SIZE"])
    for option, local_ranks in named.items():
        if min(local_ranks) >= local_size:
            raise InputError(f"{option} {format_ids(local_ranks)}: the local ranks are {format_ids(range(local_size))}")
