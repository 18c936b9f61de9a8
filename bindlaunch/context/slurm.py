"""A task of srun. A batch script has SLURM_PROCID and SLURM_LOCALID too, but is no step."""

from __future__ import annotations

import re
from collections.abc import Mapping

from bindlaunch.context.hostlist import count_at, count_before, hosts
from bindlaunch.context.model import MAX_LOCAL_RANKS, Process, Scheduler, Task
from bindlaunch.errors import counted
from bindlaunch.idlist import parse_ids, parse_mask, whole_number
from bindlaunch.notes import Message, warning

MARKERS = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID")
FIRST_SPECIAL_STEP = 0xFFFFFFF0  # batch, interactive and the like
SCATTERED = ("cyclic", "plane")
DEVICE_BINDING = ("SLURMD_TRES_BIND", "SLURM_TRES_BIND", "SLURM_GPU_BIND")


def read(process: Process) -> list[Task]:
    env = process.env
    step = whole_number(env.get("SLURM_STEP_ID") or env.get("SLURM_STEPID"))
    size = process.number("SLURM_STEP_NUM_TASKS")
    is_step = size is not None if "SLURM_STEP_ID" not in env else step is not None and step < FIRST_SPECIAL_STEP
    rank, local_rank = process.number("SLURM_PROCID"), process.number("SLURM_LOCALID")
    if not is_step or rank is None or local_rank is None:
        return []
    size = size or process.number("SLURM_NTASKS")
    nnodes = process.number("SLURM_STEP_NUM_NODES", "SLURM_NNODES")
    node_rank = _place_in_list(process)
    local_size: int | None
    if task_ids := env.get("SLURM_GTIDS"):
        local_size = len(task_ids.split(","))
    elif layout := env.get("SLURM_STEP_TASKS_PER_NODE"):
        local_size = count_at(layout, node_rank)
    else:
        local_size = size if nnodes == 1 else None
    task = Task(
        "srun",
        MARKERS,
        rank,
        local_rank,
        size,
        local_size,
        nnodes,
        node_rank,
        host_list=_host_list(env),
        job_key=f"{env.get('SLURM_JOB_ID')}.{step}",
        private_devices=bool(binding := _device_binding(env)),
        owns_devices="per_task" in binding,
        devices_on_node=whole_number(env.get("SLURM_GPUS_ON_NODE")),
        pid=whole_number(env.get("SLURM_TASK_PID")),
    )
    task = _with_masks(task, process)._replace(is_interactive=_is_interactive(task, process))
    return [task._replace(rank_by_list=_rank_by_list(task, env), warnings=_small_step(task, process))]


def predates_the_job(task: Task, process: Process) -> bool:
    """sbatch hands its caller's variables to the new job. Those of a task there describe nothing here."""
    if "SLURM_JOB_ID" not in process.env:
        return False
    wrappers, origin = process.lineage(task.markers)
    if origin is None or origin.name != "slurmstepd":
        return False
    # Its title, "slurmstepd: [7.batch]", may be cut short, and the script may have exec'd: either sign will do.
    return ".b" in origin.command.partition("[")[2] or any("/slurm_script" in each.command for each in wrappers[-1:])


def _is_interactive(task: Task, process: Process) -> bool:
    """`srun --pty bash`. A step that is started from that shell inherits its variable, but runs a command."""
    if "SLURM_PTY_PORT" not in process.env or task.rank or task.pid == process.pid:
        return False
    commands = [each.command for each in process.lineage(MARKERS)[0] if each.pid == task.pid]
    return all(word.startswith("-") for command in commands for word in command.rstrip("\0").split("\0")[1:])


def job_hosts(env: Mapping[str, str], nnodes: int | None) -> str:
    """Return the allocation's nodes if it has that many. mpirun fills them in this order."""
    return env.get("SLURM_JOB_NODELIST", "") if env.get("SLURM_JOB_NUM_NODES") == str(nnodes) else ""


def _host_list(env: Mapping[str, str]) -> str:
    """Return the step's nodes, unless the first need not be rank 0's."""
    if env.get("SLURM_DISTRIBUTION", "").startswith("arbitrary"):
        return ""
    return env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST", "")


