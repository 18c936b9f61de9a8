"""What a provider may look at."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from bindlaunch.context.model import Job
from bindlaunch.notes import Notes
from bindlaunch.options.launch import LaunchOptions
from bindlaunch.policies.plan import RankPlan
from bindlaunch.topology.model import Topology

Values = Mapping[str, object]


class Subject(NamedTuple):
    rank: RankPlan  # its `env` is what the earlier providers have given
    job: Job
    options: LaunchOptions
    topology: Topology
    inherited: Mapping[str, str]
    notes: Notes

    def unless_inherited(self, defaults: Values) -> Values:
        return {name: value for name, value in defaults.items() if name not in self.inherited}


Provider = Callable[[Subject], Values]
