"""Probe a machine, make a plan, and launch it."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence

from bindlaunch.control.node import RELAYED
from bindlaunch.errors import BindlaunchError, InputError, LaunchError
from bindlaunch.idlist import format_ids
from bindlaunch.job.codec import decode, encode
from bindlaunch.job.events import exit_status
from bindlaunch.job.spec import JobSpec
from bindlaunch.messages import say
from bindlaunch.options.declaration import (
    Given,
    Options,
    as_given,
    as_word,
    given_by,
    options_of,
    read,
    without,
)
from bindlaunch.options.launch import WITH_DOCTOR, WITHOUT_WAITING, LaunchOptions
from bindlaunch.options.placement import Machine
from bindlaunch.options.rules import settled_supervision
from bindlaunch.options.supervision import Supervision
from bindlaunch.planning.host import described_host, described_topology, host_with, linked, this_host
from bindlaunch.planning.job import check_supervision
from bindlaunch.planning.observe import observe
from bindlaunch.planning.plan import plan as plan_launch
from bindlaunch.planning.reserve import made_ready, reserve
from bindlaunch.planning.spec import job_spec
from bindlaunch.policies.plan import Plan
from bindlaunch.processes import require_linux
from bindlaunch.system import kernel
from bindlaunch.topology.model import Topology
from bindlaunch.topology.probe import live_grant
from bindlaunch.topology.vendors import with_vendor

_RUN_OPTIONS = without(options_of(Supervision), given_by(Supervision(detach=True)))
_PLAN_OPTIONS = without(options_of(LaunchOptions), {**options_of(Supervision), **WITH_DOCTOR})
_COMMAND_LINE_ONLY = {
    **dict.fromkeys(("hosts", "ssh"), "a plan is for one node; call it on each, with nnodes and node_rank"),
    "detach": "run supervises the job for as long as its caller lives; put the caller in the background",
}


def probe(
    topology: str | os.PathLike[str] | None = None,
    *,
    vendor: str | None = None,
    locality: str | os.PathLike[str] | None = None,
) -> Topology:
    """Describe this machine, or the one in a capture or hwloc XML file."""
    require_linux()
    machine = read(Machine, as_given({"topology": topology, "vendor": vendor, "locality": locality}, _PLAN_OPTIONS))
    return linked(described_topology(machine), machine)


def make_plan(
    command: Sequence[str | bytes | os.PathLike[str]] = (),
    *,
    topology: Topology | str | os.PathLike[str] | None = None,
    **options: object,
) -> Plan:
    """Plan this node's ranks. With a command and no topology the plan is ready to run, and holds a free port."""
    require_linux()
    if isinstance(command, (str, bytes, os.PathLike)):
        raise InputError("the command is a list of words", remedy=f"write [{as_word(command)!r}]")
    probed, words = topology if isinstance(topology, Topology) else None, list(map(as_word, command))
    given = _given({**options, "topology": None if probed else topology}, _PLAN_OPTIONS)
    if words and topology is None:
        wanted = read(LaunchOptions, given)
        return reserve(plan_launch(observe(wanted, words, this_host(wanted)))).plan
    wanted = read(LaunchOptions, {**WITHOUT_WAITING, **given})
    if probed and wanted.machine.locality:
        raise InputError("locality comes too late for a machine that has been probed", remedy="give it to probe()")
    if probed and wanted.machine.vendor:
        probed = with_vendor(probed, wanted.machine.vendor)
    return plan_launch(observe(wanted, words, host_with(probed, wanted) if probed else described_host(wanted))).plan


