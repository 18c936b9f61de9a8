"""Virtual machines whose sysfs hides where things sit."""

import contextlib
import gzip
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bindlaunch.errors import InputError
from bindlaunch.topology.capture import capture
from bindlaunch.topology.nccl import DEFAULT_TOPOLOGY, topology_file
from bindlaunch.topology.probe import open_source, probe
from bindlaunch.topology.source import LiveSource
from bindlaunch.topology.vendors.nvidia import near_nodes
from tests.support.machines import Machine, cpus_of, plan_on, stand_in_nvml
from tests.support.running import output, planned, refusal, run, write

# The first two GPUs are on node 1, and each shares a switch with the adapter of the other's number.
XML = """<!-- of a made-up cloud -->
<system version="1">
  <cpu numaid="7" affinity="00000000,0000f0f0" host_hash="0x5ec2e7">
    <pci busid="ffff:ff:01.0" class="0x060400"><pci busid="0000:01:00.0"/><pci busid="0000:12:00.0"/></pci>
    <pci busid="ffff:ff:02.0" class="0x060400"><pci busid="0000:02:00.0"/><pci busid="0000:11:00.0"/></pci>
  </cpu>
  <cpu numaid="0">
    <pci busid="ffff:ff:03.0"><pci busid="0000:03:00.0"/><pci busid="0000:04:00.0"/><pci busid="0000:13:00.0"/></pci>
  </cpu>
</system>
"""
MATRIX = """\t\x1b[4mGPU0\tGPU1\tGPU2\tGPU3\tNIC0\tNIC1\tNIC2\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m
GPU0\t X \tNV4\tSYS\tSYS\tPXB\tNODE\tSYS\t4-7,12-15\t1\t\t0
GPU1\tNV4\t X \tSYS\tSYS\tNODE\tPXB\tSYS\t4-7,12-15\tN/A\t\tN/A
GPU2\tSYS\tSYS\t X \tNV4\tSYS\tSYS\tPIX\t\t0\t\tN/A
GPU3\tSYS\tSYS\tNV4\t X \tSYS\tSYS\tPIX\t0-3,8-11\t0\t\tN/A
NIC0\tPXB\tNODE\tSYS\tSYS\t X \tNODE\tSYS\t\t\t\t
NIC1\tNODE\tPXB\tSYS\tSYS\tNODE\t X \tSYS
NIC2\tSYS\tSYS\tPIX\tPIX\tSYS\tSYS\t X

Legend:

  X    = Self
  SYS  = across nodes

NIC Legend:

  NIC0: mlx5_1
  NIC1: mlx5_0
  NIC2: mlx5_2
"""
RIGHT = (["4-5,12-13", "6-7,14-15", "0-1,8-9", "2-3,10-11"], ["mlx5_1", "mlx5_0", "mlx5_2", "mlx5_2"])


def cloud(nodes=(-1, -1, -1, -1)):
    machine = Machine()
    for bus, node in enumerate(nodes, 1):
        machine.nvidia(bus, node)
    return machine.nic("mlx5_0", 0x11, -1).nic("mlx5_1", 0x12, -1).nic("mlx5_2", "0000:13:00.1", -1)


def placed(topology):
    plan = plan_on(topology, 4, ib="single")
    return cpus_of(plan), [rank.nics[0].name for rank in plan.ranks]


def old_names(text):
    return text.partition("NIC Legend")[0].replace("NIC0", "mlx5_1").replace("NIC1", "mlx5_0").replace("NIC2", "mlx5_2")


@pytest.mark.parametrize(
    "content",
    [
        XML.encode(),
        f'<?xml version="1.0" encoding="UTF-16"?>\n{XML}'.replace("\n", "\r\n").encode("utf-16"),
        MATRIX.encode(),
        f"$ nvidia-smi topo -m\n{MATRIX.expandtabs()}".replace("\x1b", "").replace("\n", "\r\n").encode("utf-8-sig"),
        MATRIX.replace("PXB\tNODE", "PXBNODE").replace("\t", "\xa0").encode(),
        old_names(MATRIX).encode(),
        f"Dell XE9680\n{MATRIX}".encode(),
        MATRIX.replace("12-15\t1", "12-15\t0").replace("8-11\t0", "8-11\t3").encode(),
        re.sub(r'numaid="(.)"( affinity="\S*")?', r'numaid="\1" affinity="f"', XML.replace('"7"', '"1"')).encode(),
    ],
    ids=["xml", "windows", "matrix", "pasted", "from a web page", "old driver", "titled", "other nodes", "one mask"],
)
def test_a_named_file_gives_nodes_and_switches_and_a_capture_keeps_them(content):
    Path("file").write_bytes(content)
    topology = cloud().probe(locality="file")
    assert placed(topology) == RIGHT != placed(cloud().probe())
    assert "locality comes from" in plan_on(topology, 4).remarks[0] and not plan_on(topology, 4).warnings
    Path("capture").write_bytes(capture(cloud().source(), locality="file"))
    assert probe(open_source("capture"), {})._replace(messages=()) == topology._replace(messages=())
    assert b"5ec2e7" not in gzip.decompress(Path("capture").read_bytes())


