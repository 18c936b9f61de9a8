"""AMD GPUs and Hygon DCUs, which share the KFD driver interface and HIP's numbering."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, Optional

from bindlaunch.idlist import numbered, whole_number
from bindlaunch.notes import Message, warning
from bindlaunch.topology.model import Accelerators, Device, Links, Runtime
from bindlaunch.topology.pci import DEVICES, VGA, Card
from bindlaunch.topology.source import Source
from bindlaunch.topology.vendors.model import Search, Use, Vendor
from bindlaunch.topology.vendors.visibility import by_uuid, cut_short

PCI_IDS = {"amd": 0x1002, "hygon": 0x1D94}
NODES = "sys/class/kfd/kfd/topology/nodes"
PROCESSES = "sys/class/kfd/kfd/proc"
ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
WHEN_BOUND = (("HSA_OVERRIDE_CPU_AFFINITY_DEBUG", "0"),)  # ROCr would give its own threads every CPU
XGMI, XGMI_LINK_MB_S = 11, 50_000
SERVER_VGA_CHIPS = (0x4752, 0x5159, 0x515E)  # Rage XL, Radeon 7000, ES1000
# The GPUs built into Ryzen processors, by KFD's gfx_target_version and by PCI device id
INTEGRATED_TARGETS = (90002, 90009, 90012, 100303, 100305, 100306, 100307, 110003, 110500, 110501, 110502, 110503)
INTEGRATED_CHIPS = (
    0x1114, 0x13C0, 0x1506, 0x150E, 0x1586, 0x15BF, 0x15C8, 0x15D8, 0x15DD, 0x15E7, 0x1636, 0x1638, 0x164C, 0x164E,
    0x1681, 0x1900, 0x1901,
)  # fmt: skip
MODELS = {
    0x738C: "MI100", 0x740F: "MI210", 0x7408: "MI250X", 0x740C: "MI250", 0x74A0: "MI300A", 0x74A1: "MI300X",
    0x74A2: "MI308X", 0x74A5: "MI325X", 0x74B5: "MI300X VF",
    0x54B7: "Z100", 0x55B7: "Z100L", 0x62B7: "K100", 0x6210: "K100_AI", 0x6211: "K100_AI",
}  # fmt: skip


class Gpu(NamedTuple):
    address: str
    device_id: Optional[int]
    vendor_id: Optional[int] = None
    uuid: Optional[str] = None
    opens: bool = True
    integrated: bool = False


def discover(search: Search) -> Accelerators:
    vendor_id, notes = PCI_IDS[search.vendor], list[Message]()
    cards = [card for card in search.cards if card.device_id not in SERVER_VGA_CHIPS]
    if search.source.is_folder(NODES):
        gpus = _from_kfd(search)
    else:
        cards = [card for card in cards if card.pci_class != VGA] or cards
        gpus = [_from_bus(search.source, card) for card in cards]
        if any(gpu.opens for gpu in gpus):
            text = f"the KFD driver's list of {search.vendor} devices is missing"
            notes.append(warning(text, remedy="assuming the order of the PCI bus"))
    ours = [gpu for gpu in gpus if gpu.vendor_id == vendor_id]
    wanted = {gpu.address for gpu in [gpu for gpu in ours if not gpu.integrated] or ours}
    parts = Counter(gpu.address for gpu in gpus)
    devices = []
    for index, (selector, position) in enumerate(_visible(gpus, search.env, notes)):
        gpu = gpus[position]
        if gpu.address in wanted:
            part = sum(other.address == gpu.address for other in gpus[:position])
            model = search.source.read(f"{DEVICES}/{gpu.address}/product_name") or MODELS.get(gpu.device_id or 0)
            location = search.pci.locate(gpu.address)
            devices.append(Device(index, search.vendor, location, str(selector), model, None, part, parts[gpu.address]))
    # A cgroup can hide a GPU from KFD, but not its twin on the bus from us.
    kinds = {gpu.device_id for gpu in gpus if gpu.address in wanted}
    addresses = wanted | {card.address for card in cards if card.device_id in kinds}
    # PyTorch reads CUDA_VISIBLE_DEVICES beside HIP's variable, so an inherited one must say the same.
    runtime = Runtime((HIP, CUDA) if CUDA in search.env else (HIP,), when_bound=WHEN_BOUND)
    integrated = bool(ours) and all(gpu.integrated for gpu in ours)
    return Accelerators(
        tuple(devices), tuple(map(search.pci.locate, addresses)), runtime, tuple(notes if ours else ()), integrated
    )


def _opens(source: Source, render_minors: list[int]) -> bool:
    has_driver = source.opens("dev/kfd") or source.opens("dev/mkfd")
    return has_driver and all(source.opens(f"dev/dri/renderD{minor}") for minor in render_minors)


def _from_bus(source: Source, card: Card) -> Gpu:
    minors = numbered(source.names(f"{DEVICES}/{card.address}/drm"), "renderD")
    opens = _opens(source, minors)
    return Gpu(card.address, card.device_id, card.vendor_id, None, opens, card.device_id in INTEGRATED_CHIPS)


def _properties(source: Source, folder: str) -> dict[str, int]:
    lines = (source.read(f"{folder}/properties") or "").splitlines()
    return {key: whole_number(value.strip()) or 0 for key, _, value in (line.partition(" ") for line in lines)}


def _address(fields: Mapping[str, int], known: Collection[Optional[str]]) -> str:
    location = fields.get("location_id", 0)
    slot = f"{fields.get('domain', 0):04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 0x1F:02x}"
    # A partition has its number where a PCI function's would be.
    return address if (address := f"{slot}.{location & 7}") in known else f"{slot}.0"


def links(source: Source, devices: Sequence[Device]) -> Links:
    """Name each xGMI path by how many links wide it is. One that leads over another GPU has no bandwidth, or number."""
    known = {device.location.pci for device in devices}
    nodes = {node: _properties(source, f"{NODES}/{node}") for node in numbered(source.names(NODES))}
    addresses = {node: _address(fields, known) for node, fields in nodes.items() if fields.get("simd_count")}
    found = {}
    for node, address in addresses.items():
        for folder in (f"{NODES}/{node}/p2p_links", f"{NODES}/{node}/io_links"):
            for link in (_properties(source, f"{folder}/{number}") for number in numbered(source.names(folder))):
                if link.get("type") == XGMI and (peer := addresses.get(link.get("node_to", -1), address)) != address:
                    found[address, peer] = f"XGMI{round(link.get('max_bandwidth', 0) / XGMI_LINK_MB_S) or ''}"
    return found


def _from_kfd(search: Search) -> list[Gpu]:
    source, gpus = search.source, []
    for node in numbered(source.names(NODES)):
        fields = _properties(source, f"{NODES}/{node}")
        if not fields.get("simd_count"):
            continue
        address = _address(fields, {card.address for card in search.cards})
        unique_id, minor = fields.get("unique_id"), fields.get("drm_render_minor")
        integrated = bool(fields.get("cpu_cores_count")) or fields.get("gfx_target_version") in INTEGRATED_TARGETS
        gpus.append(
            Gpu(
                address,
                fields.get("device_id"),
                source.integer(f"{DEVICES}/{address}/vendor", 16) or fields.get("vendor_id"),
                f"GPU-{unique_id:016x}".removesuffix("00000000") if unique_id else None,
                opens=_opens(source, [] if minor is None else [minor]),
                integrated=integrated,
            )
        )
    return gpus


def _visible(gpus: list[Gpu], env: Mapping[str, str], notes: list[Message]) -> list[tuple[int, int]]:
    """Apply ROCr's filter, then HIP's. Return each device's number between the two, and its place in `gpus`."""
    left = [position for position, gpu in enumerate(gpus) if gpu.opens]
    if ROCR in env:
        kept = _rocr_filter(env[ROCR], [gpus[position].uuid for position in left])
        notes += cut_short(ROCR, env[ROCR], len(kept), len(left))
        left = [left[number] for number in kept]
    variable = HIP if HIP in env else CUDA
    if variable not in env:
        return list(enumerate(left))
    kept = _hip_filter(env[variable], [gpus[position].uuid for position in left])
    for note in cut_short(variable, env[variable], len(kept), len(left)):
        within = warning(f"{note.text}. It counts within {ROCR}", remedy="unset one of the two")
        notes.append(within if ROCR in env else note)
    return [(number, left[number]) for number in kept]


