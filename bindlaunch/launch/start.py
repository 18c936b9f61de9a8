"""The ways to make a plan true: supervise it, here or detached, or become its one rank."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import NoReturn

from bindlaunch.idlist import whole_number
from bindlaunch.launch.image import Image, inherited_environment, restore_signals
from bindlaunch.launch.supervision import FAILURE_FILE, Supervision
from bindlaunch.messages import say
from bindlaunch.policies.plan import Plan


def become(plan: Plan, supervision: Supervision) -> NoReturn:
    """Exec the plan's one rank. Its pid, its open descriptors (PMI_FD) and its signals are ours."""
    (rank,) = plan.ranks
    apply_limits(supervision)
    restore_signals()
    Image(rank, plan.binder, {**inherited_environment(), **rank.env}).become()


def supervise(plan: Plan, supervision: Supervision) -> int:
    """Run the job and return its exit status. The process should exit with it."""
    from bindlaunch.launch.launcher import Launcher

    apply_limits(supervision)
    if plan.ranks[0].folder:
        from bindlaunch.launch.rankdir import prepare_folders

        prepare_folders([rank.folder for rank in plan.ranks if rank.folder], supervision.stage)
    record = None
    if supervision.keeps_logs:
        from bindlaunch.launch.record import Record

        record = Record(plan, supervision.log_dir)
        if not supervision.log_dir:
            say(f"logs are in {record.folder}; choose their place with --log-dir")

    def run(on_start: Callable[[], None] | None = None) -> int:
        launcher = Launcher(supervision)
        return launcher.finish(launcher.start(plan, supervision, record=record, on_start=on_start))

    if supervision.detach:
        from bindlaunch.launch.detach import detach

        return detach(run, plan, record.folder if record else None)
    return _first_failure(run())


def _first_failure(status: int) -> int:
    """srun returns its tasks' highest status, which is often that of a node that it stopped. So they agree on one."""
    path = os.environ.get(FAILURE_FILE)
    if status and path:
        with contextlib.suppress(OSError):
            os.symlink(str(status), path)  # made with its content in one step, on NFS too
        with contextlib.suppress(OSError):
            return whole_number(os.readlink(path)) or status
    return status


def apply_limits(supervision: Supervision) -> None:
    if supervision.ulimit:
        from bindlaunch.launch.limits import set_limit

        for name, value in supervision.ulimit:
            if shortfall := set_limit(name, value):
                say(shortfall)
