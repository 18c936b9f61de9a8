import pytest

from bindlaunch.errors import InputError, PlacementError
from bindlaunch.policies.mapfile import CPU_ARRAYS, MEMORY_ARRAYS, parse_map
from tests.support.machines import NODE, Machine, atlas, cpus_of, dgx_a100, four_gpus, gh200


@pytest.mark.parametrize(
    ("options", "first", "third"),
    [
        ({}, "32-39,48-55,160-167,176-183", "0-7,16-23,128-135,144-151"),
        ({"cpu": "exclusive,nosmt"}, "32-39,48-55", "0-7,16-23"),
        ({"scope": "node"}, "48-55,176-183", "16-23,144-151"),
        ({"cpu": "l3"}, "48-51,176-179", "16-19,144-147"),
        ({"cpu": "node"}, "48-63,176-191", "16-31,144-159"),
        ({"cpu": "node", "no_hyperthreads": True}, "48-63", "16-31"),
        ({"cpu": "socket"}, "0-63,128-191", "0-63,128-191"),
        ({"cpu": "off"}, "0-255", "0-255"),
        ({"cores_per_rank": 4}, "48-51,176-179", "16-19,144-147"),
    ],
)
def test_each_policy_on_a_dgx_a100(options, first, third):
    plan = dgx_a100().plan(8, **options)
    assert (cpus_of(plan)[0], cpus_of(plan)[2], plan.warnings) == (first, third, ())


@pytest.mark.parametrize(
    ("shape", "ranks", "expected"),
    [
        ({"cores": 9}, 4, ["0-4", "5-8", "9-13", "14-17"]),
        ({"nodes": 2, "cores": 2}, 2, ["0-3", "4-7"]),
        ({"cores": 4, "l3": 2, "interleaved": True}, 4, ["0,2", "4,6", "1,3", "5,7"]),
        ({"cores": 3}, 3, ["0-1", "2-3", "4-5"]),
        ({"cores": 2}, "cpu", ["0", "1", "2", "3"]),
        ({"cores": 2}, None, ["0-3"]),
    ],
)
def test_without_devices_the_grant_is_split_along_borders(shape, ranks, expected):
    assert cpus_of(Machine(threads=1, **shape).plan(ranks)) == expected


def test_a_rank_for_each_node_or_socket_however_unequal_they_are():
    machine = Machine(nodes=2, threads=1).granted("3-15")
    assert cpus_of(machine.plan("numa")) == ["3", "4-7", "8-11", "12-15"]
    assert cpus_of(machine.plan("socket")) == ["3-7", "8-15"]


def test_more_than_1024_cpus():
    plan = Machine(sockets=8, cores=80).plan(8)
    assert cpus_of(plan)[-1] == "560-639,1200-1279"


def test_too_few_cores_are_shared_with_one_note_or_refused_with_the_numbers():
    machine = Machine(sockets=1, cores=2, threads=1)
    plan = machine.plan(8)
    assert (cpus_of(plan), len(plan.warnings)) == (["0-1"] * 8, 1)
    with pytest.raises(PlacementError, match=r"8 ranks 1 core each.*2 cores \(CPUs 0-1\).*--cpu node"):
        machine.plan(8, cpu="exclusive")
    with pytest.raises(PlacementError, match="--cores-per-rank 1 or fewer"):
        machine.plan(2, cores_per_rank=6)


def test_a_narrow_step_mask_is_planned_from_and_never_left():
    assert cpus_of(four_gpus().granted("0-1").plan(2)) == ["0", "1"]


def test_a_grant_with_no_core_near_the_device_falls_back_with_one_warning_unless_that_is_forbidden():
    machine = four_gpus().granted("0-3")
    plan = machine.plan(1)
    assert (cpus_of(plan), len(plan.warnings)) == (["0-3"], 1)
    with pytest.raises(PlacementError, match="--scope node"):
        machine.plan(1, scope="node")


def test_cpu_list_narrows_the_grant():
    assert cpus_of(Machine(threads=1).plan(2, cpu_list=frozenset({1, 2, 3, 4, 99}))) == ["1-2", "3-4"]
    with pytest.raises(PlacementError, match="may use 0-7"):
        Machine(threads=1).plan(cpu_list=frozenset({99}))


def test_unknown_locality_is_an_even_split_and_called_a_guess_where_there_is_a_choice():
    plan = Machine(threads=1).nvidia(1, -1).nvidia(2, -1).plan(2)
    assert cpus_of(plan) == ["0-3", "4-7"] and "guess" in plan.warnings[0]
    assert not Machine(sockets=1).nvidia(1, -1).plan().warnings


def test_one_card_jobs_on_npus_of_one_node_share_no_core():
    first, second = (atlas(present=[card]).plan(1) for card in (1, 3))
    assert (cpus_of(first), cpus_of(second)) == (["0-1,4-5"], ["2-3,6-7"])
    assert "28 of 32 cores stay idle" in first.remarks[0] and not first.warnings


def test_partitions_divide_their_cards_share():
    machine = Machine(threads=1).kfd(0x85, 1, parts=2).kfd(5, 0, parts=2)
    assert cpus_of(machine.plan(4)) == ["4-5", "6-7", "0-1", "2-3"]
    assert cpus_of(machine.plan(1, {"HIP_VISIBLE_DEVICES": "1"})) == ["6-7"]


def test_share_and_quota_and_a_few_reserved_cores():
    def cpus(machine, **options):
        return len(machine.plan(1, **options).ranks[0].cpus)

    assert cpus(dgx_a100()) == 32
    assert cpus(dgx_a100(), share="grant") == 256
    assert cpus(dgx_a100().granted("4-127,132-255")) == 30
    assert cpus(dgx_a100().granted("0-63")) == 64
    assert cpus(dgx_a100().granted("0-63"), share="device") == 16
    assert cpus(dgx_a100().quota(16)) == 32
    assert cpus(dgx_a100().quota(64)) == 64
    assert cpus(dgx_a100(), cores_per_rank=40) == 80


