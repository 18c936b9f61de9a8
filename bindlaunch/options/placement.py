"""The options that say which machine is meant, and how it is shared out among the ranks."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Annotated, Literal, NamedTuple, Optional, Union, get_args

from bindlaunch.context.model import MAX_LOCAL_RANKS
from bindlaunch.errors import InputError, excerpt
from bindlaunch.idlist import MAX_ID
from bindlaunch.options import values as v
from bindlaunch.options.declaration import Option
from bindlaunch.topology.vendors import VENDORS

RankCount = Literal["auto", "gpu", "cpu", "numa", "socket"]
CpuPolicy = Literal["auto", "exclusive", "exclusive,nosmt", "l3", "node", "socket", "off"]
MemoryPolicy = Literal["preferred", "node", "interleave", "off"]
AdapterPolicy = Literal["off", "single", "near"]
Threads = Literal["auto", "off"]
Binder = Literal["native", "numactl", "taskset"]
Cluster = Literal["selene", "circe"]
NumaBinding = Literal["node", "socket", "exclusive", "core-complex"]
VENDOR_CHOICES = (*(vendor.name for vendor in VENDORS), "none")
TOPOLOGY = Option("PATH", "a capture or hwloc XML in place of this machine")
LOCALITY = Option("FILE", "NCCL's XML or `nvidia-smi topo -m` text, for what sysfs hides")
BEST = "best:"


class BindMap(NamedTuple):
    """A bind.sh map file and, once it has been read, one of its arrays: numactl's notation for each local rank."""

    path: str
    array: str = ""
    entries: Mapping[int, str] = MappingProxyType({})


def _policy_or_map(policies: object) -> Callable[[str], object]:
    """As in bind.sh, an empty value is `off` and a name that ends in .sh is a map file."""
    policy = v.one_of(*get_args(policies))
    return lambda text: BindMap(text) if text.endswith(".sh") or "/" in text else policy(text or "off")


def _devices(text: str) -> object:
    if text == "best":
        raise InputError("'best' needs the number of devices", remedy="write it as best:4")
    return BEST + str(v.integer(1, MAX_ID)(text.removeprefix(BEST))) if text.startswith(BEST) else v.ordered_ids(text)


def _rank_count(text: str) -> object:
    """torchrun also takes the name of PyTorch's backend for the devices."""
    return "gpu" if text in ("xpu", "npu", "hpu") else v.integer_or(MAX_LOCAL_RANKS, *get_args(RankCount))(text)


def _memory_policy(text: str) -> object:
    if text[:1].isdigit() and not text.endswith(".sh") and "/" not in text:
        raise InputError(f"{excerpt(text)} is not a memory policy", remedy="ask Slurm for an amount with --memory")
    return _policy_or_map(MemoryPolicy)(text)


class StoredMachine(NamedTuple):
    topology: Annotated[Optional[str], TOPOLOGY] = None


class Machine(NamedTuple):
    topology: Annotated[Optional[str], TOPOLOGY] = None
    vendor: Annotated[
        Optional[str], Option("NAME", f"whose devices to use: {', '.join(VENDOR_CHOICES)}", v.one_of(*VENDOR_CHOICES))
    ] = None
    locality: Annotated[Optional[str], LOCALITY] = None


class Placement(NamedTuple):
    nproc_per_node: Annotated[
        Union[int, RankCount, None],
        Option("N", "ranks on this node: 1, N, {choices}", _rank_count),
    ] = None
    devices: Annotated[
        Union[tuple[int, ...], str, None], Option("LIST", "which of the visible devices: 2,3, or best:4", _devices)
    ] = None
    devices_per_rank: Annotated[
        Optional[int], Option("N", "1; without --nproc-per-node the one rank has all", v.integer(1, 1024))
    ] = None
    isolate_devices: Annotated[bool, Option(help="show each rank only its own devices")] = False
    cpu: Annotated[
        Union[CpuPolicy, BindMap],
        Option("POLICY", "auto, exclusive[,nosmt], l3, node, socket, off, MAP.sh", _policy_or_map(CpuPolicy)),
    ] = "auto"
    no_hyperthreads: Annotated[bool, Option(help="one hardware thread of each core")] = False
    scope: Annotated[
        Literal["auto", "node", "socket", "machine"], Option("SCOPE", "how far cores may lie: {choices}")
    ] = "auto"
    share: Annotated[
        Literal["auto", "device", "grant"], Option("SHARE", "what is divided: auto, device (its part), grant (all)")
    ] = "auto"
    cores_per_rank: Annotated[
        Optional[int], Option("N", "this many cores in place of the rank's share", v.integer(1, MAX_ID))
    ] = None
    cpu_list: Annotated[Optional[frozenset[int]], Option("LIST", "use only these CPUs, such as 0-31,64-95", v.ids)] = (
        None
    )
    priority_cpus: Annotated[
        Optional[frozenset[int]], Option("LIST", "high-turbo CPUs, to be shared out evenly", v.ids)
    ] = None
    shield_cores: Annotated[
        Optional[int], Option("N", "keep N cores of each rank free of its loaders (0)", v.integer(0, MAX_ID))
    ] = None
    mem: Annotated[  # None is `preferred`, but may fall back
        Union[MemoryPolicy, BindMap, None],
        Option("POLICY", "preferred, node (strict), interleave, off, MAP.sh", _memory_policy),
    ] = None
    ib: Annotated[
        AdapterPolicy,
        Option("POLICY", "choose adapters: {choices}", v.unless_empty(v.one_of(*get_args(AdapterPolicy)))),
    ] = "off"
    ib_devices: Annotated[
        Optional[tuple[str, ...]], Option("LIST", "the adapters to choose from, such as mlx5_0,mlx5_1:1", v.names)
    ] = None
    threads: Annotated[
        Union[int, Threads], Option("N", "OMP_NUM_THREADS: auto, N, off", v.integer_or(MAX_ID, *get_args(Threads)))
    ] = "auto"
    binder: Annotated[Binder, Option("NAME", "native (system calls), numactl, taskset")] = "native"
    # bind.sh and bind_launch
    cluster: Annotated[Optional[Cluster], Option("NAME", parse=v.unless_empty(v.one_of(*get_args(Cluster))))] = None
    no_membind: Annotated[bool, Option()] = False
    nsockets_per_node: Annotated[Optional[int], Option("N", parse=v.integer(1, MAX_ID))] = None
    ncores_per_socket: Annotated[Optional[int], Option("N", parse=v.integer(1, MAX_ID))] = None
    # torchrun
    numa_binding: Annotated[Optional[NumaBinding], Option()] = None
    virtual_local_rank: Annotated[bool, Option(help="show each rank only its own devices, with LOCAL_RANK=0")] = False

    @property
    def best_devices(self) -> Optional[int]:
        """Return N of --devices best:N."""
        return int(self.devices.removeprefix(BEST)) if isinstance(self.devices, str) else None

    @property
    def gives_own_cores(self) -> bool:
        return self.cpu in ("auto", "exclusive", "exclusive,nosmt")
