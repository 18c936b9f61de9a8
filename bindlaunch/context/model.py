"""Our place in a job: the `Task` that another launcher made of us, and the `Job` whose ranks we plan."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple, Optional

from bindlaunch.errors import InputError, excerpt
from bindlaunch.idlist import whole_number
from bindlaunch.notes import Message
from bindlaunch.topology.model import Device

LOOPBACK = "127.0.0.1"
LOCAL_NAMES = ("localhost", LOOPBACK, "::1")
DEFAULT_PORT = 29500
MAX_LOCAL_RANKS = 4096
MAX_NODES = 1_000_000
CHOSEN_MASTER = "BINDLAUNCH_MASTER"  # marks a MASTER_ADDR as ours, for a job that one of the ranks submits


class Ancestor(NamedTuple):
    pid: int
    name: str
    env: Mapping[str, str]
    cpus: frozenset[int]
    command: str = ""


class Process(NamedTuple):
    """All that detection may look at."""

    env: Mapping[str, str]
    cpus: frozenset[int] = frozenset()
    pid: int = 0
    ancestors: Callable[[], Iterable[Ancestor]] = tuple

    def lineage(self, markers: Iterable[str]) -> tuple[list[Ancestor], Optional[Ancestor]]:
        """Return the wrappers that have these variables as we do, and the launcher above them that set them."""
        ours = {name: self.env.get(name) for name in markers}
        wrappers: list[Ancestor] = []
        for ancestor in self.ancestors():
            if any(ancestor.env.get(name) != value for name, value in ours.items()):
                return wrappers, ancestor
            wrappers.append(ancestor)
        return wrappers, None

    def number(self, *names: str) -> Optional[int]:
        """Return the first of these variables that is set."""
        for name in names:
            if value := self.env.get(name, "").strip():
                number = whole_number(value)
                if number is None:
                    raise InputError(f"{name}={excerpt(value)} is not a whole number", remedy="correct or unset it")
                return number
        return None


class Task(NamedTuple):
    launcher: str
    markers: tuple[str, ...]  # the variables that tell this task from its siblings
    rank: int
    local_rank: int
    size: Optional[int] = None
    local_size: Optional[int] = None
    nnodes: Optional[int] = None
    node_rank: Optional[int] = None
    nodes_are_guessed: bool = False  # the last two hold only if all nodes have as many tasks as this one
    host_list: str = ""  # the nodes in order, in Slurm's notation
    rank_by_list: Optional[int] = None  # its rank if the nodes got their blocks of tasks in that order
    job_key: Optional[str] = None  # equal in all tasks of this step, and only in them
    step_cpus: Optional[frozenset[int]] = None  # of all its tasks on this node, if we may use them
    masks: tuple[frozenset[int], ...] = ()  # what each task of this node is pinned to, if that is known
    pinned: bool = False  # the launcher gave this task a mask of its own
    private_devices: bool = False  # the tasks may each see other devices
    owns_devices: bool = False  # and all that this one sees are meant for it alone
    devices_on_node: Optional[int] = None  # of all its tasks
    splits_devices: bool = False  # the launcher always deals its devices out among the tasks
    pid: Optional[int] = None  # of the process that the launcher started, where it says so
    has_mpi: bool = False  # the tasks can talk through MPI
    has_agent: bool = False  # the launcher holds the ranks' store and counts their restarts, as torchrun does
    is_interactive: bool = False  # it is a shell at a terminal, whose siblings will run nothing that is typed there
    is_bare: bool = False  # there is only a LOCAL_RANK, which any script may have set
    warnings: tuple[Message, ...] = ()

    @property
    def has_master(self) -> bool:
        """Say whether MASTER_ADDR is the launcher's own, and not left over from somewhere else."""
        return self.has_agent or self.is_bare

    @property
    def alone_on_its_node(self) -> bool:
        """Say whether every node has one task. A node with one, where others have four, does not count."""
        return self.local_size in (1, None) and (self.nnodes is None or self.size in (self.nnodes, None))


class Scheduler(NamedTuple):
    """A program that starts tasks. Its module has this one record, which `detect` lists."""

    read: Callable[[Process], Iterable[Task]]
    is_stale: Optional[Callable[[Task, Process], bool]] = None  # it passed on another launcher's variables from outside


class Master(NamedTuple):
    """Where the ranks meet, and what has to be done on this host before they can."""

    address: Optional[str] = LOOPBACK
    port: int = DEFAULT_PORT
    # The port may be any free one; is preferred to another; is wanted, with a warning; must be free; is not ours.
    claim: Literal["any", "preferred", "wanted", "required", "none"] = "none"
    mpi_size: Optional[int] = None  # this many tasks ask MPI for rank 0's host, and keep `address` if they cannot
    port_is_given: bool = False
    ip: Optional[str] = None  # of the address, where a framework takes no name


class TablePlace(NamedTuple):
    path: str
    physical_ids: tuple[int, ...]  # each local rank's device
    port_range: int


class TrialPlace(NamedTuple):
    id: str
    folder: str
    metrics_file: str


class Job(NamedTuple):
    ranks: tuple[int, ...]  # the global rank of each local rank
    world_size: int
    nnodes: int = 1
    node_rank: int = 0
    master: Master = Master()
    size_is_known: bool = True
    is_joined: bool = False  # its nodes will agree on the numbers above, which are a guess until then
    under_torchrun: bool = False  # whose store and counters then stand
    devices: tuple[Device, ...] = ()  # all that it may use on this node
    hosts: tuple[str, ...] = ()  # by node rank, if all are known and a framework needs them
    python_path: Optional[str] = None
    table: Optional[TablePlace] = None
    trial: Optional[TrialPlace] = None


def derived_port(job_key: str) -> int:
    """Return a port on which tasks agree without talking. It lies below the range that the kernel hands out."""
    number = 0
    for byte in job_key.encode("utf-8", "replace"):
        number = (number * 131 + byte) % 9973
    return 20000 + number
