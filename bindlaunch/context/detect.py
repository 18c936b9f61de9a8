"""Find the launcher that started this process."""

from __future__ import annotations

from bindlaunch.context import mpi, slurm, torchrun
from bindlaunch.context.model import MAX_LOCAL_RANKS, Process, Task
from bindlaunch.errors import InputError

SCHEDULERS = (torchrun.TORCHRUN, mpi.MPI, slurm.SLURM)  # those that usually run within the others come first


def detect(process: Process, as_task: bool = True) -> Task | None:
    """Return our task under the innermost launcher. The variables of the outer ones are inherited and stale.

    A bare LOCAL_RANK counts only for a process that knows that it is one task.
    """
    found: list[Task] = []
    for scheduler in SCHEDULERS:
        try:
            found += scheduler.read(process)
        except InputError:  # below another launcher, the variables may be a mix of several steps'
            if all(task.is_bare for task in found):
                raise
    tasks = [task for task in found if not task.is_bare]
    # It is often a script's copy of a launcher's variable. It is a launcher's own if it comes with another world size.
    bare = next((task for task in found if task.is_bare), None)
    if bare and as_task and all(bare.size not in (None, task.size) and task.size for task in tasks):
        tasks.append(bare)
    tasks = [task for task in tasks if not any(each.is_stale and each.is_stale(task, process) for each in SCHEDULERS)]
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
    return len(wrappers), task.pid != top
