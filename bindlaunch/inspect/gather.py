"""Bring a text from each task of a step to the first: through MPI, or under plain srun through a shared folder."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Mapping
from typing import Any

from bindlaunch import userfile
from bindlaunch.context.model import Task
from bindlaunch.errors import LaunchError

PMI_VARIABLES = ("PMI_RANK", "PMIX_RANK")  # without one, MPI_Init under srun may abort the process
POLL_S = 0.1


def gather(text: str, task: Task | None, env: Mapping[str, str], limit_s: float) -> list[str] | None:
    """Return the texts that came, in the order of the tasks, to the first task alone."""
    if task is None or task.size == 1 or task.is_interactive:
        return [text]
    try:
        if task.has_mpi or any(name in env for name in PMI_VARIABLES):
            return _through_mpi(text, task)
    except LaunchError:
        if task.has_mpi:
            raise
    if not task.job_key or not task.size:
        raise LaunchError(f"the tasks of {task.launcher} cannot be gathered", remedy="use srun or mpirun")
    return _through_folder(text, task.rank, task.size, f".bindlaunch-survey-{task.job_key}", limit_s)


def _through_mpi(text: str, task: Task) -> list[str] | None:
    mpi = _mpi()
    try:
        world = mpi.COMM_WORLD
        if task.size not in (world.size, None):
            raise LaunchError(
                f"{task.launcher} started {task.size} tasks, and MPI sees {world.size}",
                remedy="use the mpirun that mpi4py was built for",
            )
        texts: list[str] | None = world.gather(text)
        return texts
    finally:
        mpi.Finalize()


def _mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise LaunchError(
            f"under mpirun, survey gathers the nodes through MPI ({cause})", remedy="install mpi4py, or use srun"
        ) from error
    return MPI


def _through_folder(text: str, rank: int, size: int, folder: str, limit_s: float) -> list[str] | None:
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        text = f"without MPI, survey gathers the nodes in the current folder, and cannot write there ({error.strerror})"
        raise LaunchError(text, remedy="change to a folder that all nodes share") from None
    with userfile.os_errors(f"cannot gather the nodes in {folder}"):
        userfile.replace(os.path.join(folder, str(rank)), text)
        if rank:
            return None
        deadline, wanted = time.monotonic() + limit_s, set(map(str, range(size)))
        while not wanted <= (come := set(os.listdir(folder))) and time.monotonic() < deadline:
            time.sleep(POLL_S)
            with contextlib.suppress(OSError):
                os.utime(folder)  # NFS would answer from its cache for half a minute
        try:
            return [
                userfile.read_bytes(os.path.join(folder, name), "survey", 1).decode()
                for name in sorted(wanted & come, key=int)
            ]
        finally:
            shutil.rmtree(folder, ignore_errors=True)
