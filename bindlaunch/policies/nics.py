"""The `--ib` policies: which network adapter each rank uses."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple, Optional

from bindlaunch.errors import PlacementError
from bindlaunch.notes import Notes
from bindlaunch.options.placement import Cluster, Placement
from bindlaunch.policies.cpus import Seat
from bindlaunch.topology.model import NVSWITCH, Device, Location, Nic, Topology

Origin = tuple[Location, ...]  # what is measured from: a device, or the nodes of a rank without one
WITHOUT_VERBS = ("slingshot", "efa")  # reached through libfabric, so the variables of verbs do not name them
CLUSTERS: Mapping[Cluster, tuple[str, ...]] = {
    "selene": tuple(f"mlx5_{number}" for number in (0, 1, 2, 3, 6, 7, 8, 9)),
    "circe": tuple(f"mlx5_{number}" for number in (1, 2, 3, 4, 7, 8, 9, 10)),
}


class Closeness(NamedTuple):
    """Larger is nearer."""

    switch_depth: int
    same_node: bool
    same_socket: bool

    @property
    def name(self) -> str:
        return "switch" if self.switch_depth else "node" if self.same_node else "socket" if self.same_socket else "far"


def closeness(here: Location, there: Location, sockets: Mapping[Optional[int], set[int]]) -> Closeness:
    known = here.node is not None and there.node is not None
    same_socket = known and bool(sockets.get(here.node, set()) & sockets.get(there.node, set()))
    return Closeness(here.shared_switch_depth(there), known and here.node == there.node, same_socket)


def candidates(topology: Topology, placement: Placement, inherited: Mapping[str, str], notes: Notes) -> list[Nic]:
    nics = [nic for nic in topology.nics if nic.active]
    if hca := topology.nccl_setting("NCCL_IB_HCA", inherited):
        nics = [nic for nic in nics if nccl_allows(hca, nic)]
    if placement.ib_devices:
        if absent := [name for name in placement.ib_devices if not any(is_named(nic, [name]) for nic in nics)]:
            raise PlacementError(
                f"--ib-devices: {', '.join(absent)} is not an active port{' that NCCL_IB_HCA allows' if hca else ''}",
                remedy=f"choose from: {', '.join(nic.label for nic in nics) or 'none'}",
            )
        return [nic for nic in nics if is_named(nic, placement.ib_devices)]
    nics = [nic for nic in nics if nic.kind != NVSWITCH]
    if placement.cluster:
        preset = [nic for nic in nics if nic.name in CLUSTERS[placement.cluster]]
        if nics and not preset:
            notes.warn(
                f"no adapter of --cluster {placement.cluster} is active here", remedy="choosing among the others"
            )
        nics = preset or nics
    nics = [nic for nic in nics if nic.kind in ("infiniband", "omnipath")] or nics
    fastest = max((nic.gbps or 0 for nic in nics), default=0)
    return [nic for nic in nics if nic.gbps is None or 2 * nic.gbps >= fastest]


def is_named(nic: Nic, names: Sequence[str]) -> bool:
    """A name stands for one port, or for all of an adapter's."""
    return nic.label in names or nic.name in names


def nccl_allows(value: str, nic: Nic) -> bool:
    """Apply NCCL_IB_HCA: `^` excludes, `=` matches whole names, and otherwise a name is a prefix."""
    if nic.kind in WITHOUT_VERBS:
        return True
    listed = value.removeprefix("^")
    for entry in listed.removeprefix("=").split(","):
        name, port = [*entry.strip().split(":"), ""][:2]
        if (
            name
            and (nic.name == name if listed.startswith("=") else nic.name.startswith(name))
            and port in ("", str(nic.port))
        ):
            return not value.startswith("^")
    return value.startswith("^")


def place_nics(
    topology: Topology,
    placement: Placement,
    devices: Sequence[Sequence[Device]],
    seats: Sequence[Seat],
    inherited: Mapping[str, str],
    notes: Notes,
) -> list[tuple[tuple[Nic, ...], str]]:
    """Return each rank's adapters, and why."""
    usable = candidates(topology, placement, inherited, notes) if placement.ib != "off" or placement.ib_devices else []
    if placement.ib != "off" and not usable:
        notes.warn(f"--ib {placement.ib}: there is no active adapter to choose from", remedy="going on without")
    if placement.ib == "off" or not usable:
        return [((), "")] * len(seats)
    sockets = topology.sockets_by_node()

    @cache
    def nearest(origin: Origin) -> tuple[Closeness, list[Nic]]:
        scores = [max(closeness(place, nic.location, sockets) for place in origin) for nic in usable]
        best = max(scores)
        return best, [nic for nic, score in zip(usable, scores) if score == best]

    origins = [_origins(held, seat) for held, seat in zip(devices, seats)]
    firsts = [each[0] for each in origins]
    if placement.ib == "near":
        chosen = [tuple(dict.fromkeys(nic for origin in each for nic in nearest(origin)[1])) for each in origins]
    else:
        options = [nearest(origin)[1] for origin in firsts]
        chosen = [(nic,) for nic in _spread([origin[0] for origin in firsts], options, topology.cards)]
    reasons = (nearest(origin)[0].name for origin in firsts)
    return [
        (nics, "nearest adapter" if why == "far" else f"adapter on its {why}") for nics, why in zip(chosen, reasons)
    ]


def _origins(held: Sequence[Device], seat: Seat) -> list[Origin]:
    """Return each device's place or, with none, the nodes of the rank's cores, less those where it has only a few."""
    if held:
        return [(device.location,) for device in held]
    counts = Counter(core.node for core in seat.cores).most_common()
    return [tuple(Location(node=node) for node, count in counts if 2 * count > counts[0][1])]


def _spread(origins: list[Location], options: list[list[Nic]], cards: Sequence[Location]) -> list[Nic]:
    """Choose the least used of each rank's options. Ranks with the fewest choose first."""
    load: Counter[object] = Counter()
    places = {card.pci: place for place, card in enumerate(cards)}
    chosen: dict[int, Nic] = {}
    for rank in sorted(range(len(origins)), key=lambda rank: len(options[rank])):
        origin, nics = origins[rank], options[rank]
        # Starting at the card's own place keeps jobs on neighbouring cards off each other's adapter.
        start = places.get(origin.pci, 0) % len(nics)
        chosen[rank] = min(
            nics[start:] + nics[:start],
            key=lambda nic: (*(load[part] for part in _parts_of(nic)), -origin.shared_bridges(nic.location)),
        )
        load.update(_parts_of(chosen[rank]))
    return [chosen[rank] for rank in range(len(origins))]


def _parts_of(nic: Nic) -> tuple[object, object, object]:
    """Return what a rank on this port shares with others: the cable, the port itself, and the card's PCIe link."""
    cable = nic.physical_function or nic.location.pci or nic.name, nic.port
    return cable, nic.label, nic.location.bridges if len(nic.location.bridges) > 1 else nic
