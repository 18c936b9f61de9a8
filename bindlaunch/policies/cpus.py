"""The `--cpu` policies."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Optional

from bindlaunch.errors import PlacementError, counted
from bindlaunch.idlist import format_ids
from bindlaunch.notes import Notes
from bindlaunch.options.placement import BindMap, Placement
from bindlaunch.policies.dealing import Homes, crowd, grouped, narrowed
from bindlaunch.policies.mapfile import mapped_cores
from bindlaunch.policies.shares import Shares
from bindlaunch.topology.model import Core, Device, Grant, Topology


class Seat(NamedTuple):
    cores: Sequence[Core]  # each with only the CPUs that the rank gets
    memory_nodes: frozenset[int]  # where its memory should lie
    reason: str
    shielded: tuple[int, ...] = ()


def granted_cores(topology: Topology, placement: Placement) -> list[Core]:
    allowed = topology.grant.cpus - _shunned(topology.grant, placement)
    if placement.cpu_list is not None:
        allowed &= placement.cpu_list
    cores = narrowed(topology.cores, allowed)
    if not cores and placement.cpu_list is not None and topology.grant.cpus:
        raise PlacementError(
            f"--cpu-list {format_ids(placement.cpu_list)} leaves no CPU: this job may use "
            f"{format_ids(topology.grant.cpus)}",
            remedy="name some of those",
        )
    if not cores:
        raise PlacementError("this job may use no CPU that is online", remedy="check its affinity mask and its cpuset")
    return cores


def _shunned(grant: Grant, placement: Placement) -> frozenset[int]:
    """Return the isolated CPUs, on one of which a rank's threads would pile up, unless they are asked for."""
    is_asked_for = placement.cpu_list or placement.cpu == "off" or isinstance(placement.cpu, BindMap)
    return frozenset() if is_asked_for or grant.cpus <= grant.isolated else grant.cpus & grant.isolated


def place_cpus(
    topology: Topology, placement: Placement, devices: Sequence[Sequence[Device]], notes: Notes
) -> list[Seat]:
    if placement.priority_cpus:
        topology = _with_priority(topology, placement.priority_cpus)
    shares = Shares(topology, placement, granted_cores(topology, placement), devices)
    if any(held and not homes for held, homes in zip(devices, shares.homes)) and len(shares.distances.sockets) > 1:
        notes.warn(
            "the machine does not say which NUMA node some devices are on, so their ranks split it evenly, a guess",
            remedy="see --locality",
        )
    if shunned := _shunned(topology.grant, placement):
        notes.warn(f"CPUs {format_ids(shunned)} are isolated (isolcpus) and stay idle", remedy="see --cpu-list")
    seats = _seats(placement, shares, notes)
    if placement.priority_cpus:
        counts = [sum(core.fast for core in seat.cores) for seat in seats]
        seats = [seat._replace(reason=f"{seat.reason}, {count} with priority") for seat, count in zip(seats, counts)]
        if not all(counts):
            notes.warn("--priority-cpus has too few cores near some ranks, which get none")
    if placement.no_hyperthreads or placement.cpu == "exclusive,nosmt":
        seats = [seat._replace(cores=[core._replace(cpus=core.cpus[:1]) for core in seat.cores]) for seat in seats]
    return _with_shields(seats, shares, placement.shield_cores) if placement.shield_cores else seats


def _with_shields(seats: list[Seat], shares: Shares, count: int) -> list[Seat]:
    holders = Counter(core for seat in seats for core in seat.cores)
    if (fewest := min(sum(holders[core] == 1 for core in seat.cores) for seat in seats)) <= count:
        raise PlacementError(
            f"--shield-cores {count} leaves no core for the loaders of a rank that has {counted(fewest, 'core')} "
            "to itself",
            remedy=f"ask for {fewest - 1} or fewer" if fewest > 1 else "leave it out, or start fewer ranks",
        )
    best = [shares.best_first(list(seat.cores), homes)[:count] for seat, homes in zip(seats, shares.homes)]
    return [
        seat._replace(shielded=tuple(sorted(cpu for core in cores for cpu in core.cpus)))
        for seat, cores in zip(seats, best)
    ]


