"""Everything that is decided before a rank starts."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from bindlaunch.context.kubeflow import place_of_pod, pod_options
from bindlaunch.context.model import LOOPBACK, Job, Task
from bindlaunch.errors import InputError, LaunchError, counted
from bindlaunch.launch.process.binding import feasible
from bindlaunch.notes import Message, warning
from bindlaunch.options.launch import Given, parse
from bindlaunch.options.placement import Command
from bindlaunch.options.supervision import Supervision
from bindlaunch.planning.master import CHOSEN_MASTER
from bindlaunch.planning.membership import completed, job_of_node, job_of_task
from bindlaunch.planning.observe import find_task, read_topology
from bindlaunch.planning.request import AROUND_EXEC, Options, check_supervision, needs_supervisor, supervision_from
from bindlaunch.planning.situation import Situation
from bindlaunch.planning.target import command_from
from bindlaunch.policies.devices import job_devices
from bindlaunch.policies.plan import Plan
from bindlaunch.policies.planner import plan_node
from bindlaunch.policies.tasks import plan_task, with_step_cpus
from bindlaunch.topology.model import Topology

LONE_TASK = Task("nothing", (), rank=0, local_rank=0, size=1, local_size=1, nnodes=1)
IGNORED_WHEN_STANDALONE = ("nnodes", "node_rank", "master_addr", "rdzv_endpoint", "rdzv_backend")


class Launch(NamedTuple):
    plan: Plan
    supervision: Supervision
    topology: Topology
    replaces_us: bool  # the plan's one rank is to be exec'd
    speaks: bool  # for the node: of several tasks, only the first does
    warnings: tuple[Message, ...]  # those that this process should print


def prepare(
    given: Given,
    target: Sequence[str],
    *,
    as_task: bool = False,
    to_launch: bool = True,
    topology: Topology | None = None,
    task: Task | None = None,
    only_binding: bool = False,
) -> Launch:
    """Plan a launch. Without `to_launch`, nothing has to exist, and nothing is tried, reserved or written.

    With `only_binding`, the rank's numbers and its master will not be used, so they need not be found.
    """
    env = os.environ
    options: Options = parse(given)
    command = command_from(target, options, env, must_exist=to_launch)
    supervision = supervision_from(options, env)
    topology = topology or read_topology(options, env, to_launch)
    task = task or find_task(env, topology, as_task)
    if task and "topology" in options and not to_launch:  # this step's CPUs say nothing about that machine
        task = task._replace(step_cpus=None, masks=(), pinned=False)
    if task and not as_task:
        task, as_task = _role_under(task, options)
    options = {**options, "master_addr": LOOPBACK} if only_binding else _with_node_options(options, task, as_task)
    situation = Situation(options, env, topology, to_launch)
    situation.warnings += (*(task.warnings if task else ()), *_typed_shape(options, topology))
    if task and not as_task:
        situation.topology = with_step_cpus(topology, situation.placement, task)
    job, own = _job(situation, (task or LONE_TASK) if as_task else task, as_task)
    plan = _plan(situation, job, own, command)
    check_supervision(supervision, plan)
    if to_launch:
        plan = feasible(plan, memory_was_asked_for=situation.placement.mem is not None)
    replaces_us = as_task and not needs_supervisor(options)
    if own and own.local_rank > 0:
        warnings = tuple(note.about(f"rank {own.rank}") for note in topology.messages if own.private_devices)
        return Launch(plan, supervision, situation.topology, replaces_us, speaks=False, warnings=warnings)
    return Launch(
        plan,
        supervision,
        situation.topology,
        replaces_us,
        speaks=True,
        warnings=tuple(m for m in plan.messages if m.kind == "warning"),
    )


def _role_under(task: Task, options: Options) -> tuple[Task | None, bool]:
    """Return the task that `run` has to heed, and whether it is one rank and not a whole node."""
    is_one_rank = options.get("nproc_per_node", 1) == 1
    if task.has_agent and task.local_size in (1, None):
        if task.size in (1, None) or "standalone" in options:
            return None, False
        is_port_taken = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and "master_port" not in options
        if is_port_taken and not is_one_rank:
            raise InputError(
                "torchrun holds the port on which the ranks would meet",
                remedy=f"give --master-port, or use {AROUND_EXEC}",
            )
        return task, is_one_rank
    if task.alone_on_its_node:
        return task, False
    if not is_one_rank:
        raise InputError(
            f"{task.launcher} has started several tasks on a node, and each would start --nproc-per-node "
            f"{options['nproc_per_node']} ranks",
            remedy="leave that option out to make each task a rank, or start one task a node",
        )
    return task, True


def _with_node_options(options: Options, task: Task | None, as_task: bool) -> Options:
    """Add the defaults of a Kubeflow pod, and drop what --standalone overrules."""
    if not as_task:
        options = {**parse(pod_options(os.environ)), **options}
    elif task is None or (task.is_bare and task.size is None):
        options = {**parse(place_of_pod(os.environ)), **options}
    ignored = IGNORED_WHEN_STANDALONE if "standalone" in options else ()
    return {name: value for name, value in options.items() if name not in ignored}


def _job(situation: Situation, task: Task | None, as_task: bool) -> tuple[Job, Task | None]:
    """Return the job, and our task in it if we are one rank."""
    options, own = situation.options, task if as_task else None
    devices = job_devices(situation.topology, situation.placement)
    npus = [device.physical_id or 0 for device in devices if device.vendor == "ascend"]
    if table := _rank_table(situation, has_npus=bool(npus)):
        from bindlaunch.planning.table_job import job_of_table

        job, own = job_of_table(situation, table, task, as_task)
    elif own:
        own = completed(situation, own)
        job = job_of_task(situation, own)
    else:
        job = job_of_node(situation, task)
    variables = {}
    if job.master_addr and job.master_addr not in (LOOPBACK, situation.env.get("MASTER_ADDR")):
        variables[CHOSEN_MASTER] = job.master_addr
    if table or npus or "hccl_connect_timeout" in options:
        from bindlaunch.ascend.hccl import base_port_variable, timeout_variable

        variables.update(timeout_variable(options.get("hccl_connect_timeout"), situation.env))
        variables.update(base_port_variable(min(npus), situation.env) if npus else {})
    if "rank_dir" in options:  # what Python would have found in this folder, it must still find from the rank's
        inherited = filter(None, situation.env.get("PYTHONPATH", "").split(os.pathsep))
        variables["PYTHONPATH"] = os.pathsep.join([*map(os.path.abspath, inherited), os.getcwd()])
    job = job._replace(run_id=options.get("rdzv_id", job.run_id), role=options.get("role", job.role))
    return job._replace(env=(*variables.items(), *job.env)), own


def _rank_table(situation: Situation, has_npus: bool) -> str | None:
    options = situation.options
    if "rank_table" in options and "msrun" in options:
        raise InputError("--msrun starts MindSpore without a rank table", remedy="give only one of the two")
    inherited = situation.env.get("RANK_TABLE_FILE") if has_npus else None
    if inherited and "msrun" in options:
        situation.warn("the inherited RANK_TABLE_FILE may contradict the ranks of --msrun", remedy="unset it")
        return None
    table: str | None = options.get("rank_table", inherited)
    if not table and "server_id" in options:
        raise InputError("--server-id chooses a server of a rank table", remedy="add --rank-table FILE")
    return table


def _plan(situation: Situation, job: Job, own: Task | None, command: Command) -> Plan:
    topology, placement, env = situation.topology, situation.placement, situation.env
    if (own or job.physical_ids) and len(job.ranks) > 1:
        placement = placement._replace(nproc_per_node=len(job.ranks))
    if own:
        plan = plan_task(topology, placement, job, own, command, env)
    else:
        plan = plan_node(topology, placement, job, command, env)
    if "msrun" in situation.options:
        from bindlaunch.ascend.msrun import with_scheduler

        host = job.master_addr or ""
        plan = with_scheduler(plan, job, _scheduler_address(host) if situation.to_launch else host, env)
    return plan._replace(messages=(*situation.warnings, *plan.messages))


def _scheduler_address(host: str) -> str:
    import socket

    try:
        return host if ":" in host else socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise LaunchError(
            f"MindSpore needs the address of {host}, which does not resolve", remedy="give it with --master-addr"
        ) from error


def _typed_shape(options: Options, topology: Topology) -> list[Message]:
    """Check the counts that bind_launch made its users type."""
    sockets = len({core.socket for core in topology.cores})
    real = {"nsockets_per_node": sockets, "ncores_per_socket": len(topology.cores) // sockets}
    wrong = [f"--{name} {options[name]}" for name in real if options.get(name, real[name]) != real[name]]
    shape = f"{counted(sockets, 'socket')} of {counted(real['ncores_per_socket'], 'core')}"
    return (
        [warning(f"{' '.join(wrong)} does not match this machine, which has {shape}", remedy="going by the machine")]
        if wrong
        else []
    )
