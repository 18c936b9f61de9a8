"""`topo` and `capture`."""

import json
import os
import sys
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, Optional

from bindlaunch import userfile
from bindlaunch.cli.command import Command, exactly
from bindlaunch.errors import InputError
from bindlaunch.messages import say
from bindlaunch.options.declaration import FORMAT, Given, options_of, read
from bindlaunch.options.placement import LOCALITY, TOPOLOGY, Machine, Placement
from bindlaunch.planning.host import find_task
from bindlaunch.policies.tasks import with_step_cpus
from bindlaunch.report.machine import machine_matrix, machine_tree
from bindlaunch.report.picture import picture
from bindlaunch.topology.capture import capture as archive
from bindlaunch.topology.cpus import online_cpus
from bindlaunch.topology.document import topology_document
from bindlaunch.topology.probe import open_source, probe
from bindlaunch.topology.processor import read_processor
from bindlaunch.topology.vendors import VISIBILITY_VARIABLES, with_links


class View(NamedTuple):
    format: Annotated[Literal["tree", "matrix", "json", "svg"], FORMAT] = "tree"


class Captured(NamedTuple):
    topology: Annotated[Optional[str], TOPOLOGY] = None
    locality: Annotated[Optional[str], LOCALITY] = None


def topo(given: Given, words: Sequence[str]) -> int:
    """Show the machine: sockets, NUMA nodes, caches, accelerators and adapters."""
    exactly(0, words, "topo [--topology PATH]")
    style, machine = read(View, given).format, read(Machine, given)
    source = open_source(machine.topology)
    topology = probe(source, os.environ, machine.vendor, machine.locality)
    if style == "json":
        processor = read_processor(source)
        document = {**topology_document(topology), "cpu_model": processor.model, "cpu_features": processor.features}
        text = json.dumps(document) + "\n"
    elif style == "svg":
        text = picture(topology)
    elif style == "matrix":
        text = machine_matrix(with_links(topology, source))
    else:
        text = machine_tree(topology, read_processor(source))
    sys.stdout.write(text)
    return 0


def capture(given: Given, words: Sequence[str]) -> int:
    """Save this machine in one small archive, from which --topology makes the same plans
    anywhere. It holds no host name, serial number or network address."""
    exactly(1, words, "capture FILE.tar.gz")
    path = words[0]
    if userfile.holds_data(path):
        raise InputError(f"{path} exists", remedy="remove it, or choose another name")
    stored, locality = read(Captured, given)
    source = open_source(stored)
    if not stored and not online_cpus(source):
        raise InputError(
            "/sys cannot be read, so there is nothing to capture", remedy="mount it, or leave the container"
        )
    topology = probe(source, {}, "none")
    task = None if stored else find_task(os.environ, topology)
    grant = (with_step_cpus(topology, Placement(), task) if task else topology).grant
    userfile.replace(path, archive(source, grant, locality))
    if in_force := [name for name in VISIBILITY_VARIABLES if name in os.environ]:
        say(f"a capture holds no variables; set {' and '.join(in_force)} again where you use it")
    return 0


topo_command = Command(
    topo,
    "[OPTIONS]",
    {"Options": options_of(View, Machine)},
    "bindlaunch topo\nbindlaunch topo --format matrix",
    runs_target=False,
)
capture_command = Command(
    capture,
    "[OPTIONS] FILE",
    {"Options": options_of(Captured)},
    "srun -N1 bindlaunch capture node.tar.gz\nbindlaunch plan --topology node.tar.gz --nproc_per_node 8",
    runs_target=False,
)
