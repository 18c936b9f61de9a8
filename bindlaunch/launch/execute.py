"""The ways to make a plan true: supervise it, here or detached, or become its one rank."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from bindlaunch.idlist import whole_number
from bindlaunch.launch.obstacles import system_limits
from bindlaunch.launch.process.command import RankCommand, inherited_environment, restore_signals
from bindlaunch.launch.process.limits import lowering_calls, raise_limits
from bindlaunch.messages import say
from bindlaunch.options.supervision import FAILURE_FILE, Supervision
from bindlaunch.policies.plan import Plan
from bindlaunch.userfile import absolute

if TYPE_CHECKING:
    from bindlaunch.launch.join.meeting import Meeting


def become(plan: Plan, supervision: Supervision) -> NoReturn:
    """Exec the plan's one rank. Its pid, its open descriptors (PMI_FD) and its signals are ours."""
    (rank,) = plan.ranks
    raise_limits(supervision.ulimit)
    for lower in lowering_calls(supervision.ulimit):
        lower()
    restore_signals()
    RankCommand(rank, plan.binder, {**inherited_environment(), **rank.env}).become()


@system_limits("cannot start the job")
def supervise(plan: Plan, supervision: Supervision, verbose: bool = False, meeting: Meeting | None = None) -> int:
    """Run the job and return its exit status. The process should exit with it."""
    from bindlaunch.launch.supervise.launcher import Launcher  # a task of `exec` would pay a sixth of its start for it

    # A rank has no controlling terminal, so nothing would stop it from taking the shell's keys.
    if _is_in_the_background():
        with open(os.devnull, "rb", buffering=0) as nothing:
            os.dup2(nothing.fileno(), 0)
    if plan.ranks[0].folder or supervision.output.keeps_logs or supervision.detach:
        absolute(os.curdir)  # refuse a deleted working folder before anything is written
    if plan.ranks[0].folder and not meeting:  # a joined node does not know its ranks' numbers yet
        from bindlaunch.system.rankdir import prepare_folders

        prepare_folders([rank.folder for rank in plan.ranks if rank.folder], plan.stage)
    record = None
    if supervision.output.keeps_logs:
        from bindlaunch.launch.output.record import Record

        record = Record(plan, supervision.output.log_dir)
        if not supervision.output.log_dir:
            say(f"logs are in {record.folder}; choose their place with --log-dir")

    def run(on_start: Callable[[], None] | None = None) -> int:
        launcher = Launcher(supervision, verbose)
        start = partial(launcher.start, plan, supervision, record=record, on_start=on_start)
        if not meeting:
            return launcher.finish(start())
        from bindlaunch.launch.join.supervisor import JoinedSupervisor

        return launcher.finish(start(supervisor=partial(JoinedSupervisor, meeting)))

    if supervision.detach:
        from bindlaunch.launch.supervise.detach import detach

        return detach(run, plan, record.folder if record else None)
    failure_file = os.environ.pop(FAILURE_FILE, None)  # launches within the ranks are not this job
    return _first_failure(run(), failure_file)


def _is_in_the_background() -> bool:
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:
        return False


def _first_failure(status: int, path: str | None) -> int:
    """srun returns its tasks' highest status, which is often that of a node that it stopped. So they agree on one."""
    if status and path:
        with contextlib.suppress(OSError):
            os.symlink(str(status), path)  # made with its content in one step, on NFS too
        with contextlib.suppress(OSError):
            return whole_number(os.readlink(path)) or status
    return status
