"""The first half of planning: number the job, and refuse what would be wrong on any machine."""

from __future__ import annotations

from bindlaunch.context.model import LOCAL_NAMES, Job, Task
from bindlaunch.errors import InputError, PlacementError
from bindlaunch.idlist import format_ids, whole_number
from bindlaunch.notes import Notes
from bindlaunch.options.placement import BindMap
from bindlaunch.options.rules import AROUND_EXEC
from bindlaunch.options.supervision import Supervision
from bindlaunch.planning.membership import job_of_node
from bindlaunch.planning.observe import Observed
from bindlaunch.planning.task_job import completed_task, job_of_task
from bindlaunch.policies.mapfile import require_entries

FOLDER_PLACEHOLDERS = ("{rank}", "{local_rank}", "{device_id}", "{device_ids}")


def number_job(observed: Observed, notes: Notes) -> tuple[Job, Task | None]:
    """Return the job, and our task in it if we are one rank."""
    options, own = observed.options, observed.own_task
    if observed.table:
        from bindlaunch.planning.table_job import job_of_table  # it brings json, hashlib and socket

        job, own = job_of_table(observed, observed.table, notes)
    elif own:
        own = completed_task(observed, own, notes)
        job = job_of_task(observed, own, notes)
    else:
        job = job_of_node(observed)
    _warn_of_a_split_job(observed, job, notes)
    local_ranks = [own.local_rank] if own else range(len(job.ranks))
    check_supervision(options.supervision, len(job.ranks), job.world_size > len(local_ranks) and not job.is_joined)
    if (wrapped := options.program.wrap_ranks) and min(wrapped) >= job.world_size and job.size_is_known:
        raise InputError(
            f"--wrap-ranks {format_ids(wrapped)} names no rank of this job",
            remedy=f"choose from {format_ids(range(job.world_size))}",
        )
    for policy in (options.placement.cpu, options.placement.mem):
        if isinstance(policy, BindMap):
            require_entries(policy, local_ranks)
    if pattern := options.folders.rank_dir:
        if len(job.ranks) > 1 and not any(name in pattern for name in FOLDER_PLACEHOLDERS):
            raise shared_folder(pattern)
        if job.nnodes > 1 and "{rank}" not in pattern:
            notes.warn(
                f"--rank-dir {pattern} is the same on every node", remedy="on a shared file system, put {rank} in it"
            )
    return job, own


def _warn_of_a_split_job(observed: Observed, job: Job, notes: Notes) -> None:
    """Name what the scheduler shows to be amiss. The ranks would wait for each other, or train alone."""
    nodes, task, env = observed.options.nodes, observed.host.task, observed.env
    held = whole_number(env.get("SLURM_JOB_NUM_NODES")) or 1
    if not task:
        is_meant = (
            not nodes.is_numbered
            or nodes.standalone
            or nodes.nnodes == (1, 1)
            or job.node_rank
            or nodes.node_rank is not None
        )
        if held > 1 and not is_meant and "SLURM_STEP_NUM_TASKS" not in env:
            notes.warn(
                f"this Slurm job holds {held} nodes, but without srun only this one starts ranks",
                remedy="put `srun --ntasks-per-node 1` before bindlaunch, or add --standalone",
            )
    elif job.nnodes > 1 and (task.nnodes or 1) > 1 and not (task.nodes_are_guessed or task.has_master):
        if (address := job.master.address or "") in LOCAL_NAMES or address.startswith("127."):
            notes.warn(
                f"the master is {address}, which sends each of {task.launcher}'s {task.nnodes} nodes to itself",
                remedy="leave the address out, or name the first node",
            )
        if not (observed.own_task or job.is_joined) and nodes.node_rank not in (None, task.rank, task.node_rank):
            notes.warn(
                f"--node-rank is {nodes.node_rank} on {task.launcher}'s node {task.rank}, so another may have it too",
                remedy="leave the option out",
            )


def shared_folder(pattern: str) -> PlacementError:
    return PlacementError(f"--rank-dir {pattern} would give two ranks one folder", remedy="put {rank} in it")


def check_supervision(supervision: Supervision, local_size: int, acts_alone: bool) -> None:
    if supervision.max_restarts and acts_alone:
        raise InputError(
            "--max-restarts needs joined nodes, which exec and --join off rule out",
            remedy=f"leave it out, or let torchrun restart: {AROUND_EXEC}",
        )
    named = {
        "--stdin-rank": {supervision.output.stdin_rank or 0},
        "--local-ranks-filter": supervision.output.local_ranks_filter or {0},
    }
    for option, local_ranks in named.items():
        if min(local_ranks) >= local_size:
            raise InputError(f"{option} {format_ids(local_ranks)}: the local ranks are {format_ids(range(local_size))}")
