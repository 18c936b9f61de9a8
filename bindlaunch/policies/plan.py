"""The Plan: the only truth for a dry run, a launch and a check."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple, Optional, Union

from bindlaunch.context.model import Job, Task
from bindlaunch.masking import masked_variables, masked_words, secret_values
from bindlaunch.notes import Message
from bindlaunch.options.launch import LaunchOptions
from bindlaunch.options.placement import Binder, MemoryPolicy
from bindlaunch.topology.model import Device, Nic, Topology

PLANNED_CPUS, PLANNED_DEVICES = "BINDLAUNCH_CPUS", "BINDLAUNCH_DEVICES"  # what `check` holds a rank to
BEFORE_BINDING = "BINDLAUNCH_BEFORE_BINDING"  # set by a process that has bound itself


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
    policy: Union[MemoryPolicy, Literal["local"]] = "off"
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
    env: Mapping[str, str] = Variables({})  # only what bindlaunch sets
    argv: tuple[str, ...] = ()
    folder: Optional[str] = None
    helper: Optional[str] = None  # the name of a process that serves the ranks and is none itself
    visible_devices: tuple[Device, ...] = ()  # if it is to see others than we do
    threads: Optional[int] = None  # for OpenMP, if that is ours to say
    own: tuple[str, ...] = ()  # the names in `env` that the user set, whose values may be secrets
    shielded: tuple[int, ...] = ()  # those of its CPUs that its background processes are kept off

    @property
    def name(self) -> str:
        return self.helper or f"rank {self.rank}"


class Following(NamedTuple):
    """What is needed to place the workers that a plan's one process will start."""

    workers: tuple[RankPlan, ...]  # as many as are expected
    area: Topology  # their part of the machine, for another number
    options: LaunchOptions


class Recipe(NamedTuple):
    """What the ranks' commands are made from, so that they can be made again with other numbers."""

    options: LaunchOptions
    topology: Topology
    job: Job
    task: Optional[Task]  # what another launcher has made of us
    program: tuple[str, ...]
    arguments: tuple[str, ...]
    wrapper: tuple[str, ...]

    def __repr__(self) -> str:
        return "Recipe(...)"

    def __eq__(self, other: object) -> bool:
        """Plans that come to the same are equal, however they were made."""
        return isinstance(other, Recipe)


class Plan(NamedTuple):
    ranks: tuple[RankPlan, ...]
    world_size: int
    nnodes: int = 1
    binder: Binder = "native"
    messages: tuple[Message, ...] = ()
    helpers: tuple[RankPlan, ...] = ()
    files: tuple[tuple[str, str], ...] = ()  # the path and text of each that has to be written before it starts
    stage: tuple[str, ...] = ()  # the patterns of the files to copy into each rank's folder
    following: Optional[Following] = None
    recipe: Optional[Recipe] = None

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(str(message) for message in self.messages if message.kind == "warning")

    @property
    def remarks(self) -> tuple[str, ...]:
        return tuple(str(message) for message in self.messages if message.kind == "remark")

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self.warnings, *self.remarks)


def masked_plan(plan: Plan, inherited: Mapping[str, str]) -> Plan:
    """Return the plan as others may read it: with no value that the user set, and no secret in its arguments."""

    def masked(rank: RankPlan) -> RankPlan:
        secrets = secret_values({**inherited, **rank.env}, rank.own, rank.argv)
        env = Variables(masked_variables(rank.env, rank.own, secrets))
        return rank._replace(env=env, argv=tuple(masked_words(rank.argv, secrets)))

    return plan._replace(ranks=tuple(map(masked, plan.ranks)), helpers=tuple(map(masked, plan.helpers)))
