"""`survey`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any

from bindlaunch.cli.command import Command, exactly, without
from bindlaunch.context.model import Job, Task
from bindlaunch.errors import REFUSED, BindlaunchError, LaunchError
from bindlaunch.inspect.survey import Facts, fold, machine_facts, plan_facts, survey_json, survey_text
from bindlaunch.options.launch import SECTIONS, Given, format_option, parse, parse_own
from bindlaunch.options.placement import Command as RankCommand
from bindlaunch.planning.observe import find_task, read_topology
from bindlaunch.planning.request import Options, placement_from
from bindlaunch.policies.devices import count_ranks
from bindlaunch.policies.planner import plan_node
from bindlaunch.policies.tasks import with_step_cpus

FORMAT = format_option("table", "json")
NODES_DIFFER = 1


def survey(given: Given, words: Sequence[str]) -> int:
    """Under srun or mpirun, compare the job's nodes: their topology, and the plan that the
    placement options give there. The status is 1 if they differ. It needs mpi4py."""
    exactly(0, words, "survey [OPTIONS]")
    style = parse_own(given, [FORMAT]).get("format")
    facts, task = _look(parse(without(given, [FORMAT])))
    mpi = _mpi()
    try:
        world = mpi.COMM_WORLD
        if task and task.size not in (world.size, None):
            if task.rank:
                return REFUSED
            raise LaunchError(
                f"{task.launcher} started {task.size} tasks, and MPI sees {world.size}",
                remedy="give srun --mpi=pmix or --mpi=pmi2, or use the mpirun that mpi4py was built for",
            )
        gathered = world.gather((os.uname().nodename, facts))
        if gathered is None:
            return 0
        groups = fold(dict(reversed(gathered)))  # of a node's tasks, the first speaks for it
        sys.stdout.write(survey_json(groups) if style == "json" else survey_text(groups))
        sys.stdout.flush()
        return NODES_DIFFER if len(groups) > 1 or "error" in groups[0].facts else 0
    finally:
        mpi.Finalize()


def _look(options: Options) -> tuple[Facts, Task | None]:
    """A node that cannot be planned must still answer, or the others would wait for it."""
    facts: dict[str, str] = {}
    task, placement = None, placement_from({"nproc_per_node": "auto", "ib": "single", **options})
    try:
        topology = read_topology(options, os.environ, to_launch=False)
        task = find_task(os.environ, topology)
        topology = with_step_cpus(topology, placement, task) if task else topology
        facts.update(machine_facts(topology))
        ranks = count_ranks(topology, placement)
        job = Job(tuple(range(ranks)), ranks)
        facts.update(plan_facts(plan_node(topology, placement, job, RankCommand(), os.environ)))
    except BindlaunchError as error:
        facts["error"] = str(error)
    return facts, task


def _mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise LaunchError(
            f"survey gathers the nodes through MPI ({cause})", remedy="install mpi4py and an MPI library"
        ) from error
    return MPI


survey_command = Command(
    survey,
    "[OPTIONS]",
    {"Output": [FORMAT], "Placement": SECTIONS["Placement"]},
    "srun --mpi=pmix --nodes 16 --ntasks-per-node 1 --exclusive bindlaunch survey\n"
    "mpirun --map-by ppr:1:node bindlaunch survey",
    runs_target=False,
)
