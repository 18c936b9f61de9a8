"""Choose the checks that concern a node, and add up their verdicts."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence

from bindlaunch.inspect.doctor import checks
from bindlaunch.inspect.doctor.model import Diagnosis, Finding, Subject
from bindlaunch.policies.nics import is_named, nccl_allows
from bindlaunch.topology.health import Health
from bindlaunch.topology.model import NVSWITCH, Topology

GRACE_MODELS = r"\bG[HB][0-9]"


def diagnose(
    topology: Topology, health: Health, named_ports: Sequence[str] | None, env: Mapping[str, str]
) -> Diagnosis:
    hca = topology.nccl_setting("NCCL_IB_HCA", env)
    ports = [nic for nic in topology.nics if nic.label in health.port_states and (not hca or nccl_allows(hca, nic))]
    ports = [nic for nic in ports if (is_named(nic, named_ports) if named_ports else nic.kind != NVSWITCH)]
    diagnosis, subject = Diagnosis([], [], {}), Subject(topology, health, ports, named_ports or ())
    for check in _checks_for(subject):
        name, verdicts = check.__name__.replace("_", "-"), list(dict.fromkeys(check(subject)))
        diagnosis.findings.extend(verdict for verdict in verdicts if isinstance(verdict, Finding))
        diagnosis.unread.update((name, verdict) for verdict in verdicts if isinstance(verdict, str))
        if not verdicts:
            diagnosis.sound.append(name)
    return diagnosis


def _checks_for(subject: Subject) -> list[Callable[[Subject], checks.Verdicts]]:
    topology = subject.topology
    vendors = {device.vendor for device in topology.devices}
    fabrics = {nic.kind for nic in subject.ports if nic.active}
    is_server = len(topology.cards) > 1 or (vendors and fabrics)
    # Grace wants its IOMMU on, and of other vendors' wishes nothing is known.
    is_grace = any(re.search(GRACE_MODELS, device.model or "") for device in topology.devices)
    has_peers = is_server and vendors & {"nvidia", "amd"} and not is_grace
    conditions = {
        checks.devices: topology.cards or vendors,
        checks.memory_errors: vendors,
        checks.throttling: vendors,
        checks.locality: vendors and len(topology.sockets_by_node()) > 1,
        checks.pcie_links: vendors or fabrics,
        checks.adapter_ports: subject.ports,
        checks.locked_memory: fabrics,
        checks.gpudirect: "nvidia" in vendors and fabrics & {"infiniband", "roce"},
        checks.iommu: has_peers,
        checks.acs: has_peers,
        checks.shared_memory: vendors,
        checks.numa_balancing: vendors and len(topology.nodes) > 1,
        checks.governor: is_server,
    }
    return [check for check, holds in conditions.items() if holds]
