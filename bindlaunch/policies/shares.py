"""Each rank's exclusive share of the cores: `--share`, `--scope` and `--cores-per-rank`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from bindlaunch.errors import counted
from bindlaunch.notes import Notes
from bindlaunch.options.placement import Placement
from bindlaunch.policies.dealing import Distances, Homes, apportion, deal, evened, grouped
from bindlaunch.topology.model import Core, Device, Topology

WHOLE_MACHINE = 0.9  # of its cores; sites keep a few for the system


class Shares:
    def __init__(
        self, topology: Topology, placement: Placement, granted: list[Core], devices: Sequence[Sequence[Device]]
    ) -> None:
        self._topology, self._placement, self._devices = topology, placement, devices
        self.granted = granted
        self.distances = Distances(topology)
        self.homes = [self._homes(*(device.location.node for device in held)) for held in devices]
        self._is_whole = len(granted) >= WHOLE_MACHINE * len(topology.cores)
        # Where a device's address is unknown, its physical id still tells it from other jobs' devices.
        self._are_located = all(device.location.pci for held in devices for device in held)
        self._cards: dict[object, Homes] = dict.fromkeys(range(len(topology.cards)), ())
        if self._are_located:
            self._cards = {card.pci: self._homes(card.node) for card in topology.cards}

    @property
    def divides_grant(self) -> bool:
        """Say whether all of the grant is the job's own, and not each device's part of the machine."""
        share = self._placement.share
        on_cards = all(held and all(self._card_of(device) in self._cards for device in held) for held in self._devices)
        return not on_cards or share == "grant" or (share == "auto" and not self._is_whole)

    def exclusive(self, notes: Notes) -> list[list[Core]]:
        """Return cores for each rank that no other has. A rank for which they do not suffice has too few or none."""
        placement = self._placement
        if self.divides_grant:
            return self._sized(self._of_grant())
        if any(self._cards.values()) and not all(self._cards.values()):
            notes.remark(
                "it is unknown where some of the machine's devices sit, so jobs on those may share these cores"
            )
        own = self._of_devices()
        shares = self._sized(own if placement.cores_per_rank else self._up_to_quota(own, notes))
        if not all(shares) and placement.share == "auto":
            shares = self._sized(self._of_grant())
            if all(shares):
                notes.warn(
                    "some devices have no core to themselves, so jobs on other devices may share this job's cores"
                )
        elif placement.cores_per_rank and placement.cores_per_rank > min(map(len, own)):
            notes.remark(
                "--cores-per-rank exceeds a device's share, so jobs on other devices may share this job's cores"
            )
        elif (idle := len(self.granted) - sum(map(len, shares))) and not placement.cores_per_rank:
            notes.remark(
                f"{idle} of {len(self.granted)} cores stay idle: they belong to other devices or are far from these",
                remedy="--share grant deals them out too",
            )
        return shares

    def in_scope(self, cores: Sequence[Core], homes: Homes) -> list[Core]:
        """Return those of the cores that --scope allows a rank with these homes."""
        scope = self._placement.scope
        if scope not in ("node", "socket"):
            return list(cores)
        pools = {self._pool(scope, node) for node in homes}
        return [core for core in cores if self._pool(scope, core.node, core.socket) in pools]

    def _deal(self, cores: Sequence[Core], homes: Sequence[Homes]) -> list[list[Core]]:
        shares = deal(cores, homes, self.distances)
        return evened(shares, homes) if self._placement.priority_cpus else shares

    def _homes(self, *nodes: int | None) -> Homes:
        return tuple(home for home in map(self.distances.home, nodes) if home is not None)

    def _card_of(self, device: Device) -> object:
        return device.location.pci if self._are_located else device.physical_id

    def _of_grant(self) -> list[list[Core]]:
        scope, count = self._placement.scope, self._placement.nproc_per_node
        if scope == "auto" and not any(self._devices):
            scope = "node" if count == "numa" else "socket" if count == "socket" else scope
        if scope in ("auto", "machine"):
            return self._deal(self.granted, self.homes)
        seats = [(rank, homes[at : at + 1]) for rank, homes in enumerate(self.homes) for at in range(len(homes) or 1)]
        shares: list[list[Core]] = [[] for _ in self.homes]
        for (rank, _), cores in zip(seats, self._within(scope, self.granted, [home for _, home in seats])):
            shares[rank] += cores
        return shares

    def _of_devices(self) -> list[list[Core]]:
        """Deal to every card of the machine, used or not, so that jobs on different cards never meet."""
        homes, scope = list(self._cards.values()), self._placement.scope
        if scope == "auto":
            scope = "socket" if any(homes) else "machine"
        dealt = self._within(scope, self.granted if self._is_whole else list(self._topology.cores), homes)
        granted = {cpu: core for core in self.granted for cpu in core.cpus}
        of_card = {
            card: list(dict.fromkeys(granted[cpu] for core in cores for cpu in core.cpus if cpu in granted))
            for card, cores in zip(self._cards, dealt)
        }
        users: dict[tuple[object, int, int], list[int]] = {}
        for rank, held in enumerate(self._devices):
            for device in held:
                users.setdefault((self._card_of(device), device.parts, device.part), []).append(rank)
        shares: list[list[Core]] = [[] for _ in self._devices]
        for (card, parts, part), ranks in users.items():
            home = [self._cards[card]]
            of_part = self._deal(of_card[card], home * parts)[part]
            for rank, cores in zip(ranks, self._deal(of_part, home * len(ranks))):
                shares[rank] += cores
        return shares

    def _within(self, scope: str, cores: list[Core], homes: list[Homes]) -> list[list[Core]]:
        """Deal each node's or socket's cores among those at home there."""
        if scope == "machine":
            return self._deal(cores, homes)
        if any(homes):
            pools = grouped(cores, lambda core: self._pool(scope, core.node, core.socket))
            places = [self._pool(scope, nodes[0]) if nodes else None for nodes in homes]
            seated = Counter(place for place, nodes in zip(places, homes) if nodes)
            for stray in (claimant for claimant, nodes in enumerate(homes) if not nodes):
                places[stray] = max(pools, key=lambda place: len(pools[place]) / (seated[place] + 1))
                seated[places[stray]] += 1
        else:
            pools = grouped(cores, lambda core: core.node if scope == "node" else core.socket)
            places = [list(pools)[place] for place in apportion([len(pool) for pool in pools.values()], len(homes))]
        members: dict[int | None, list[int]] = {}
        for claimant, place in enumerate(places):
            members.setdefault(place, []).append(claimant)
        shares: list[list[Core]] = [[] for _ in homes]
        for place, claimants in members.items():
            pool, own_homes = pools.get(place, []), [homes[claimant] for claimant in claimants]
            dealt = self._deal(pool, own_homes)
            for claimant, share in zip(claimants, dealt):
                shares[claimant] = share
        return shares

    def _pool(self, scope: str, node: int | None, socket: int | None = None) -> int | None:
        if scope == "node":
            return node
        return socket if node is None else min(self.distances.sockets[node])

    def _up_to_quota(self, shares: list[list[Core]], notes: Notes) -> list[list[Core]]:
        quota = self._topology.grant.cpu_quota
        cpus = sum(len(core.cpus) for share in shares for core in share)
        if not quota or quota <= cpus or self._placement.share != "auto" or not all(shares):
            return shares
        threads = max(len(core.cpus) for core in self.granted)
        widened = self._widened(shares, -int(-quota // (threads * len(shares))))
        if added := sum(map(len, widened)) - sum(map(len, shares)):
            notes.remark(
                f"the quota of {quota:g} CPUs exceeds the devices' share, which grows by {counted(added, 'core')}"
            )
        return widened

    def _sized(self, shares: list[list[Core]]) -> list[list[Core]]:
        wanted = self._placement.cores_per_rank
        if not wanted:
            return shares
        trimmed = [self.best_first(share, homes)[:wanted] for share, homes in zip(shares, self.homes)]
        widened = self._widened(trimmed, wanted)
        return [share if len(share) == wanted else [] for share in widened]

    def best_first(self, cores: list[Core], homes: Homes) -> list[Core]:
        in_cache = Counter(core.l3 for core in cores)
        best = sorted(cores, key=lambda core: (self.distances.key(homes, core.node), not core.fast, -in_cache[core.l3]))
        return sorted(best, key=lambda core: not core.fast) if self._placement.priority_cpus else best

    def _widened(self, shares: list[list[Core]], wanted: int) -> list[list[Core]]:
        """Add the nearest idle cores that the scope allows, the same number to each rank if they run short."""
        taken = {core for share in shares for core in share}
        level = min(wanted, len(self.granted) // len(shares))
        widened = []
        for share, homes in zip(shares, self.homes):
            added = []
            if len(share) < level:
                near = homes or self._homes(*(core.node for core in share[:1]))
                idle = self.in_scope([core for core in self.granted if core not in taken], near)
                added = self.best_first(idle, near)[: level - len(share)]
                taken.update(added)
            widened.append(share + added)
        return widened
