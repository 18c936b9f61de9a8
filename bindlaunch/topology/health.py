"""The readings that `doctor` judges, none of which needs root. What cannot be read is None, or left out."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from bindlaunch.idlist import whole_number
from bindlaunch.topology.cpus import CPU
from bindlaunch.topology.model import Location, Topology
from bindlaunch.topology.nics import RDMA, adapter_opens
from bindlaunch.topology.pci import DEVICES, PciTree
from bindlaunch.topology.source import Source
from bindlaunch.topology.tools import ToolError
from bindlaunch.topology.vendors import BY_NAME, nvidia

UNLIMITED = 1 << 62
MEMLOCK_LINE = r"Max locked memory +(\w+)"
PASSTHROUGH = r"\biommu=pt\b|\biommu\.passthrough=1\b"
OPEN_DRIVER = r"NVIDIA UNIX(?: Open)?"
PEER_MEMORY = ("sys/module/nvidia_peermem/version", "sys/kernel/mm/memory_peers/nv_mem/version")


class PciLink(NamedTuple):
    lanes: int
    best_lanes: int  # that both of its ends can do
    gts: float
    best_gts: float


class Health(NamedTuple):
    pci_links: Mapping[str, list[PciLink]]  # by address: all that lie between the function and the CPU
    iommu: Mapping[str, str]  # by address: the kernel's type of domain, or "off"
    driverless: list[str]  # cards of the devices' model that the driver has given up
    accelerators: list[Location]  # of any vendor, chosen or not
    port_states: Mapping[str, str]  # by label, of the ports that this job may open
    adapter_models: Mapping[str, int | None]
    locked_bytes: int | None
    shm_bytes: int | None
    numa_balancing: int | None
    governors: set[str]
    has_gpudirect: bool | None
    counters: Mapping[str, Mapping[str, int]]  # by address: the vendor's counts of errors, and the like
    counters_problem: str


def read_health(source: Source, topology: Topology) -> Health:
    places = [place for place in (*topology.cards, *(nic.location for nic in topology.nics)) if place.pci]
    limit = re.search(MEMLOCK_LINE, source.read("proc/self/limits") or "")
    firsts = {core.node: core.cpus[0] for core in reversed(topology.cores)}.values()
    counters, counters_problem = _counters(source, topology)
    pci = PciTree(source, {}, frozenset())
    return Health(
        pci_links={place.pci or "": links for place in places if (links := list(_pci_links(source, place)))},
        iommu={card.pci: mode for card in topology.cards if card.pci and (mode := _iommu(source, card.pci))},
        driverless=_driverless(source, topology),
        accelerators=[*topology.cards, *(pci.locate(card.address) for card in pci.cards())],
        port_states={
            nic.label: "ACTIVE" if nic.active else _state(source.read(f"{RDMA}/{nic.name}/ports/{nic.port}/state"))
            for nic in topology.nics
            if adapter_opens(source, nic.name)
        },
        adapter_models={nic.name: source.integer(f"{RDMA}/{nic.name}/device/device", 16) for nic in topology.nics},
        locked_bytes=limit and (UNLIMITED if limit[1] == "unlimited" else whole_number(limit[1])),
        shm_bytes=source.capacity("dev/shm"),
        numa_balancing=source.integer("proc/sys/kernel/numa_balancing"),
        governors={name for cpu in firsts if (name := source.read(f"{CPU}/cpu{cpu}/cpufreq/scaling_governor"))},
        has_gpudirect=_has_gpudirect(source),
        counters=counters,
        counters_problem=counters_problem,
    )


def _pci_links(source: Source, place: Location) -> Iterator[PciLink]:
    """Every second step of the path is a cable or slot. The others are inside a switch, and report nothing true."""
    folder = source.resolve(f"{DEVICES}/{place.pci}") or ""
    while folder.rpartition("/")[2].count(":") == 2:
        port = folder.rpartition("/")[0]
        lanes = source.integer(f"{folder}/current_link_width")
        widths = [source.integer(f"{end}/max_link_width") or 0 for end in (folder, port)]
        if lanes and all(0 < width <= 32 for width in widths):  # a virtual function or port says 0 or 255
            best = min(_gts(source.read(f"{end}/max_link_speed")) for end in (folder, port))
            yield PciLink(lanes, min(widths), _gts(source.read(f"{folder}/current_link_speed")), best)
        folder = port.rpartition("/")[0]


def _gts(speed: str | None) -> float:
    number = re.match(r"[0-9]{1,3}(\.[0-9])?", speed or "")
    return float(number[0]) if number else 0


def _state(text: str | None) -> str:
    return (text or "").partition(": ")[2] or "DOWN"


def _iommu(source: Source, address: str) -> str | None:
    group = f"{DEVICES}/{address}/iommu_group"
    if not source.is_folder(group):
        return "off" if source.is_folder("sys/kernel/iommu_groups") else None
    # Linux before 5.11 does not tell a group's type.
    return source.read(f"{group}/type") or (
        "identity" if re.search(PASSTHROUGH, source.read("proc/cmdline") or "") else None
    )


def _driverless(source: Source, topology: Topology) -> list[str]:
    cards, ours = PciTree(source, {}, ()).cards(), {card.pci for card in topology.cards}
    models = {(card.vendor_id, card.device_id) for card in cards if card.address in ours and card.driver}
    return [card.address for card in cards if not card.driver and (card.vendor_id, card.device_id) in models]


def _has_gpudirect(source: Source) -> bool | None:
    """The open driver has DMA-BUF, and the proprietary one needs a module."""
    if any(source.read(path) is not None for path in PEER_MEMORY):
        return True
    driver = re.search(OPEN_DRIVER, source.read(f"{nvidia.DRIVER}/version") or "")
    return driver[0].endswith("Open") if driver else None


def _counters(source: Source, topology: Topology) -> tuple[Mapping[str, Mapping[str, int]], str]:
    ask = BY_NAME[topology.devices[0].vendor].counters if topology.devices else None
    try:
        return (ask(source), "") if ask else ({}, "only NVIDIA's can be read")
    except ToolError as error:
        return {}, f"the vendor's library {error}"
