"""Judge what was observed. Every finding comes with a remedy."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from bindlaunch.errors import InputError, abridged, counted
from bindlaunch.idlist import format_ids, parse_ids, whole_number
from bindlaunch.inspect.check.observation import Observation
from bindlaunch.policies.nics import Closeness, closeness
from bindlaunch.policies.plan import PLANNED_CPUS, PLANNED_DEVICES
from bindlaunch.policies.threads import npu_binding_mode, rebinding_warnings
from bindlaunch.topology.model import Location, Nic, Topology

SMALLEST_JUDGED_BYTES = 16 << 20
LONG_WAIT, IN_DEMAND = 0.1, 0.25  # shares of the interval: waiting, and waiting or running
TAKERS = {
    "loaders": (
        "its own loaders and other child processes",
        "keep them off a core with --shield-cores 1, or use fewer; `bindlaunch tune` tells whether that pays",
    ),
    "threads": ("its own other threads", "lower --threads, or give the rank more cores"),
    "others": ("other processes", "move those, or keep off their CPUs with --cpu-list; under Slurm, try --exclusive"),
    "interrupts": (
        "interrupts",
        "leave their CPUs (see /proc/interrupts) out with --cpu-list, or have root move them to other CPUs",
    ),
}


class Finding(NamedTuple):
    kind: str
    pids: tuple[int, ...]
    text: str
    remedy: str


class Audited(NamedTuple):
    seen: Observation
    planned: frozenset[int] | None
    cpus: frozenset[int]  # that any of its threads may run on
    device: Location | None
    device_distance: str | None  # from its CPUs: node, socket, far, or mixed for a rank that may run far off
    nic: Nic | None
    nic_distance: str | None  # from its device, or else its CPUs

    @property
    def name(self) -> str:
        rank = self.seen.rank
        return f"pid {rank.pid}" if rank.rank is None else f"rank {rank.rank} (pid {rank.pid})"


class Audit(NamedTuple):
    ranks: Sequence[Audited]
    findings: Sequence[Finding]


def audit(observations: Sequence[Observation], as_seen_by: Callable[[Mapping[str, str]], Topology]) -> Audit:
    ranks, findings = [], []
    for seen in observations:
        topology = as_seen_by(seen.rank.env)
        ranks.append(rank := _placed(seen, topology))
        for kind, text, remedy in (*_of_threads(rank, topology), *_of_waiting(rank), *_of_places(rank, topology)):
            findings.append(Finding(kind, (seen.rank.pid,), f"{rank.name}: {text}", remedy))
    if throttled := [rank for rank in ranks if rank.seen.throttled_periods > 0]:
        text = f"{_names(throttled)}: the CPU quota ran out and the kernel paused the cgroup while we watched"
        remedy = "raise the CPU limit, or use fewer threads and loaders"
        findings.append(Finding("throttled", _pids(throttled), text, remedy))
    return Audit(ranks, [*findings, *(_sharing(ranks, as_seen_by({})) if ranks else ())])


def _placed(seen: Observation, topology: Topology) -> Audited:
    env, planned = seen.rank.env, None
    with contextlib.suppress(InputError):
        planned = parse_ids(env.get(PLANNED_CPUS, "")) or None
    cpus = frozenset[int]().union(*(thread.cpus for thread in seen.threads))
    nodes = {core.node for core in topology.cores if not cpus.isdisjoint(core.cpus)}
    device, sockets = _device(seen, topology), topology.sockets_by_node()
    distance = None
    if device and device.node in sockets and device.node is not None:
        near = [closeness(device, Location(node=node), sockets) for node in nodes] or [Closeness(0, False, False)]
        distance = "mixed" if max(near).same_socket and not min(near).same_socket else max(near).name
    names = env.get("UCX_NET_DEVICES", env.get("FI_CXI_DEVICE_NAME", "")).split(",")
    nic = next((nic for name in names for nic in topology.nics if name in (nic.label, nic.name)), None)
    origins = [device] if device else [Location(node=node) for node in nodes]
    nic_distance = None
    if nic and origins and None not in (nic.location.node, origins[0].node):
        nic_distance = max(closeness(origin, nic.location, sockets) for origin in origins).name
    return Audited(seen, planned, cpus, device, distance, nic, nic_distance)


def _device(seen: Observation, topology: Topology) -> Location | None:
    """Return the device that the plan gave it, or else the one that it would choose by convention."""
    env = seen.rank.env
    if PLANNED_DEVICES in env:
        address = env[PLANNED_DEVICES].partition(",")[0]
        return next((card for card in topology.cards if card.pci == address), Location(address))
    index = whole_number(env.get("DEVICE_ID"))
    index = seen.rank.local_rank if index is None else index
    if index is None or not topology.devices:
        return None
    chosen = next((device for device in topology.devices if device.index == index), None)
    return (chosen or topology.devices[index % len(topology.devices)]).location


def _of_threads(rank: Audited, topology: Topology) -> Iterator[tuple[str, str, str]]:
    threads, env = rank.seen.threads, rank.seen.rank.env
    main, pins = threads[0].cpus, bool(rebinding_warnings(env))
    on_one_core = any(main <= set(core.cpus) for core in topology.cores)
    room = rank.planned or (rank.cpus | rank.seen.parent_cpus if pins else rank.cpus)
    # torch_npu pins it on request, and widens the mask for loaders.
    main_is_pinned = on_one_core and main < room and bool(pins or rank.planned) and npu_binding_mode(env) != 2
    if main_is_pinned:
        yield (
            "main-thread-pinned",
            f"its main thread is pinned to CPU {format_ids(main)} of {format_ids(room)}, "
            "and what it starts inherits that",
            "unset OMP_PROC_BIND, OMP_PLACES, GOMP_CPU_AFFINITY and KMP_AFFINITY, or find the call that pins it",
        )
    bounds = rank.planned or (room if main_is_pinned else main)
    if strays := [thread for thread in threads if not thread.cpus <= bounds]:
        yield (
            "left-the-plan",
            f"{counted(len(strays), 'thread')} may run outside CPUs {format_ids(bounds)}, "
            f"such as {strays[0].name} (id {strays[0].tid}) on {format_ids(strays[0].cpus)}",
            "bind before any thread starts, and turn off libraries' own binding, such as NCCL_IGNORE_CPU_AFFINITY",
        )
    busy = [thread for thread in threads if thread.busy]
    cpus = frozenset[int]().union(*(thread.cpus for thread in busy))
    if len(busy) > len(cpus):
        yield (
            "too-many-threads",
            f"{len(busy)} threads are busy on {counted(len(cpus), 'CPU')}",
            "lower --threads or the number of data loaders, or give the rank more cores",
        )


def _of_waiting(rank: Audited) -> Iterator[tuple[str, str, str]]:
    """A thread that only polls now and then may wait too, and loses nothing by it."""
    waiting = rank.seen.waiting
    if not waiting or waiting.waited < LONG_WAIT or waiting.waited + waiting.ran < IN_DEMAND:
        return
    if waiting.taker == "quota":  # that is the finding `throttled`
        return
    who, remedy = TAKERS[waiting.taker]
    if waiting.taker == "others" and (other := waiting.busiest_other):
        who += f", such as {other.name} (pid {other.pid})"
    text = f"its main thread waited for a CPU {waiting.waited:.0%} of the time, mostly because of {who}"
    yield "cpu-wait", text, remedy


def _of_places(rank: Audited, topology: Topology) -> Iterator[tuple[str, str, str]]:
    device = rank.device
    if rank.seen.bytes_by_node is None and not rank.seen.rank.env:
        yield "unreadable", "its variables and memory are closed to us, so little was checked", "run check as its owner"
    # A plan spans sockets only where the grant or the rank's several devices make it.
    if device and (rank.device_distance in ("socket", "far") or (rank.device_distance == "mixed" and not rank.planned)):
        problem = "may run on another socket than" if rank.device_distance == "mixed" else "has no CPU near"
        yield (
            "far-from-device",
            f"it {problem} its device {device.pci}, which is on node {device.node}",
            "start it with bindlaunch or `bindlaunch exec`, in a job that has cores on that node",
        )
    sockets = topology.sockets_by_node()
    if device and rank.nic and rank.nic_distance == "far":
        for nic in topology.nics:
            if nic.active and nic.kind == rank.nic.kind and closeness(device, nic.location, sockets).same_socket:
                text = f"its adapter {rank.nic.label} is on another socket than its device, and {nic.label} is not"
                yield "far-from-adapter", text, "unset UCX_NET_DEVICES, and use --ib single"
                break
    with_memory = {node.id for node in topology.nodes if node.memory_bytes != 0}
    local = {core.node for core in topology.cores if not rank.cpus.isdisjoint(core.cpus)} & with_memory
    pages = rank.seen.bytes_by_node or {}
    total, remote = sum(pages.values()), sum(size for node, size in pages.items() if node not in local)
    excused = min(remote, rank.seen.inherited_bytes)
    total, remote = total - excused, remote - excused
    if local and total >= SMALLEST_JUDGED_BYTES and remote > total / 2:
        yield (
            "remote-memory",
            f"{remote / total:.0%} of its memory is not on the nodes of its CPUs",
            "bind it before it allocates, as --mem preferred does; if its nodes are full, look at the page cache",
        )


def _sharing(ranks: Sequence[Audited], topology: Topology) -> Iterator[Finding]:
    users: dict[int, list[int]] = {}
    for place, rank in enumerate(ranks):
        for cpu in rank.cpus:
            users.setdefault(cpu, []).append(place)
    shared: dict[frozenset[int], list[int]] = {}
    for core in topology.cores:
        if len(places := frozenset(place for cpu in core.cpus for place in users.get(cpu, ()))) > 1:
            shared.setdefault(places, []).extend(core.cpus)
    for places, cpus in shared.items():
        sharers = [ranks[place] for place in sorted(places)]
        text = f"{_names(sharers)} share the cores of CPUs {format_ids(cpus)}"
        yield Finding("shared-cores", _pids(sharers), text, "use --cpu exclusive, with at least a core for each rank")


def _names(ranks: Sequence[Audited]) -> str:
    return abridged([rank.name for rank in ranks])


def _pids(ranks: Sequence[Audited]) -> tuple[int, ...]:
    return tuple(rank.seen.rank.pid for rank in ranks)
