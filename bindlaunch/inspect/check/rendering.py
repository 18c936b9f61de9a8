"""An audit as a table and as JSON."""

from __future__ import annotations

import json
from typing import Any

from bindlaunch.idlist import format_ids
from bindlaunch.inspect.check.findings import Audit, Audited
from bindlaunch.inspect.check.waiting import Waiting
from bindlaunch.report.columns import printable, size, table

FORMAT = 1
NAMED_WAIT = 0.02


def audit_table(audit: Audit) -> str:
    heading = ["RANK", "PID", "CPUS", "THREADS", "BUSY", "CPU WAIT", "MEMORY BY NODE", "DEVICE", "ADAPTER"]
    rows = [heading, *map(_row, audit.ranks)]
    findings = [f"\n{printable(finding.text)}\n  remedy: {finding.remedy}\n" for finding in audit.findings]
    return table(rows) + ("".join(findings) or "\nno findings\n")


def _row(rank: Audited) -> list[str]:
    seen, pages = rank.seen, rank.seen.bytes_by_node
    total = sum((pages or {}).values())
    shares = ", ".join(
        f"{node}: {count / total:.0%}" for node, count in sorted((pages or {}).items()) if count > total / 200
    )
    return [
        "?" if seen.rank.rank is None else str(seen.rank.rank),
        str(seen.rank.pid),
        format_ids(rank.cpus),
        str(len(seen.threads)),
        str(sum(thread.busy for thread in seen.threads)),
        _wait(seen.waiting) if seen.waiting else "?",
        "cannot be read" if pages is None else f"{size(total)} ({shares})",
        f"{rank.device.pci or 'unknown'} ({rank.device_distance or '?'})" if rank.device else "-",
        f"{rank.nic.label} ({rank.nic_distance or '?'})" if rank.nic else "-",
    ]


def _wait(waiting: Waiting) -> str:
    return f"{waiting.waited:.0%}" + (f" ({waiting.taker})" if waiting.waited >= NAMED_WAIT else "")


def audit_json(audit: Audit) -> str:
    findings = [finding._asdict() for finding in audit.findings]
    return json.dumps({"format": FORMAT, "ranks": list(map(_document, audit.ranks)), "findings": findings}) + "\n"


def _document(rank: Audited) -> dict[str, Any]:
    seen, waiting = rank.seen, rank.seen.waiting
    return {
        "rank": seen.rank.rank,
        "local_rank": seen.rank.local_rank,
        "pid": seen.rank.pid,
        "cpus": sorted(rank.cpus),
        "planned_cpus": rank.planned and sorted(rank.planned),
        "threads": [{**thread._asdict(), "cpus": sorted(thread.cpus)} for thread in seen.threads],
        "main_pid": waiting and waiting.pid,
        "cpu_wait": waiting and round(waiting.waited, 3),
        "cpu_taken_by": waiting and {name: round(cpus, 3) for name, cpus in waiting.takers._asdict().items()},
        "memory_bytes_by_node": seen.bytes_by_node,
        "device": rank.device and {"pci": rank.device.pci, "node": rank.device.node, "distance": rank.device_distance},
        "nic": rank.nic and {"name": rank.nic.name, "port": rank.nic.port, "distance": rank.nic_distance},
    }
