import os

import pytest

from bindlaunch.topology.source import LiveSource
from bindlaunch.topology.tools import ToolError, ToolTimeoutError, run_tool
from bindlaunch.topology.vendors.nvidia import ask_nvml
from tests.support.machines import Machine, buses, four_gpus, gh200, gpu_uuid
from tests.support.running import write

MIG = "MIG-{:08x}-5555-6666-7777-888888888888".format


def nvml(*rows):
    return {
        "commands/nvml": "\n".join(
            "\t".join((f"00000000:{bus:02X}:00.0", gpu_uuid(n), "A100", *mig)) for bus, n, *mig in rows
        )
    }


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("0,2", [0x10, 0x30]),
        ("3,0", [0x40, 0x10]),
        ("", []),
        ("-1", []),
        ("0,2,-1,1", [0x10, 0x30]),
        ("1,9,2", [0x20]),
        ("1,1", []),
        (" 1, 02", [0x20, 0x30]),
        ("1gpu2", [0x20]),
        (f"{gpu_uuid(2)},{gpu_uuid(0)[:12]}", [0x30, 0x10]),
        ("GPU-aaaa", []),
        (f"0,{gpu_uuid(2)}", [0x10]),
    ],
)
def test_cuda_visible_devices(value, expected):
    topology = four_gpus().probe(CUDA_VISIBLE_DEVICES=value)
    assert buses(topology.devices) == expected
    assert [device.index for device in topology.devices] == list(range(len(expected)))
    assert len(topology.cards) == 4


def test_a_list_that_the_runtime_cuts_short_gets_a_note():
    assert "selects 1 device of the 4" in four_gpus().probe(CUDA_VISIBLE_DEVICES="1,9,2").notes[0]
    assert not four_gpus().probe(CUDA_VISIBLE_DEVICES="-1").notes


def test_a_container_numbers_the_gpus_that_open_in_bus_order_whatever_their_minors():
    machine = Machine().nvidia(0x10, 0, minor=3, opens=False).nvidia(0x20, 0, minor=6).nvidia(0x30, 1, minor=1)
    assert buses(machine.probe().devices) == [0x20, 0x30]
    assert buses(machine.probe(CUDA_VISIBLE_DEVICES="1").devices) == [0x30]
    assert not machine.probe().notes


def test_a_container_without_gpus_has_none():
    topology = four_gpus().lacking("dev/").having({"dev/null": ""}).probe()
    assert (topology.devices, topology.notes) == ((), ())


def test_nvml_settles_a_masked_procfs():
    machine = four_gpus().lacking("proc/driver", "dev/nvidia0", "dev/nvidia1", "dev/nvidia3")
    blind = machine.probe()
    assert buses(blind.devices) == [None] and "NVML" in blind.notes[0]
    assert buses(machine.having(nvml((0x40, 2))).probe().devices) == [0x40]


def test_a_mig_slice_takes_its_parents_place_and_a_part_of_its_share():
    machine = four_gpus().having(nvml((0x10, 0), (0x20, 1), (0x30, 2, MIG(1), MIG(2)), (0x40, 3)))
    (device,) = machine.probe(CUDA_VISIBLE_DEVICES=MIG(2)).devices
    assert (buses([device]), device.location.node, device.part, device.parts, device.selector) == (
        [0x30],
        0,
        1,
        2,
        MIG(2),
    )
    assert buses(machine.probe(CUDA_VISIBLE_DEVICES=f"MIG-{gpu_uuid(1)}/3/0").devices) == [0x20]


def test_a_mig_slice_without_nvml_is_a_device_of_unknown_place():
    topology = four_gpus().probe(CUDA_VISIBLE_DEVICES=MIG(7))
    assert buses(topology.devices) == [None] and "MIG" in topology.notes[0]


def test_excluded_gpus_switches_and_cards_of_virtual_machines_are_not_counted():
    machine = four_gpus()
    information = "proc/driver/nvidia/gpus/0000:10:00.0/information"
    machine.files[information] = machine.files[information].replace("No", "Yes")
    machine.pci(0x50, "10de:22a3", "0680", 0)
    machine.pci(0x60, "10de:20b2", "0302", 0, driver="vfio-pci")
    assert buses(machine.probe().devices) == [0x20, 0x30, 0x40]


def test_domains_of_five_digits_come_last():
    machine = Machine().nvidia("10000:01:00.0", 0).nvidia("f000:01:00.0", 1)
    assert [device.location.node for device in machine.probe().devices] == [1, 0]


def test_grace_nodes_without_cpus_are_gpu_memory():
    assert [node.id for node in gh200().probe().nodes if node.device_memory] == list(range(4, 36))


def test_an_unknown_node_is_looked_for_in_local_cpulist_and_is_never_node_0():
    machine = Machine().nvidia(0x10, -1).nvidia(0x20, -1)
    machine.files[machine.folder_of("0000:10:00.0") + "/local_cpulist"] = "4-7,12-15"
    machine.files[machine.folder_of("0000:20:00.0") + "/local_cpulist"] = "0-15"
    assert [device.location.node for device in machine.probe().devices] == [1, None]


def test_unlike_gpus_in_an_explicit_other_order_get_a_note():
    machine = Machine().nvidia(0x10, 0, model="T4").nvidia(0x20, 1)
    assert not machine.probe().notes
    assert "FASTEST_FIRST" in machine.probe(CUDA_DEVICE_ORDER="FASTEST_FIRST").notes[0]


