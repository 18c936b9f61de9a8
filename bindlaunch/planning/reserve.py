"""The third step: try the plan on this host, claim its port and write its files."""

from __future__ import annotations

import os
import sys

from bindlaunch import userfile
from bindlaunch.context.model import Master
from bindlaunch.errors import LaunchError
from bindlaunch.notes import Notes
from bindlaunch.planning.launch import Launch, with_commands
from bindlaunch.planning.master import no_master
from bindlaunch.policies.plan import Plan
from bindlaunch.system.binding import feasible
from bindlaunch.system.network import claimed, resolved

AGREEMENT_TIMEOUT_S = 300


def reserve(launch: Launch) -> Launch:
    observed, notes = launch.observed, Notes(*launch.plan.messages)
    observed.target.require()
    ports = len(launch.job.ranks) if observed.options.program.framework == "tensorflow" else 1
    master = _agreed(launch.job.master)
    master = master if launch.job.is_joined else claimed(master, ports, notes)  # the nodes agree on a port later
    if observed.options.ascend.msrun and not launch.job.is_joined:
        master = master._replace(ip=resolved(master.address or ""))
    job = launch.job._replace(master=master)
    plan = with_commands(launch.plan._replace(messages=tuple(notes)), observed, job)
    return launch._replace(job=job, plan=made_ready(plan, observed.options.placement.mem is not None))


def made_ready(plan: Plan, memory_was_asked_for: bool) -> Plan:
    """The part that needs nothing but the plan, wherever that was made."""
    if plan.following:
        tried = feasible(plan._replace(ranks=plan.following.workers), memory_was_asked_for)
        plan = plan._replace(following=plan.following._replace(workers=tried.ranks), messages=tried.messages)
    plan = feasible(plan, memory_was_asked_for)
    if plan.stage:
        from bindlaunch.system.rankdir import staged_files  # with shutil and glob

        staged_files(plan.stage, [rank.folder or "" for rank in plan.ranks])  # refuse before anything is created
    for path, text in plan.files:
        userfile.replace(path, text)
    return plan


def _agreed(master: Master) -> Master:
    if not master.mpi_size:
        return master
    try:
        host, free_port = _ask_mpi(master.mpi_size)
    except LaunchError as error:
        if master.address:
            return master
        raise no_master(f", or install mpi4py for this MPI ({error})") from None
    return master._replace(address=host, port=master.port if master.port_is_given else free_port)


def _ask_mpi(size: int) -> tuple[str, int]:
    import subprocess  # most launches run no tool

    script = os.path.join(os.path.dirname(os.path.dirname(__file__)), "context", "agree.py")
    try:
        done = subprocess.run(
            [sys.executable, script],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            close_fds=False,
            timeout=AGREEMENT_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise LaunchError(f"no answer in {AGREEMENT_TIMEOUT_S} s") from None
    answer = done.stdout.decode(errors="replace").split()[-3:]
    if done.returncode or len(answer) < 3:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise LaunchError(last_line or f"status {done.returncode}")
    if answer[2] != str(size):
        raise LaunchError("the one installed was built for another")
    return answer[0], int(answer[1])
