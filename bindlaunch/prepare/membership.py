"""Which ranks of which job this node runs, and where they meet."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from bindlaunch.context.hostlist import hosts
from bindlaunch.context.model import DEFAULT_PORT, LOOPBACK, Job, Process, Task, derived_port
from bindlaunch.errors import InputError, LaunchError
from bindlaunch.prepare.request import Options
from bindlaunch.prepare.surroundings import claim_port

LOCAL_NAMES = ("localhost", LOOPBACK, "::1")
AGREEMENT_TIMEOUT_S = 300
AROUND_EXEC = "torchrun [ITS OPTIONS] --no-python bindlaunch exec train.py"


def job_of_node(
    options: Options, env: Mapping[str, str], task: Task | None, ranks: int, to_launch: bool, warnings: list[str]
) -> Job:
    """Describe the job in which we start `ranks` ranks on each node. `task` is ours if every node has one."""
    if "standalone" in options:
        options, task = {name: options[name] for name in options.keys() & {"master_port", "rdzv_id", "role"}}, None
    if task and task.rank and not (task.size or task.nnodes or "nnodes" in options):
        raise InputError(f"{task.launcher} does not say how many nodes the job has; give --nnodes")
    fewest, nnodes = options.get("nnodes") or ((task.size or task.nnodes or 1) if task else 1,) * 2
    if fewest != nnodes:
        raise InputError(
            f"--nnodes {fewest}:{nnodes} is elastic, which only torchrun can do; wrap its ranks: {AROUND_EXEC}"
        )
    if task and nnodes > 1 and task.size not in (nnodes, 1, None) and "node_rank" not in options:
        raise InputError(f"--nnodes is {nnodes}, but {task.launcher} started {task.size}; leave --nnodes out")
    if nnodes == 1 or (task and task.size == 1):
        task = None
    address, port = given_master(options)
    if nnodes == 1:
        address, port = address or LOOPBACK, _local_port(port, env, to_launch, warnings)
    else:
        address, port = _meeting_point(address, port, env, task, to_launch)
    node_rank = _node_rank(options, task, nnodes, address)
    if nnodes > 1 and node_rank == 0 and to_launch:
        require_free(port)
    first = node_rank * ranks
    return named(Job(tuple(range(first, first + ranks)), nnodes * ranks, nnodes, node_rank, address, port), options)


def job_of_task(options: Options, env: Mapping[str, str], task: Task, to_launch: bool, warnings: list[str]) -> Job:
    """Describe the job of a task whose local size is known. Of its siblings' global ranks, none is used."""
    local_size = task.local_size or 1
    nodes = task.nnodes or options.get("nnodes", (None, None))[1]
    known_size = task.size or Process(env).number("WORLD_SIZE") or (nodes and nodes * local_size)
    size = known_size or max(local_size, task.rank + 1)
    size_is_known = bool(known_size) or task.launcher == "LOCAL_RANK"
    nnodes = nodes or -(-size // local_size)
    address, port = given_master(options)
    if port and task.rank == 0 and to_launch and task.launcher != "torchrun":
        require_free(port)
    if task.launcher in ("torchrun", "LOCAL_RANK"):
        address = address or env.get("MASTER_ADDR")
    address = address or (_known_master(env, task) if nnodes > 1 or not size_is_known else LOOPBACK)
    port = port or _agreed_port(env, task)
    if not address:
        warnings.append(
            f"{task.launcher} does not name rank 0's host, so MASTER_ADDR is not set; PyTorch needs --master-addr"
        )
    if not size_is_known:
        warnings.append(f"{task.launcher} does not say how large the job is, so WORLD_SIZE is not set; give --nnodes")
    if address and task.host_list and _place_in_step(address, task):
        raise InputError(
            f"the master must be the host of rank 0, and {address} is another of this step; leave it unset"
        )
    ranks = tuple(task.rank - task.local_rank + local_rank for local_rank in range(local_size))
    node_rank = min(task.rank // local_size, nnodes - 1) if task.node_rank is None else task.node_rank
    return named(
        Job(
            ranks,
            size,
            nnodes,
            node_rank,
            address,
            port,
            size_is_known=size_is_known,
            under_torchrun=task.launcher == "torchrun",
        ),
        options,
    )


def named(job: Job, options: Options) -> Job:
    return job._replace(run_id=options.get("rdzv_id", job.run_id), role=options.get("role", job.role))


def given_master(options: Options) -> tuple[str | None, int | None]:
    host, port = options.get("rdzv_endpoint", (None, None))
    if options.get("rdzv_backend", "").startswith("etcd"):
        raise InputError(f"--rdzv-backend etcd needs torchrun's agent; wrap its ranks: {AROUND_EXEC}")
    return host or options.get("master_addr"), port or options.get("master_port")


def require_free(port: int) -> None:
    if not claim_port(port):
        raise LaunchError(
            f"port {port} is in use or reserved on this host; choose another --master-port, or end what holds it"
        )


def _inherited_port(env: Mapping[str, str]) -> int | None:
    port = Process(env).number("MASTER_PORT")
    if port and port > 65535:
        raise InputError(f"MASTER_PORT={port} is beyond 65535; correct or unset it")
    return port


def _agreed_port(env: Mapping[str, str], task: Task | None) -> int:
    return _inherited_port(env) or (derived_port(task.job_key) if task and task.job_key else DEFAULT_PORT)


def _local_port(explicit: int | None, env: Mapping[str, str], to_launch: bool, warnings: list[str]) -> int:
    inherited = _inherited_port(env)
    if not to_launch:
        return explicit or inherited or DEFAULT_PORT
    if explicit:
        require_free(explicit)
        return explicit
    if inherited and claim_port(inherited):
        return inherited
    if inherited:
        warnings.append(f"the inherited MASTER_PORT {inherited} is in use, so the ranks get a free one")
    return claim_port() or DEFAULT_PORT


def _inherited_master(env: Mapping[str, str]) -> str | None:
    """An address that means "this host" is a leftover or a script's fallback, and would hang the job."""
    return None if env.get("MASTER_ADDR") in LOCAL_NAMES else env.get("MASTER_ADDR")


def _place_in_step(host: str, task: Task) -> int:
    """Return which of the step's nodes the host is, or 0 if it is none of them."""
    names = (host, host.partition(".")[0])
    return next((place for place, name in enumerate(hosts(task.host_list)) if name in names), 0)


def _known_master(env: Mapping[str, str], task: Task | None) -> str | None:
    host_list = task.host_list if task else ""
    if task and not host_list and env.get("SLURM_JOB_NUM_NODES") == str(task.nnodes):
        host_list = env.get("SLURM_JOB_NODELIST", "")  # mpirun fills an allocation in Slurm's order
    return _inherited_master(env) or next(hosts(host_list), None)


def _meeting_point(
    address: str | None, port: int | None, env: Mapping[str, str], task: Task | None, to_launch: bool
) -> tuple[str, int]:
    failure = ""
    if not address and not _inherited_master(env) and task and task.launcher != "srun" and to_launch:
        try:
            address, free_port = _agree_through_mpi(task)
            return address, port or _inherited_port(env) or free_port
        except LaunchError as error:
            failure = f", or install mpi4py for this MPI ({error})"
    address = address or _known_master(env, task)
    if not address:
        raise InputError(
            f"the job has several nodes, and nothing says where rank 0 is; give --master-addr HOST{failure}"
        )
    return address, port or _agreed_port(env, task)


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
        raise LaunchError(
            done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {done.returncode}"
        )
    if answer[2] != str(task.size):
        raise LaunchError("the one installed was built for another")
    return answer[0], int(answer[1])


def _node_rank(options: Options, task: Task | None, nnodes: int, master: str) -> int:
    node_rank: int
    if "node_rank" in options:
        node_rank = options["node_rank"]
    elif task:
        # Rank 0 has to be on the master, whichever node of the step the user has named.
        shift = _place_in_step(master, task)
        node_rank = ((task.node_rank or 0) - shift) % nnodes if shift else task.rank
    elif nnodes > 1 and options.get("rdzv_backend", "static") != "static":
        raise InputError(
            f"only torchrun numbers nodes as they arrive; give --node-rank, or wrap its ranks: {AROUND_EXEC}"
        )
    else:
        node_rank = 0
    if node_rank >= nnodes:
        raise InputError(
            f"--node-rank {node_rank} needs --nnodes {node_rank + 1} or more, and it is {nnodes}; nodes count from 0"
        )
    return node_rank
