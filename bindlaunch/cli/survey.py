"""`survey`."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, Optional

from bindlaunch.cli.command import Command, exactly
from bindlaunch.cli.run import PLACEMENT_OPTIONS
from bindlaunch.context.model import Task
from bindlaunch.errors import REFUSED, BindlaunchError, LaunchError
from bindlaunch.inspect.survey import Facts, fold, machine_facts, plan_facts, survey_json, survey_text
from bindlaunch.options.declaration import (
    FORMAT,
    Given,
    TableOrJson,
    given_by,
    options_of,
    read,
)
from bindlaunch.options.launch import LaunchOptions
from bindlaunch.options.placement import Placement
from bindlaunch.planning.host import Host, described_topology, find_task
from bindlaunch.planning.observe import observe
from bindlaunch.planning.plan import plan
from bindlaunch.policies.tasks import with_step_cpus

NODES_DIFFER = 1
DEFAULTS = given_by(Placement(nproc_per_node="auto", ib="single"))


class View(NamedTuple):
    format: Annotated[TableOrJson, FORMAT] = "table"


def survey(given: Given, words: Sequence[str]) -> int:
    """Under srun or mpirun, compare the job's nodes: their topology, and the plan that the
    placement options give there. The status is 1 if they differ. It needs mpi4py."""
    exactly(0, words, "survey [OPTIONS]")
    style = read(View, given).format
    facts, task = _look(read(LaunchOptions, {**DEFAULTS, **given}))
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
        groups = fold(dict(reversed(gathered)))  # of a node's tasks, the first stands for it
        sys.stdout.write(survey_json(groups) if style == "json" else survey_text(groups))
        sys.stdout.flush()
        return NODES_DIFFER if len(groups) > 1 or "error" in groups[0].facts else 0
    finally:
        mpi.Finalize()


def _look(options: LaunchOptions) -> tuple[Facts, Optional[Task]]:
    """A node that cannot be planned must still answer, or the others would wait for it."""
    facts: dict[str, str] = {}
    task = None
    try:
        topology = described_topology(options.machine)
        task = find_task(os.environ, topology)
        topology = with_step_cpus(topology, options.placement, task) if task else topology
        facts.update(machine_facts(topology))
        facts.update(plan_facts(plan(observe(options, (), Host(topology))).plan))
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
    {"Output": options_of(View), "Placement": PLACEMENT_OPTIONS},
    "srun --mpi=pmix --nodes 16 --ntasks-per-node 1 --exclusive bindlaunch survey\n"
    "mpirun --map-by ppr:1:node bindlaunch survey",
    runs_target=False,
)