def _rocr_filter(value: str, uuids: list[Optional[str]]) -> list[int]:
    kept: list[int] = []
    for entry in map(str.strip, value.split(",")):
        numbers = by_uuid(entry, uuids) if entry.upper().startswith("GPU-") else [whole_number(entry)]
        number = numbers[0] if len(numbers) == 1 else None
        if number is None or number >= len(uuids) or number in kept:
            break
        kept.append(number)
    return kept


def _hip_filter(value: str, uuids: list[Optional[str]]) -> list[int]:
    kept: list[int] = []
    for entry in value.split(","):
        if entry.startswith("GPU-") and entry[4:] == entry[4:].lower():
            number = next(iter(by_uuid(entry, uuids)), None)
        else:
            number = whole_number(entry) if entry == str(whole_number(entry)) else None
        if number is None or number >= len(uuids):
            break
        if number not in kept:
            kept.append(number)
    return kept


def users(source: Source) -> Iterator[Use]:
    for node in numbered(source.names(NODES)):
        gpu_id, fields = source.read(f"{NODES}/{node}/gpu_id"), _properties(source, f"{NODES}/{node}")
        for pid in numbered(source.names(PROCESSES)):
            if memory := source.integer(f"{PROCESSES}/{pid}/vram_{gpu_id}"):
                yield pid, _address(fields, source.names(DEVICES)), memory


AMD = Vendor("amd", PCI_IDS["amd"], ("kfd",), (ROCR, HIP, CUDA), discover, links=links, users=users)
HYGON = Vendor("hygon", PCI_IDS["hygon"], ("mkfd",), (ROCR, HIP, CUDA), discover, links=links, users=users)
