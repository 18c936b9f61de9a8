"""Deal cores out in full and evenly: first how many from each node, then which ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate
from typing import Optional, TypeVar

from bindlaunch.topology.model import Core, Topology

Key = TypeVar("Key", bound=Hashable)
Homes = tuple[int, ...]  # the nodes of a claimant's devices; none if it has no device or their place is unknown
Counts = list[Counter[Optional[int]]]
FAR = 1 << 20


class Distances:
    """Orders the nodes by how far they are from a claimant's homes."""

    def __init__(self, topology: Topology) -> None:
        self.nodes = {node.id: node for node in topology.nodes}
        self.sockets = topology.sockets_by_node()

    def key(self, homes: Iterable[int], node: int | None) -> tuple[int, ...]:
        if node is None:
            return (FAR,)
        # Among equals, the node whose number differs in the lowest bits is the one on the same die or quadrant.
        keys = [(self._off_socket(home, node), self.nodes[home].distance(node), home ^ node) for home in homes]
        return min(keys, default=(FAR,))

    def home(self, node: int | None) -> int | None:
        """Return the node itself or, if it has no cores, the nearest that has."""
        if node is None or node in self.sockets:
            return node
        return min(self.sockets, key=lambda other: self.key((node,), other))

    def _off_socket(self, home: int, node: int) -> bool:
        return not self.sockets.get(home, set()) & self.sockets.get(node, set())


def grouped(cores: Iterable[Core], key: Callable[[Core], Key]) -> dict[Key, list[Core]]:
    groups: dict[Key, list[Core]] = {}
    for core in cores:
        groups.setdefault(key(core), []).append(core)
    return groups


