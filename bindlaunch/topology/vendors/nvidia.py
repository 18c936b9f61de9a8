"""NVIDIA GPUs, numbered as CUDA numbers them under CUDA_DEVICE_ORDER=PCI_BUS_ID."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Optional, Union

from bindlaunch.errors import counted
from bindlaunch.idlist import numbered, whole_number
from bindlaunch.notes import Message, warning
from bindlaunch.topology.model import Accelerators, Device, Links, Runtime
from bindlaunch.topology.pci import GPU_3D, VGA, bus_order, normal_address
from bindlaunch.topology.source import Source
from bindlaunch.topology.tools import ToolError
from bindlaunch.topology.vendors.model import Search, Use, Vendor
from bindlaunch.topology.vendors.visibility import by_uuid, cut_short

DRIVER = "proc/driver/nvidia"
TEGRA_RELEASE = "etc/nv_tegra_release"
FIRST_WITH_SEVERAL_SLICES = 570
VARIABLE = "CUDA_VISIBLE_DEVICES"
RUNTIME = Runtime((VARIABLE,), (("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),))


class Gpu(NamedTuple):
    address: Optional[str]
    uuid: Optional[str] = None
    model: Optional[str] = None
    minor: Optional[int] = None
    excluded: bool = False
    slices: tuple[str, ...] = ()  # the UUIDs of its MIG devices


def discover(search: Search) -> Accelerators:
    source, notes = search.source, list[Message]()
    on_bus = [card.address for card in search.cards if card.pci_class in (VGA, GPU_3D)]
    addresses = sorted({*on_bus, *source.names(f"{DRIVER}/gpus")}, key=bus_order)
    gpus = [gpu for address in addresses if not (gpu := _from_procfs(source, address)).excluded]
    value = search.env.get(VARIABLE)
    usable = _usable(source, gpus, value or "", notes)
    devices = _visible(search, usable, value)
    if value is not None:
        notes += cut_short(VARIABLE, value, len(devices), len(usable))
    if sum(device.selector.startswith("MIG-") for device in devices) > 1:
        notes.append(warning(_mig_rule(source), remedy="use --isolate-devices"))
    elif value is None and any(gpu.slices for gpu in usable):
        text = f"MIG is on and {_mig_rule(source)}, so the plan assumes that it shows the first"
        notes.append(warning(text, remedy=f"list the slices in {VARIABLE}, and use --isolate-devices"))
    order = search.env.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    if order != "PCI_BUS_ID" and len({gpu.model for gpu in usable}) > 1:
        text = f"CUDA_DEVICE_ORDER={order} may number these unlike GPUs otherwise than the plan does"
        notes.append(warning(text, remedy="unset it"))
    cards = tuple(search.pci.locate(gpu.address) for gpu in gpus)
    return Accelerators(tuple(devices), cards, RUNTIME, tuple(notes), memory_as_nodes=bool(gpus))


def _mig_rule(source: Source) -> str:
    version = whole_number((source.read("sys/module/nvidia/version") or "").partition(".")[0])
    if version and version >= FIRST_WITH_SEVERAL_SLICES:
        return "CUDA gives a process one compute instance of each GPU instance at most"
    return f"CUDA gives a process one MIG device at most{'' if version else ' before driver 570'}"


def _from_procfs(source: Source, address: str) -> Gpu:
    lines = (source.read(f"{DRIVER}/gpus/{address}/information") or "").splitlines()
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    uuid = fields.get("GPU UUID", "?")
    excluded = "Yes" in (fields.get("GPU Excluded"), fields.get("Blacklisted"))
    minor = whole_number(fields.get("Device Minor"))
    return Gpu(address, None if "?" in uuid else uuid, fields.get("Model"), minor, excluded)


def _usable(source: Source, gpus: list[Gpu], value: str, notes: list[Message]) -> list[Gpu]:
    """Return the GPUs that CUDA will count. NVML, which can take seconds, is asked only what the files leave open."""
    minors = [minor for minor in numbered(source.names("dev"), "nvidia") if source.opens(f"dev/nvidia{minor}")]
    doubt = None
    matched = [gpu for gpu in gpus if gpu.minor in minors]
    if not gpus and source.read(TEGRA_RELEASE) is not None:
        return [Gpu(None, model="Jetson")]
    if not source.is_folder("dev"):
        usable = gpus
    elif matched and (len(matched) == len(minors) or all(gpu.minor is not None for gpu in gpus)):
        usable = matched  # device files with no GPU behind them may open too
    elif gpus and len(minors) >= len(gpus) and any(gpu.minor is None for gpu in gpus):
        usable = gpus
    elif minors:
        usable, doubt = [Gpu(None)] * len(minors), f"it is unknown where this job's {counted(len(minors), 'GPU')} sit"
    elif source.is_folder(DRIVER) or not gpus:
        if "nvidiactl" in source.names("dev"):
            return []
        usable, doubt = [], ""  # WSL2, a container without GPUs, or device files that nobody has created yet
    else:
        usable, doubt = [], "no NVIDIA driver or device file can be seen, so the GPUs on the bus cannot be used"
    if doubt is None and "MIG-" in value:
        doubt = "it is unknown where the MIG devices sit"
    if doubt is None and "GPU-" in value and not all(gpu.uuid for gpu in usable):
        doubt = f"the UUIDs in {VARIABLE} cannot be matched to GPUs"
    if doubt is None and not any(_mig_instances(source, gpu) for gpu in usable):
        return usable
    try:
        return ask_nvml(source)
    except ToolError as error:
        if doubt:
            notes.append(warning(f"NVML {error}, and {doubt}"))
        return usable


def _mig_instances(source: Source, gpu: Gpu) -> list[int]:
    folder = f"{DRIVER}/capabilities/gpu{gpu.minor}/mig"
    return [number for number in numbered(source.names(folder), "gi") if source.is_folder(f"{folder}/gi{number}")]


def _instance_of(source: Source, gpu: Gpu, entry: str) -> tuple[int, int]:
    """Return the place of MIG-GPU-<uuid>/<instance>/<compute instance> among its GPU's instances, and their count."""
    instances, wanted = _mig_instances(source, gpu), whole_number(entry.partition("/")[2].partition("/")[0])
    return (instances.index(wanted), len(instances)) if wanted in instances else (0, 1)