def _place_in_list(process: Process) -> int:
    """A heterogeneous step sorts its list of nodes by name, while SLURM_NODEID follows its components."""
    name, node_id = process.env.get("SLURMD_NODENAME"), process.number("SLURM_NODEID") or 0
    listed = hosts(process.env.get("SLURM_STEP_NODELIST", "") if name else "")
    return next((place for place, host in enumerate(listed) if host == name), node_id)


def _rank_by_list(task: Task, env: Mapping[str, str]) -> int | None:
    """From 26.05 on, Slurm may deal blocks of tasks in the order of its switches, and not of its list of nodes."""
    first, layout = task.rank - task.local_rank, env.get("SLURM_STEP_TASKS_PER_NODE")
    task_ids = env.get("SLURM_GTIDS", "").split(",")
    in_blocks = task_ids == [str(first + place) for place in range(len(task_ids))]
    if not (in_blocks and layout and task.host_list) or env.get("SLURM_DISTRIBUTION", "").startswith(SCATTERED):
        return None
    return count_before(layout, task.node_rank or 0) + task.local_rank


def _cpu_of_map(entry: str) -> frozenset[int]:
    """Even in hexadecimal, an entry of map_cpu is one CPU's number and no mask."""
    return parse_ids(str(int(entry, 16)) if re.fullmatch(r"0[xX][0-9a-fA-F]{1,8}", entry) else entry)


def _device_binding(env: Mapping[str, str]) -> str:
    binding = next((env[name] for name in DEVICE_BINDING if env.get(name)), None)
    if binding is not None:
        return "" if "none" in binding else binding
    return "per_task" if "SLURM_GPUS_PER_TASK" in env or "gpu" in env.get("SLURM_TRES_PER_TASK", "") else ""


def _with_masks(task: Task, process: Process) -> Task:
    """Learn the step's CPUs from the list of its tasks' masks, which a shorter list repeats."""
    kind = process.env.get("SLURM_CPU_BIND_TYPE", "mask_cpu")
    listed = process.env.get("SLURM_CPU_BIND_LIST", "")
    if not listed or not kind.startswith(("mask_cpu", "map_cpu")):
        return task
    parse = _cpu_of_map if kind.startswith("map_cpu") else parse_mask
    masks = [parse(entry) for entry in listed.split(",")[: task.local_size]]
    every = tuple(masks[place % len(masks)] for place in range(min(task.local_size or len(masks), MAX_LOCAL_RANKS)))
    own = masks[task.local_rank % len(masks)]
    if process.cpus == own:
        return task._replace(step_cpus=own.union(*masks), masks=every, pinned=True)
    # Something between srun and us, such as taskset, has chosen other CPUs.
    return task._replace(masks=every, pinned=process.cpus < own)


def _small_step(task: Task, process: Process) -> tuple[Message, ...]:
    granted = len(task.step_cpus or process.cpus)
    in_step = process.number("SLURM_CPUS_ON_NODE") or 0
    if not task.local_size or not granted or (task.step_cpus is None and (task.pinned or granted < in_step)):
        return ()
    allocated = (process.number("SLURM_CPUS_PER_TASK") or 0) * task.local_size
    # Steps that run side by side, or on some of the job's nodes, are small on purpose.
    whole_job = task.size == process.number("SLURM_NTASKS") and task.nnodes == process.number("SLURM_JOB_NUM_NODES")
    if whole_job and granted <= 2 * task.local_size and (cpus := process.env.get("SLURM_JOB_CPUS_PER_NODE")):
        allocated = allocated or count_at(cpus, task.node_rank or 0)
    if granted * 2 > allocated or allocated < 2 * task.local_size:
        return ()
    return (
        warning(
            f"this step has {counted(granted, 'CPU')} of the {allocated} that the job holds on this node",
            remedy=f"give srun --cpus-per-task={allocated // task.local_size}, which it does not always inherit",
        ),
    )


SLURM = Scheduler(read, is_stale=predates_the_job)