def deal(cores: Sequence[Core], homes: Sequence[Homes], distances: Distances) -> list[list[Core]]:
    """Give each claimant its fair part of its home nodes, then the nearest others, until all differ by at most one."""
    if not any(homes):
        return split(cores, len(homes))
    by_node = grouped(cores, lambda core: core.node)
    free = {node: len(members) for node, members in by_node.items()}
    counts: Counts = [Counter() for _ in homes]
    totals = [0] * len(homes)

    def take(claimant: int, node: int | None, wanted: int) -> None:
        if (count := min(wanted, free.get(node, 0))) > 0:
            free[node] -= count
            counts[claimant][node] += count
            totals[claimant] += count

    share = len(cores) // len(homes)
    claims = Counter(node for nodes in homes for node in nodes)
    for claimant, nodes in enumerate(homes):
        for home in nodes:
            take(claimant, home, min(len(by_node.get(home, ())) // claims[home], share // len(nodes)))
    keys = {nodes: [distances.key(nodes, node) for node in free] for nodes in set(homes)}
    nearest_first = sorted(
        (key, claimant, place) for claimant, nodes in enumerate(homes) for place, key in enumerate(keys[nodes])
    )
    order = list(free)
    for limit in (share, share + 1):
        for _, claimant, place in nearest_first:
            take(claimant, order[place], limit - totals[claimant])
    return _carve(by_node, counts)


def crowd(cores: Sequence[Core], homes: Sequence[Homes], distances: Distances) -> list[int | None]:
    """Return a node for each of more claimants than there are cores: near its homes, and no node overcrowded."""
    sizes, seated = Counter(core.node for core in cores), Counter[Optional[int]]()
    order = list(sizes)
    nearest_first = sorted(
        (distances.key(nodes, node), claimant, place)
        for claimant, nodes in enumerate(homes)
        for place, node in enumerate(order)
    )
    chosen: dict[int, int | None] = {}
    for per_core in (len(homes) // len(cores), len(homes) // len(cores) + 1):
        for _, claimant, place in nearest_first:
            node = order[place]
            if claimant not in chosen and seated[node] < per_core * sizes[node]:
                chosen[claimant] = node
                seated[node] += 1
    return [chosen[claimant] for claimant in range(len(homes))]


def split(cores: Sequence[Core], parts: int) -> list[list[Core]]:
    """Cut into parts that differ by at most one core, on as many socket, node and cache borders as that allows."""
    if parts == 1:
        return [list(cores)]

    def borders_hit(cuts: list[int]) -> tuple[int, ...]:
        pairs = [(cores[cut - 1], cores[cut]) for cut in cuts if 0 < cut < len(cores)]
        return (
            sum(left.socket != right.socket for left, right in pairs),
            sum(left.node != right.node for left, right in pairs),
            sum(left.l3 != right.l3 for left, right in pairs),
        )

    roundings = (
        [(part * len(cores) + bias) // parts for part in range(parts + 1)] for bias in (parts - 1, parts // 2, 0)
    )
    cuts = max(roundings, key=borders_hit)
    # One node can span sockets, and one socket nodes, so each is cut by itself.
    places = {place: number for number, place in enumerate(dict.fromkeys((core.socket, core.node) for core in cores))}
    numbers = [places[core.socket, core.node] for core in cores]
    counts: Counts = [Counter(numbers[start:end]) for start, end in zip(cuts, cuts[1:])]
    return _carve(grouped(cores, lambda core: places[core.socket, core.node]), counts)


def apportion(sizes: Sequence[int], claimants: int) -> list[int]:
    """Return the place of each claimant among groups of these sizes: one in each, the rest where there is most room."""
    if claimants <= len(sizes):
        return [claimant * len(sizes) // claimants for claimant in range(claimants)]
    seated = [1] * len(sizes)
    for _ in range(claimants - len(sizes)):
        seated[max(range(len(sizes)), key=lambda group: sizes[group] / (seated[group] + 1))] += 1
    return [group for group, count in enumerate(seated) for _ in range(count)]


def _carve(groups: dict[int | None, list[Core]], counts: Counts) -> list[list[Core]]:
    """Turn the counts into cores, so that fast and slow ones are shared evenly and caches stay whole."""
    takers: dict[int | None, list[int]] = {}
    for claimant, count in enumerate(counts):
        for group in count:
            takers.setdefault(group, []).append(claimant)
    held: list[list[Core]] = [[] for _ in counts]
    for group, cores in groups.items():
        claimants = takers.get(group, [])
        sizes = [counts[claimant][group] for claimant in claimants]
        fast, slow = [core for core in cores if core.fast], [core for core in cores if not core.fast]
        fast_sizes = _spread(len(fast), sizes) if slow else sizes
        slow_sizes = [size - fast_size for size, fast_size in zip(sizes, fast_sizes)]
        for kind, kind_sizes in ((fast, fast_sizes), (slow, slow_sizes)):
            for claimant, piece in zip(claimants, _by_cache(kind, kind_sizes)):
                held[claimant] += piece
    return held


def _spread(total: int, limits: list[int]) -> list[int]:
    shares = [0] * len(limits)
    for done, taker in enumerate(sorted(range(len(limits)), key=limits.__getitem__)):
        shares[taker] = min(limits[taker], total // (len(limits) - done))
        total -= shares[taker]
    return shares


def _by_cache(cores: list[Core], sizes: list[int]) -> list[list[Core]]:
    caches = list(grouped(cores, lambda core: core.l3).values())
    if len(caches) <= 1:
        return [cores[end - size : end] for size, end in zip(sizes, accumulate(sizes))]
    pieces: list[list[Core]] = [[] for _ in sizes]
    caches.sort(key=len, reverse=True)
    for piece, size in zip(pieces, sizes):
        for cache in caches:
            if len(piece) + len(cache) <= size:
                piece += cache
                cache.clear()
        caches = [cache for cache in caches if cache]
    for piece, size in sorted(zip(pieces, sizes), key=lambda pair: len(pair[0]) - pair[1]):
        while missing := size - len(piece):
            roomy = [cache for cache in caches if len(cache) >= missing]
            cache = min(roomy, key=len) if roomy else max(caches, key=len)
            piece += cache[:missing]
            del cache[:missing]
    return pieces


def evened(shares: list[list[Core]], homes: Sequence[Homes]) -> list[list[Core]]:
    """Swap fast cores for slow ones until, on each socket, the claimants' fast ones differ by at most one."""
    for socket in {core.socket for share in shares for core in share}:
        fast, slow = (
            [[core for core in share if core.socket == socket and core.fast == kind] for share in shares]
            for kind in (True, False)
        )
        while takers := [claimant for claimant, cores in enumerate(slow) if cores]:
            rich = max(range(len(shares)), key=lambda each: len(fast[each]))
            poor = min(takers, key=lambda each: len(fast[each]))
            if len(fast[rich]) - len(fast[poor]) <= 1:
                break
            given, taken = _pop_far(fast[rich], homes[rich]), _pop_far(slow[poor], homes[poor])
            shares[rich][shares[rich].index(given)], shares[poor][shares[poor].index(taken)] = taken, given
            fast[poor].append(given)
            slow[rich].append(taken)
    return shares


def _pop_far(cores: list[Core], homes: Homes) -> Core:
    return cores.pop(max(range(len(cores)), key=lambda place: (cores[place].node not in homes, place)))


def narrowed(cores: Sequence[Core], allowed: frozenset[int]) -> list[Core]:
    return [
        core if allowed.issuperset(core.cpus) else core._replace(cpus=tuple(cpu for cpu in core.cpus if cpu in allowed))
        for core in cores
        if not allowed.isdisjoint(core.cpus)
    ]
