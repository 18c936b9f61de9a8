"""A launch: all that has been decided about it, and the Plan that follows from that."""

from typing import NamedTuple, Optional

from bindlaunch.context.model import Job, Task
from bindlaunch.environment.commands import completed_plan
from bindlaunch.notes import Message
from bindlaunch.planning.follow import as_workers
from bindlaunch.planning.observe import Observed
from bindlaunch.policies.plan import Plan, Recipe


class Launch(NamedTuple):
    observed: Observed
    job: Job
    own_task: Optional[Task]  # if we are one rank
    plan: Plan

    @property
    def replaces_us(self) -> bool:
        """Say whether the plan's one rank is to be exec'd."""
        return self.own_task is not None and not self.observed.needs_supervisor

    @property
    def is_first_on_node(self) -> bool:
        return not self.own_task or self.own_task.local_rank == 0

    @property
    def warnings(self) -> list[Message]:
        """Return those that this process should print. The first task of a node prints what all have in common."""
        if self.is_first_on_node:
            return [message for message in self.plan.messages if message.kind == "warning"]
        has_own_view = self.own_task and self.own_task.private_devices
        own = [note for note in self.observed.host.topology.messages if has_own_view and note.kind == "warning"]
        return [note.about(self.plan.ranks[0].name) for note in own]


def followed(plan: Plan, observed: Observed, job: Job) -> Plan:
    options = observed.options
    return as_workers(plan, options, observed.host.topology, job, observed.env) if options.program.follow else plan


def with_commands(plan: Plan, observed: Observed, job: Job) -> Plan:
    """Give the plan's placed ranks their variables, words and folders, as members of the job."""
    host, target = observed.host, observed.target
    recipe = Recipe(observed.options, host.topology, job, host.task, target.program, target.arguments, target.wrapper)
    return completed_plan(plan, recipe, observed.env)
