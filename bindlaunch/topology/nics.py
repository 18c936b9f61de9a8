"""Network adapters: RDMA devices with their ports, and Slingshot."""

from __future__ import annotations

from bindlaunch.idlist import numbered, whole_number
from bindlaunch.topology.model import Nic
from bindlaunch.topology.pci import PciTree, normal_address
from bindlaunch.topology.source import Source

RDMA = "sys/class/infiniband"
SLINGSHOT = "sys/class/cxi"
ACTIVE = "4"
AMAZON = 0x1D0F


def read_nics(source: Source, pci: PciTree) -> tuple[Nic, ...]:
    nics = []
    for name in sorted(source.names(RDMA), key=_natural_order):
        folder = f"{RDMA}/{name}"
        location = pci.locate_path(f"{folder}/device")
        is_efa = source.integer(f"{folder}/device/vendor", 16) == AMAZON
        opens = _opens(source, folder)
        parent = normal_address((source.resolve(f"{folder}/device/physfn") or "").rpartition("/")[2])
        for port in numbered(source.names(f"{folder}/ports")):
            state, layer, rate = (
                source.read(f"{folder}/ports/{port}/{file}") for file in ("state", "link_layer", "rate")
            )
            active = opens and (state or "").partition(":")[0] == ACTIVE
            kind = "efa" if is_efa else _kind(name, layer)
            nics.append(Nic(name, port, kind, active, _gbps(rate), location, parent))
    for number in numbered(source.names(SLINGSHOT), "cxi"):
        device = f"{SLINGSHOT}/cxi{number}/device"
        active = source.read(f"{device}/port/0/link/state") in (None, "up")
        nics.append(Nic(f"cxi{number}", 1, "slingshot", active, None, pci.locate_path(device)))
    return tuple(nics)


def _kind(name: str, link_layer: str | None) -> str:
    if name.startswith(("hfi1", "opa")):
        return "omnipath"
    return "infiniband" if link_layer == "InfiniBand" else "roce" if link_layer else "unknown"


def _opens(source: Source, folder: str) -> bool:
    """A container lists all the host's adapters but may have been given only some."""
    verbs = numbered(source.names(f"{folder}/device/infiniband_verbs"), "uverbs")
    return not verbs or any(source.opens(f"dev/infiniband/uverbs{number}") for number in verbs)


def _gbps(rate: str | None) -> float | None:
    number = (rate or "").partition(" ")[0]
    return float(number) or None if whole_number(number.replace(".", "", 1)) else None


def _natural_order(name: str) -> tuple[str, int]:
    stem = name.rstrip("0123456789")
    return stem, whole_number(name[len(stem) :]) or 0
