"""`doctor`, and a launch's --doctor."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple, Optional

from bindlaunch.cli.command import Command, exactly
from bindlaunch.errors import PlacementError, abridged
from bindlaunch.inspect.doctor.diagnosis import diagnose
from bindlaunch.inspect.doctor.model import Diagnosis
from bindlaunch.inspect.doctor.rendering import diagnosis_json, diagnosis_text
from bindlaunch.notes import warning
from bindlaunch.options import values
from bindlaunch.options.declaration import FORMAT, Given, Option, TableOrJson, options_of, read
from bindlaunch.options.placement import Machine
from bindlaunch.planning.host import described_topology
from bindlaunch.planning.launch import Launch
from bindlaunch.policies.nics import is_named
from bindlaunch.topology.health import read_health
from bindlaunch.topology.model import Topology
from bindlaunch.topology.probe import open_source

HAS_FINDINGS = 1


class DoctorOptions(NamedTuple):
    format: Annotated[TableOrJson, FORMAT] = "table"
    ib_devices: Annotated[Optional[tuple[str, ...]], Option("LIST", "judge only these ports", values.names)] = None
    machine: Machine = Machine()


def doctor(given: Given, words: Sequence[str]) -> int:
    """Check this node or a capture before a job does: devices, PCIe links, ports, limits and
    kernel settings. It needs no root. The status is 1 if there are findings."""
    exactly(0, words, "doctor [--topology PATH]")
    options = read(DoctorOptions, given)
    topology = described_topology(options.machine)
    if absent := [name for name in options.ib_devices or () if not any(is_named(nic, [name]) for nic in topology.nics)]:
        raise PlacementError(f"--ib-devices: there is no port {abridged(absent)}", remedy="see `bindlaunch topo`")
    diagnosis = examine(topology, options.machine, options.ib_devices, os.environ)
    sys.stdout.write(diagnosis_json(diagnosis) if options.format == "json" else diagnosis_text(diagnosis))
    return HAS_FINDINGS if diagnosis.findings else 0


def examine(topology: Topology, machine: Machine, ports: Optional[Sequence[str]], env: Mapping[str, str]) -> Diagnosis:
    return diagnose(topology, read_health(open_source(machine.topology), topology), ports, env)


def examined(launch: Launch) -> Launch:
    """Refuse a node with a broken device or port, and add its other findings to the plan's warnings."""
    observed = launch.observed
    options, topology = observed.options, observed.host.topology._replace(devices=launch.job.devices)
    findings = examine(topology, options.machine, options.placement.ib_devices, observed.env).findings
    if broken := [finding for finding in findings if finding.broken]:
        text = f"--doctor refuses {options.machine.topology or os.uname().nodename}"
        remedies = "; ".join(dict.fromkeys(finding.remedy for finding in broken))
        raise PlacementError(f"{text}: {abridged([finding.text for finding in broken])}", remedy=remedies)
    if ("memlock", None) in options.supervision.ulimit:  # the launch itself lifts it
        findings = [finding for finding in findings if finding.kind != "locked-memory"]
    warnings = (warning(f"{finding.text}: {finding.cost}", remedy=finding.remedy) for finding in findings)
    return launch._replace(plan=launch.plan._replace(messages=(*launch.plan.messages, *warnings)))


doctor_command = Command(
    doctor,
    "[OPTIONS]",
    {"Options": options_of(DoctorOptions)},
    "bindlaunch doctor\nbindlaunch doctor --topology node.tar.gz --format json",
    runs_target=False,
)
