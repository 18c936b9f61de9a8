"""The checks, which are pure. Each yields findings, and as text the reason for what it could not judge."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache

from bindlaunch.errors import abridged
from bindlaunch.inspect.doctor.model import Finding, Subject
from bindlaunch.policies.nics import is_named
from bindlaunch.report.columns import size
from bindlaunch.topology.health import UNLIMITED
from bindlaunch.topology.model import Nic

Verdicts = Iterator["Finding | str"]
UNREAD = "it cannot be read"
ENOUGH_SHM_BYTES = 10**9
UNMANAGED = ("INIT", "ARMED")  # the states of a port that has a link, and waits for the subnet manager
MEMORY_FAULTS = {
    "uncorrected": "uncorrected memory errors",
    "rows_pending": "bad memory rows that wait for a reset",
    "pages_pending": "bad memory pages that wait for a reset",
    "rows_failed": "bad memory rows that could not be replaced",
}
SLOWDOWNS = {0x08: "its hardware", 0x60: "heat", 0x80: "the power brake"}  # idling and the power cap are normal


def devices(subject: Subject) -> Verdicts:
    topology, health = subject.topology, subject.health
    texts = [f"the driver has given up the device at {address}" for address in health.driverless]
    texts += [f"GPU {index} has fallen off the bus" for index, own in health.counters.items() if own.get("lost")]
    for text in texts:
        yield Finding("device-lost", text, "the job has a device less, or hangs", "see dmesg, and reboot", broken=True)
    if not topology.devices and topology.by_vendor and (notes := topology.by_vendor[0].notes):
        remedy = notes[0].remedy or "check the driver, the container's devices and the visibility variables"
        yield Finding("no-device", notes[0].text, "the job runs on CPUs, or fails", remedy, broken=True)
    elif not topology.devices:
        yield "this job may use none of them, so nothing else about them is checked either"


def _counters(subject: Subject) -> dict[str, Mapping[str, int]]:
    counters = subject.health.counters
    return {name: counters.get(address, {}) for address, name in _device_names(subject).items()}


def _device_names(subject: Subject) -> dict[str, str]:
    return {each.location.pci or "": f"{each.vendor} {each.index}" for each in reversed(subject.topology.devices)}


def memory_errors(subject: Subject) -> Verdicts:
    for name, own in sorted(_counters(subject).items()):
        if not own.keys() & MEMORY_FAULTS.keys():
            yield subject.health.counters_problem or "some devices do not count them"
        elif faults := [text for counter, text in MEMORY_FAULTS.items() if own.get(counter)]:
            remedy = "have it replaced" if own.get("rows_failed") else "have it reset (nvidia-smi -r), or reboot"
            yield Finding(
                "memory-errors", f"{name} has {' and '.join(faults)}", "its rank can crash", remedy, broken=True
            )


def throttling(subject: Subject) -> Verdicts:
    for name, own in sorted(_counters(subject).items()):
        if "slowdown" not in own:
            yield subject.health.counters_problem or "some devices do not report it"
        elif causes := [text for bits, text in SLOWDOWNS.items() if own["slowdown"] & bits]:
            text = f"{name} is slowed down by {' and '.join(causes)}"
            yield Finding("throttled", text, "all ranks wait for it at every step", "have cooling and power checked")


def locality(subject: Subject) -> Verdicts:
    if any(device.location.node is None for device in subject.topology.devices):
        yield "the machine hides some devices' NUMA nodes; see --locality"


def pcie_links(subject: Subject) -> Verdicts:
    adapters = {nic.location.pci or "": nic.name for nic in subject.ports if nic.active}
    for address, name in sorted({**_device_names(subject), **adapters}.items()):
        if address not in subject.health.pci_links:
            yield "some widths cannot be read"
        for link in subject.health.pci_links.get(address, ()):
            if link.lanes < link.best_lanes:
                state, part = f"{link.lanes} of {link.best_lanes} lanes", link.lanes / link.best_lanes
            elif address in adapters and 0 < link.gts < link.best_gts:  # an idle GPU lowers its speed
                state, part = f"{link.gts:g} of {link.best_gts:g} GT/s", link.gts / link.best_gts
            else:
                continue
            text, cost = f"a PCIe link to {name} ({address}) runs at {state}", f"it carries {part:.0%} of what it could"
            yield Finding("slow-pcie-link", text, cost, "have the card reseated, and the slot's setting checked")


def adapter_ports(subject: Subject) -> Verdicts:
    """Sound nodes have ports with no cable, so each is held against those that are there for the same purpose."""
    _, health, ports, named = subject

    @cache
    def purpose(nic: Nic) -> object:
        is_rail = any(nic.location.shared_switch_depth(card) for card in health.accelerators)
        return nic.kind, health.adapter_models[nic.name], is_rail

    def card(nic: Nic) -> str:
        return (nic.physical_function or nic.location.pci or nic.name).partition(".")[0]

    up = [nic for nic in ports if nic.active]
    cabled = {card(nic) for nic in ports if nic.active or health.port_states[nic.label] in UNMANAGED}
    for nic in ports:
        peers, state = [other for other in up if purpose(other) == purpose(nic)], health.port_states[nic.label]
        fastest = max((peer.gbps or 0 for peer in peers), default=0)
        is_expected = peers or is_named(nic, named) or (not up and nic.kind != "roce")
        if state in UNMANAGED:
            yield _port_down(f"port {nic.label} has a link, but is stuck in {state}", "the subnet manager")
        elif not nic.active and (nic.label in named or (is_expected and card(nic) not in cabled)):
            yield _port_down(f"port {nic.label} is down", "its cable and switch")
        elif nic.active and nic.gbps and nic.gbps < fastest:
            text = f"port {nic.label} runs at {nic.gbps:g} Gb/s, and others like it at {fastest:g}"
            yield Finding("slow-port", text, "collectives go at the slowest port's pace", "check its cable and switch")


def _port_down(text: str, suspect: str) -> Finding:
    cost = "ranks must use a farther port, or cannot reach other nodes"
    return Finding("port-down", text, cost, f"check {suspect}, or name the ports in use with --ib-devices", broken=True)


def locked_memory(subject: Subject) -> Verdicts:
    limit, sizes = subject.health.locked_bytes, [node.memory_bytes or 0 for node in subject.topology.nodes]
    if limit is None:
        yield UNREAD
    elif limit < (sum(sizes) or UNLIMITED):
        remedy = "give --ulimit memlock=unlimited, or raise the hard limit (Docker: --ulimit memlock=-1)"
        text = f"only {limit >> 10:,} KiB of memory may be locked"
        yield Finding("locked-memory", text, "RDMA can fail to register buffers", remedy)


def gpudirect(subject: Subject) -> Verdicts:
    if subject.health.has_gpudirect is None:
        yield "the driver's kind cannot be read"
    elif not subject.health.has_gpudirect:
        text = "NVIDIA's proprietary driver runs without nvidia_peermem"
        remedy = "modprobe nvidia_peermem, or install the open driver"
        yield Finding("no-gpudirect", text, "traffic between nodes is copied through host memory", remedy)


def iommu(subject: Subject) -> Verdicts:
    modes = {name: subject.health.iommu.get(address) for address, name in _device_names(subject).items()}
    if None in modes.values():
        yield "its mode cannot be read"
    if names := sorted(name for name, mode in modes.items() if mode and mode.startswith("DMA")):
        cost = "transfers between devices are slow, or hang"
        yield Finding("iommu", f"the IOMMU translates for {abridged(names)}", cost, "boot with iommu=pt")


def acs(subject: Subject) -> Verdicts:
    yield "only root can read it (lspci -vvv); on bare metal it should be off"


def shared_memory(subject: Subject) -> Verdicts:
    if (capacity := subject.health.shm_bytes) is None:
        yield UNREAD
    elif capacity < ENOUGH_SHM_BYTES:
        cost, remedy = "data loaders and NCCL die of a bus error", "give the container --shm-size 8g or --ipc host"
        yield Finding("small-shm", f"/dev/shm holds only {size(capacity)}", cost, remedy)


def numa_balancing(subject: Subject) -> Verdicts:
    if subject.health.numa_balancing is None:
        yield UNREAD
    elif subject.health.numa_balancing:
        cost = "the kernel unmaps pages to see who uses them, which stalls transfers"
        yield Finding("numa-balancing", "automatic NUMA balancing is on", cost, "sysctl kernel.numa_balancing=0")


def governor(subject: Subject) -> Verdicts:
    if not subject.health.governors:
        yield UNREAD
    elif others := sorted(subject.health.governors - {"performance"}):
        cost = "cores that wait for a device slow down, and start its next work late"
        remedy = "cpupower frequency-set -g performance"
        yield Finding("governor", f"the CPUs' governor is {' and '.join(others)}", cost, remedy)
