"""The Plan: the only truth for a dry run, a launch and a check."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from bindlaunch.notes import Message
from bindlaunch.topology.model import Device, Nic


class Variables(Mapping[str, str]):
    """A mapping that cannot be changed. Unlike MappingProxyType, it can be pickled."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = dict(values)

    def __getitem__(self, name: str) -> str:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


class Memory(NamedTuple):
    policy: str = "off"  # or preferred, node, interleave
    nodes: tuple[int, ...] = ()


class RankPlan(NamedTuple):
    rank: int
    local_rank: int
    cpus: tuple[int, ...]
    memory: Memory
    devices: tuple[Device, ...]
    device_ids: tuple[int, ...]  # what the rank itself hands to set_device
    nics: tuple[Nic, ...]
    cores: int  # how many it can keep busy
    reason: str
    env: Mapping[str, str]  # only what bindlaunch sets
    argv: tuple[str, ...] = ()
    folder: str | None = None
    helper: str | None = None  # the name of a process that serves the ranks and is none itself

    @property
    def name(self) -> str:
        return self.helper or f"rank {self.rank}"


class Plan(NamedTuple):
    ranks: tuple[RankPlan, ...]
    world_size: int
    nnodes: int = 1
    binder: str = "native"
    messages: tuple[Message, ...] = ()
    helpers: tuple[RankPlan, ...] = ()

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(str(message) for message in self.messages if message.kind == "warning")

    @property
    def remarks(self) -> tuple[str, ...]:
        return tuple(str(message) for message in self.messages if message.kind == "remark")

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self.warnings, *self.remarks)
