"""The settings of HCCL, Ascend's communication library."""

from __future__ import annotations

from collections.abc import Mapping

from bindlaunch.errors import InputError, excerpt
from bindlaunch.idlist import whole_number

CONNECT_TIMEOUTS_S = range(120, 7201)
FIRST_PORT, PORTS_PER_JOB, PORT_RANGES = 60000, 32, 128


def base_port_variable(first_device: int, inherited: Mapping[str, str]) -> dict[str, str]:
    """Choose the host ports by the job's lowest physical device, which no other job on the host has."""
    if "HCCL_IF_BASE_PORT" in inherited or "HCCL_HOST_SOCKET_PORT_RANGE" in inherited:
        return {}
    return {"HCCL_IF_BASE_PORT": str(FIRST_PORT + PORTS_PER_JOB * (first_device % PORT_RANGES))}


def timeout_variable(chosen_s: int | None, inherited: Mapping[str, str]) -> dict[str, str]:
    if chosen_s:
        return {"HCCL_CONNECT_TIMEOUT": str(chosen_s)}
    value = inherited.get("HCCL_CONNECT_TIMEOUT")
    if value and whole_number(value.strip()) not in CONNECT_TIMEOUTS_S:
        raise InputError(
            f"HCCL_CONNECT_TIMEOUT={excerpt(value)} is not 120 to 7200 seconds, which HCCL demands; correct it"
        )
    return {}
