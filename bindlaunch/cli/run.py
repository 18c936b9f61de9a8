"""`run` and `exec`."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from bindlaunch.cli.command import Command, require_target, without
from bindlaunch.launch.execute import become, supervise
from bindlaunch.messages import say
from bindlaunch.options.launch import OPTIONS, OUTPUT, SECTIONS, Given, Option
from bindlaunch.planning.launch import prepare

VERBOSE = Option("verbose", help="print the plan first", aliases=("-v",))


def run(given: Given, target: Sequence[str]) -> int:
    """Start this node's ranks, bind each next to its device, and supervise them.
    TARGET is script.py, -m module, or a program. Options take dashes or underscores;
    the first value shown is the default."""
    return _launch(given, target, as_task=False)


def exec_(given: Given, target: Sequence[str]) -> int:
    """Bind this one task of srun, mpirun or torchrun, set its rank variables, and
    become COMMAND. The other options of `bindlaunch run` are taken too."""
    return _launch(given, target, as_task=True)


def _launch(given: Given, target: Sequence[str], as_task: bool) -> int:
    require_target(target)
    launch = prepare(without(given, [VERBOSE]), target, as_task=as_task)
    if "verbose" in given:
        from bindlaunch.report.plan import plan_table

        sys.stderr.write(plan_table(launch.plan, heading=launch.speaks))
        sys.stderr.flush()
    for warning in launch.warnings:
        say(warning)
    if launch.replaces_us:
        become(launch.plan, launch.supervision)
    return supervise(launch.plan, launch.supervision)


run_command = Command(
    run,
    "[OPTIONS] TARGET [ARGS...]",
    {**SECTIONS, "Output": (*OUTPUT, VERBOSE)},
    "bindlaunch --nproc_per_node 8 train.py --lr 0.1\n"
    "bindlaunch --devices 2,3 --nproc_per_node auto --label -m package.train\n"
    "srun --ntasks-per-node 1 bindlaunch --nproc_per_node 8 --ib single train.py",
)
exec_command = Command(
    exec_,
    "[OPTIONS] [--] COMMAND...",
    {"Placement": SECTIONS["Placement"], "Program": (*SECTIONS["Program"], VERBOSE)},
    "srun --ntasks-per-node 8 bindlaunch exec --ib single -- python train.py\n"
    "mpirun -n 8 bindlaunch exec train.py\n"
    "torchrun --nnodes 1:4 --nproc-per-node 8 ... --no-python bindlaunch exec train.py",
    also=OPTIONS,
)
