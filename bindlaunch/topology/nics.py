"""Network adapters: RDMA devices with their ports, and Slingshot."""

from __future__ import annotations

from bindlaunch.idlist import numbered, whole_number
from bindlaunch.topology.model import NVSWITCH, Nic
from bindlaunch.topology.pci import PciTree, normal_address
from bindlaunch.topology.source import Source

RDMA = "sys/class/infiniband"
SLINGSHOT = "sys/class/cxi"
ACTIVE = "4"
AMAZON = 0x1D0F
CONNECTX_7, MANAGEMENT_SUBSYSTEM, MANAGEMENT_MARK = 0x1021, 0x0087, "SMDL=SW_MNG"


def read_nics(source: Source, pci: PciTree) -> tuple[Nic, ...]:
    nics = []
    for name in sorted(source.names(RDMA), key=_natural_order):
        if name.startswith("smi") and name[3:].isdigit():  # manages the planes of the adapter on the same function
            continue
        folder = f"{RDMA}/{name}"
        location = pci.locate_path(f"{folder}/device")
        special, opens = _special_kind(source, f"{folder}/device"), adapter_opens(source, name)
        parent = normal_address((source.resolve(f"{folder}/device/physfn") or "").rpartition("/")[2])
        for port in numbered(source.names(f"{folder}/ports")):
            state, layer, rate = (
                source.read(f"{folder}/ports/{port}/{file}") for file in ("state", "link_layer", "rate")
            )
            active = opens and (state or "").partition(":")[0] == ACTIVE
            nics.append(Nic(name, port, special or _kind(name, layer), active, _gbps(rate), location, parent, opens))
    for number in numbered(source.names(SLINGSHOT), "cxi"):
        device = f"{SLINGSHOT}/cxi{number}/device"
        active = source.read(f"{device}/port/0/link/state") in (None, "up")
        nics.append(Nic(f"cxi{number}", 1, "slingshot", active, None, pci.locate_path(device)))
    return tuple(nics)


def _special_kind(source: Source, device: str) -> str | None:
    if source.integer(f"{device}/vendor", 16) == AMAZON:
        return "efa"
    # A card for data has 8 lanes or more. That also spares it the reading of its VPD, which is slow, and root's alone.
    if source.integer(f"{device}/device", 16) != CONNECTX_7 or (source.integer(f"{device}/max_link_width") or 0) > 4:
        return None
    by_id = source.integer(f"{device}/subsystem_device", 16) == MANAGEMENT_SUBSYSTEM
    return NVSWITCH if by_id or MANAGEMENT_MARK in (source.read(f"{device}/vpd") or "") else None


def _kind(name: str, link_layer: str | None) -> str:
    if name.startswith(("hfi1", "opa")):
        return "omnipath"
    return "infiniband" if link_layer == "InfiniBand" else "roce" if link_layer else "unknown"


def adapter_opens(source: Source, name: str) -> bool:
    """A container lists all the host's adapters but may have been given only some."""
    verbs = numbered(source.names(f"{RDMA}/{name}/device/infiniband_verbs"), "uverbs")
    return not verbs or any(source.opens(f"dev/infiniband/uverbs{number}") for number in verbs)


def _gbps(rate: str | None) -> float | None:
    number = (rate or "").partition(" ")[0]
    return float(number) or None if whole_number(number.replace(".", "", 1)) else None


def _natural_order(name: str) -> tuple[str, int]:
    stem = name.rstrip("0123456789")
    return stem, whole_number(name[len(stem) :]) or 0
