"""The Python API. Keyword options are those of the command line, with underscores."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence

from bindlaunch import processes
from bindlaunch.context.model import MAX_LOCAL_RANKS, Task
from bindlaunch.errors import BindlaunchError, InputError, LaunchError
from bindlaunch.idlist import format_ids
from bindlaunch.launch import kernel
from bindlaunch.launch.binding import feasible
from bindlaunch.launch.outcome import exit_status
from bindlaunch.launch.supervision import Supervision
from bindlaunch.messages import say
from bindlaunch.policies.environment import PLANNED_CPUS, PLANNED_DEVICES
from bindlaunch.policies.plan import Plan, RankPlan
from bindlaunch.prepare import values
from bindlaunch.prepare.launch import TaskCountError, check_supervision, prepare
from bindlaunch.prepare.options import MACHINE, OPTIONS, PLACEMENT, as_given, parse
from bindlaunch.prepare.request import supervision_from
from bindlaunch.prepare.surroundings import read_topology
from bindlaunch.processes import require_linux
from bindlaunch.topology.model import Topology
from bindlaunch.topology.probe import live_grant
from bindlaunch.topology.vendors import VISIBILITY_VARIABLES

_RUN_OPTIONS = {name: OPTIONS[name] for name in Supervision._fields if name not in ("stage", "detach")}
_PLAN_OPTIONS = {name: option for name, option in OPTIONS.items() if name not in Supervision._fields}
_BIND_OPTIONS = {
    option.name: option for option in (*PLACEMENT, *MACHINE) if option.name not in ("nproc_per_node", "binder")
}
# `bind` leaves rank numbers and addresses to whatever started the process.
_BINDING_VARIABLES = (
    *VISIBILITY_VARIABLES, PLANNED_CPUS, PLANNED_DEVICES, "CUDA_DEVICE_ORDER", "DEVICE_ID", "OMP_NUM_THREADS",
    "UCX_NET_DEVICES", "OMPI_MCA_btl_openib_if_include", "FI_CXI_DEVICE_NAME", "NCCL_IB_HCA",
)  # fmt: skip
_BEFORE_BINDING = "BINDLAUNCH_BEFORE_BINDING"


def probe(topology: str | os.PathLike[str] | None = None, *, vendor: str | None = None) -> Topology:
    """Describe this machine, or the one in a capture or hwloc XML file."""
    require_linux()
    return read_topology(parse(as_given({"topology": topology, "vendor": vendor})), os.environ, to_launch=False)


def make_plan(
    command: Sequence[str | os.PathLike[str]] = (),
    *,
    topology: Topology | str | os.PathLike[str] | None = None,
    **options: object,
) -> Plan:
    """Plan this node's ranks. With a command and no topology the plan is ready to run, and holds a free port."""
    require_linux()
    if isinstance(command, (str, os.PathLike)):
        raise InputError(f"the command is a list of words; write [{str(command)!r}]")
    machine = topology if isinstance(topology, Topology) else None
    given = as_given({**options, "topology": None if machine else topology}, _PLAN_OPTIONS)
    return prepare(given, list(map(str, command)), to_launch=bool(command) and topology is None, topology=machine).plan


def run(plan: Plan, **options: object) -> int:
    """Start the plan's ranks, supervise them, and return the status that the command line would."""
    if not isinstance(plan, Plan):
        raise InputError("run takes a plan; make one with make_plan(command)")
    supervision = supervision_from(parse(as_given(options, _RUN_OPTIONS)), os.environ)
    check_supervision(supervision, plan)
    if not plan.ranks[0].argv:
        raise InputError("this plan has no command; give make_plan one")
    if foreign := {cpu for rank in plan.ranks for cpu in rank.cpus} - live_grant().cpuset:
        raise LaunchError(
            f"the plan has CPUs {format_ids(foreign)}, which this process may not use; plan for this machine"
        )
    plan = feasible(plan, memory_was_asked_for=plan.ranks[0].memory.policy not in ("preferred", "local"))
    for warning in plan.warnings:
        say(warning)
    # A launcher takes over its process's signals and children, so it gets a process of its own.
    home = os.path.dirname(os.path.dirname(__file__))
    code = f"import sys; sys.path[0] = {home!r}; from bindlaunch.api import _launcher; _launcher({os.getpid()})"
    receive, send = os.pipe()
    with open(send, "wb") as orders:
        launcher = subprocess.Popen(
            [sys.executable, "-c", code, str(receive)], pass_fds=[receive], start_new_session=True
        )
        os.close(receive)
        pickle.dump((plan, supervision), orders)
    try:
        return exit_status(launcher.wait())
    except BaseException:
        launcher.send_signal(signal.SIGINT)
        try:
            launcher.wait()
        finally:
            launcher.kill()
        raise


