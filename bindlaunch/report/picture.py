"""Draw a node: sockets, NUMA nodes, caches and cores, with devices and adapters under their switches."""

from __future__ import annotations

from collections.abc import Sequence

from bindlaunch.errors import counted
from bindlaunch.idlist import format_ids
from bindlaunch.policies.dealing import grouped
from bindlaunch.policies.plan import Plan, RankPlan
from bindlaunch.report.columns import size
from bindlaunch.report.machine import by_switch
from bindlaunch.report.svg import INK, Box, document, flow, framed, outlined, text, tile
from bindlaunch.topology.model import Core, Device, Nic, Topology

PAGE_WIDTH = 1000
CELL, CELL_GAP, CACHE_PADDING = 21, 2, 3
CHIP_WIDTH, CHIP_HEIGHT = 91, 30
NARROW, WIDE = 200, 404  # room for 8 and for 16 cores in a row
# Light enough for dark text. Cells also carry the rank's number, so colour is never the only cue.
RANK_COLOURS = ("#8ec5ff", "#ffb86b", "#8fdc9b", "#ff9aa8", "#c7a9f5", "#f3de5d", "#6fd9d9", "#d9b38c")
FREE, SHARED, FORBIDDEN, MUTED = "#d5dbe1", "#aab7c4", "#f6f7f9", "#66727f"


def picture(topology: Topology, plan: Plan | None = None) -> str:
    ranks = (plan.following.workers if plan.following else plan.ranks) if plan else ()
    return _Picture(topology, ranks).drawn()


