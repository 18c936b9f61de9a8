"""A diagnosis as text and as JSON."""

from __future__ import annotations

import json

from bindlaunch.inspect.doctor.model import Diagnosis, Finding
from bindlaunch.report.columns import printable

FORMAT = 1


def finding_text(finding: Finding) -> str:
    heading = f"{'broken: ' if finding.broken else ''}{printable(finding.text)}"
    return f"{heading}\n  cost: {finding.cost}\n  remedy: {printable(finding.remedy)}\n"


def diagnosis_text(diagnosis: Diagnosis) -> str:
    if not any(diagnosis):
        return "no findings: there is no accelerator or RDMA adapter to check\n"
    lines = [f"sound: {', '.join(diagnosis.sound)}"] if diagnosis.sound else []
    lines += [f"not checked: {check}: {printable(why)}" for check, why in diagnosis.unread.items()]
    findings = "".join(map(finding_text, diagnosis.findings)) or "no findings\n"
    return "\n".join([findings, *lines]) + "\n"


def diagnosis_json(diagnosis: Diagnosis) -> str:
    findings = [finding._asdict() for finding in diagnosis.findings]
    return json.dumps({"format": FORMAT, **diagnosis._asdict(), "findings": findings}) + "\n"
