"""Find the launcher that started this process."""

from __future__ import annotations

from bindlaunch.context.model import MAX_LOCAL_RANKS, Process, Task
from bindlaunch.errors import InputError

# One of these is set under every launcher that we know, so a plain launch imports none of their modules.
SIGNS = (
    "SLURM_PROCID", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID",
    "PALS_RANKID", "FLUX_TASK_RANK", "JSM_NAMESPACE_RANK",
)  # fmt: skip


def detect(process: Process, as_task: bool = True) -> Task | None:
    """Return our task under the innermost launcher. The variables of the outer ones are inherited and stale.

    A bare LOCAL_RANK counts only for a process that knows that it is one task.
    """
    if not any(name in process.env for name in SIGNS):
        return None
    from bindlaunch.context import mpi, slurm, torchrun

    torch = torchrun.read(process)
    bare = torch if torch and torch.launcher != "torchrun" else None
    tasks = [task for task in (None if bare else torch, *mpi.read(process)) if task]  # inner first
    try:
        tasks += filter(None, [slurm.read(process)])
    except InputError:  # below another launcher, Slurm's variables may be a mix of several steps'
        if not tasks:
            raise
    # It is often a script's copy of a launcher's variable. It is a launcher's own if it comes with another world size.
    if bare and as_task and all(bare.size not in (None, task.size) and task.size for task in tasks):
        tasks.append(bare)
    tasks = [task for task in tasks if not slurm.predates_the_job(task, process)]
    if not tasks:
        return None
    task = min(tasks, key=lambda task: _depth(task, process)) if len(set(tasks)) > 1 else tasks[0]
    if task.local_rank >= (task.local_size or MAX_LOCAL_RANKS) or (task.local_size or 0) > MAX_LOCAL_RANKS:
        raise InputError(
            f"the variables of {task.launcher} give local rank {task.local_rank} of "
            f"{task.local_size or 'an unknown number'}, which cannot be (the limit is {MAX_LOCAL_RANKS})",
            remedy="unset those that an earlier job left behind",
        )
    return task


def _depth(task: Task, process: Process) -> tuple[int, bool]:
    wrappers, _ = process.lineage(task.markers)
    # srun passes on the variables of whatever started it, but says which process is its task.
    top = wrappers[-1].pid if wrappers else process.pid
    started_by_srun = task.launcher == "srun" and process.env.get("SLURM_TASK_PID") == str(top)
    return len(wrappers), not started_by_srun