def run(plan: Plan, **options: object) -> int:
    """Start the plan's ranks, supervise them, and return the status that the command line would."""
    if not isinstance(plan, Plan):
        raise InputError("run takes a plan", remedy="make one with make_plan(command)")
    supervision = settled_supervision(read(Supervision, _given(options, _RUN_OPTIONS)), os.environ)
    plan = _joined_if_needed(plan, supervision)
    is_joined = bool(plan.recipe and plan.recipe.job.is_joined)
    is_part = plan.world_size > len(plan.following.workers if plan.following else plan.ranks)
    check_supervision(supervision, int(plan.ranks[0].env.get("LOCAL_WORLD_SIZE", 1)), is_part and not is_joined)
    if not plan.ranks[0].argv:
        raise InputError("this plan has no command", remedy="give make_plan one")
    if foreign := {cpu for rank in plan.ranks for cpu in rank.cpus} - live_grant().cpuset:
        raise LaunchError(
            f"the plan has CPUs {format_ids(foreign)}, which this process may not use", remedy="plan for this machine"
        )
    plan = made_ready(plan, memory_was_asked_for=plan.ranks[0].memory.policy not in ("preferred", "local"))
    spec = job_spec(plan, supervision)
    for warning in plan.warnings:
        say(warning)
    # A launcher takes over its process's signals and children, so it gets a process of its own.
    home = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    code = f"import sys; sys.path[0] = {home!r}; from {__name__} import _launcher; _launcher({os.getpid()})"
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):
        end.settimeout(None)  # whatever default the caller has set
    with ours:
        with theirs:
            command = [sys.executable, "-c", code, str(theirs.fileno())]
            launcher = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
        try:
            ours.sendall(encode(spec))
            with _passing_on(RELAYED, launcher):
                returncode = launcher.wait()
        except BaseException as error:
            _stop(launcher, signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM)
            raise
        # A caller that ignores SIGCHLD is told 0 of every child, so the launcher says its status itself.
        with contextlib.suppress(OSError, IndexError):
            return ours.recv(1, socket.MSG_DONTWAIT)[0]
        return exit_status(returncode or -signal.SIGKILL)


def _given(keywords: Mapping[str, object], options: Options) -> Given:
    for name in (name for name in keywords if name not in options):
        if name in _COMMAND_LINE_ONLY:
            raise InputError(f"{name!r} is not an option here", remedy=_COMMAND_LINE_ONLY[name])
        if name in _RUN_OPTIONS or name in _PLAN_OPTIONS:
            other = "run" if name in _RUN_OPTIONS else "make_plan"
            raise InputError(f"{name!r} is not an option here", remedy=f"give it to {other}")
    return as_given(keywords, options)


def _joined_if_needed(plan: Plan, supervision: Supervision) -> Plan:
    """The plan was made before anybody asked for restarts or a hang timeout."""
    recipe = plan.recipe
    if not (recipe and supervision.needs_joining and plan.nnodes > 1 and recipe.job.master.address):
        return plan
    is_a_rank = len(plan.following.workers if plan.following else plan.ranks) < len(recipe.job.ranks)
    if recipe.options.nodes.join == "off" or is_a_rank or (recipe.task and recipe.task.has_agent):
        return plan
    return plan._replace(recipe=recipe._replace(job=recipe.job._replace(is_joined=True)))


@contextlib.contextmanager
def _passing_on(numbers: Sequence[int], launcher: subprocess.Popen[bytes]) -> Iterator[None]:
    """A scheduler's warning is for the ranks. It would kill a caller that has no handler of its own."""
    is_main = threading.current_thread() is threading.main_thread()
    unhandled = [number for number in numbers if is_main and signal.getsignal(number) is signal.SIG_DFL]
    for number in unhandled:
        signal.signal(number, lambda number, _: launcher.send_signal(number))
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)


def _stop(launcher: subprocess.Popen[bytes], number: int) -> None:
    launcher.send_signal(number)
    try:
        launcher.wait()
    finally:
        launcher.kill()


def _launcher(caller: int) -> None:
    from bindlaunch.launch.execute import supervise

    # These are how the caller stops us, even one that ignores them.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    kernel.stop_with_parent()
    if os.getppid() != caller:
        return
    channel = int(sys.argv[1])
    os.set_inheritable(channel, False)
    with open(channel, "rb", closefd=False) as orders:
        spec = decode(orders.readline(), JobSpec)
    try:
        status = supervise(spec)
    except BindlaunchError as error:
        say(str(error))
        status = error.status
    with contextlib.suppress(OSError):
        os.write(channel, bytes([status]))
