import gzip
import json
import os
import resource
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bindlaunch.inspect.doctor.diagnosis import diagnose
from bindlaunch.inspect.doctor.rendering import diagnosis_text
from bindlaunch.topology.capture import capture
from bindlaunch.topology.health import UNLIMITED, read_health
from bindlaunch.topology.probe import open_source, probe
from bindlaunch.topology.source import LiveSource
from bindlaunch.topology.vendors.nvidia import counters
from tests.support import needs
from tests.support.machines import CPU, NODE, Machine, gh200, laptop, stand_in_nvml
from tests.support.running import ROOT, output, refusal, run

GPU, ADAPTER = "0000:01:00.0", "0000:11:00.0"
HEALTHY = "uncorrected=0\trows_pending=0\trows_failed=0\tslowdown=5"


def server():
    """A sound node. Each GPU has an adapter whose second port has no cable; so has the card for storage."""
    machine = Machine()
    for node in (0, 1):
        machine.nvidia(1 + node, node, f"s{node}").nic(
            f"mlx5_{node}", 0x11 + node, node, f"s{node}", ports=(True, False)
        )
    machine.nic("mlx5_2", 0x20, 0, ports=(False,)).nic("mlx5_3", 0x21, 1, gbps=25, layer="Ethernet")
    for address in (path[-12:] for path in list(machine.links) if path.startswith("sys/bus")):
        folder = machine.folder_of(address)
        machine.having({f"{folder}/iommu_group/type": "identity"})
        while folder.rpartition("/")[2].count(":") == 2:
            for state in ("current", "max"):
                machine.having({f"{folder}/{state}_link_width": 16, f"{folder}/{state}_link_speed": "16.0 GT/s PCIe"})
            folder = folder.rpartition("/")[0]
    return machine.having(
        {
            "proc/self/limits": "Max open files 1024 4096 files\nMax locked memory  unlimited  unlimited  bytes",
            "proc/sys/kernel/numa_balancing": 0,
            "proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX Open Kernel Module 570.86 (root@alices-host)",
            "commands/size_dev_shm": 64 << 30,
            "commands/nvml_health": f"{GPU}\t{HEALTHY}\n0000:02:00.0\t{HEALTHY}",
            **{f"{CPU}/cpu{cpu}/cpufreq/scaling_governor": "performance" for cpu in range(16)},
        }
    )


def diagnosis_of(source, ports=None, **env):
    topology = probe(source, env)
    return diagnose(topology, read_health(source, topology), ports, env)


def at(address, name, steps_up=0):
    return "/".join([*server().folder_of(address).split("/")[: -steps_up or None], name])


def port(name):
    return at(ADAPTER, f"infiniband/mlx5_0/ports/1/{name}")


def with_counter(text):
    return {"commands/nvml_health": f"{GPU}\t{HEALTHY}\t{text}\n0000:02:00.0\t{HEALTHY}"}


@pytest.mark.parametrize(
    "harmless",
    [
        {},
        {at(GPU, "current_link_speed"): "2.5 GT/s PCIe"},
        {at(GPU, "current_link_width"): 8, at(GPU, "max_link_width", 1): 8},
        {at(GPU, "current_link_width", 1): 1},
        {"proc/driver/nvidia/version": "NVIDIA UNIX x86_64", "sys/module/nvidia_peermem/version": "550"},
    ],
    ids=["as it is", "an idle GPU", "a narrow slot", "within a switch", "nvidia_peermem"],
)
def test_a_sound_node_has_no_finding_and_only_what_needs_root_is_left_unread(harmless):
    diagnosis = diagnosis_of(server().having(harmless).source())
    assert (diagnosis.findings, list(diagnosis.unread), len(diagnosis.sound)) == ([], ["acs"], 12)


def test_with_no_vendor_the_card_for_storage_is_still_told_from_those_beside_the_gpus():
    source = server().source()
    topology = probe(source, {}, "none")
    assert diagnose(topology, read_health(source, topology), None, {}).findings == []


