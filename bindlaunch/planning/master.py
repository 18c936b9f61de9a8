"""Where the ranks meet: the host of rank 0, and a port on it."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Mapping

from bindlaunch.context.hostlist import hosts
from bindlaunch.context.model import DEFAULT_PORT, LOOPBACK, Process, Task, derived_port
from bindlaunch.context.slurm import job_hosts
from bindlaunch.errors import InputError, LaunchError
from bindlaunch.planning.request import AROUND_EXEC, Options
from bindlaunch.planning.situation import Situation

LOCAL_NAMES = ("localhost", LOOPBACK, "::1")
CHOSEN_MASTER = "BINDLAUNCH_MASTER"  # marks a MASTER_ADDR as ours, for a job that one of the ranks submits
AGREEMENT_TIMEOUT_S = 300


def given_master(options: Options) -> tuple[str | None, int | None]:
    host, port = options.get("rdzv_endpoint", (None, None))
    if options.get("rdzv_backend", "").startswith("etcd"):
        raise InputError("--rdzv-backend etcd needs torchrun's agent", remedy=f"wrap its ranks: {AROUND_EXEC}")
    return host or options.get("master_addr"), port or options.get("master_port")


def master_of_one_node(situation: Situation) -> tuple[str, int]:
    address, port = given_master(situation.options)
    return address or LOOPBACK, _local_port(situation, port)


def master_of_nodes(situation: Situation, task: Task | None) -> tuple[str, int]:
    """Return what the launchers of several nodes agree on. `task` is ours if srun or mpirun started them."""
    env, other_way = situation.env, ""
    address, port = given_master(situation.options)
    if not address and not _inherited_master(env, task) and task and task.has_mpi and situation.to_launch:
        try:
            address, free_port = _agree_through_mpi(task)
            return address, port or inherited_port(env) or free_port
        except LaunchError as error:
            other_way = f", or install mpi4py for this MPI ({error})"
    address = address or _known_master(env, task)
    if not address:
        raise InputError(
            "the job has several nodes, and nothing says where rank 0 is", remedy=f"give --master-addr HOST{other_way}"
        )
    return address, port or _agreed_port(env, task)


def master_of_tasks(situation: Situation, task: Task, on_one_node: bool) -> tuple[str | None, int]:
    """Return what tasks that are each one rank agree on without talking."""
    env = situation.env
    address, port = given_master(situation.options)
    if port and task.rank == 0 and situation.to_launch and not task.has_agent:
        require_free(port)
    if task.has_master:
        address = address or env.get("MASTER_ADDR")
    address = address or (LOOPBACK if on_one_node else _known_master(env, task))
    if not address:
        situation.warn(
            f"{task.launcher} does not name rank 0's host, so MASTER_ADDR is not set",
            remedy="PyTorch needs --master-addr",
        )
    elif place_in_step(address, task):
        raise InputError(
            f"the master must be the host of rank 0, and {address} is another of this step", remedy="leave it unset"
        )
    return address, port or _agreed_port(env, task)


def place_in_step(host: str, task: Task) -> int:
    """Return which of the step's nodes the host is, or 0 if it is none of them."""
    names = (host, host.partition(".")[0])
    return next((place for place, name in enumerate(hosts(task.host_list)) if name in names), 0)


def inherited_port(env: Mapping[str, str]) -> int | None:
    port = Process(env).number("MASTER_PORT")
    if port and port > 65535:
        raise InputError(f"MASTER_PORT={port} is beyond 65535", remedy="correct or unset it")
    return port


def require_free(port: int) -> None:
    if not claim_port(port):
        raise LaunchError(
            f"port {port} is in use or reserved on this host",
            remedy="choose another --master-port, or end what holds it",
        )


def claim_port(port: int = 0) -> int | None:
    """Return the port, or a free one for 0, if a server could listen there now."""
    import _socket  # `socket` adds nothing that is needed here, and 4 ms to every launch

    try:
        probe = _socket.socket()
    except OSError as error:
        raise LaunchError(
            f"cannot look for a free port: {error.strerror}", remedy="this container must allow sockets"
        ) from error
    try:
        probe.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, bool(port))
        probe.bind(("", port))
        return int(probe.getsockname()[1])
    except OSError as error:
        if error.errno in (errno.EADDRINUSE, errno.EACCES):
            return None
        raise LaunchError(f"cannot look for a free port: {error.strerror}", remedy="give --master-port") from error
    finally:
        probe.close()


def _local_port(situation: Situation, explicit: int | None) -> int:
    inherited = inherited_port(situation.env)
    if not situation.to_launch:
        return explicit or inherited or DEFAULT_PORT
    if explicit:
        require_free(explicit)
        return explicit
    if inherited and claim_port(inherited):
        return inherited
    if inherited:
        situation.warn(f"the inherited MASTER_PORT {inherited} is in use, so the ranks get a free one")
    return claim_port() or DEFAULT_PORT


def _agreed_port(env: Mapping[str, str], task: Task | None) -> int:
    return inherited_port(env) or (derived_port(task.job_key) if task and task.job_key else DEFAULT_PORT)


def _inherited_master(env: Mapping[str, str], task: Task | None) -> str | None:
    """Leave out what would hang the job: the address of an earlier launch, and one that means "this host"."""
    address = env.get("MASTER_ADDR")
    if task and task.has_master:
        return address
    return None if address in LOCAL_NAMES or (task and address == env.get(CHOSEN_MASTER)) else address


def _known_master(env: Mapping[str, str], task: Task | None) -> str | None:
    host_list = (task.host_list or (job_hosts(env, task.nnodes) if task.has_mpi else "")) if task else ""
    return _inherited_master(env, task) or next(hosts(host_list), None)


def _agree_through_mpi(task: Task) -> tuple[str, int]:
    import subprocess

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
    host, port, size = answer
    if size != str(task.size):
        raise LaunchError("the one installed was built for another")
    return host, int(port)
