import pytest

from bindlaunch.topology.vendors.npu_smi import parse_affinities, parse_board, parse_info, parse_mapping
from tests.support import needs
from tests.support.machines import ATLAS_PLACES, Machine, atlas, buses, npu_smi_info

INFO, MAPPING = "commands/npu-smi_info", "commands/npu-smi_info_-m"


def ids(topology):
    return [(device.index, int(device.selector), device.physical_id) for device in topology.devices]


def server(device, places, chips):
    machine = Machine()
    for bus, node in places:
        machine.pci(bus, f"19e5:{device}", "1200", node)
    return machine.having({f"dev/davinci{number}": "" for number in range(chips)})


def test_the_order_is_npu_smis_and_one_call_is_enough():
    topology = atlas().probe()
    assert [
        (bus, device.location.node) for bus, device in zip(buses(topology.devices), topology.devices)
    ] == ATLAS_PLACES
    assert not topology.notes


def test_a_container_keeps_index_logical_and_physical_ids_apart():
    topology = atlas(present=range(3, 8)).probe(ASCEND_RT_VISIBLE_DEVICES="2", ASCEND_VISIBLE_DEVICES="3-7")
    assert (ids(topology), buses(topology.devices), len(topology.cards)) == ([(0, 2, 5)], [0x41], 8)


def test_chips_that_npu_smi_shows_and_that_do_not_open_are_left_out():
    assert ids(atlas().lacking(*(f"davinci{number}" for number in range(6))).probe()) == [(0, 0, 6), (1, 1, 7)]


@pytest.mark.parametrize(("value", "expected"), [("", []), ("1,3", [1, 3]), ("3,1", []), ("0-3", [0]), ("1,8,9", [1])])
def test_the_visibility_variable_must_rise_and_has_no_ranges(value, expected):
    assert [device.physical_id for device in atlas().probe(ASCEND_RT_VISIBLE_DEVICES=value).devices] == expected


def test_each_die_of_a_910c_is_a_device():
    chips = [(0, "0  0", 0x9D), (0, "1  1", 0x9F), (1, "0  2", 0x99), (1, "1  3", 0x9B)]
    machine = server("d803", [(bus, 0) for *_, bus in chips], 4).having(
        {INFO: npu_smi_info(chips, "Phy-ID", "Ascend910")}
    )
    assert buses(machine.probe().devices) == [0x9D, 0x9F, 0x99, 0x9B]


def test_the_two_chips_of_a_310p_share_a_card():
    chips = [(2944, "0  0", 1), (2944, "1  1", 1), (3072, "0  2", 2), (3072, "1  3", 2)]
    machine = server("d500", [(1, 0), (2, 1)], 4).having({INFO: npu_smi_info(chips, "Device", "310P3")})
    found = [
        (device.physical_id, device.location.node, device.part, device.parts) for device in machine.probe().devices
    ]
    assert found == [(0, 0, 0, 2), (1, 0, 1, 2), (2, 1, 0, 2), (3, 1, 1, 2)]


@pytest.mark.parametrize(
    ("mapping", "chip"),
    [
        ("NPU ID  Slot ID  Chip ID  Chip Phy-ID  Chip Name\n0  1  0  0  Ascend950PR\n1  2  0  1  Ascend950PR", ""),
        (
            "\tNPU ID   Chip ID   Chip Logic ID   Chip Name\n\t0  0  0  Ascend 910B1\n"
            "\t0  1  -  Mcu\n\t1  0  1  Ascend 910B1",
            "_-c_0",
        ),
    ],
)
def test_where_the_summary_has_no_address_each_board_is_asked(mapping, chip):
    files = {INFO: npu_smi_info([(0, "0", None), (1, "0", None)]), MAPPING: mapping}
    files.update(
        {
            f"{INFO}_-t_board_-i_{card}{chip}": f"\tPCIe Bus Info  : 0000:{bus}:00.0"
            for card, bus in enumerate(("C1", "01"))
        }
    )
    assert buses(server("d802", [(0xC1, 1), (1, 0)], 2).having(files).probe().devices) == [0xC1, 1]


def test_the_driver_is_asked_where_the_firmware_knows_no_node():
    files = {INFO: npu_smi_info([(0, "0", 1)]), f"{INFO}_-t_topo": "NPU0  CPU Affinity\nNPU0  X  4-7,12-15"}
    assert server("d802", [(1, -1)], 1).having(files).probe().devices[0].location.node == 1


def test_without_npu_smi_no_place_is_guessed():
    topology = atlas(present=(4, 7)).lacking("commands/").probe()
    assert (ids(topology), buses(topology.devices)) == ([(0, 0, 4), (1, 1, 7)], [None, None])
    assert "npu-smi" in topology.notes[0]


def test_a_container_without_npus_asks_nothing():
    topology = atlas(present=()).lacking("commands/").probe()
    assert (topology.devices, topology.notes) == ((), ())


@needs.outside_files
def test_published_output_of_every_chip():
    def sample(name):
        return (needs.OUTSIDE / "samples/ascend" / f"{name}.txt").read_text()

    def summary(name):
        return [(chip.card, chip.chip, chip.address[5:7]) for chip in parse_info(sample(name))]

    assert summary("910a_info.partial") == [(0, 0, "61"), (7, 0, "3d")]
    assert summary("910b_info.partial") == [(0, 0, "c1"), (1, 0, "01"), (7, 0, "42")]
    assert summary("310p_info.partial") == [(2, 0, "01"), (2, 1, "01")]
    assert [chip.physical_id for chip in parse_info(sample("910c_info"))] == list(range(16))
    assert [chip.logical_id for chip in parse_mapping(sample("910a_info_m"))] == list(range(8))
    assert [(chip.card, chip.logical_id) for chip in parse_mapping(sample("910b_info_m_subset"))] == [(2, 0), (4, 1)]
    assert [chip.physical_id for chip in parse_mapping(sample("910c_info_m.partial"))] == [0, 1, 2, 3]
    assert [chip.logical_id for chip in parse_mapping(sample("950_info_m"))] == [0, 1]
    assert parse_board(sample("310p_board_i2944")) == "0000:0c:00.0"
    assert [min(cpus) for cpus in parse_affinities(sample("910b_topo_interleaved")).values()] == [
        144,
        0,
        144,
        0,
        96,
        48,
        96,
        48,
    ]
    assert parse_affinities(sample("910c_topo")) == {}


def test_without_a_driver_no_npu_can_be_used_and_that_is_said():
    machine = Machine().having({"dev/null": ""})
    machine.pci(0x10, "19e5:d802", "1200", 0)
    assert machine.probe().devices == () and "no Ascend driver" in machine.probe().notes[0]


def test_the_summary_of_a_950_has_no_chip_ids():
    summary = """
        | NPU ID | Name        | Health       | Power(W)  Temp(C) |
        |        |             | Bus-Id       | NPU Util(%)       |
        +========+=============+==============+===================+
        | 0      | Ascend950PR | OK           | 200.0  50         |
        |        |             | 0000:71:00.0 | 0                 |
        | 1      | Ascend950PR | OK           | 200.0  50         |
        |        |             | 0000:61:00.0 | 0                 |
        | NPU ID               | Process id   | Process name      |
    """
    topology = server("d806", [(0x61, 0), (0x71, 1)], 2).having({INFO: summary}).probe()
    assert (buses(topology.devices), ids(topology), topology.notes) == ([0x71, 0x61], [(0, 0, 0), (1, 1, 1)], ())
    assert [chip.address for chip in parse_info(summary.replace("0000:61:00.0", "NA"))] == ["0000:71:00.0", None]
