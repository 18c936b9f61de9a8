"""The model as JSON values."""

from __future__ import annotations

from typing import Any

from bindlaunch.topology.model import Device, Nic, Topology

FORMAT = 1


def device_document(device: Device) -> dict[str, Any]:
    return {
        "index": device.index,
        "pci": device.location.pci,
        "vendor": device.vendor,
        "node": device.location.node,
        "model": device.model,
        "physical_id": device.physical_id,
    }


def nic_document(nic: Nic) -> dict[str, Any]:
    return {
        "name": nic.name,
        "port": nic.port,
        "kind": nic.kind,
        "active": nic.active,
        "gbps": nic.gbps,
        "pci": nic.location.pci,
        "node": nic.location.node,
    }


def topology_document(topology: Topology) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "notes": list(topology.notes),
        "locality": topology.locality,
        "cores": [{**core._asdict(), "cpus": list(core.cpus)} for core in topology.cores],
        "allowed_cpus": sorted(topology.grant.cpus),
        "allowed_nodes": sorted(topology.grant.memory_nodes),
        "cpu_quota": topology.grant.cpu_quota,
        "nodes": [
            {
                "id": node.id,
                "memory_bytes": node.memory_bytes,
                "device_memory": node.device_memory,
                "distances": {str(other): distance for other, distance in node.distances.items()},
            }
            for node in topology.nodes
        ],
        "devices": [device_document(device) for device in topology.devices],
        "nics": [nic_document(nic) for nic in topology.nics],
    }
