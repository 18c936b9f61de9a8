"""The `--ib` policies: which network adapter each rank uses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from bindlaunch.errors import PlacementError
from bindlaunch.policies.cpus import Seat
from bindlaunch.policies.plan import Notes
from bindlaunch.policies.request import Placement
from bindlaunch.records import NamedTuple
from bindlaunch.topology.model import Device, Location, Nic, Topology

WITHOUT_VERBS = ("slingshot", "efa")  # reached through libfabric, so the variables of verbs do not name them
CLUSTERS = {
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


def closeness(here: Location, there: Location, sockets: Mapping[int | None, set[int]]) -> Closeness:
    known = here.node is not None and there.node is not None
    same_socket = known and bool(sockets.get(here.node, set()) & sockets.get(there.node, set()))
    return Closeness(here.shared_switch_depth(there), known and here.node == there.node, same_socket)


def candidates(topology: Topology, placement: Placement, inherited: Mapping[str, str], notes: Notes) -> list[Nic]:
    nics = [nic for nic in topology.nics if nic.active]
    if hca := inherited.get("NCCL_IB_HCA"):
        nics = [nic for nic in nics if nic.kind in WITHOUT_VERBS or _nccl_uses(hca, nic)]
    if placement.ib_devices:
        if absent := [name for name in placement.ib_devices if not any(name in (nic.name, nic.label) for nic in nics)]:
            raise PlacementError(
                f"--ib-devices: {', '.join(absent)} is not an active port{' that NCCL_IB_HCA allows' if hca else ''}; "
                f"choose from: {', '.join(nic.label for nic in nics) or 'none'}"
            )
        return [nic for nic in nics if nic.name in placement.ib_devices or nic.label in placement.ib_devices]
    if placement.cluster:
        preset = [nic for nic in nics if nic.name in CLUSTERS[placement.cluster]]
        if nics and not preset:
            notes.warn(f"no adapter of --cluster {placement.cluster} is active here; choosing among the others")
        nics = preset or nics
    nics = [nic for nic in nics if nic.kind in ("infiniband", "omnipath")] or nics
    fastest = max((nic.gbps or 0 for nic in nics), default=0)
    return [nic for nic in nics if nic.gbps is None or 2 * nic.gbps >= fastest]


def _nccl_uses(value: str, nic: Nic) -> bool:
    """Apply NCCL_IB_HCA: `^` excludes, `=` matches whole names, and otherwise a name is a prefix."""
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
        notes.warn(f"--ib {placement.ib}: there is no active adapter to choose from; going on without")
    if placement.ib == "off" or not usable:
        return [((), "")] * len(seats)
    sockets = topology.sockets_by_node()
    nearest: dict[Location, tuple[Closeness, list[Nic]]] = {}
    origins = [[device.location for device in held] or [_centre(seat)] for held, seat in zip(devices, seats)]
    for origin in {origin for places in origins for origin in places}:
        scores = [closeness(origin, nic.location, sockets) for nic in usable]
        best = max(scores)
        nearest[origin] = best, [nic for nic, score in zip(usable, scores) if score == best]
    if placement.ib == "near":
        chosen = [tuple(dict.fromkeys(nic for origin in places for nic in nearest[origin][1])) for places in origins]
    else:
        firsts = [places[0] for places in origins]
        chosen = [(nic,) for nic in _spread(firsts, [nearest[origin][1] for origin in firsts], topology.cards)]
    reasons = (nearest[places[0]][0].name for places in origins)
    return [
        (nics, "nearest adapter" if why == "far" else f"adapter on its {why}") for nics, why in zip(chosen, reasons)
    ]


def _centre(seat: Seat) -> Location:
    return Location(node=Counter(core.node for core in seat.cores).most_common(1)[0][0])


def _spread(origins: list[Location], options: list[list[Nic]], cards: Sequence[Location]) -> list[Nic]:
    """Choose the least used of each rank's options. Ranks with the fewest choose first."""
    load: Counter[str] = Counter()
    card_load: Counter[tuple[str, ...]] = Counter()  # the ports and virtual functions of a card share its link
    places = {card.pci: place for place, card in enumerate(cards)}
    chosen: dict[int, Nic] = {}
    for rank in sorted(range(len(origins)), key=lambda rank: len(options[rank])):
        origin, nics = origins[rank], options[rank]
        # Starting at the card's own place keeps jobs on neighbouring cards off each other's adapter.
        start = places.get(origin.pci, 0) % len(nics)
        chosen[rank] = min(
            nics[start:] + nics[:start],
            key=lambda nic: (load[nic.label], card_load[nic.location.bridges], -origin.shared_bridges(nic.location)),
        )
        load[chosen[rank].label] += 1
        card_load[chosen[rank].location.bridges] += len(chosen[rank].location.bridges) > 1
    return [chosen[rank] for rank in range(len(origins))]


def nccl_variable(
    topology: Topology, placement: Placement, inherited: Mapping[str, str], notes: Notes
) -> dict[str, str]:
    """It is the same for all: NCCL fails to build its rings if the ranks of a node name different adapters."""
    named = candidates(topology, placement, inherited, notes) if placement.ib_devices else []
    labels = [nic.label for nic in named if nic.kind not in WITHOUT_VERBS]
    return {"NCCL_IB_HCA": "=" + ",".join(labels)} if labels else {}


def nic_variables(nics: Sequence[Nic]) -> dict[str, str]:
    env = {}
    if slingshots := [nic.name for nic in nics if nic.kind == "slingshot"]:
        env["FI_CXI_DEVICE_NAME"] = ",".join(slingshots)
    if verbs := [nic for nic in nics if nic.kind not in WITHOUT_VERBS]:
        env["UCX_NET_DEVICES"] = ",".join(nic.label for nic in verbs)
        env["OMPI_MCA_btl_openib_if_include"] = ",".join(nic.name if nic.port == 1 else nic.label for nic in verbs)
    return env