FAULTS = [
    ({at(GPU, "current_link_width"): 4}, "slow-pcie-link", "nvidia 0 (0000:01:00.0) runs at 4 of 16 lanes", False),
    ({at(ADAPTER, "current_link_speed"): "8.0 GT/s PCIe"}, "slow-pcie-link", "8 of 16 GT/s", False),
    ({port("state"): "1: DOWN"}, "port-down", "mlx5_0:1 is down", True),
    ({port("state"): "2: INIT"}, "port-down", "stuck in INIT", True),
    ({port("rate"): "100 Gb/sec (2X HDR)"}, "slow-port", "100 Gb/s, and others like it at 200", False),
    ({at(GPU, "current_link_width", 2): 8}, "slow-pcie-link", "8 of 16 lanes", False),
    ({at(GPU, "iommu_group/type"): "DMA-FQ", f"{NODE}/node2/cpulist": ""}, "iommu", "nvidia 0", False),
    ({"proc/self/limits": "Max locked memory  8388608  unlimited  bytes"}, "locked-memory", "8,192 KiB", False),
    ({"commands/size_dev_shm": 64 << 20}, "small-shm", "64 MiB", False),
    ({"proc/sys/kernel/numa_balancing": 1}, "numa-balancing", "is on", False),
    ({f"{CPU}/cpu4/cpufreq/scaling_governor": "powersave"}, "governor", "powersave", False),
    ({"proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX x86_64"}, "no-gpudirect", "nvidia_peermem", False),
    (with_counter("uncorrected=2"), "memory-errors", "nvidia 0 has uncorrected", True),
    (with_counter("rows_pending=1"), "memory-errors", "wait for a reset", True),
    (with_counter("slowdown=72"), "throttled", "its hardware and heat", False),
    (with_counter("\n2\tlost=1"), "device-lost", "GPU 2 has fallen off", True),
]


@pytest.mark.parametrize(("fault", "kind", "text", "broken"), FAULTS, ids=[row[2] for row in FAULTS])
def test_each_fault_is_found_alone_and_in_a_capture_too(fault, kind, text, broken):
    source = server().having(fault).source()
    diagnosis = diagnosis_of(source)
    assert {(finding.kind, finding.broken) for finding in diagnosis.findings} == {(kind, broken)}
    assert text in diagnosis.findings[0].text and len(diagnosis.sound) == 11
    Path("capture").write_bytes(capture(source))
    assert diagnosis_of(open_source("capture")) == diagnosis


def test_a_card_that_the_driver_gave_up_and_a_missing_driver_are_broken():
    machine = server()
    machine.pci(3, "10de:20b2", "0302", 0)
    assert [finding.kind for finding in diagnosis_of(machine.source()).findings] == ["device-lost"]
    (finding,) = diagnosis_of(server().lacking("dev/nvidia", "proc/driver").having({"dev/null": ""}).source()).findings
    assert finding.broken and "no NVIDIA driver" in finding.text


def test_only_the_ports_that_the_job_could_use_are_judged():
    source = server().having({port("state"): "1: DOWN"}).source()
    assert not diagnosis_of(source, ["mlx5_1"]).findings and not diagnosis_of(source, NCCL_IB_HCA="^mlx5_0").findings
    assert diagnosis_of(Machine().nic("mlx5_0", 1, 0, ports=(False,)).source()).findings
    assert not diagnosis_of(Machine().nic("mlx5_0", 1, 0, layer="Ethernet", ports=(False,)).source()).findings


def test_a_port_without_a_cable_is_not_blamed_for_its_neighbours_subnet_manager():
    (finding,) = diagnosis_of(server().having({port("state"): "2: INIT"}).source()).findings
    assert "mlx5_0:1" in finding.text and "subnet manager" in finding.remedy


def test_a_port_that_was_named_must_be_up():
    roce = Machine().nic("mlx5_0", 1, 0, layer="Ethernet", ports=(False,)).source()
    assert [finding.text for finding in diagnosis_of(roce, ["mlx5_0"]).findings] == ["port mlx5_0:1 is down"]
    (finding,) = diagnosis_of(server().source(), ["mlx5_0:1", "mlx5_0:2", "mlx5_1"]).findings
    assert finding.text == "port mlx5_0:2 is down"


def test_devices_that_the_job_cannot_see_are_not_called_sound():
    diagnosis = diagnosis_of(server().source(), CUDA_VISIBLE_DEVICES="")
    assert not diagnosis.findings and "may use none" in diagnosis.unread["devices"]


def test_a_refusal_has_the_remedy_of_each_broken_part():
    sick = server().having({**with_counter("uncorrected=1"), port("state"): "2: INIT"}).write()
    text = refusal(run("plan", "--doctor", "--topology", sick))
    assert "nvidia-smi -r" in text and "subnet manager" in text


def test_what_suits_a_laptop_or_grace_is_no_finding():
    assert not diagnosis_of(laptop().having({f"{CPU}/cpu0/cpufreq/scaling_governor": "powersave"}).source()).findings
    grace = gh200()
    assert not diagnosis_of(
        grace.having({grace.folder_of("0009:01:00.0") + "/iommu_group/type": "DMA"}).source()
    ).findings


