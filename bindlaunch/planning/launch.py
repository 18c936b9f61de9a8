"""A launch: all that has been decided about it, and the Plan that follows from that."""

from typing import NamedTuple, Optional

from bindlaunch.context.model import Job, Task
from bindlaunch.environment.placeholders import fill, fill_words, placeholders_in
from bindlaunch.environment.providers import OF_A_FOLLOWED_TARGET, PROVIDERS, variables
from bindlaunch.environment.subject import Subject
from bindlaunch.notes import Message, Notes
from bindlaunch.planning.follow import as_workers
from bindlaunch.planning.observe import Observed
from bindlaunch.policies.plan import Plan, RankPlan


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
    options, target, notes = observed.options, observed.target, Notes(*plan.messages)

    providers = OF_A_FOLLOWED_TARGET if plan.following else PROVIDERS

    def completed(rank: RankPlan) -> RankPlan:
        values, flag = placeholders_in(rank, job), options.program.local_rank_arg
        rank = rank._replace(folder=options.folders.rank_dir and fill(options.folders.rank_dir, values))
        env = variables(Subject(rank, job, options, observed.host.topology, observed.env, notes), providers)
        passed = [f"{flag}={env['LOCAL_RANK']}"] if flag and target.program and not plan.following else []
        arguments = fill_words(target.arguments, values) if options.program.expand else target.arguments
        is_wrapped = not rank.helper and rank.rank in (options.program.wrap_ranks or [rank.rank])
        wrapper = fill_words(target.wrapper, values) if is_wrapped else []
        argv = (*wrapper, *target.program, *passed, *arguments)
        return rank._replace(env=env, argv=argv, own=tuple(dict(options.program.env)))

    ranks, helpers = tuple(map(completed, plan.ranks)), tuple(map(completed, plan.helpers))
    return plan._replace(ranks=ranks, helpers=helpers, messages=tuple(notes))