def _with_priority(topology: Topology, cpus: frozenset[int]) -> Topology:
    if unknown := cpus.difference(*(core.cpus for core in topology.cores)):
        raise PlacementError(f"--priority-cpus: there is no CPU {format_ids(unknown)}", remedy="see `bindlaunch topo`")
    return topology._replace(cores=tuple(core._replace(fast=not cpus.isdisjoint(core.cpus)) for core in topology.cores))


def _seats(placement: Placement, shares: Shares, notes: Notes) -> list[Seat]:
    policy, granted, ranks = placement.cpu, shares.granted, len(shares.homes)
    if isinstance(policy, BindMap):
        return [_seat(mapped_cores(policy, rank, granted), f"from {policy.path}") for rank in range(ranks)]
    attempt = Notes()
    own = shares.exclusive(attempt)
    if placement.gives_own_cores and all(own):
        notes.add(*attempt)
        return _own_seats(own, shares.homes, notes)
    if placement.gives_own_cores and (policy != "auto" or placement.cores_per_rank):
        raise _shortage(placement, granted, own)
    if policy == "auto":
        limit = f", too few of them within {_limit(placement)}" if ranks <= len(granted) else ""
        notes.warn(f"{ranks} ranks must share cores: this job may use {_describe(granted)}{limit}")
    # Without a device, a rank is at home where its share would lie.
    anchors = [cores or [granted[rank * len(granted) // ranks]] for rank, cores in enumerate(own)]
    if policy == "off":
        return [Seat(granted, frozenset(homes), "not bound") for homes in _homes_or_anchors(shares, anchors)]
    if policy == "l3":
        seats = [_cache_seat(granted, cores, homes) for cores, homes in zip(anchors, shares.homes)]
    else:
        seats = _shared_seats(placement, shares, anchors, notes)
    return [_within_scope(placement, shares, rank, seat) for rank, seat in enumerate(seats)]


def _within_scope(placement: Placement, shares: Shares, local_rank: int, seat: Seat) -> Seat:
    homes = shares.homes[local_rank]
    cores = shares.in_scope(seat.cores, homes) if homes else seat.cores
    if not cores:
        raise _none_near(f"--scope {placement.scope}", placement.scope, local_rank, shares.granted)
    return seat if len(cores) == len(seat.cores) else _seat(cores, f"{seat.reason}, within --scope {placement.scope}")


def _own_seats(own: list[list[Core]], homes_of: list[Homes], notes: Notes) -> list[Seat]:
    if any(homes and not any(core.node in homes for core in cores) for cores, homes in zip(own, homes_of)):
        notes.warn("this job has too few cores on some devices' NUMA nodes, so their ranks get the nearest others")
    return [_seat(cores, _own_reason(cores, homes)) for cores, homes in zip(own, homes_of)]


def _shared_seats(placement: Placement, shares: Shares, anchors: list[list[Core]], notes: Notes) -> list[Seat]:
    """Give each rank all that the job has of its NUMA node or its socket."""
    granted, homes_of = shares.granted, _homes_or_anchors(shares, anchors)
    if placement.cpu == "socket":
        domain, areas = "socket", [_on_sockets(shares, homes, cores) for homes, cores in zip(shares.homes, anchors)]
    else:
        domain, by_node = "node", grouped(granted, lambda core: core.node)
        nodes_of: list[Iterable[Optional[int]]] = [dict.fromkeys(homes or [None]) for homes in homes_of]
        may_roam = placement.cpu == "auto" and placement.scope in ("auto", "machine") and shares.divides_grant
        if may_roam and any(shares.homes):
            nodes_of = [[node] for node in crowd(granted, shares.homes, shares.distances)]
        areas = [[core for node in nodes for core in by_node.get(node, ())] for nodes in nodes_of]
    if [] in areas and (placement.cpu == domain or placement.share == "device"):
        option = f"--cpu {domain}" if placement.cpu == domain else "--share device"
        raise _none_near(option, domain, areas.index([]), granted)
    return [_area_seat(domain, area, homes, shares, notes) for area, homes in zip(areas, homes_of)]


def _homes_or_anchors(shares: Shares, anchors: list[list[Core]]) -> list[Homes]:
    return [homes or _mostly_on(cores) for cores, homes in zip(anchors, shares.homes)]


def _on_sockets(shares: Shares, homes: Homes, anchor: list[Core]) -> list[Core]:
    sockets = {socket for node in homes for socket in shares.distances.sockets[node]}
    sockets = sockets or {Counter(core.socket for core in anchor).most_common(1)[0][0]}
    return [core for core in shares.granted if core.socket in sockets]


def _seat(cores: Sequence[Core], reason: str) -> Seat:
    return Seat(cores, frozenset(core.node for core in cores if core.node is not None), reason)


def _mostly_on(cores: Sequence[Core]) -> Homes:
    node = Counter(core.node for core in cores).most_common(1)[0][0]
    return () if node is None else (node,)


def _area_seat(domain: str, area: list[Core], homes: Homes, shares: Shares, notes: Notes) -> Seat:
    if not area:
        notes.warn(f"this job has no core on some devices' {domain}s, so their ranks get the nearest others")
        nearest = min(shares.granted, key=lambda core: shares.distances.key(homes, core.node))
        area = [core for core in shares.granted if getattr(core, domain) == getattr(nearest, domain)]
    places = {place for core in area if (place := getattr(core, domain)) is not None}
    return _seat(area, f"all of {domain} {format_ids(places)}" if places else "the cores that are on no node")


def _cache_seat(granted: list[Core], share: list[Core], homes: Homes) -> Seat:
    local = [core for core in share if core.node in homes] or share
    cache = Counter(core.l3 for core in local).most_common(1)[0][0]
    if cache is None:
        raise PlacementError("--cpu l3: this machine reports no L3 cache", remedy="use --cpu exclusive or --cpu node")
    return _seat([core for core in granted if core.l3 == cache], "one L3 cache")


def _own_reason(cores: Sequence[Core], homes: Homes) -> str:
    near = [core for core in cores if core.node in homes]
    far = [core for core in cores if core.node not in homes]
    parts = []
    for group, place in ((near, "its device's node"), (far, "node")):
        nodes = format_ids(core.node for core in group if core.node is not None)
        if group:
            parts.append(counted(len(group), "core") + (f" on {place} {nodes}" if nodes else ""))
    return ", ".join(parts)


def _describe(cores: list[Core]) -> str:
    return f"{counted(len(cores), 'core')} (CPUs {format_ids(cpu for core in cores for cpu in core.cpus)})"


def _limit(placement: Placement) -> str:
    return f"--scope {placement.scope}" if placement.scope in ("node", "socket") else f"--share {placement.share}"


def _none_near(option: str, domain: str, local_rank: int, granted: list[Core]) -> PlacementError:
    return PlacementError(
        f"{option}: this job has no core on the {domain} of local rank {local_rank}'s device, "
        f"only {_describe(granted)}",
        remedy="leave the option out to get the nearest",
    )


def _shortage(placement: Placement, granted: list[Core], shares: list[list[Core]]) -> PlacementError:
    ranks, each = len(shares), placement.cores_per_rank or 1
    wish = f"cannot give {counted(ranks, 'rank')} {counted(each, 'core')} each"
    if ranks * each <= len(granted):
        return PlacementError(
            f"{wish} within {_limit(placement)}: local rank {shares.index([])} finds too few there among the "
            f"{_describe(granted)} that this job may use",
            remedy="use --scope machine --share grant",
        )
    if placement.cores_per_rank and len(granted) >= ranks:
        way_out = f"ask for --cores-per-rank {len(granted) // ranks} or fewer"
    else:
        way_out = f"start {counted(len(granted), 'rank')} or fewer, or let them share cores with --cpu node"
    return PlacementError(f"{wish}: this job may use {_describe(granted)}", remedy=way_out)