class _Picture:
    def __init__(self, topology: Topology, ranks: Sequence[RankPlan]) -> None:
        self._topology, self._ranks = topology, ranks
        self._owners: dict[object, list[RankPlan]] = {}
        for rank in ranks:
            for thing in (*rank.cpus, *rank.devices, *rank.nics):
                self._owners.setdefault(thing, []).append(rank)
        self._width = WIDE if len(topology.sockets_by_node()) <= 2 else NARROW
        self._shown: set[int | None] = set()

    def drawn(self) -> str:
        topology = self._topology
        sockets = [
            self._socket(number, cores) for number, cores in grouped(topology.cores, lambda core: core.socket).items()
        ]
        things: list[Device | Nic] = [*topology.devices, *topology.nics]
        for node in {thing.location.node for thing in things} - self._shown:
            sockets.append(self._card("node unknown" if node is None else f"node {node}", self._things(node)))
        body = flow(sockets, PAGE_WIDTH, 10)
        width = max(body.width, WIDE + 40)
        facts = [counted(len({core.socket for core in topology.cores}), "socket"), counted(len(topology.cores), "core")]
        if devices := topology.devices:
            facts.append(f"{len(devices)} x {devices[0].model or devices[0].vendor}")
        facts += [counted(len(self._ranks), "rank")] if self._ranks else []
        legend = flow([text(line, 10, width, MUTED) for line in self._legend()], width, 2)
        return document(framed(flow([text(", ".join(facts), 13, width, bold=True), body, legend], 0, 8), 12, "#ffffff"))

    def _socket(self, number: int, cores: list[Core]) -> Box:
        cards = [self._node(node, on_node) for node, on_node in grouped(cores, lambda core: core.node).items()]
        tallest = max(card.height for card in cards)
        framed_cards = [framed(Box(self._width, tallest, card.markup), 7, "#ffffff", "#c3ccd5") for card in cards]
        return framed(
            flow([text(f"socket {number}", bold=True), flow(framed_cards, PAGE_WIDTH - 16, 8)], 0, 4), 8, "#eef1f4"
        )

    def _node(self, number: int | None, cores: list[Core]) -> Box:
        memory = next((node.memory_bytes for node in self._topology.nodes if node.id == number), None)
        name = ("no node" if number is None else f"node {number}") + (f", {size(memory)}" if memory else "")
        caches = [
            framed(
                flow(list(map(self._core, sharers)), self._width - 2 * CACHE_PADDING, CELL_GAP),
                CACHE_PADDING,
                "none",
                "none" if l3 is None else "#9aa5b1",
            )
            for l3, sharers in grouped(cores, lambda core: core.l3).items()
        ]
        things = [] if number in self._shown or number is None else self._things(number)
        if len(self._topology.sockets_by_node()) == 1 and None not in self._shown:  # there is nowhere else for them
            things += self._things(None)
            self._shown.add(None)
        self._shown.update([] if number is None else [number])
        cpus = text(f"CPUs {format_ids(cpu for core in cores for cpu in core.cpus)}", 10, self._width, MUTED)
        return flow([text(name, 11, bold=True), cpus, flow(caches, self._width, 4), *things], 0, 4)

    def _card(self, title: str, things: list[Box]) -> Box:
        return framed(flow([text(title, 11, bold=True), *things], 0, 4), 7, "#ffffff", "#c3ccd5")

    def _core(self, core: Core) -> Box:
        owners = list({rank.rank: rank for cpu in core.cpus for rank in self._owners.get(cpu, ())}.values())
        allowed = not self._topology.grant.cpus.isdisjoint(core.cpus)
        label = str(owners[0].rank) if len(owners) == 1 else "+" if owners else "" if allowed else "x"
        fill = _colour(owners) if allowed else FORBIDDEN
        is_shielded = any(core.cpus[0] in rank.shielded for rank in owners)
        tooltip = f"CPUs {format_ids(core.cpus)}{_held_by(owners)}" + (", shielded" if is_shielded else "")
        cell = tile(CELL, CELL, fill, [label], tooltip, radius=3 if core.fast else 10)
        return outlined(cell) if is_shielded else cell

    def _things(self, node: int | None) -> list[Box]:
        boxes = []
        for switch, things in by_switch(self._topology, node).items():
            chips = flow(list(map(self._chip, things)), self._width - 10, 4)
            boxes.append(
                framed(flow([text("PCIe switch", 10, colour=MUTED), chips], 0, 2), 5, "#f6f7f9", "#9aa5b1")
                if switch
                else chips
            )
        return [flow(boxes, self._width, 4)] if boxes else []

    def _chip(self, thing: Device | Nic) -> Box:
        owners = self._owners.get(thing, [])
        if isinstance(thing, Device):
            lines, radius, faded = [f"{thing.vendor} {thing.index}", thing.location.pci or ""], 3, False
        else:
            state = (f"{thing.gbps:g} Gb/s" if thing.gbps else thing.kind) if thing.active else thing.obstacle
            lines, radius, faded = [thing.name if thing.port == 1 else thing.label, state], 15, not thing.active
        fill = FORBIDDEN if faded else _colour(owners)
        return tile(
            CHIP_WIDTH, CHIP_HEIGHT, fill, lines, " ".join(lines) + _held_by(owners), MUTED if faded else INK, radius
        )

    def _legend(self) -> list[str]:
        topology = self._topology
        lines = ["Each square is a core; a frame around cores is an L3 cache."]
        if self._ranks:
            lines.append("Number and colour: the rank. Grey: unused.")
        if any(rank.shielded for rank in self._ranks):
            lines.append("Dark outline: shielded from the rank's loaders.")
        if any(len(self._owners.get(core.cpus[0], ())) > 1 for core in topology.cores):
            lines.append("+: shared by several ranks.")
        if any(topology.grant.cpus.isdisjoint(core.cpus) for core in topology.cores):
            lines.append("x: not this job's.")
        if not all(core.fast for core in topology.cores):
            lines.append("Round cores are slow ones.")
        with_cores = topology.sockets_by_node()
        bare = [node for node in topology.nodes if node.id not in with_cores]
        for is_gpus, kind in ((True, "GPU memory"), (False, "memory only")):
            if ids := [node.id for node in bare if node.device_memory == is_gpus]:
                lines.append(f"Not drawn: node {format_ids(ids)}, {kind}.")
        return lines


def _colour(owners: Sequence[RankPlan]) -> str:
    return RANK_COLOURS[owners[0].local_rank % len(RANK_COLOURS)] if len(owners) == 1 else SHARED if owners else FREE


def _held_by(owners: Sequence[RankPlan]) -> str:
    return f": rank {format_ids(rank.rank for rank in owners)}" if owners else ""