def test_memory_follows_the_cores_and_may_spill_by_default():
    assert dgx_a100().plan(8).ranks[0].memory == ("preferred", (2, 3))
    assert dgx_a100().plan(8, mem="interleave").ranks[0].memory == ("interleave", (2, 3))
    assert dgx_a100().plan(8, mem="off").ranks[0].memory == ("off", ())
    assert dgx_a100().plan(8, cpu="off").ranks[0].memory == ("preferred", (3,))
    assert Machine().plan(2, cpu="off").ranks[0].memory == ("off", ())


def test_strict_memory_says_how_much_can_be_reached():
    plan = four_gpus().plan(4, mem="node")
    assert plan.ranks[0].memory == ("node", (1,)) and "128.0 GiB" in plan.remarks[0]


def test_a_node_without_memory_borrows_the_nearest_but_never_a_gpus():
    assert Machine(nodes=2).node(3, "12-15,28-31", gibibytes=0).plan(4).ranks[3].memory.nodes == (2,)
    grace = gh200().node(0, "0-71", gibibytes=0).having({f"{NODE}/node0/distance": "10 40 50 50 " + "20 " * 32})
    assert grace.plan(4).ranks[0].memory.nodes == (1,)


def threads(machine, ranks, env=None, **options):
    return [rank.env.get("OMP_NUM_THREADS") for rank in machine.plan(ranks, env, **options).ranks]


def test_thread_counts():
    assert threads(Machine(cores=12), 2) == ["12", "12"]
    assert threads(Machine(cores=12), 4, cpu="node") == ["6"] * 4
    assert threads(Machine(cores=12).quota(5), 2) == ["2", "2"]
    assert threads(Machine(cores=12).quota(0.5), 1) == ["1"]
    assert threads(Machine(cores=12), 1) == [None]
    assert threads(dgx_a100(), 2) == ["4", "4"]
    assert threads(Machine(), 2, {"OMP_NUM_THREADS": "7"}) == threads(Machine(), 2, threads="off") == [None, None]
    assert threads(Machine(), 1, {"OMP_NUM_THREADS": "7"}, threads=3) == ["3"]


@pytest.mark.parametrize(
    ("env", "harmful"),
    [
        ({"OMP_PROC_BIND": "spread"}, True),
        ({"KMP_AFFINITY": "granularity=fine,compact"}, True),
        ({"GOMP_CPU_AFFINITY": "0-3", "OMP_PLACES": "cores"}, True),
        ({"NCCL_IGNORE_CPU_AFFINITY": "1"}, True),
        ({"OMP_PROC_BIND": "FALSE", "OMP_PLACES": "cores", "KMP_AFFINITY": "disabled"}, False),
    ],
)
def test_inherited_pinning_variables_get_one_warning_and_none_is_ever_set(env, harmful):
    plan = Machine().plan(2, env)
    assert len(plan.warnings) == harmful and not plan.ranks[0].env.keys() & env.keys()


MAP = """#!/bin/bash
# cores, by local rank
bind_cpu_cores=([0]="4-5,12" [1]='all'
    [2]=!0-14 [3]="+1")  # four ranks
declare -a bind_mem=("1" "0,1" 0)
bind_mem[3]=0
"""


def test_map_files_give_each_rank_its_entry():
    cpu, mem = parse_map(MAP, "m.sh", CPU_ARRAYS), parse_map(MAP, "m.sh", MEMORY_ARRAYS)
    plan = Machine().plan(4, cpu=cpu, mem=mem)
    assert cpus_of(plan) == ["4-5,12", "0-15", "15", "1"]
    assert [rank.memory for rank in plan.ranks] == [("node", nodes) for nodes in ((1,), (0, 1), (0,), (0,))]
    assert cpus_of(Machine().plan(1, cpu=parse_map("bind_cpu_nodes=(1)", "m.sh", CPU_ARRAYS))) == ["4-7,12-15"]
    with pytest.raises(PlacementError, match=r"bind_cpu_cores\[4\] is missing"):
        Machine().plan(5, cpu=cpu)
    with pytest.raises(PlacementError, match="may use CPUs 0-3"):
        Machine().granted("0-3").plan(1, cpu=cpu)


@pytest.mark.parametrize(
    "line", ["touch pwned", 'bind_mem=("$(touch pwned)")', "bind_mem=(`id`)", "bind_mem=(0", "source other.sh"]
)
def test_a_map_file_that_would_need_a_shell_is_refused_with_its_line(line):
    with pytest.raises(InputError, match=r"m\.sh, line 2"):
        parse_map(f"# fine\n{line}", "m.sh", MEMORY_ARRAYS)


def test_one_card_of_unknown_place_leaves_the_others_beside_theirs():
    machine = Machine(threads=1).nvidia(1, 0).nvidia(2, 0).nvidia(3, -1)
    assert cpus_of(machine.plan(3)) == cpus_of(machine.plan(3, scope="node")) == ["0-1", "2-3", "4-7"]


def test_isolated_cpus_are_left_out_unless_they_are_asked_for_or_all_there_is():
    machine = Machine(sockets=1, threads=1).having({"sys/devices/system/cpu/isolated": "2-3"})
    assert cpus_of(machine.plan(2)) == ["0", "1"] and "CPUs 2-3 are isolated" in machine.plan(2).warnings[0]
    assert cpus_of(machine.plan(1, cpu_list=frozenset((1, 2)))) == ["1-2"]
    assert cpus_of(machine.granted("2-3").plan(2)) == ["2", "3"] and not machine.plan(2).warnings
