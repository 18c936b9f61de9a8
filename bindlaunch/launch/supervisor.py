"""The parent of the ranks: an agent, with the link, the spawner and the observers that its job needs.

It is a process of its own in a session of its own, so that it outlives a SIGKILL of the launcher or of the launcher's
process group, and it adopts orphans, so that neither setsid nor a double fork takes a process out of its sight.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from bindlaunch import processes
from bindlaunch.job.events import Failed, JobEnded, Running
from bindlaunch.job.local import Action
from bindlaunch.job.spec import JobSpec
from bindlaunch.launch.agent import Agent, Link
from bindlaunch.launch.coordination import LocalLink
from bindlaunch.launch.observer import Context, Observer, Seen
from bindlaunch.launch.spawn import Spawner
from bindlaunch.launch.stacks.observer import StackObserver
from bindlaunch.launch.tree import kill_now
from bindlaunch.policies.plan import RankPlan
from bindlaunch.system import kernel
from bindlaunch.system.limits import lowering_calls

if TYPE_CHECKING:
    from bindlaunch.launch.warm.parents import Parent

WATCH_AFTER_S = 0.25


def run_job(
    spec: JobSpec, launcher: int, on_start: Callable[[], None] | None = None, parents: Sequence[Parent] = ()
) -> JobEnded:
    """`launcher` is the pipe that brings signals. `parents` are warm parents that are our children already."""
    kernel.adopt_orphans()
    context = Context(spec)
    agent = Agent(context, launcher, on_start)
    limits = [context.output.restore_limits, *lowering_calls(spec.supervision.ulimit)]
    if spec.supervision.warm.is_on:
        from bindlaunch.launch.warm.spawn import WarmSpawner

        spawner: Spawner = WarmSpawner(context, limits, parents)
    else:
        spawner = Spawner(context.loop, limits, context.is_stopping)
    try:
        return agent.run(_link(context), spawner, list(_observers(context)))
    except BaseException:
        kill_now(lambda: processes.descendants(os.getpid()))
        raise


def _link(context: Context) -> Link:
    if not context.spec.joining:
        return LocalLink(context)
    from bindlaunch.launch.joined import JoinedLink

    return JoinedLink(context, context.spec.joining)


def _observers(context: Context) -> Iterator[Observer]:
    """Each is imported only by the jobs that need it."""
    spec = context.spec
    yield LateProgress(context)  # first, so that no rank is aborted for its stack while it saves
    yield StackObserver(context)
    yield LateFindings(context)
    if spec.run_folder:
        from bindlaunch.launch.record import RunRecord

        yield RunRecord(context, spec.run_folder)
    if spec.plan.ranks[0].folder:
        from bindlaunch.launch.folders import RankFolders

        yield RankFolders(context)
    if spec.supervision.restarts or spec.supervision.warn_with or spec.journal:
        from bindlaunch.launch.readings import OutputReader

        yield OutputReader(context)
    if spec.supervision.warn_with:
        from bindlaunch.launch.warning import RoundWarning

        yield RoundWarning(context, spec.supervision.warn_with[0])
    if spec.plan.following:
        from bindlaunch.launch.follow.follower import Follower

        yield Follower(context, spec.plan.following)
    if spec.plan.ranks[0].shielded:
        from bindlaunch.launch.shield import Shield

        yield Shield(context)


class LateProgress(Observer):
    """Loads the observer of progress once the job has run for a moment, unless an option depends on it."""

    def __init__(self, context: Context) -> None:
        self._context, self._observer, supervision = context, Observer(), context.spec.supervision
        self._is_late = not (supervision.progress or supervision.shortest_silence_s or supervision.restarts)
        if not self._is_late:
            self._load()

    def see(self, record: Seen) -> None:
        if self._is_late and isinstance(record, Running):
            self._is_late = False
            self._context.loop.call_later(lambda: self._load().see(record), WATCH_AFTER_S)
        self._observer.see(record)

    async def before(self, action: Action) -> None:
        await self._observer.before(action)

    def _load(self) -> Observer:
        from bindlaunch.launch.progress.observer import ProgressObserver

        self._observer = ProgressObserver(self._context)
        return self._observer


class LateFindings(Observer):
    """Loads the observer of findings at the first failure, unless there are other nodes, or devices to watch."""

    def __init__(self, context: Context) -> None:
        self._context, self._observer, spec = context, Observer(), context.spec
        self._is_loaded = False
        if spec.supervision.restarts:
            context.loop.call_later(_load_verdict, WATCH_AFTER_S)
        if spec.joining or (
            spec.plan.ranks[0].devices and (spec.supervision.restarts or spec.supervision.hang_timeout)
        ):
            self._load()
        elif spec.plan.ranks[0].devices:
            context.loop.call_later(self._load, WATCH_AFTER_S)

    def variables(self, rank: RankPlan) -> Mapping[str, str]:
        return self._observer.variables(rank)

    def see(self, record: Seen) -> None:
        if isinstance(record, Failed):
            self._load()
        self._observer.see(record)

    async def before(self, action: Action) -> None:
        await self._observer.before(action)

    def _load(self) -> None:
        from bindlaunch.launch.findings import FindingsObserver

        if not self._is_loaded:
            self._observer, self._is_loaded = FindingsObserver(self._context), True


def _load_verdict() -> None:
    """A restart would otherwise wait while the table of failures is compiled."""
    from bindlaunch.control import outcome, rank_errors, report  # noqa: F401
    from bindlaunch.launch import findings  # noqa: F401

    rank_errors.read_error("RuntimeError: none")
