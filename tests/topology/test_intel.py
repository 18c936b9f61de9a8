from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bindlaunch import make_plan
from bindlaunch.topology.capture import capture
from bindlaunch.topology.probe import open_source, probe
from tests.support.gaudi import gaudis
from tests.support.machines import Machine, buses, cpus_of, four_gpus

MASK, MODULES = "ZE_AFFINITY_MASK", "HABANA_VISIBLE_MODULES"
COMPOSITE = {"ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE"}


def with_intel(machine, bus, node, tiles=1, ids="8086:0bd5", driver="i915", opens=True):
    number = sum("renderD" in path and "/drm/" in path for path in machine.files)
    folder = machine.folder_of(machine.pci(bus, ids, "0380", node, driver=driver))
    stem = f"{folder}/tile" if driver == "xe" else f"{folder}/drm/card{number}/gt/gt"
    files = [f"{folder}/drm/renderD{128 + number}/dev", *(f"{stem}{tile}/id" for tile in range(tiles)), "dev/null"]
    return machine.having(dict.fromkeys([*files, *[f"dev/dri/renderD{128 + number}"] * opens], ""))


def with_integrated(machine):
    return with_intel(machine, "0000:00:02.0", 0, tiles=2, ids="8086:7d55")


def two_max(driver="i915"):
    return with_intel(with_intel(Machine(), 0x18, 1, 2, driver=driver), 0x42, 0, 2, driver=driver)


@pytest.mark.parametrize("driver", ["i915", "xe"])
def test_each_tile_is_a_device_with_its_part_of_the_cards_cores(driver):
    plan = two_max(driver).plan("auto", isolate_devices=True)
    assert cpus_of(plan) == ["4-5,12-13", "6-7,14-15", "0-1,8-9", "2-3,10-11"] and not plan.notes
    assert [rank.env[MASK] for rank in plan.ranks] == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    ("env", "expected", "is_noted"),
    [
        ({MASK: ""}, ["0", "1", "2", "3"], False),
        ({MASK: "3,0"}, ["0", "3"], False),
        ({MASK: "9,1,0.1"}, ["1"], True),
        ({"ONEAPI_DEVICE_SELECTOR": "level_zero:1"}, ["0", "1", "2", "3"], True),
        (COMPOSITE, ["0", "1"], False),
        ({**COMPOSITE, MASK: "1.1,0.0,0.1"}, ["0.0,0.1", "1.1"], False),
        ({**COMPOSITE, MASK: "1,0.2"}, ["1"], True),
    ],
)
def test_the_mask_filters_and_does_not_reorder(env, expected, is_noted):
    topology = two_max().probe(**env)
    assert ([device.selector for device in topology.devices], bool(topology.notes)) == (expected, is_noted)


def test_a_gpu_in_the_processor_counts_only_if_it_is_asked_for():
    desktop = with_integrated(Machine(sockets=1))
    assert desktop.plan(2) == Machine(sockets=1).plan(2) and with_integrated(four_gpus()).plan(4) == four_gpus().plan(4)
    assert len(desktop.probe("intel").devices) == 1
    with_intel(desktop, 3, 0, ids="8086:e20b", driver="xe")
    assert [(device.index, device.model) for device in desktop.probe().devices] == [(0, "Arc B580")]
    assert [device.index for device in desktop.probe(ZE_ENABLE_PCI_ID_DEVICE_ORDER="1").devices] == [1]


def test_a_choice_of_the_best_says_that_it_knows_no_links():
    (warning,) = make_plan(topology=two_max().write(), devices="best:2").warnings
    assert "cannot read the links of intel devices" in warning


def test_a_card_whose_render_node_does_not_open_is_not_counted():
    (device,) = with_intel(with_intel(Machine(), 1, 0, opens=False), 2, 1).probe().devices
    assert (device.selector, device.location.node) == ("0", 1)


@pytest.mark.parametrize("old", [False, True])
def test_gaudis_count_by_module_id(old):
    machine = gaudis(old=old)
    assert buses(machine.probe().devices) == buses(machine.probe(**{MODULES: "all"}).devices) == [32, 16, 48, 64]
    assert buses(machine.probe(**{MODULES: "3,0"}).devices) == [0x40, 0x20]
    assert "selects 1 device" in machine.probe(**{MODULES: "3,7"}).notes[0]
    assert MODULES not in machine.plan(4).ranks[0].env


def test_a_container_with_some_modules_is_told_which():
    machine = gaudis(opening=(2, 3))
    assert [rank.env[MODULES] for rank in machine.plan(2).ranks] == ["2,3", "2,3"]
    assert [rank.env[MODULES] for rank in machine.plan(2, isolate_devices=True).ranks] == ["2", "3"]


def test_unknown_module_ids_and_a_missing_driver_are_said():
    topology = gaudis().lacking("module_id").probe()
    assert buses(topology.devices) == [0x10, 0x20, 0x30, 0x40] and "a guess" in topology.notes[0]
    machine = Machine().having({"dev/null": ""})
    machine.pci(1, "1da3:1060", "1200", 0)
    assert not machine.probe().devices and "no habanalabs driver" in machine.probe().notes[0]


@pytest.mark.parametrize("machine", [two_max(), two_max("xe"), gaudis((1, 2)), gaudis(old=True)])
def test_a_capture_gives_the_same_model(machine):
    Path("capture").write_bytes(capture(machine.source()))
    assert probe(open_source("capture"), {}) == machine.probe()


@given(st.text("0123456789.,- al", max_size=12), st.sampled_from(["FLAT", "COMPOSITE"]))
def test_whatever_the_variable_holds_each_devices_selector_picks_that_device_alone(value, hierarchy):
    for machine, variable in ((two_max(), MASK), (gaudis(), MODULES)):
        env = {"ZE_FLAT_DEVICE_HIERARCHY": hierarchy}
        for device in machine.probe(**env, **{variable: value}).devices:
            assert machine.probe(**env, **{variable: device.selector}).devices == (device._replace(index=0),)
