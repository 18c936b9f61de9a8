"""What a check is given, and what comes of all checks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from bindlaunch.topology.health import Health
from bindlaunch.topology.model import Nic, Topology


class Subject(NamedTuple):
    topology: Topology  # with only the devices that are to be judged
    health: Health
    ports: Sequence[Nic]  # those that the job could use
    named_ports: Sequence[str]  # by --ib-devices


class Finding(NamedTuple):
    kind: str
    text: str
    cost: str
    remedy: str
    broken: bool = False  # a job would fail, and not only be slow


class Diagnosis(NamedTuple):
    findings: list[Finding]
    sound: list[str]
    unread: dict[str, str]  # why each of these checks could not be made, or not in full
