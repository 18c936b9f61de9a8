import pytest

from bindlaunch.errors import PlacementError
from tests.support.machines import KFD, Machine, buses, four_gpus

ORDER = [0x63, 0x43, 0x03, 0x26]


def amd(**options):
    machine = Machine()
    for place, bus in enumerate(ORDER):
        machine.kfd(bus, place // 2, **options)
    return machine


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, [0, 1, 2, 3]),
        ({"ROCR": "2,3", "HIP": "1"}, [3]),
        ({"ROCR": "2", "HIP": "2"}, []),
        ({"ROCR": "3,1", "CUDA": "1,0"}, [1, 3]),
        ({"HIP": "2", "CUDA": "1"}, [2]),
        ({"ROCR": ""}, []),
        ({"HIP": ""}, []),
        ({"ROCR": "1,1,2"}, [1]),
        ({"HIP": "1,1,2"}, [1, 2]),
        ({"ROCR": " 1,02"}, [1, 2]),
        ({"HIP": "0, 1"}, [0]),
        ({"HIP": "01"}, []),
        ({"ROCR": "gpu-AB43,7,0"}, [1]),
        ({"ROCR": "GPU-ab"}, []),
        ({"HIP": "GPU-ab"}, [0]),
        ({"HIP": "GPU-AB43"}, []),
    ],
)
def test_the_filters_stack(env, expected):
    topology = amd().probe(**{f"{name}_VISIBLE_DEVICES": value for name, value in env.items()})
    assert buses(topology.devices) == [ORDER[place] for place in expected]


def test_slurms_twin_variables_that_cancel_out_are_explained():
    assert "unset one" in amd().probe(ROCR_VISIBLE_DEVICES="2,3", CUDA_VISIBLE_DEVICES="2,3").notes[0]


def test_partitions_are_devices_of_one_card_and_node_10_follows_node_9():
    topology = Machine().kfd(0x85, 1, parts=8).kfd(0x05, 0, parts=8).probe()
    assert [(device.location.pci, device.part, device.parts) for device in topology.devices] == [
        (f"0000:{bus}:00.0", part, 8) for bus in ("85", "05") for part in range(8)
    ]
    assert len(topology.cards) == 2


def test_dcus_whose_render_node_does_not_open_are_other_jobs():
    machine = Machine()
    for bus in ORDER:
        machine.kfd(bus, 0, "1d94:6210", "0b40", opens=bus in (0x43, 0x26))
    machine.pci(0x70, "1d94:1456", "1080", 0)
    topology = machine.lacking(f"{KFD}/1/").probe()
    assert [(device.vendor, device.index, device.model) for device in topology.devices] == [
        ("hygon", 0, "K100_AI"),
        ("hygon", 1, "K100_AI"),
    ]
    assert (buses(topology.devices), len(topology.cards)) == ([0x43, 0x26], 4)


def test_an_integrated_gpu_keeps_its_number_and_is_not_used_beside_real_ones():
    machine = Machine().kfd(0x0E, 0, "1002:164e", "0300", gfx_target_version=100306)
    assert buses(machine.probe().devices) == [0x0E]
    topology = machine.kfd(0x03, 0, "1002:744c", "0300").probe()
    assert [(device.index, device.location.pci) for device in topology.devices] == [(1, "0000:03:00.0")]
    assert len(topology.cards) == 1


@pytest.mark.parametrize("variables", [{}, {"CUDA_VISIBLE_DEVICES": "0"}])
def test_an_integrated_gpu_beside_nvidia_is_passed_over_in_silence(variables):
    topology = four_gpus().kfd(0x0E, 0, "1002:164e", "0300", gfx_target_version=100306).probe(**variables)
    assert ({device.vendor for device in topology.devices}, topology.notes) == ({"nvidia"}, ())


def test_management_chips_fpgas_and_chipsets_are_no_accelerators():
    machine = Machine()
    others = [
        "1a03:2000 0300",
        "1002:515e 0300",
        "19e5:1711 0300",
        "8086:46a6 0300",
        "10ee:5004 1200",
        "19e5:a120 0604",
    ]
    for bus, identity in enumerate(others, 1):
        machine.pci(bus, *identity.split(), 0)
    topology = machine.probe()
    assert (topology.devices, topology.cards, topology.notes) == ((), (), ())


def test_with_two_vendors_the_choice_is_said_and_can_be_changed():
    machine = amd().nvidia(0x70, 0)
    assert {device.vendor for device in machine.probe().devices} == {"amd"}
    assert "--vendor" in machine.probe().notes[0]
    assert buses(machine.probe("nvidia").devices) == [0x70]
    assert not machine.probe("none").devices
    with pytest.raises(PlacementError, match="--vendor ascend"):
        machine.probe("ascend")


def test_without_the_driver_the_bus_order_is_assumed_and_said():
    topology = amd().lacking(KFD).probe()
    assert buses(topology.devices) == sorted(ORDER) and "KFD" in topology.notes[0]


@pytest.mark.parametrize("pci_class", ["0300", "0380"])
def test_an_integrated_gpu_without_a_driver_loses_to_a_real_card(pci_class):
    machine = Machine()
    machine.pci(0x01, "10de:2684", "0300", 0)
    machine.pci(0x11, "1002:164e", pci_class, 0)
    topology = machine.probe()
    assert ([device.vendor for device in topology.devices], topology.notes) == (["nvidia"], ())


def test_without_the_kfd_tree_only_cards_whose_files_open_count():
    machine = amd().lacking(KFD, "renderD128", "renderD130")
    machine.having(
        {f"{machine.folder_of(f'0000:{bus:02x}:00.0')}/drm/renderD{128 + n}/dev": "" for n, bus in enumerate(ORDER)}
    )
    assert buses(machine.probe().devices) == [0x26, 0x43]
    assert machine.lacking("dev/kfd").probe().devices == ()


def test_the_bus_says_whose_card_it_is_whatever_kfd_reports():
    topology = Machine().kfd(0x10, 0, ids="1d94:54b7", vendor_id=0x1002).probe()
    assert ([device.vendor for device in topology.devices], topology.notes) == (["hygon"], ())


def test_render_nodes_are_no_use_without_the_drivers_own_file():
    assert amd().lacking("dev/kfd").probe().devices == ()
