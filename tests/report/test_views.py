import json
import os
import re
from collections import Counter
from xml.etree import ElementTree

import pytest

from bindlaunch.inspect.survey import fold, machine_facts, survey_text
from bindlaunch.report.picture import picture
from tests.support.machines import Machine, dgx_a100, gh200, laptop
from tests.support.running import ROOT, output, planned, read, run

SVG = "{http://www.w3.org/2000/svg}"


def test_the_tree_names_the_processor_and_puts_things_under_their_switch():
    machine = Machine(sockets=1).nvidia(1, 0, "a").nic("mlx5_0", 2, 0, "a").nic("mlx5_1", 3, -1, ports=(False,))
    machine.having({"proc/cpuinfo": "model name\t: Some CPU\nflags\t: fpu avx2 avx512f"}).node(1)
    assert output(run("topo", "--topology", machine.write())).splitlines() == [
        "Some CPU (avx2 avx512f)",
        "|- socket 0",
        "|  `- node 0: 4 cores, CPUs 0-7, L3 1 x 4 cores, 128 GiB",
        "|     `- PCIe switch e000:01:00.0",
        "|        |- nvidia 0  0000:01:00.0  NVIDIA A100-SXM4-80GB",
        "|        `- mlx5_0:1  0000:02:00.0  infiniband  200 Gb/s",
        "|- node 1: no CPUs, GPU memory",
        "`- node unknown",
        "   `- mlx5_1:1  0000:03:00.0  infiniband  down",
        "this job may use CPUs 0-7 and the memory of node 0-1",
    ]


def test_the_matrix():
    rows = output(run("topo", "--topology", dgx_a100().write(), "--format", "matrix")).splitlines()
    assert rows[1].split() == ["nvidia", "0", "3", *["switch"] * 2, *["socket"] * 4, *["far"] * 4]


def test_json_lists_every_online_core_granted_or_not():
    topo = json.loads(output(run("topo", "--topology", dgx_a100().granted("0,128").write(), "--format", "json")))
    assert (topo["format"], len(topo["cores"]), topo["allowed_cpus"], topo["nodes"][7]["id"]) == (1, 128, [0, 128], 7)
    assert topo["cores"][0].items() >= {"cpus": [0, 128], "socket": 0, "node": 0}.items()
    assert (len(topo["devices"]), len(topo["nics"])) == (8, 10)


@pytest.mark.parametrize(("machine", "ranks"), [(laptop, 2), (dgx_a100, 8), (gh200, 4)])
def test_the_picture_has_every_core_device_and_adapter_in_its_ranks_colour(machine, ranks):
    topology = machine().probe()
    root = ElementTree.fromstring(picture(topology, machine().plan(ranks, ib="single")))
    tiles = [
        (group[0].text, group[1].get("fill"))
        for group in root.iter(f"{SVG}g")
        if len(group) and group[0].tag == f"{SVG}title"
    ]
    assert len(tiles) == len(topology.cores) + len(topology.devices) + len(topology.nics)
    cores = Counter((title.rpartition(" ")[2], fill) for title, fill in tiles if title.startswith("CPUs"))
    assert list(cores.values()) == [len(topology.cores) // ranks] * ranks and len({fill for _, fill in cores}) == ranks
    assert float(root.get("width")) < 1050


def test_text_stays_text_in_a_picture():
    root = ElementTree.fromstring(picture(Machine().nvidia(1, 0, model="<b>&\x01é").nic("a<&", 2, 0).probe()))
    assert "<b>&\\x01é" in "".join(root.itertext())


def test_the_readmes_picture_is_current():
    assert read(ROOT / "docs/dgx-a100.svg") == picture(dgx_a100().probe(), dgx_a100().plan(8, ib="single"))


def test_a_survey_folds_nodes_whose_memory_differs_only_by_the_firmwares_share():
    nodes = {f"gpu{n:02}": machine_facts(Machine().node(1, "4-7,12-15", 128 - n % 2).probe()) for n in (8, 9, 10, 12)}
    nodes["gpu11"] = machine_facts(Machine(nodes=2, cores=2).probe())
    first, *rest = survey_text(fold(nodes), {}).splitlines()
    assert first.startswith("gpu[08-10,12] (4 nodes): ")
    assert rest == ["gpu11 differs:", "  NUMA nodes: 4, not 2", "  memory in GiB: 512, not 256"]


@pytest.mark.parametrize("options", ["--nproc-per-node 8 --ib single", "--nproc-per-node 2 --ib near", "--ib near"])
def test_a_plan_fits_100_columns_loses_nothing_and_names_its_host(options):
    odd_cpus = ",".join(map(str, range(1, 128, 2)))
    words = ["--topology", dgx_a100().write(), "--nnodes", 2, "--master-addr", "m", "--cpu-list", odd_cpus]
    text, plan = output(run("plan", *words, *options.split())), planned(*words, *options.split())
    assert max(map(len, text.splitlines())) <= 100 and text.startswith(f"{os.uname().nodename} is node 0 of 2\n")
    shown = set(re.split(r"[\s,]+", text))
    for rank in plan["ranks"]:
        assert {*map(str, rank["cpus"]), *(f"{nic['name']}:1" for nic in rank["nics"])} <= shown
        assert rank["reason"] in " ".join(text.split())
