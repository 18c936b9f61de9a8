"""Captures of real machines, which are other people's files, checked against hwloc."""

import subprocess
import sys
from pathlib import Path

import pytest

from bindlaunch.idlist import parse_mask
from bindlaunch.topology.capture import capture
from bindlaunch.topology.probe import open_source, probe
from tests.support import needs
from tests.support.machines import KFD, Machine, buses, plan_on
from tests.support.running import call, output

pytestmark = needs.outside_files
FILES = sorted(needs.OUTSIDE.glob("machines/hwloc/*")) + sorted(needs.OUTSIDE.glob("machines/sysfs/*"))
each_machine = pytest.mark.parametrize("path", FILES or [None], ids=lambda path: path and path.name)


def by_hwloc(path):
    """Return the CPUs of each core, all CPUs, and the node numbers, counting what a cgroup forbids too."""
    from xml.etree import ElementTree

    if path.suffix != ".xml":
        Path("tree").mkdir()
        subprocess.run(["tar", "xf", path, "-C", "tree"], check=True)
        path = next(Path("tree").glob("sys"), None) or next(Path("tree").glob("*/sys"))
        path = path.parent
    elif path.name.endswith(".v3.xml"):  # Debian's hwloc cannot read format 3; its twin is the same machine
        path = path.with_name(path.name.replace(".v3", ""))
    text = output(
        call(
            "lstopo-no-graphics", "--disallowed", "--input", path, "--of", "xml", "-", env={"HWLOC_COMPONENTS": "-x86"}
        )
    )
    objects = list(ElementTree.fromstring(text).iter("object"))
    cores = {parse_mask(each.get("cpuset")) for each in objects if each.get("type") == "Core"}
    nodes = {int(each.get("os_index")) for each in objects if each.get("type") == "NUMANode"}
    return cores, parse_mask(objects[0].get("cpuset")), nodes


@needs.programs("lstopo-no-graphics")
@each_machine
def test_cores_cpus_and_nodes_agree_with_hwloc(path):
    topology = probe(open_source(str(path)), {})
    cores, cpus, nodes = by_hwloc(path)
    assert {cpu for core in topology.cores for cpu in core.cpus} == cpus
    if cores:
        assert {frozenset(core.cpus) for core in topology.cores} == cores
    else:  # the file's authors stripped its cores; hwloc then has none, and we need something to deal out
        assert len(topology.cores) == len(cpus) and "no cores" in topology.notes[0]
    # From sysfs, hwloc hides the nodes that are GPU memory. We list them, marked, to keep host memory off them.
    assert {node.id for node in topology.nodes if node.id in nodes or not node.device_memory} == nodes


@each_machine
def test_each_is_planned_and_its_capture_is_the_same_machine(path):
    source = open_source(str(path))
    topology = probe(source, {})
    Path("capture").write_bytes(capture(source))
    assert probe(open_source("capture"), {}) == topology
    for ranks in (None, 2, 7, "auto", "numa", "socket"):
        for rank in plan_on(topology, ranks, ib="single").ranks:
            assert rank.cpus and set(rank.cpus) <= topology.grant.cpus
            assert rank.memory.nodes and set(rank.memory.nodes) <= topology.grant.memory_nodes


@pytest.mark.parametrize(
    ("sample", "cards", "parts"), [("kfd_mi210", 8, 1), ("kfd_mi300x_cpx", 2, 8), ("kfd_mi308_partitioned", 8, 4)]
)
def test_published_kfd_trees(sample, cards, parts):
    files = {
        f"{KFD}/{path.parent.name}/properties": path.read_text()
        for path in needs.OUTSIDE.glob(f"samples/amd/{sample}/nodes/*/*")
    }
    machine = Machine().having(files)
    machine.pci(0xFF, "1002:0000", "0380", 0)
    topology = machine.probe()
    assert (len(topology.cards), len(topology.devices)) == (cards, cards * parts)
    assert parts > 1 or buses(topology.devices) == [0x63, 0x43, 0x03, 0x26, 0xE3, 0xC3, 0x83, 0xA3]


@pytest.mark.skipif(sys.version_info < (3, 11), reason=f"the judge needs Python 3.11 {needs.EXCUSED}")
def test_an_independent_judge_finds_every_promise_kept():
    output(call(sys.executable, needs.OUTSIDE / "acceptance/grade", timeout=600))