def _nvml(source: Source, *question: str) -> list[list[str]]:
    """Return the fields of each line that our NVML program prints."""
    script = os.path.join(os.path.dirname(__file__), "nvml.py")
    answer = source.output(["nvml", *question], [sys.executable, script, *question])
    return [line.split("\t") for line in answer.splitlines()]


def _answers(source: Source, question: str) -> dict[str, list[str]]:
    return {normal_address(address) or address: fields for address, *fields in _nvml(source, question)}


def near_nodes(source: Source) -> dict[str, frozenset[int]]:
    return {address: frozenset(numbered(nodes)) for address, nodes in _answers(source, "nodes").items()}


def counters(source: Source) -> dict[str, dict[str, int]]:
    pairs = {gpu: [field.partition("=") for field in fields] for gpu, fields in _answers(source, "health").items()}
    return {gpu: {name: whole_number(value) or 0 for name, _, value in own} for gpu, own in pairs.items()}


def links(source: Source, devices: Sequence[Device]) -> Links:
    """Count the NVLinks of each pair: their own, or as many as both have to the switches."""
    peers = {gpu: [normal_address(end) or end for end in ends] for gpu, ends in _answers(source, "links").items()}
    return {
        (one, other): f"NV{count}"
        for one, ours in peers.items()
        for other, theirs in peers.items()
        if one != other and (count := ours.count(other) or min(ours.count("switch"), theirs.count("switch")))
    }


def users(source: Source) -> Iterator[Use]:
    for address, fields in _answers(source, "users").items():
        numbers = [whole_number(field) or 0 for field in fields]
        yield from ((pid, address, memory) for pid, memory in zip(numbers[::2], numbers[1::2]) if pid)


def ask_nvml(source: Source) -> list[Gpu]:
    gpus = []
    for fields in _nvml(source):
        if len(fields) >= 3:
            address = normal_address(fields[0])
            minor = _from_procfs(source, address).minor if address else None
            gpus.append(Gpu(address, fields[1], fields[2], minor, slices=tuple(fields[3:])))
    return sorted(gpus, key=lambda gpu: bus_order(gpu.address))


def _visible(search: Search, gpus: list[Gpu], value: Optional[str]) -> list[Device]:
    if value is None:
        # With MIG enabled, CUDA shows a process one slice and none of the whole GPUs.
        sliced = [uuid for gpu in gpus for uuid in gpu.slices]
        entries = sliced[:1] or [str(position) for position in range(len(gpus))]
    else:
        entries = [entry.strip() for entry in value.split(",")]
    devices: list[Device] = []
    chosen = set()
    for entry in entries:
        if entry.startswith(("GPU-", "MIG-")) != entries[0].startswith(("GPU-", "MIG-")):
            break
        match = _match(entry, gpus)
        if match is None:
            break
        key, gpu, part = match
        if key in chosen:
            return []
        chosen.add(key)
        parts = len(gpu.slices) if entry.startswith("MIG-") and gpu.slices else 1
        if entry.startswith("MIG-GPU-"):
            part, parts = _instance_of(search.source, gpu, entry)
        selector = entry if entry.startswith(("GPU-", "MIG-")) else str(key)
        location = search.pci.locate(gpu.address)
        devices.append(Device(len(devices), search.vendor, location, selector, gpu.model, part=part, parts=parts))
    return devices


def _match(entry: str, gpus: list[Gpu]) -> Optional[tuple[Union[int, str], Gpu, int]]:
    """Return a key that is equal for entries that name one device, its GPU, and its place among the GPU's slices."""
    uuids = [gpu.uuid for gpu in gpus]
    if entry.startswith("MIG-GPU-"):
        parents = by_uuid(entry[4:].partition("/")[0], uuids)
        return entry, gpus[parents[0]] if len(parents) == 1 else Gpu(None), 0
    if entry.startswith("MIG-"):
        slices = [(gpu, part) for gpu in gpus for part in by_uuid(entry, gpu.slices)]
        if len(slices) == 1:
            return entry, *slices[0]
        return None if not gpus or any(gpu.slices for gpu in gpus) else (entry, Gpu(None), 0)
    if entry.startswith("GPU-"):
        positions = by_uuid(entry, uuids)
        if not positions and not all(uuids):
            return entry, Gpu(None), 0
        return (positions[0], gpus[positions[0]], 0) if len(positions) == 1 else None
    digits = re.match(r"\+?([0-9]{1,9})", entry)  # the driver reads entries as strtoul does
    position = int(digits[1]) if digits else len(gpus)
    return (position, gpus[position], 0) if position < len(gpus) else None


NVIDIA = Vendor(
    "nvidia",
    0x10DE,
    ("nvidiactl", "dxg"),
    (VARIABLE,),
    discover,
    release_file=TEGRA_RELEASE,
    links=links,
    near_nodes=near_nodes,
    users=users,
    counters=counters,
)