def test_the_commands_take_it_and_say_where_it_came_from():
    machine = ("--topology", cloud().write(), "--locality", write("topo.txt", MATRIX))
    assert "nvidia-smi's matrix" in planned(*machine)["notes"][0]
    assert "nvidia 0  -         NV4       -         -" in output(run("topo", *machine, "--format", "matrix"))
    output(run("capture", *machine, "kept.tar.gz"))
    assert '"locality": "nvidia-smi' in output(run("topo", "--topology", "kept.tar.gz", "--format", "json"))
    assert "cannot read the locality file" in refusal(run("plan", "--locality", "missing.xml"))


@pytest.mark.parametrize("files", [{DEFAULT_TOPOLOGY: XML}, {"etc/nccl.conf": "NCCL_TOPO_FILE=/t.xml", "t.xml": XML}])
def test_the_file_is_found_where_nccl_finds_it(files):
    assert placed(cloud().having(files).probe()) == RIGHT


def test_nccls_variable_outranks_its_files_on_this_machine_alone():
    env = {"NCCL_CONF_FILE": str(write("own.conf", "NCCL_TOPO_FILE=/of/the/file.xml"))}
    assert topology_file(LiveSource(), env) == "of/the/file.xml"
    assert topology_file(LiveSource(), {**env, "NCCL_TOPO_FILE": "/mine.xml"}) == "mine.xml"
    assert topology_file(cloud().source(), {"NCCL_TOPO_FILE": "/mine.xml"}) is None


def test_what_sysfs_knows_stands():
    topology = cloud(nodes=(0, 0, 1, 1)).having({DEFAULT_TOPOLOGY: XML}).probe()
    assert [device.location.node for device in topology.devices] == [0, 0, 1, 1] and placed(topology)[1] == RIGHT[1]
    knowing = Machine().nvidia(1, 0, "a").nic("mlx5_0", 0x11, 0, "a")
    assert knowing.probe() == knowing.having({DEFAULT_TOPOLOGY: "damaged, and never read"}).probe()
    assert "adds nothing" in knowing.probe(locality=write("t.xml", XML)).notes[0]