def test_what_an_older_capture_does_not_hold_is_never_called_sound():
    diagnosis = diagnosis_of(open_source(str(ROOT / "tests/stored/0.1.0/capture.tar.gz")))
    assert (diagnosis.findings, diagnosis.sound) == ([], ["devices", "locality", "adapter-ports"])
    assert "not checked: memory-errors: the vendor's library is not recorded" in diagnosis_text(diagnosis)


def test_a_capture_keeps_no_name_or_serial_number_from_these_readings():
    machine = server().lacking("iommu_group/type").nic("mlx5_8", 0x30, 0, ids="15b3:1021")
    secrets = {
        "proc/cmdline": "ip=alices-host iommu=pt",
        machine.folder_of("0000:30:00.0") + "/vpd": "alices SMDL=SW_MNG",
    }
    machine.having({**secrets, at(GPU, "iommu_group/name"): "", at("0000:02:00.0", "iommu_group/name"): ""})
    Path("capture").write_bytes(capture(machine.source()))
    assert b"alices" not in gzip.decompress(Path("capture").read_bytes())
    assert "iommu" in diagnosis_of(open_source("capture")).sound
    assert probe(open_source("capture"), {}).nics[-1].kind == "nvswitch"


def test_the_limits_of_this_process_are_read_from_the_kernel():
    health, shm = read_health(LiveSource(), probe(LiveSource(), {})), os.statvfs("/dev/shm")
    soft, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    assert health.locked_bytes == (UNLIMITED if soft == resource.RLIM_INFINITY else soft)
    assert health.shm_bytes == (shm.f_blocks * shm.f_frsize or None)


def test_the_nvml_program_tells_a_lost_gpu_from_a_forbidden_one(monkeypatch):
    sick = {"TotalEccErrors": 3, "RemappedRows": (0, 1, 1, 0), "CurrentClocksThrottleReasons": 8}
    stand_in_nvml(monkeypatch, [4, 15, {"PciInfo": "0:1:0.0", **sick}, {"PciInfo": "0:2:0.0"}])
    counted = {"uncorrected": 3, "rows_pending": 1, "rows_failed": 0, "slowdown": 8}
    assert counters(LiveSource()) == {"1": {"lost": 1}, GPU: counted, "0000:02:00.0": {}}


def test_the_command_and_a_launch_that_asks_for_it():
    assert output(run("doctor", "--topology", server().write("sound"))).startswith("no findings\n\nsound: devices, ")
    sick = ("--topology", server().having({**with_counter("uncorrected=1"), "commands/size_dev_shm": 4096}).write())
    done = run("doctor", *sick, "--format", "json")
    report = json.loads(done.stdout)
    assert (done.returncode, [finding["kind"] for finding in report["findings"]]) == (1, ["memory-errors", "small-shm"])
    assert report["format"] == 1 and all(finding["cost"] and finding["remedy"] for finding in report["findings"])
    launch = ("--doctor", *sick, "--cpu", "off", "--mem", "off")
    assert "nvidia 0 has uncorrected" in refusal(run(*launch, "touch", "started")) and not os.path.exists("started")
    done = run(*launch, "--devices", 1, "echo", "started")
    assert output(done) == "started\n" and "/dev/shm holds only" in done.stderr
    assert "no port mlx5_9" in refusal(run("doctor", *sick, "--ib-devices", "mlx5_9"))


READINGS = sorted(path for path in server().files if not path.startswith(("sys/devices/system", "dev/")))
ODD = st.sampled_from(["", "0", "-1", "255", "9" * 400, "Unknown", "x\ty=z\n\n\t=", "1: ", "0.0 GT/s", "\x1b[2J"])


@given(st.dictionaries(st.sampled_from(READINGS), ODD, max_size=40))
def test_no_reading_however_odd_breaks_it(files):
    diagnosis = diagnosis_of(server().having(files).source())
    assert not diagnosis.unread.keys() & set(diagnosis.sound) and "\x1b" not in diagnosis_text(diagnosis)


@needs.outside_files
def test_of_the_public_machines_only_one_with_two_of_its_four_rails_down_has_findings():
    paths = [*needs.OUTSIDE.glob("machines/hwloc/*"), *needs.OUTSIDE.glob("machines/sysfs/*")]
    found = {path.name: [finding.text for finding in diagnosis_of(open_source(str(path))).findings] for path in paths}
    assert {name: texts for name, texts in found.items() if texts} == {
        "lenovo-turin-4h200.xml": ["port mlx5_0:1 is down", "port mlx5_3:1 is down"]
    }
