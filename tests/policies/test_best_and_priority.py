"""Devices that are joined by fast links, and cores that turbo higher."""

from itertools import combinations
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bindlaunch import make_plan
from bindlaunch import probe as public_probe
from bindlaunch.errors import BindlaunchError
from bindlaunch.idlist import parse_ids
from bindlaunch.topology.capture import capture
from bindlaunch.topology.source import LiveSource
from bindlaunch.topology.vendors import nvidia
from tests.support.machines import KFD, Machine, atlas, dgx_a100, four_gpus, stand_in_nvml
from tests.support.running import output, run, write

# The cube mesh of a DGX-1V: how many NVLinks join each pair.
MESH = {"01": 1, "02": 1, "03": 2, "04": 2, "12": 2, "13": 1, "15": 2, "23": 2, "26": 1, "37": 1}
MESH.update({"45": 1, "46": 1, "47": 2, "56": 2, "57": 1, "67": 2})


def width(one, other, mesh=MESH):
    return mesh.get(f"{min(one, other)}{max(one, other)}", 0)


def nvlinked(mesh):
    machine, lines = Machine(cores=8), []
    for gpu in range(8):
        machine.nvidia(gpu + 1, gpu // 4)
        ends = [f"00000000:0{other + 1}:00.0" for other in range(8) for _ in range(width(gpu, other, mesh))]
        lines.append("\t".join([f"00000000:0{gpu + 1}:00.0", *ends]))
    return machine.having({"commands/nvml_links": "\n".join(lines)})


def captured(machine):
    Path("capture").write_bytes(capture(machine.source()))
    return "capture"


def best(machine, count):
    return [device.index for device in make_plan(topology=captured(machine), devices=f"best:{count}").ranks[0].devices]


@pytest.mark.parametrize("count", range(1, 9))
def test_no_other_subset_of_a_cube_mesh_has_more_links(count):
    def links(group):
        return sum(width(*pair) for pair in combinations(group, 2))

    assert links(best(nvlinked(MESH), count)) == max(map(links, combinations(range(8), count)))


def test_a_link_counts_first_then_the_socket_and_the_ranks_see_only_the_chosen():
    assert best(nvlinked({"25": 4}), 2) == [2, 5]
    machine = Machine().nvidia(1, 0).nvidia(2, 1).nvidia(3, 1)
    plan = make_plan(topology=captured(machine), devices="best:2", nproc_per_node="auto")
    assert [(rank.env["CUDA_VISIBLE_DEVICES"], rank.env["DEVICE_ID"]) for rank in plan.ranks] == [
        ("1,2", "0"),
        ("1,2", "1"),
    ]
    assert "goes by PCIe alone" in plan.warnings[0] and "best:2 chose 1-2" in plan.remarks[0]


def test_xgmi_links_are_read_from_kfd():
    machine = Machine().kfd(1, 0).kfd(2, 0).kfd(3, 0).kfd(4, 1)
    for number, (one, other, kind, rate) in enumerate([(1, 2, 11, 50_000), (2, 4, 11, 200_000), (1, 3, 2, 900_000)]):
        for here, there in ((one, other), (other, one)):
            text = f"type {kind}\nnode_from {here}\nnode_to {there}\nmax_bandwidth {rate}"
            machine.having({f"{KFD}/{here}/io_links/{number}/properties": text})
    assert best(machine, 2) == [1, 3]
    assert "amd 1  XGMI1  -      -      XGMI4" in output(run("topo", "--topology", "capture", "--format", "matrix"))


@pytest.mark.parametrize(("name", "link"), [("NPU", "HCCS"), ("Phy-ID", "SIO")])
def test_hccs_links_are_read_from_npu_smi(name, link):
    cells = [["X" if a == b else link if {a, b} == {5, 6} else "SYS" for b in range(8)] for a in range(8)]
    matrix = "\n".join(f"{name}{number}  {'  '.join(row)}  0-3" for number, row in enumerate(cells))
    assert best(atlas().having({"commands/npu-smi_info_-t_topo": matrix}), 2) == [5, 6]


def test_the_nvml_program_counts_links_to_peers_and_through_switches(monkeypatch):
    to_switch = {"NvLinkState": [1, 1, 0], "NvLinkRemoteDeviceType": [2, 2, 2]}
    gpus = [{"PciInfo": "0:1:0.0", **to_switch}, {"PciInfo": "0:2:0.0", **to_switch}]
    stand_in_nvml(monkeypatch, [*gpus, {"PciInfo": "0:3:0.0", "NvLinkState": [1], "NvLinkRemotePciInfo": ["0:1:0.0"]}])
    found = {(one[6], other[6]): name for (one, other), name in nvidia.links(LiveSource(), ()).items()}
    assert found == {("1", "2"): "NV2", ("2", "1"): "NV2", ("3", "1"): "NV1"}


def test_a_sweeps_slots_are_linked_groups_unless_the_devices_are_named_and_run_is_as_it_was():
    def slots(*options):
        grid = write("g.yaml", "command: 'true'\nhyperparameters: {x: [1, 2, 3, 4]}")
        text = output(run("sweep", grid, "--dry-run", "--topology", "capture", "--nproc-per-node", 2, *options))
        return "".join(line.split()[2] for line in text.splitlines() if " nvidia " in line)

    probed = public_probe(captured(nvlinked(MESH)))
    assert (slots(), slots("--devices", "0-7")) == ("03124756", "01234567")
    assert [rank.devices[0].index for rank in make_plan(topology=probed, nproc_per_node=2).ranks] == [0, 1]
    assert [device.index for device in make_plan(topology=probed, devices="best:2").ranks[0].devices] == [0, 3]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"devices": "best:5"}, "this job has 4 devices"),
        ({"devices": "best:none"}, "not a whole number"),
        ({"priority_cpus": "14-17"}, "there is no CPU 16-17"),
        ({"priority_cpus": "0", "cpu": "node"}, "use --cpu exclusive"),
    ],
)
def test_what_cannot_be_had_is_refused(options, cause):
    with pytest.raises(BindlaunchError, match=cause):
        make_plan(topology=four_gpus().probe(), **options)


DGX = dgx_a100()


@given(st.frozensets(st.integers(0, 127), min_size=1, max_size=48))
def test_priority_cores_are_shared_evenly_on_each_socket_and_cost_no_rank_a_core(priority):
    ranks = DGX.plan(8, priority_cpus=priority).ranks
    assert sorted(cpu for rank in ranks for cpu in rank.cpus) == list(range(256))
    for socket, members in enumerate((ranks[:4], ranks[4:])):
        counts = [len(priority.intersection(rank.cpus)) for rank in members]
        assert max(counts) - min(counts) <= 1
        assert all(len(rank.cpus) == 32 and {cpu % 128 // 64 for cpu in rank.cpus} == {socket} for rank in members)


def test_a_few_cores_a_rank_are_the_priority_ones_and_a_rank_without_any_is_told():
    plan = DGX.plan(8, priority_cpus=parse_ids("0-7,64-71"), cores_per_rank=2, no_hyperthreads=True)
    assert sorted(cpu for rank in plan.ranks for cpu in rank.cpus) == sorted(parse_ids("0-7,64-71"))
    assert plan.ranks[0].reason.endswith("2 with priority")
    assert "get none" in DGX.plan(8, priority_cpus=parse_ids("0-7")).warnings[0]


def test_a_rank_pays_for_its_priority_cores_with_far_ones():
    ranks = DGX.plan(8, priority_cpus=parse_ids("0-7,64-71")).ranks
    assert all(rank.reason.startswith("8 cores on its device's node") for rank in ranks)
