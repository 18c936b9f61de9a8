"""The settings of HCCL, Ascend's communication library."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping

from bindlaunch.errors import InputError, excerpt
from bindlaunch.idlist import whole_number
from bindlaunch.topology.model import Device
from bindlaunch.topology.vendors.ascend import ASCEND

CONNECT_TIMEOUTS_S = range(120, 7201)
FIRST_PORT, PORTS_PER_JOB, PORT_RANGES = 60000, 32, 128


def npu_ids(devices: Iterable[Device]) -> list[int]:
    return [device.physical_id or 0 for device in npus(devices)]


def npus(devices: Iterable[Device]) -> list[Device]:
    return [device for device in devices if device.vendor == ASCEND.name]


def shared_port_range(lowest: Mapping[str, int]) -> int:
    """From each server's lowest device, return one range for all, which their other jobs are unlikely to have."""
    if len(set(lowest.values())) == 1:
        return min(lowest.values())
    return PORT_RANGES // 2 + zlib.crc32(ascii(lowest).encode()) % (PORT_RANGES // 2)


def base_port_variable(port_range: int, inherited: Mapping[str, str]) -> dict[str, str]:
    """As its range, a job on one host takes its lowest physical device, which no other job there has."""
    if "HCCL_IF_BASE_PORT" in inherited or "HCCL_HOST_SOCKET_PORT_RANGE" in inherited:
        return {}
    return {"HCCL_IF_BASE_PORT": str(FIRST_PORT + PORTS_PER_JOB * (port_range % PORT_RANGES))}


def timeout_variable(chosen_s: int | None, inherited: Mapping[str, str]) -> dict[str, str]:
    if chosen_s:
        return {"HCCL_CONNECT_TIMEOUT": str(chosen_s)}
    value = inherited.get("HCCL_CONNECT_TIMEOUT")
    if value and whole_number(value.strip()) not in CONNECT_TIMEOUTS_S:
        raise InputError(
            f"HCCL_CONNECT_TIMEOUT={excerpt(value)} is not 120 to 7200 seconds, which HCCL demands", remedy="correct it"
        )
    return {}
