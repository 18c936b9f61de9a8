"""`survey`."""

import json
import os
import sys
from collections.abc import Collection, Sequence
from typing import Annotated, NamedTuple, Optional

from bindlaunch.cli.command import Command, exactly
from bindlaunch.cli.doctor import examine
from bindlaunch.cli.run import PLACEMENT_OPTIONS
from bindlaunch.context.hostlist import hosts
from bindlaunch.context.model import Task
from bindlaunch.errors import REFUSED, BindlaunchError
from bindlaunch.inspect.doctor.model import Finding
from bindlaunch.inspect.gather import gather
from bindlaunch.inspect.survey import Facts, fold, fold_findings, machine_facts, plan_facts, survey_json, survey_text
from bindlaunch.options import values
from bindlaunch.options.declaration import FORMAT, Given, Option, TableOrJson, given_by, options_of, read
from bindlaunch.options.launch import LaunchOptions
from bindlaunch.options.placement import Placement
from bindlaunch.planning.host import Host, described_topology, find_task
from bindlaunch.planning.observe import observe
from bindlaunch.planning.plan import plan
from bindlaunch.policies.tasks import with_step_cpus
from bindlaunch.topology.model import Grant, Topology

NODES_DIFFER = 1
NO_MACHINE = Topology((), (), Grant(frozenset(), frozenset(), frozenset()))
DEFAULTS = given_by(Placement(nproc_per_node="auto", ib="single"))


class View(NamedTuple):
    format: Annotated[TableOrJson, FORMAT] = "table"
    wait: Annotated[float, Option("TIME", "how long to wait for the nodes, without MPI (1m)", values.seconds)] = 60.0


def survey(given: Given, words: Sequence[str]) -> int:
    """Under srun or mpirun, compare the job's nodes: their topology, the plan that the
    placement options give there, and what `doctor` finds. The status is 1 if they differ."""
    exactly(0, words, "survey [OPTIONS]")
    view = read(View, given)
    facts, findings, task = _look(read(LaunchOptions, {**DEFAULTS, **given}))
    try:
        texts = gather(json.dumps([os.uname().nodename, facts, findings]), task, os.environ, view.wait)
    except BindlaunchError:
        if task and task.rank:  # the first says it for all
            return REFUSED
        raise
    if texts is None:
        return 0
    # Of a node's tasks, the first stands for it.
    answers = list(map(json.loads, reversed(texts)))
    nodes = {host: facts for host, facts, _ in answers}
    if task and len(texts) < (task.size or 0):
        error = f"no answer in {view.wait:g} s; it hangs, or does not share this folder"
        nodes.update({host: {"error": error} for host in _silent_hosts(task, nodes) or ["some tasks"]})
    groups = fold(nodes)
    found = fold_findings({host: [Finding(*each) for each in findings] for host, _, findings in answers})
    sys.stdout.write(survey_json(groups, found) if view.format == "json" else survey_text(groups, found))
    return NODES_DIFFER if len(groups) > 1 or "error" in groups[0].facts else 0


def _silent_hosts(task: Task, heard: Collection[str]) -> list[str]:
    names = {*heard, *(name.partition(".")[0] for name in heard)}
    return [host for host in hosts(task.host_list) if host not in names]


def _look(options: LaunchOptions) -> tuple[Facts, list[Finding], Optional[Task]]:
    """A node that cannot be probed or planned must still answer, or the others would wait for it."""
    facts: dict[str, str] = {}
    findings: list[Finding] = []
    task = find_task(os.environ, NO_MACHINE)
    try:
        topology = described_topology(options.machine)
        topology = with_step_cpus(topology, options.placement, task) if task else topology
        facts.update(machine_facts(topology))
        findings = examine(topology, options.machine, options.placement.ib_devices, os.environ).findings
        facts.update(plan_facts(plan(observe(options, (), Host(topology))).plan))
    except BindlaunchError as error:
        facts["error"] = str(error)
    return facts, findings, task


survey_command = Command(
    survey,
    "[OPTIONS]",
    {"Output": options_of(View), "Placement": PLACEMENT_OPTIONS},
    "srun --nodes 16 --ntasks-per-node 1 --exclusive bindlaunch survey\nmpirun --map-by ppr:1:node bindlaunch survey",
    runs_target=False,
)
