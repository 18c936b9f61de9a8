"""The machine as the planner sees it. A CPU is a hardware thread, numbered by the kernel; a core owns CPUs."""

from collections.abc import Mapping
from typing import NamedTuple, Optional

from bindlaunch.notes import Message

LOCAL_DISTANCE = 10
REMOTE_DISTANCE = 20
NVSWITCH = "nvswitch"  # the kind of a port that manages an HGX board's switches, and leads to no other node
SYSFS = "sysfs"
Links = Mapping[tuple[str, str], str]  # from one PCI address to another, as vendors name them: NV4, XGMI2, HCCS


class Core(NamedTuple):
    cpus: tuple[int, ...]
    socket: int
    node: Optional[int]
    l3: Optional[int] = None  # the first CPU of its L3 cache
    fast: bool = True


class Node(NamedTuple):
    id: int
    memory_bytes: Optional[int]  # None: it has memory, of unknown size
    distances: Mapping[int, int]
    device_memory: bool = False  # the memory belongs to a GPU

    def distance(self, other: int) -> int:
        return self.distances.get(other, LOCAL_DISTANCE if other == self.id else REMOTE_DISTANCE)


class Location(NamedTuple):
    """Where something is plugged in. What is unknown is None, never node 0."""

    pci: Optional[str] = None
    node: Optional[int] = None
    bridges: tuple[str, ...] = ()  # host bridge, root port, then the ports of PCIe switches

    def shared_bridges(self, other: "Location") -> int:
        shared = 0
        for ours, theirs in zip(self.bridges, other.bridges):
            if ours != theirs:
                break
            shared += 1
        return shared

    def shared_switch_depth(self, other: "Location") -> int:
        """Return 0 unless both hang below one PCIe switch; the deeper it lies, the higher the number."""
        return max(0, self.shared_bridges(other) - 2)


class Device(NamedTuple):
    index: int  # type: ignore[assignment]  # what the runtime's set_device takes
    vendor: str
    location: Location
    selector: str  # the entry of a visibility variable that picks it
    model: Optional[str] = None
    physical_id: Optional[int] = None  # its place on the board: an NPU's device file, a Gaudi's module
    part: int = 0  # its place among the partitions or chips of one card
    parts: int = 1


class Nic(NamedTuple):
    """One port of a network adapter."""

    name: str
    port: int
    kind: str  # infiniband, omnipath, roce, efa, slingshot, nvswitch or unknown
    active: bool  # up, and open to this job
    gbps: Optional[float]
    location: Location
    physical_function: Optional[str] = None  # the PCI address behind a virtual function
    opens: bool = True  # a container lists all the host's adapters, but may have been given only some

    @property
    def obstacle(self) -> str:
        """Say why a port is not active."""
        return "down" if self.opens else "no access"

    @property
    def label(self) -> str:
        return f"{self.name}:{self.port}"


class Grant(NamedTuple):
    """What this process may use."""

    cpus: frozenset[int]
    memory_nodes: frozenset[int]
    cpuset: frozenset[int]  # what the cgroup would let the affinity mask grow to
    cpu_quota: Optional[float] = None  # in CPUs
    isolated: frozenset[int] = frozenset()  # by isolcpus: the kernel does not balance threads over these


class Runtime(NamedTuple):
    """How the devices' software is told which ones to use."""

    visibility_variables: tuple[str, ...] = ()
    defaults: tuple[tuple[str, str], ...] = ()  # variables that make its numbering ours
    ascending_only: bool = False
    synonyms: tuple[tuple[str, str], ...] = ()  # its own names for a rank's variables, each with ours
    when_bound: tuple[tuple[str, str], ...] = ()  # variables that keep its own threads on the rank's CPUs


class Accelerators(NamedTuple):
    """What one vendor has on a machine."""

    devices: tuple[Device, ...] = ()
    cards: tuple[Location, ...] = ()
    runtime: Runtime = Runtime()
    notes: tuple[Message, ...] = ()
    integrated: bool = False  # all it has is a processor's built-in GPU
    memory_as_nodes: bool = False  # NUMA nodes without CPUs may be its devices' memory
    vendor: str = ""


class Topology(NamedTuple):
    cores: tuple[Core, ...]  # every online core, neighbours next to each other
    nodes: tuple[Node, ...]
    grant: Grant
    devices: tuple[Device, ...] = ()  # the usable ones, in the runtime's order
    cards: tuple[Location, ...] = ()  # all of that vendor's accelerators, other jobs' too, by PCI address
    nics: tuple[Nic, ...] = ()
    runtime: Runtime = Runtime()
    messages: tuple[Message, ...] = ()
    by_vendor: tuple[Accelerators, ...] = ()  # all that were found; the devices above are the first one's
    nccl_settings: tuple[tuple[str, str], ...] = ()  # from its configuration files, which the environment outranks
    locality: str = SYSFS  # or what has filled its gaps
    links: Optional[Links] = None  # None until they are asked for, which can take a vendor's tool
    link_problem: str = ""  # why they are unknown

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(map(str, self.messages))

    def link(self, one: Device, other: Device) -> Optional[str]:
        return (self.links or {}).get((one.location.pci or "", other.location.pci or ""))

    def nccl_setting(self, name: str, env: Mapping[str, str]) -> str:
        return env.get(name, dict(self.nccl_settings).get(name, ""))

    def sockets_by_node(self) -> dict[Optional[int], set[int]]:
        """Map each node that has cores to their sockets: one, unless the firmware hides NUMA."""
        sockets: dict[Optional[int], set[int]] = {}
        for core in self.cores:
            sockets.setdefault(core.node, set()).add(core.socket)
        return sockets
