"""What is known before a job's ranks are numbered."""

from __future__ import annotations

from collections.abc import Mapping

from bindlaunch.notes import Message, warning
from bindlaunch.planning.request import Options, placement_from
from bindlaunch.topology.model import Topology


class Situation:
    def __init__(self, options: Options, env: Mapping[str, str], topology: Topology, to_launch: bool) -> None:
        self.options, self.env, self.topology = options, env, topology
        self.placement = placement_from(options)
        self.to_launch = to_launch  # a dry run tries, reserves and writes nothing
        self.warnings: list[Message] = []

    def warn(self, text: str, *, remedy: str = "") -> None:
        self.warnings.append(warning(text, remedy=remedy))
