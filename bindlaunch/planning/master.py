"""Where the ranks meet: the host of rank 0, and a port on it."""

from __future__ import annotations

from collections.abc import Mapping

from bindlaunch.context.hostlist import hosts
from bindlaunch.context.model import (
    CHOSEN_MASTER,
    DEFAULT_PORT,
    LOCAL_NAMES,
    LOOPBACK,
    Master,
    Process,
    Task,
    derived_port,
)
from bindlaunch.context.slurm import job_hosts
from bindlaunch.errors import InputError
from bindlaunch.notes import Notes
from bindlaunch.options.launch import Nodes
from bindlaunch.planning.observe import Observed


def given_master(nodes: Nodes) -> tuple[str | None, int | None]:
    host, port = nodes.rdzv_endpoint or (None, None)
    return host or nodes.master_addr, port or nodes.master_port


def master_of_one_node(observed: Observed) -> Master:
    address, port = given_master(observed.options.nodes)
    inherited = inherited_port(observed.env)
    return Master(
        address or LOOPBACK,
        port or inherited or DEFAULT_PORT,
        claim="required" if port else "preferred" if inherited else "any",
    )


def master_of_nodes(observed: Observed, task: Task | None) -> Master:
    """Return what the launchers of several nodes agree on. `task` is ours if srun or mpirun started them."""
    env = observed.env
    address, port = given_master(observed.options.nodes)
    mpi_size = task.size if task and task.has_mpi and not (address or inherited_master(env, task)) else None
    address = address or _known_master(env, task)
    if not (address or mpi_size):
        raise no_master()
    port_is_given = bool(port or inherited_port(env))
    return Master(address, port or _agreed_port(env, task), mpi_size=mpi_size, port_is_given=port_is_given)


def no_master(other_way: str = "") -> InputError:
    return InputError(
        "the job has several nodes, and nothing says where rank 0 is", remedy=f"give --master-addr HOST{other_way}"
    )


def master_of_tasks(observed: Observed, task: Task, on_one_node: bool, notes: Notes) -> Master:
    """Return what tasks that are each one rank agree on without talking."""
    env = observed.env
    address, port = given_master(observed.options.nodes)
    if task.has_master:
        address = address or env.get("MASTER_ADDR")
    address = address or (LOOPBACK if on_one_node else _known_master(env, task))
    if not address:
        notes.warn(
            f"{task.launcher} does not name rank 0's host, so MASTER_ADDR is not set",
            remedy="PyTorch needs --master-addr",
        )
    elif _lacks_rank_0(address, task):
        raise InputError(
            f"the master must be the host of rank 0, and {address} is another of this step", remedy="leave it unset"
        )
    serves_port = port and task.rank == 0 and not task.has_agent
    return Master(address, port or _agreed_port(env, task), "required" if serves_port else "none")


def with_rank_0_on_master(observed: Observed, task: Task, notes: Notes) -> Task:
    """Number the tasks by the list of nodes, whose first is the master unless the user has named another of them."""
    if task.rank_by_list is None or task.rank_by_list == task.rank:
        return task
    if place_in_step(given_master(observed.options.nodes)[0] or _known_master(observed.env, task) or "", task):
        return task
    notes.remark(f"{task.launcher} numbered its tasks in another order than its nodes; RANK follows the nodes")
    return task._replace(rank=task.rank_by_list)


def _lacks_rank_0(host: str, task: Task) -> bool:
    """Where blocks of tasks may come in any order, only the master and the node of rank 0 can tell."""
    place = place_in_step(host, task)
    return bool(place) and (task.rank_by_list is None or (place == task.node_rank) != (task.rank == task.local_rank))


def place_in_step(host: str, task: Task) -> int:
    """Return which of the step's nodes the host is, or 0 if it is none of them."""
    names = (host, host.partition(".")[0])
    return next((place for place, name in enumerate(hosts(task.host_list)) if name in names), 0)


def inherited_port(env: Mapping[str, str]) -> int | None:
    port = Process(env).number("MASTER_PORT")
    if port and port > 65535:
        raise InputError(f"MASTER_PORT={port} is beyond 65535", remedy="correct or unset it")
    return port


def _agreed_port(env: Mapping[str, str], task: Task | None) -> int:
    return inherited_port(env) or (derived_port(task.job_key) if task and task.job_key else DEFAULT_PORT)


def inherited_master(env: Mapping[str, str], task: Task | None) -> str | None:
    """Leave out what would hang the job: the address of an earlier launch, and one that means "this host"."""
    address = env.get("MASTER_ADDR")
    if task and task.has_master:
        return address
    return None if address in LOCAL_NAMES or (task and address == env.get(CHOSEN_MASTER)) else address


def _known_master(env: Mapping[str, str], task: Task | None) -> str | None:
    host_list = task.host_list if task else ""
    if task and not host_list and (task.has_mpi or task.has_master):
        host_list = job_hosts(env, task.nnodes)
    return inherited_master(env, task) or next(hosts(host_list), None)
