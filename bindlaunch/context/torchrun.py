"""A rank of torchrun, or of anything else that sets LOCAL_RANK."""

from __future__ import annotations

from bindlaunch.context.model import Process, Scheduler, Task

# The last two tell torchrun's rank 0 from a torchrun that is itself somebody's rank 0.
MARKERS = ("LOCAL_RANK", "RANK", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_ERROR_FILE")


def read(process: Process) -> list[Task]:
    is_a_list = "," in process.env.get("LOCAL_RANK", "")  # ascend-operator names all of a pod's ranks
    local_rank = None if is_a_list else process.number("LOCAL_RANK")
    if local_rank is None:
        return []
    rank, size, local_size = process.number("RANK"), process.number("WORLD_SIZE"), process.number("LOCAL_WORLD_SIZE")
    nnodes = process.number("GROUP_WORLD_SIZE")
    nodes_are_guessed = nnodes is None and size != local_size
    if nnodes is None and size and local_size:
        nnodes = -(-size // local_size)
    _, launcher = process.lineage(MARKERS)
    own_cpus, all_cpus = len(process.cpus), len(launcher.cpus) if launcher else 0
    has_agent = "TORCHELASTIC_RUN_ID" in process.env
    task = Task(
        "torchrun" if has_agent else "LOCAL_RANK",
        MARKERS,
        local_rank if rank is None else rank,
        local_rank,
        size,
        local_size,
        nnodes,
        process.number("GROUP_RANK"),
        nodes_are_guessed=nodes_are_guessed,
        pinned=own_cpus < all_cpus and own_cpus * (local_size or 1) <= all_cpus,
        has_agent=has_agent,
        is_bare=not has_agent,
    )
    return [_with_real_local_rank(task, process)]


def _with_real_local_rank(task: Task, process: Process) -> Task:
    """Under --virtual-local-rank, every worker gets LOCAL_RANK=0 and one GPU. On equal nodes, RANK still tells."""
    shown = process.env.get("CUDA_VISIBLE_DEVICES")
    if not task.has_agent or task.local_rank or not shown or "," in shown or not task.local_size:
        return task
    node_rank, local_rank = divmod(task.rank, task.local_size)
    if not local_rank or node_rank != task.node_rank or task.size != (task.nnodes or 0) * task.local_size:
        return task
    return task._replace(local_rank=local_rank, private_devices=True)


TORCHRUN = Scheduler(read)