def _launcher(caller: int) -> None:
    from bindlaunch.launch.start import supervise

    kernel.stop_with_parent()
    if os.getppid() == caller:
        with open(int(sys.argv[1]), "rb") as orders:
            plan, supervision = pickle.load(orders)
        try:
            sys.exit(supervise(plan, supervision))
        except BindlaunchError as error:
            say(str(error))
            sys.exit(error.status)


def bind(local_rank: int | None = None, local_size: int | None = None, **options: object) -> RankPlan:
    """Bind this process, with the threads and pages that it has already, as one rank of this node.

    Without the two numbers, they are taken from srun, mpirun, torchrun or LOCAL_RANK; with none of those it is alone.
    """
    require_linux()
    given, task = as_given(options, _BIND_OPTIONS), None
    if local_size is not None:
        given["nproc_per_node"] = str(local_size := _count("local_size", local_size, 1, MAX_LOCAL_RANKS))
    if local_rank is not None:
        local_rank = _count("local_rank", local_rank, 0, (local_size or MAX_LOCAL_RANKS) - 1)
        task = Task("the caller", (), local_rank, local_rank, local_size, local_size, nnodes=1)
    _undo_binding()
    try:
        launch = prepare(given, (), as_task=True, task=task)
    except TaskCountError as error:
        raise InputError(f"{str(error).partition(';')[0]}; give bind both local_rank and local_size") from None
    for warning in launch.warnings:
        say(warning)
    (rank,) = launch.plan.ranks
    changes = {name: rank.env[name] for name in _BINDING_VARIABLES if name in rank.env}
    before = {"cpus": sorted(os.sched_getaffinity(0)), "env": {name: os.environ.get(name) for name in changes}}
    _bind_threads(rank.cpus)
    if rank.memory.policy != "off":
        kernel.memory_policy_setter(*rank.memory)()
        with contextlib.suppress(OSError):  # pages that cannot move still work where they are
            kernel.move_pages(launch.topology.grant.memory_nodes - set(rank.memory.nodes), rank.memory.nodes)
    os.environ.update({**changes, _BEFORE_BINDING: json.dumps(before)})
    if "OMP_NUM_THREADS" in changes and (
        torch := sys.modules.get("torch")
    ):  # it read the variable when it was imported
        torch.set_num_threads(int(changes["OMP_NUM_THREADS"]))
    return rank


def _count(name: str, value: object, lowest: int, highest: int) -> int:
    try:
        return values.integer(lowest, highest)(str(value))
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _undo_binding() -> None:
    """Start again from what the first call found: a rank that was spawned by a bound one has inherited its share."""
    if _BEFORE_BINDING in os.environ and format_ids(os.sched_getaffinity(0)) == os.environ.get(PLANNED_CPUS):
        before = json.loads(os.environ.pop(_BEFORE_BINDING))
        _bind_threads(before["cpus"])
        for name, value in before["env"].items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def _bind_threads(cpus: Sequence[int]) -> None:
    """Go on until no new thread turns up: one that is not bound yet may be starting another."""
    done: set[int] = set()
    for _ in range(100):
        found = {0, *(processes.threads(os.getpid()) if processes.proc_is_ours() else ())} - done
        if not found:
            return
        for thread in found:
            try:
                os.sched_setaffinity(thread, cpus)
            except ProcessLookupError:
                continue
            except OSError as error:
                raise LaunchError(
                    f"cannot bind to CPUs {format_ids(cpus)}: {error.strerror}; is it forbidden here?"
                ) from error
        done |= found
