"""Compare nodes: equal ones fold into one line, and the odd ones say how they differ from most."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from bindlaunch.errors import counted
from bindlaunch.idlist import format_ids
from bindlaunch.inspect.doctor.model import Finding
from bindlaunch.inspect.doctor.rendering import finding_text
from bindlaunch.policies.plan import Plan
from bindlaunch.report.columns import printable
from bindlaunch.topology.model import Topology

FORMAT = 1
MEMORY = "memory in GiB"
MEMORY_TOLERANCE = 0.03  # equal machines differ by what their firmware keeps
HEADLINE = ("sockets", "cores", "threads a core", "NUMA nodes", "devices", "active ports")
Facts = Mapping[str, str]


class Group(NamedTuple):
    hosts: list[str]
    facts: Facts


def machine_facts(topology: Topology) -> Facts:
    models = Counter(f"{device.vendor} {device.model or 'device'}" for device in topology.devices)
    facts = {
        "sockets": len({core.socket for core in topology.cores}),
        "cores": len(topology.cores),
        "threads a core": max(len(core.cpus) for core in topology.cores),
        "NUMA nodes": len(topology.nodes),
        MEMORY: round(sum(node.memory_bytes or 0 for node in topology.nodes) / (1 << 30)),
        "allowed CPUs": len(topology.grant.cpus),
        "devices": " + ".join(f"{count} x {model}" for model, count in models.items()) or "none",
        "devices' nodes": ",".join(str(device.location.node) for device in topology.devices),
        "active ports": sum(nic.active for nic in topology.nics),
        "notes": "; ".join(topology.notes),
    }
    for nic in topology.nics:
        facts[f"port {nic.label}"] = (
            f"{nic.kind} {f'{nic.gbps:g} Gb/s' if nic.gbps else 'up'}" if nic.active else nic.obstacle
        )
    return {name: str(value) for name, value in facts.items() if value != ""}


def plan_facts(plan: Plan) -> Facts:
    """Which cores Slurm happened to grant is no difference; how many a rank gets is."""
    return {
        "ranks": str(len(plan.ranks)),
        "cores a rank": format_ids(rank.cores for rank in plan.ranks),
        "ranks' adapters": " ".join(nic.label for rank in plan.ranks for nic in rank.nics) or "none",
    }


def fold(nodes: Mapping[str, Facts]) -> list[Group]:
    """Group equal nodes, the largest group first."""
    groups: list[Group] = []
    for host in sorted(nodes, key=lambda host: (len(host), host)):
        like = next((group for group in groups if not any(differences(nodes[host], group.facts))), None)
        if like:
            like.hosts.append(host)
        else:
            groups.append(Group([host], nodes[host]))
    return sorted(groups, key=lambda group: (-len(group.hosts), "error" in group.facts))


def differences(ours: Facts, usual: Facts) -> Iterator[str]:
    for name in {**usual, **ours} if ours.keys() != {"error"} else ours:
        mine, theirs = ours.get(name, "missing"), usual.get(name, "none")
        near = (
            name == MEMORY
            and name in ours.keys() & usual.keys()
            and abs(int(mine) - int(theirs)) <= max(1, MEMORY_TOLERANCE * int(theirs))
        )
        if ours.get(name) != usual.get(name) and not near:
            yield f"{name}: {mine}" + ("" if name in ("error", "notes") and name in ours else f", not {theirs}")


def survey_text(groups: Sequence[Group], found: Mapping[Finding, Sequence[str]]) -> str:
    usual = groups[0].facts
    summary = ", ".join(
        f"{name} {usual[name]}" for name in (*HEADLINE, "ranks", "cores a rank", "error") if name in usual
    )
    lines = [f"{_host_list(groups[0].hosts)} ({counted(len(groups[0].hosts), 'node')}): {summary}"]
    for group in groups[1:]:
        lines.append(f"{_host_list(group.hosts)} {'differs' if len(group.hosts) == 1 else 'differ'}:")
        lines += [f"  {difference}" for difference in differences(group.facts, usual)]
    findings = (f"{printable(_host_list(hosts))}: {finding_text(finding)}" for finding, hosts in found.items())
    return "".join((*(f"{printable(line)}\n" for line in lines), *findings))


def fold_findings(nodes: Mapping[str, Sequence[Finding]]) -> dict[Finding, list[str]]:
    """Return each finding once, with its hosts, the broken first."""
    found: dict[Finding, list[str]] = {}
    for host in sorted(nodes, key=lambda host: (len(host), host)):
        for finding in nodes[host]:
            found.setdefault(finding, []).append(host)
    return dict(sorted(found.items(), key=lambda pair: not pair[0].broken))


def survey_json(groups: Sequence[Group], found: Mapping[Finding, Sequence[str]]) -> str:
    documents = [
        {**group._asdict(), "differences": list(differences(group.facts, groups[0].facts))} for group in groups
    ]
    findings = [{**finding._asdict(), "hosts": hosts} for finding, hosts in found.items()]
    return json.dumps({"format": FORMAT, "groups": documents, "findings": findings}) + "\n"


def _host_list(hosts: Sequence[str]) -> str:
    """Write the names as Slurm does, ready for --exclude."""
    families: dict[tuple[str, int, str], list[int]] = {}
    for host in hosts:
        parts = re.fullmatch(r"([^.]*?)([0-9]{1,9})([^0-9.]*(?:\..*)?)", host)
        key = (parts[1], len(parts[2]), parts[3]) if parts else (host, 0, "")
        families.setdefault(key, []).extend([int(parts[2])] if parts else [])
    names = []
    for (start, width, end), numbers in families.items():
        listed = ",".join(
            "-".join(number.zfill(width) for number in run.split("-")) for run in format_ids(numbers).split(",")
        )
        names.append(f"{start}[{listed}]{end}" if len(numbers) > 1 else f"{start}{listed}{end}")
    return ",".join(names)