def test_the_nvml_program_skips_forbidden_gpus_and_lists_mig_devices(monkeypatch):
    stand_in = """
        from types import SimpleNamespace
        class NVMLError(Exception): pass
        def nvmlInit(): pass
        def nvmlDeviceGetCount(): return 2
        def nvmlDeviceGetHandleByIndex(index):
            if index == 0: raise NVMLError("no permission")
            return "GPU-1"
        def nvmlDeviceGetPciInfo(gpu): return SimpleNamespace(busId=b"00000009:0C:00.0")
        def nvmlDeviceGetUUID(handle): return handle
        def nvmlDeviceGetName(gpu): return "H100"
        def nvmlDeviceGetMaxMigDeviceCount(gpu): return 3
        def nvmlDeviceGetMigDeviceHandleByIndex(gpu, slot):
            if slot == 1: raise NVMLError("not found")
            return f"MIG-{slot}"
    """
    monkeypatch.setenv("PYTHONPATH", str(write("library/pynvml.py", stand_in).parent))
    (gpu,) = ask_nvml(LiveSource())
    assert (gpu.address, gpu.uuid, gpu.model, gpu.slices) == ("0009:0c:00.0", "GPU-1", "H100", ("MIG-0", "MIG-2"))


def test_tools_run_in_the_c_locale_and_cannot_hang_us(monkeypatch):
    monkeypatch.setenv("LC_ALL", "zh_CN.UTF-8")
    assert run_tool(["printenv", "LC_ALL"], 30) == "C\n"
    with pytest.raises(ToolTimeoutError):
        run_tool(["sh", "-c", "echo $$ > pid; sleep 1000"], 1)
    with open("pid") as file, pytest.raises(ProcessLookupError):
        os.kill(int(file.read()), 0)
    with pytest.raises(ToolError, match="not installed"):
        run_tool(["no-such-smi"], 30)
    with pytest.raises(ToolError, match=r"failed \(dcmi error\)"):
        run_tool(["sh", "-c", "echo dcmi error; exit 3"], 30)


def test_what_mig_hides_is_said():
    machine = four_gpus().having(nvml((0x10, 0, MIG(1), MIG(2)), (0x20, 1), (0x30, 2), (0x40, 3)))
    machine.having({"proc/driver/nvidia/capabilities/gpu0/mig/gi1/access": ""})
    for topology in (machine.probe(), machine.probe(CUDA_VISIBLE_DEVICES=f"{MIG(1)},{MIG(2)}")):
        assert "--isolate-devices" in topology.notes[0]


def test_a_card_that_the_driver_passed_over_is_no_device_and_keeps_no_cores():
    machine = four_gpus().having({"dev/nvidia4": ""})
    machine.pci(0x15, "10de:20b2", "0302", 0)
    topology = machine.probe()
    assert (buses(topology.devices), len(topology.cards), topology.notes) == ([0x10, 0x20, 0x30, 0x40], 4, ())


def test_without_a_driver_no_gpu_can_be_used_and_that_is_said():
    topology = four_gpus().lacking("dev/", "proc/driver").having({"dev/null": ""}).probe()
    assert topology.devices == () and "no NVIDIA driver" in topology.notes[0]


@pytest.mark.parametrize("tool", [{}, nvml((0x10, 0, MIG(1), MIG(2)), (0x20, 1), (0x30, 2), (0x40, 3))])
def test_mig_ids_of_the_old_form_divide_their_cards_share(tool):
    instances = {f"proc/driver/nvidia/capabilities/gpu0/mig/gi{number}/access": "" for number in (1, 5)}
    machine = four_gpus().having({**instances, **tool})
    plans = [machine.plan(1, {"CUDA_VISIBLE_DEVICES": f"MIG-{gpu_uuid(0)}/{number}/0"}) for number in (1, 5)]
    assert [plan.ranks[0].cpus for plan in plans] == [(4, 12), (5, 13)]


def test_spare_device_files_that_open_do_not_stand_for_denied_gpus():
    machine = four_gpus().lacking("dev/nvidia0", "dev/nvidia3").having({"dev/nvidia4": "", "dev/nvidia5": ""})
    assert buses(machine.probe().devices) == [0x20, 0x30]


def test_under_wsl2_nvml_is_asked_and_another_vendors_gpu_is_no_cause_for_a_note():
    machine = Machine(sockets=1).having({"dev/dxg": ""})
    machine.pci("c1d2:00:00.0", "1414:008e", "0302", -1, driver="dxgkrnl")
    assert (machine.probe().devices, machine.probe().notes) == ((), ())
    (device,) = machine.having(nvml((0x01, 0))).probe().devices
    assert (device.model, device.location.node) == ("A100", None)


def test_a_jetson_has_one_gpu_on_no_bus():
    machine = Machine(sockets=1).having({"etc/nv_tegra_release": "# R36 (release), REVISION: 4.7", "dev/null": ""})
    (rank,) = machine.plan("gpu").ranks
    assert buses(rank.devices) == [None] and not machine.probe(CUDA_VISIBLE_DEVICES="").devices


@pytest.mark.parametrize(("driver", "rule"), [("550.54.15", "one MIG device"), ("570.86.10", "each GPU instance")])
def test_the_note_on_mig_follows_the_driver(driver, rule):
    machine = four_gpus().having({"sys/module/nvidia/version": driver, **nvml((0x10, 0, MIG(1), MIG(2)))})
    assert rule in machine.probe(CUDA_VISIBLE_DEVICES=f"{MIG(1)},{MIG(2)}").notes[0]
