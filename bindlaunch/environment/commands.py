"""Give placed ranks their variables, words and folders. Joined nodes do it again for each attempt's numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from bindlaunch.context.model import Job
from bindlaunch.environment.placeholders import fill, fill_words, placeholders_in
from bindlaunch.environment.providers import OF_A_FOLLOWED_TARGET, PROVIDERS, variables
from bindlaunch.environment.subject import Subject
from bindlaunch.notes import Notes
from bindlaunch.options.launch import LaunchOptions
from bindlaunch.policies.plan import Memory, Plan, RankPlan, Recipe


def completed_plan(plan: Plan, recipe: Recipe, inherited: Mapping[str, str]) -> Plan:
    options, job, notes = recipe.options, recipe.job, Notes(*plan.messages)
    providers = OF_A_FOLLOWED_TARGET if plan.following else PROVIDERS

    def completed(rank: RankPlan) -> RankPlan:
        values, flag = placeholders_in(rank, job), options.program.local_rank_arg
        rank = rank._replace(folder=options.folders.rank_dir and fill(options.folders.rank_dir, values))
        env = variables(Subject(rank, job, options, recipe.topology, inherited, notes), providers)
        passed = [f"{flag}={env['LOCAL_RANK']}"] if flag and recipe.program and not plan.following else []
        arguments = fill_words(recipe.arguments, values) if options.program.expand else recipe.arguments
        is_wrapped = not rank.helper and rank.rank in (options.program.wrap_ranks or [rank.rank])
        wrapper = fill_words(recipe.wrapper, values) if is_wrapped else []
        own = tuple(dict(options.program.env))
        return rank._replace(env=env, argv=(*wrapper, *recipe.program, *passed, *arguments), own=own)

    ranks, helpers = tuple(map(completed, plan.ranks)), tuple(map(completed, plan.helpers))
    return plan._replace(ranks=ranks, helpers=helpers, messages=tuple(notes), recipe=recipe)


def renumbered(plan: Plan, recipe: Recipe, job: Job, inherited: Mapping[str, str]) -> Plan:
    """Return the plan of the same placed ranks, as members of this job."""
    ranks = tuple(rank._replace(rank=job.ranks[rank.local_rank]) for rank in plan.ranks)
    helpers = helpers_of(ranks, recipe.options)
    plan = plan._replace(ranks=ranks, helpers=helpers, world_size=job.world_size, nnodes=job.nnodes)
    return completed_plan(plan, recipe._replace(job=job), inherited)


def helpers_of(ranks: Sequence[RankPlan], options: LaunchOptions) -> tuple[RankPlan, ...]:
    """MindSpore's scheduler mostly sleeps, so it gets no CPUs of its own."""
    if not options.ascend.msrun or ranks[0].rank:
        return ()
    cpus = tuple(sorted({cpu for rank in ranks for cpu in rank.cpus}))
    return (ranks[0]._replace(helper="scheduler", cpus=cpus, memory=Memory()),)
