"""`topo` and `capture`."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence

from bindlaunch import userfile
from bindlaunch.cli.command import Command, exactly
from bindlaunch.errors import InputError
from bindlaunch.messages import say
from bindlaunch.options.launch import MACHINE, Given, format_option, parse_own
from bindlaunch.options.placement import Placement
from bindlaunch.planning.observe import find_task
from bindlaunch.policies.tasks import with_step_cpus
from bindlaunch.report.machine import machine_matrix, machine_tree
from bindlaunch.topology.cpus import online_cpus
from bindlaunch.topology.document import topology_document
from bindlaunch.topology.probe import open_source, probe
from bindlaunch.topology.processor import read_processor
from bindlaunch.topology.vendors import VISIBILITY_VARIABLES

TOPO_OPTIONS = (format_option("tree", "matrix", "json", "svg"), *MACHINE)


def topo(given: Given, words: Sequence[str]) -> int:
    """Show the machine: sockets, NUMA nodes, caches, accelerators and adapters."""
    exactly(0, words, "topo [--topology PATH]")
    options = parse_own(given, TOPO_OPTIONS)
    source = open_source(options.get("topology"))
    topology, style = probe(source, os.environ, options.get("vendor")), options.get("format", "tree")
    if style == "json":
        processor = read_processor(source)
        document = {**topology_document(topology), "cpu_model": processor.model, "cpu_features": processor.features}
        text = json.dumps(document) + "\n"
    elif style == "svg":
        from bindlaunch.report.picture import picture

        text = picture(topology)
    else:
        text = machine_matrix(topology) if style == "matrix" else machine_tree(topology, read_processor(source))
    sys.stdout.write(text)
    return 0


def capture(given: Given, words: Sequence[str]) -> int:
    """Save this machine in one small archive, from which --topology makes the same plans
    anywhere. It holds no host name, serial number or network address."""
    from bindlaunch.topology.capture import capture

    exactly(1, words, "capture FILE.tar.gz")
    path = words[0]
    if userfile.holds_data(path):
        raise InputError(f"{path} exists", remedy="remove it, or choose another name")
    stored = parse_own(given, MACHINE).get("topology")
    source = open_source(stored)
    if not stored and not online_cpus(source):
        raise InputError(
            "/sys cannot be read, so there is nothing to capture", remedy="mount it, or leave the container"
        )
    topology = probe(source, {}, "none")
    task = None if stored else find_task(os.environ, topology)
    userfile.replace(path, capture(source, (with_step_cpus(topology, Placement(), task) if task else topology).grant))
    if in_force := [name for name in VISIBILITY_VARIABLES if name in os.environ]:
        say(f"a capture holds no variables; set {' and '.join(in_force)} again where you use it")
    return 0


topo_command = Command(
    topo, "[OPTIONS]", {"Options": TOPO_OPTIONS}, "bindlaunch topo\nbindlaunch topo --format matrix", runs_target=False
)
capture_command = Command(
    capture,
    "[OPTIONS] FILE",
    {"Options": MACHINE[:1]},
    "srun -N1 bindlaunch capture node.tar.gz\nbindlaunch plan --topology node.tar.gz --nproc_per_node 8",
    runs_target=False,
)