def test_with_no_file_nvml_is_asked_for_the_nodes(monkeypatch):
    answer = "".join(f"00000000:0{bus}:00.0\t{nodes}\n" for bus, nodes in enumerate(("1", "1\t9", "0", "0\t1"), 1))
    topology = cloud().having({"commands/nvml_nodes": answer}).probe()
    assert [device.location.node for device in topology.devices] == [1, 1, 0, None] and "driver" in topology.notes[0]
    stand_in_nvml(monkeypatch, [{"PciInfo": "00000000:0A:00.0", "MemoryAffinity": [2, 1]}, {"PciInfo": "0:b:0.0"}])
    assert near_nodes(LiveSource()) == {"0000:0a:00.0": {1, 64}, "0000:0b:00.0": set()}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (XML.replace('"0000:0', '"0001:0'), "matches none"),
        (XML[:200], "XML is damaged"),
        ("<topology/>", "its root is 'topology'"),
        (XML.replace("ffff:ff:01.0", "switch"), "'switch' is no PCI address"),
        (XML.replace("0000f0f0", "0-7"), "not a hexadecimal mask"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><system/>', "entities"),
        ("<system><cpu>" + '<pci busid="0:0.0">' * 5000 + "</pci>" * 5000 + "</cpu></system>", "nest more than 32"),
        ("<system>" + "<cpu/>" * 20_000 + "</system>", "more than 20000 elements"),
        ("GPU0 X 0-3", "it has 1 GPU, and this machine has 4"),
        (MATRIX.replace("NV4\t X \tSYS\tSYS\tPIX", "NV4\t X \nSYS\tSYS\tPIX"), "row 'GPU3' is not as long"),
        ("".join(f"GPU{number} X\n" for number in range(300)), "more than 256 rows"),
        (MATRIX.partition("Legend")[0], "which adapter NIC0 is"),
        ("a shopping list", "neither XML nor a matrix"),
        ("", "empty"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_if_named_and_else_said(text, cause):
    with pytest.raises(InputError, match=f"--locality .*bad cannot be used: .*{cause}"):
        cloud().probe(locality=write("bad", text))
    (note,) = cloud().having({"etc/nccl.conf": "NCCL_TOPO_FILE=/bad", "bad": text}).probe().notes
    assert "/bad is ignored" in note and cause in note


def test_a_file_beyond_the_limit_is_not_parsed():
    with pytest.raises(InputError, match="larger than 4 MiB"):
        cloud().probe(locality=write("big", "x" * 5_000_000))
    assert "larger than 4 MiB" in cloud().having({DEFAULT_TOPOLOGY: "x" * 5_000_000}).probe().notes[0]


def test_a_named_file_that_leaves_devices_on_no_node_gets_a_warning():
    topology = cloud().probe(locality=write("t.xml", XML.replace('numaid="0"', 'numaid="5"')))
    assert "t.xml puts 0000:03:00.0, 0000:04:00.0 on none of" in plan_on(topology, 4).warnings[0]


def test_nccls_file_is_not_taken_for_a_topology():
    with pytest.raises(InputError, match="give NCCL's XML to --locality"):
        open_source(str(write("t.xml", XML)))


@st.composite
def damaged(draw):
    text = draw(st.sampled_from([XML, MATRIX]))
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(text)))
        piece = st.sampled_from(["", "X", "NV1", "\n", "\t", "9", "-", "GPU1", "PIX"]) | st.sampled_from(
            '<>"&:\0\x1b\u0663'
        )
        text = text[:start] + draw(piece) + text[start + draw(st.integers(0, 12)) :]
    return text


@given(damaged(), st.sampled_from(["named", "locality", DEFAULT_TOPOLOGY]))
def test_whatever_a_file_holds_the_plan_is_sound_or_there_is_one_message(text, place):
    Path("named").write_text(text)
    with contextlib.suppress(*[InputError] * (place == "named")):
        topology = cloud().having({place: text}).probe(locality="named" if place == "named" else None)
        assert {device.location.node for device in topology.devices} <= {None, 0, 1}
        cpus = [cpu for rank in plan_on(topology, 4, ib="single").ranks for cpu in rank.cpus]
        assert len(cpus) == len(set(cpus))


@given(st.lists(st.integers(0, 3), min_size=7, max_size=7))
def test_the_xml_and_the_matrix_of_one_machine_agree(switches):
    """Switches 0 and 1 are on node 0, and the others on node 1."""
    buses = dict(zip(("GPU0", "GPU1", "GPU2", "GPU3", "mlx5_0", "mlx5_1", "mlx5_2"), (1, 2, 3, 4, 0x11, 0x12, 0x13)))
    on = dict(zip(buses, switches))
    leaves = ["".join(f'<pci busid="0000:{buses[n]:02x}:00.0"/>' for n in on if on[n] == each) for each in range(4)]
    cpus = (f'<cpu numaid="{n // 2}"><pci busid="ffff:ff:0{n}.0">{leaves[n]}</pci></cpu>' for n in range(4))

    def cell(one, other):
        return (
            "X"
            if one == other
            else "PIX"
            if on[one] == on[other]
            else "NODE"
            if on[one] // 2 == on[other] // 2
            else "SYS"
        )

    rows = (f"{one} {' '.join(cell(one, other) for other in on)} N/A {on[one] // 2}\n" for one in on)
    by_xml = cloud().probe(locality=write("xml", f"<system>{''.join(cpus)}</system>"))
    by_matrix = cloud().probe(locality=write("matrix", "CPU Affinity NUMA Affinity\n" + "".join(rows)))
    for topology in (by_xml, by_matrix):
        assert [device.location.node for device in topology.devices] == [switch // 2 for switch in switches[:4]]
        for device, switch in zip(topology.devices, switches):
            shares = [bool(device.location.shared_switch_depth(nic.location)) for nic in topology.nics]
            assert shares == [other == switch for other in switches[4:]]
