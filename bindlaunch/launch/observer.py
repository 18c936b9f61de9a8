"""What plugs into the agent: a feature watches the job as an observer, and the agent knows nothing else of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Union

from bindlaunch.job.events import NodeEvent
from bindlaunch.job.local import Action, Event, Noticed
from bindlaunch.job.spec import JobSpec
from bindlaunch.launch.forks import Forks
from bindlaunch.launch.loop import Loop
from bindlaunch.launch.output.relay import Output
from bindlaunch.launch.tree import ProcessTree
from bindlaunch.launch.workers import Workers
from bindlaunch.policies.plan import RankPlan

Seen = Union[Event, Action, NodeEvent]


class Context:
    """The parts of a supervisor that the agent, its link and its observers share."""

    def __init__(self, spec: JobSpec) -> None:
        self.spec, self.loop = spec, Loop()
        self.tree = ProcessTree(self.loop, lambda: self.hear(Noticed("all gone")))
        self.forks = Forks(self.loop, self.tree)
        self.output = Output(self.loop, spec)
        self.workers = Workers(spec, self.loop, self.tree, self.output, lambda event: self.hear(event))
        # The agent sets these.
        self.hear: Callable[[Event], None]  # for what happens on this node
        self.tell: Callable[[NodeEvent], None]  # for what the coordinator is to know
        self.is_stopping: Callable[[], bool]  # the attempt is to end
        self.is_hurried: Callable[[], bool]  # a signal or --timeout has ended the job, so wait for nothing more


class Observer:
    def variables(self, rank: RankPlan) -> Mapping[str, str]:
        """Return further variables for a rank that is about to start."""
        return {}

    def see(self, record: Seen) -> None:
        """Take note of an event, an action, or what the coordinator is told. This must return at once."""

    async def before(self, action: Action) -> None:
        """Do what has to precede Start, AskToEnd, KillAll, Report or JobEnded. The action waits for it."""
