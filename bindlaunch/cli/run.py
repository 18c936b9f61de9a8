"""`run` and `exec`."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated, NamedTuple, Optional

from bindlaunch.cli.command import Command, documented, require_target
from bindlaunch.launch.command import become
from bindlaunch.messages import say
from bindlaunch.notes import Notes
from bindlaunch.options.declaration import Given, Option, among, options_of, read, without
from bindlaunch.options.launch import WITH_DOCTOR, Ascend, Folders, Hosts, LaunchOptions, Nodes, Program
from bindlaunch.options.placement import Machine, Placement
from bindlaunch.options.supervision import Output, Supervision
from bindlaunch.planning.host import Role, this_host
from bindlaunch.planning.launch import Launch
from bindlaunch.planning.observe import observe
from bindlaunch.planning.plan import plan
from bindlaunch.planning.reserve import reserve


class Verbosity(NamedTuple):
    verbose: Annotated[bool, Option(help="print the plan first", aliases=("-v",))] = False


def run(given: Given, target: Sequence[str]) -> int:
    """Start this node's ranks, bind each next to its device, and supervise them.
    TARGET is script.py, -m module, or a program. Options take dashes or underscores;
    the first value shown is the default."""
    if "remote" in given:
        from bindlaunch.launch.remote import fork_launcher

        defaults, journal = fork_launcher(str(given["remote"]))
        return _launch({**defaults, **given}, target, "node", journal)
    if "hosts" in given or "ssh" in given:
        return _launch_on_hosts(given, target)
    return _launch(given, target, "node")


def exec_(given: Given, target: Sequence[str]) -> int:
    """Bind this one task of srun, mpirun or torchrun, set its rank variables, and
    become COMMAND. The other options of `bindlaunch run` are taken too."""
    return _launch(given, target, "rank")


def checked(launch: Launch) -> Launch:
    if not launch.observed.options.doctor:
        return launch
    from bindlaunch.cli.doctor import examined  # a plain launch does without

    return examined(launch)


def _launch(given: Given, target: Sequence[str], role: Role, journal: Optional[str] = None) -> int:
    require_target(target)
    options = read(LaunchOptions, given)
    launch = reserve(checked(plan(observe(options, target, this_host(options, role)))))
    supervision, verbose = launch.observed.options.supervision, read(Verbosity, given).verbose
    if verbose:
        from bindlaunch.report.plan import plan_place, plan_table  # it brings shlex and textwrap

        place = plan_place(launch.job, os.uname().nodename) if launch.is_first_on_node else ""
        sys.stderr.write(place + plan_table(launch.plan, heading=launch.is_first_on_node))
        sys.stderr.flush()
    for warning in launch.warnings:
        say(warning)
    if launch.replaces_us:
        become(launch.plan, supervision)
    from bindlaunch.launch.execute import supervise  # a task of `exec` needs none of the engine
    from bindlaunch.planning.spec import job_spec

    return supervise(job_spec(launch.plan, supervision)._replace(verbose=verbose, journal=journal))


def _launch_on_hosts(given: Given, target: Sequence[str]) -> int:
    from bindlaunch.launch.hosts import run_on_hosts
    from bindlaunch.planning.hosts import hosts_job

    require_target(target)
    job = hosts_job(given, target, notes := Notes())
    for warning in notes:
        say(warning)
    return run_on_hosts(job)


LAUNCH_OPTIONS = options_of(LaunchOptions, Verbosity)
PLACEMENT_OPTIONS = documented(Placement, Machine)
run_command = Command(
    run,
    "[OPTIONS] TARGET [ARGS...]",
    {
        "Placement": {**PLACEMENT_OPTIONS, **among(LAUNCH_OPTIONS, WITH_DOCTOR)},
        "Program": documented(Program),
        "Several nodes": documented(Hosts, Nodes),
        "Supervision": without(documented(Supervision), documented(Output)),
        "Output": documented(Output, Folders, Verbosity),
        "Ascend": documented(Ascend),
        "Other launchers": without(LAUNCH_OPTIONS, documented(LaunchOptions, Verbosity)),
    },
    "bindlaunch --nproc_per_node 8 train.py --lr 0.1\n"
    "bindlaunch --devices 2,3 --nproc_per_node auto --label -m package.train\n"
    "bindlaunch --hosts node1,node2 --nproc_per_node 8 train.py\n"
    "srun --ntasks-per-node 1 bindlaunch --nproc_per_node 8 --ib single train.py",
    also=options_of(Hosts),
    leading="--nproc-per-node --devices --ib --hosts --nnodes --node-rank --master-addr --max-restarts --hang-timeout "
    "--label --log-dir",
)
exec_command = Command(
    exec_,
    "[OPTIONS] [--] COMMAND...",
    {"Placement": PLACEMENT_OPTIONS, "Program": documented(Program, Verbosity)},
    "srun --ntasks-per-node 8 bindlaunch exec --ib single -- python train.py\n"
    "mpirun -n 8 bindlaunch exec train.py\n"
    "torchrun --nnodes 1:4 --nproc-per-node 8 ... --no-python bindlaunch exec train.py",
    also=LAUNCH_OPTIONS,
)
