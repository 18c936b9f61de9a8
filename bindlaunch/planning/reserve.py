"""The third step: try the plan on this host, claim its port and write its files."""

from __future__ import annotations

import _socket  # `socket` adds nothing that is needed here, and 4 ms to every launch
import contextlib
import errno
import os
import sys

from bindlaunch import userfile
from bindlaunch.context.model import DEFAULT_PORT, Master
from bindlaunch.errors import LaunchError
from bindlaunch.launch.process.binding import feasible
from bindlaunch.notes import Notes
from bindlaunch.planning.launch import Launch, with_commands
from bindlaunch.planning.master import no_master
from bindlaunch.policies.plan import Plan

AGREEMENT_TIMEOUT_S = 300
PORT_TRIES = 100


def reserve(launch: Launch) -> Launch:
    observed, notes = launch.observed, Notes(*launch.plan.messages)
    observed.target.require()
    ports = len(launch.job.ranks) if observed.options.program.framework == "tensorflow" else 1
    master = _claimed(_agreed(launch.job.master), ports, notes)
    if observed.options.ascend.msrun:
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
    for path, text in plan.files:
        userfile.replace(path, text)
    return plan


def claim_port(port: int = 0) -> int | None:
    """Return the port, or a free one for 0, if a server could listen there now."""
    try:
        probe = _socket.socket()
    except OSError as error:
        raise LaunchError(
            f"cannot look for a free port: {error.strerror}", remedy="this container must allow sockets"
        ) from error
    with contextlib.closing(probe):
        try:
            probe.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, bool(port))
            probe.bind(("", port))
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                return None
            raise LaunchError(f"cannot look for a free port: {error.strerror}", remedy="give --master-port") from error
        return int(probe.getsockname()[1])


def _claimed(master: Master, count: int, notes: Notes) -> Master:
    """Claim this many ports in a row."""

    def first_taken(first: int, start: int = 0) -> int | None:
        return next(
            (port for port in range(first + start, first + count) if port > 65535 or not claim_port(port)), None
        )

    if master.claim == "none" or (master.claim != "any" and not (port := first_taken(master.port))):
        return master
    if master.claim == "required":
        raise LaunchError(
            f"port {port} is in use or reserved on this host",
            remedy="choose another --master-port, or end what holds it",
        )
    if master.claim == "wanted":
        notes.warn(f"port {port} is in use, which HCCL does not mind but PyTorch does", remedy="see --master-port")
        return master
    if master.claim == "preferred":
        notes.warn(f"the inherited MASTER_PORT {port} is in use, so the ranks get a free one")
    free = (claim_port() or DEFAULT_PORT for _ in range(PORT_TRIES))
    return master._replace(port=next((port for port in free if not first_taken(port, 1)), DEFAULT_PORT))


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


def resolved(host: str) -> str:
    try:
        return host if ":" in host else _socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise LaunchError(
            f"MindSpore needs the address of {host}, which does not resolve", remedy="give it with --master-addr"
        ) from error
