import gzip
import io
import json
import os
import tarfile
from pathlib import Path

import pytest

from bindlaunch.errors import InputError
from bindlaunch.topology.capture import capture
from bindlaunch.topology.probe import open_source, probe
from tests.support.hwloc import XML
from tests.support.machines import Machine, atlas, buses, dgx_a100, four_gpus, gh200, gpu_uuid
from tests.support.running import EXAMPLES, output, planned, refusal, run, write


def stored(path, **env):
    return probe(open_source(str(path)), env)


def archive(*members):
    with tarfile.open("odd.tar.gz", "w:gz") as packed:
        for name, link, size in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.size = (
                (tarfile.SYMTYPE, link, 0) if link else (tarfile.REGTYPE, "", size)
            )
            packed.addfile(member, io.BytesIO(bytes(member.size)))
    return "odd.tar.gz"


MACHINES = {
    "dgx": lambda: dgx_a100().granted("8-200").quota(12.5),
    "grace": gh200,
    "jetson": lambda: Machine().having({"etc/nv_tegra_release": "# R36", "etc/nccl.conf": "NCCL_IB_HCA=mlx5_1"}),
    "wsl2": lambda: Machine().having({"dev/dxg": "", "commands/nvml": "0000:01:00.0\tGPU-aaaa0000\tRTX 4090"}),
    "npu container": lambda: atlas(present=(4, 7)),
    "partitions": lambda: Machine(slow=1).kfd(0x85, 1, parts=2).kfd(5, 0, parts=2, opens=False).nvidia(9, 0),
    "adapters": lambda: (
        Machine().nic("mlx4_0", 1, 0, ports=(True, False), gbps=None).nic("efa_0", 2, 1, ids="1d0f:efa1")
    ),
}


@pytest.mark.parametrize("name", MACHINES)
def test_a_capture_gives_the_same_model(name):
    machine = MACHINES[name]()
    Path("capture").write_bytes(capture(machine.source()))
    assert stored("capture") == machine.probe()
    assert os.path.getsize("capture") < 30_000


def test_a_capture_of_this_machine_gives_its_plan():
    output(run("capture", "here.tar.gz"))
    assert planned("--topology", "here.tar.gz", "--nproc-per-node", 2) == planned("--nproc-per-node", 2)
    assert "exists" in refusal(run("capture", "here.tar.gz"))


def test_a_capture_tells_nobody_whose_machine_it_is():
    secrets = {"proc/self/cgroup": "0::/alices_job", "sys/fs/cgroup/alices_job/cpu.max": "100000 100000"}
    machine = atlas().nvidia(0x70, 0).kfd(0x71, 0).nic("rocex0c42a10300654321", 0x72, 0).having(secrets)
    content = gzip.decompress(capture(machine.source())).decode(errors="replace")
    for secret in ("alices", gpu_uuid(0), "0c42", "987654321", str(0xAB71000000001234), "92.00.36"):
        assert secret not in content


def test_visibility_variables_apply_to_a_capture():
    Path("capture").write_bytes(capture(four_gpus().source()))
    assert buses(stored("capture", CUDA_VISIBLE_DEVICES=gpu_uuid(2)).devices) == [0x30]


def test_the_stored_capture_of_format_1_still_opens():
    assert stored(EXAMPLES / "dgx-a100.tar.gz") == dgx_a100().probe()


def test_a_capture_of_a_later_format_is_refused():
    with pytest.raises(InputError, match="upgrade"):
        stored(Machine().having({"bindlaunch.json": json.dumps({"format": 2})}).write())


@pytest.mark.parametrize("compression", ["", "gz", "bz2", "xz"])
@pytest.mark.parametrize("top", [".", "node17"])
def test_archives_and_folders_with_the_tree_at_the_top_or_one_down(compression, top):
    four_gpus().write("outer/machine")
    with tarfile.open("archive", f"w:{compression}") as packed:
        packed.add("outer/machine", top)
    assert stored("archive") == stored("outer") == four_gpus().probe()


@pytest.mark.parametrize("version", ["2.0", "3.0"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_xml(version, encoding):
    Path("machine.xml").write_bytes(XML.format(version=version).replace("\n", "\r\n").encode(encoding))
    topology = stored("machine.xml")
    assert [core[:4] for core in topology.cores] == [((0, 1), 0, 0, 0), ((2, 3), 1, 1, None)]
    assert topology.grant.cpus == {1, 2, 3}
    assert [(device.location.pci, device.location.node) for device in topology.devices] == [
        ("0000:81:00.0", 1),
        ("0000:01:00.0", 0),
    ]
    assert [(nic.name, nic.kind, nic.location.node) for nic in topology.nics] == [
        ("mlx5_0", "infiniband", 0),
        ("cxi0", "slingshot", 1),
    ]


def test_xml_of_version_1():
    text = """<topology><object type="Machine" cpuset="0x3"><distances nbobjs="2" latency_base="10.0">
        <latency value="1.0"/><latency value="2.1"/><latency value="2.1"/><latency value="1.0"/></distances>
        <object type="NUMANode" os_index="0" cpuset="0x1"><object type="Socket" os_index="0" cpuset="0x1">
          <object type="Cache" depth="3" cpuset="0x1"><object type="Core" cpuset="0x1"/></object></object></object>
        <object type="NUMANode" os_index="8" cpuset="0x2"><object type="Socket" os_index="1" cpuset="0x2">
          <object type="Core" cpuset="0x2"/></object></object></object></topology>"""
    topology = stored(write("old.xml", text))
    assert [core[:4] for core in topology.cores] == [((0,), 0, 0, 0), ((1,), 1, 8, None)]
    assert topology.nodes[0].distance(8) == 21


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (XML.format(version="2.0")[:400], "line"),
        (XML.format(version="4.0"), "version"),
        ("<html/>", "no <topology>"),
        ('<!DOCTYPE t [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;">]><topology>&b;</topology>', "entities"),
        ('<topology><object cpuset="0x1">' + "<object>" * 99 + "</object>" * 100 + "</topology>", "nest"),
        ("", "no topology"),
        ("just text", "no topology"),
    ],
)
def test_foreign_and_damaged_files_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        stored(write("file", text))


@pytest.mark.parametrize("kept", [0.1, 0.9, 0.999])
def test_an_archive_that_is_cut_short_is_refused(kept):
    whole = capture(dgx_a100().source())
    Path("cut").write_bytes(whole[: int(len(whole) * kept)])
    with pytest.raises(InputError, match="cut short"):
        stored("cut")


@pytest.mark.parametrize(
    ("member", "message"),
    [
        (("../escape", None, 0), "outside"),
        (("/etc/passwd", None, 0), "outside"),
        (("sys/link", "../../etc", 0), "outside"),
        (("sys", "/sys", 0), "outside"),
        (("sys/huge", None, 20 << 20), "MiB"),
        (("readme", None, 1), "no sys/"),
    ],
)
def test_archives_that_are_huge_or_point_outside_are_refused(member, message):
    with pytest.raises(InputError, match=message):
        stored(archive(member))


@pytest.mark.parametrize("target", ["/sys/devices", "../" * 30 + "sys/devices", "devices"])
def test_no_link_in_a_folder_leads_outside_it(target):
    os.makedirs("machine/sys")
    os.symlink(target, "machine/sys/devices")
    with pytest.raises(InputError, match="no CPU"):
        stored("machine")
