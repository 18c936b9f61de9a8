import pytest

from bindlaunch import make_plan
from bindlaunch.errors import PlacementError
from bindlaunch.topology.nccl import read_settings
from bindlaunch.topology.source import LiveSource
from tests.support.machines import Machine, atlas, buses, cpus_of, dgx_a100, four_gpus, gpu_uuid
from tests.support.running import output, run, write

CUDA = "CUDA_VISIBLE_DEVICES"


def variable(plan, name):
    return [rank.env.get(name) for rank in plan.ranks]


def adapters(machine, ranks="auto", env=None, ib="single", **options):
    return [",".join(nic.label for nic in rank.nics) for rank in machine.plan(ranks, env, ib=ib, **options).ranks]


def test_local_rank_i_has_the_ith_visible_device_and_all_stay_visible():
    plan = four_gpus().plan("auto", {CUDA: "0,2"})
    assert [buses(rank.devices) for rank in plan.ranks] == [[0x10], [0x30]]
    assert (variable(plan, "DEVICE_ID"), variable(plan, CUDA)) == (["0", "1"], [None, None])


def test_the_device_order_is_set_unless_the_user_set_one():
    assert variable(four_gpus().plan(), "CUDA_DEVICE_ORDER") == ["PCI_BUS_ID"]
    assert variable(four_gpus().plan(None, {"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}), "CUDA_DEVICE_ORDER") == [None]


def test_with_unlike_gpus_the_plan_says_that_it_sets_the_order():
    assert "CUDA_DEVICE_ORDER=PCI_BUS_ID" in Machine().nvidia(1, 0, model="T4").nvidia(2, 1).plan(2).remarks[0]


def test_devices_counts_within_the_visible_ones_and_never_widens_them():
    plan = four_gpus().plan(2, {CUDA: "3,1,2"}, devices=(2, 0))
    assert (variable(plan, CUDA), variable(plan, "DEVICE_ID")) == (["2,3"] * 2, ["0", "1"])
    assert variable(four_gpus().plan(1, {CUDA: gpu_uuid(3)}, devices=(0,)), CUDA) == [gpu_uuid(3)]
    with pytest.raises(PlacementError, match="no device 2; this job sees 0-1"):
        four_gpus().plan(1, {CUDA: "2,3"}, devices=(2,))


def test_a_lone_rank_holds_every_device_unless_a_count_was_given():
    (lone,) = four_gpus().plan().ranks
    assert (lone.device_ids, len(lone.cpus)) == ((0, 1, 2, 3), 16)
    assert four_gpus().plan(1).ranks[0].device_ids == (0,)
    assert [rank.device_ids for rank in four_gpus().plan("auto", devices_per_rank=2).ranks] == [(0, 1), (2, 3)]


def test_isolation_shows_each_rank_its_own_as_number_0():
    plan = four_gpus().plan(2, isolate_devices=True, devices_per_rank=2)
    assert (variable(plan, CUDA), variable(plan, "DEVICE_ID")) == (["0,1", "2,3"], ["0", "0"])
    assert variable(four_gpus().plan(2, virtual_local_rank=True), "LOCAL_RANK") == ["0", "0"]


def test_more_ranks_than_devices_wrap_around_and_split_the_share():
    plan = four_gpus(threads=1).plan(4, {CUDA: "0,2"})
    assert (variable(plan, "DEVICE_ID"), cpus_of(plan)) == (["0", "1", "0", "1"], ["4", "0", "5", "1"])
    assert "4 ranks share 2 devices" in plan.warnings[0]


def test_on_amd_the_selection_counts_within_rocrs_filter():
    machine = Machine().kfd(1, 0).kfd(2, 0).kfd(3, 1)
    (rank,) = machine.plan(1, {"ROCR_VISIBLE_DEVICES": "1,2", CUDA: "0,1"}, devices=(1,)).ranks
    assert (buses(rank.devices), rank.env["HIP_VISIBLE_DEVICES"], rank.env[CUDA]) == ([3], "1", "1")
    assert "ROCR_VISIBLE_DEVICES" not in rank.env


def test_on_ascend_the_selection_rises_and_holds_logical_ids():
    plan = atlas(present=range(4, 8)).plan(2, devices=(3, 1))
    assert variable(plan, "ASCEND_RT_VISIBLE_DEVICES") == ["1,3"] * 2 and "sorted" in plan.warnings[0]
    assert [(rank.devices[0].physical_id, rank.env["ASCEND_DEVICE_ID"]) for rank in plan.ranks] == [(5, "0"), (7, "1")]


@pytest.mark.parametrize(
    "options", [{"ranks": "gpu"}, {"devices": (0,)}, {"devices_per_rank": 1}, {"isolate_devices": True}]
)
def test_asking_for_devices_where_there_are_none_is_refused(options):
    with pytest.raises(PlacementError, match="needs an accelerator"):
        Machine().plan(**options)


def test_each_gpu_of_a_dgx_a100_gets_an_adapter_on_its_switch_in_any_job():
    assert adapters(dgx_a100()) == [f"mlx5_{number}:1" for number in (0, 1, 2, 3, 6, 7, 8, 9)]
    assert adapters(dgx_a100(), devices=(1,)) == ["mlx5_1:1"]
    assert adapters(dgx_a100(), 1, ib="near") == ["mlx5_0:1,mlx5_1:1"]


def test_candidates_are_active_infiniband_ports_at_least_half_as_fast_as_the_fastest():
    machine = Machine().nvidia(1, 0, "a").nic("roce", 2, 0, "a", "Ethernet", 400).nic("down", 3, 0, "a", ports=(False,))
    assert adapters(machine) == ["roce:1"]
    machine.nic("slow", 4, 0, "a", gbps=2.5).nic("mlx4_0", 5, 1, ports=(False, True), gbps=100).nic("mlx5_bond_0", 6, 1)
    assert adapters(machine, ib="near") == ["mlx4_0:2,mlx5_bond_0:1"]


def test_an_unreadable_rate_does_not_rule_a_port_out_but_a_forbidden_verbs_device_does():
    machine = Machine().nic("mlx5_0", 1, 0).nic("mlx5_1", "0000:01:00.2", 0, gbps=None)
    assert adapters(machine, ib="near") == ["mlx5_0:1,mlx5_1:1"]
    files = {
        machine.folder_of("0000:01:00.0") + "/infiniband_verbs/uverbs0/dev": "231:192",
        "dev/infiniband/uverbs1": "",
    }
    assert adapters(machine.having(files), ib="near") == ["mlx5_1:1"]
    shown = output(run("topo", "--topology", machine.having(files).write()))
    assert "no access" in shown and "down" not in shown


def test_a_rank_without_a_device_measures_from_its_cores():
    assert adapters(Machine().nic("hfi1_0", 1, 1).nic("hfi1_1", 2, 0), 2) == ["hfi1_1:1", "hfi1_0:1"]


def test_with_no_adapter_there_is_a_warning_and_no_variable():
    plan = Machine().plan(ib="single")
    assert "no active adapter" in plan.warnings[0] and variable(plan, "UCX_NET_DEVICES") == [None]


def test_ucx_differs_by_rank_and_nccl_never_does():
    plan = dgx_a100().plan(2, ib="single")
    assert variable(plan, "UCX_NET_DEVICES") == ["mlx5_0:1", "mlx5_1:1"]
    assert (variable(plan, "OMPI_MCA_btl_openib_if_include"), variable(plan, "NCCL_IB_HCA")) == (
        ["mlx5_0", "mlx5_1"],
        [None] * 2,
    )
    listed = dgx_a100().plan(8, ib="single", ib_devices=("mlx5_1", "mlx5_8:1"))
    assert variable(listed, "NCCL_IB_HCA") == ["=mlx5_1:1,mlx5_8:1"] * 8
    assert variable(dgx_a100().plan(1, {"UCX_NET_DEVICES": ""}, ib="single"), "UCX_NET_DEVICES") == [None]
    with pytest.raises(PlacementError, match="mlx5_99 is not an active port"):
        dgx_a100().plan(ib_devices=("mlx5_99",))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("mlx5_1:1", [1, 11]),
        ("=mlx5_1:1", [1]),
        ("^mlx5_1", [2]),
        ("^=mlx5_1", [2, 11]),
        ("mlx5_2:1:0:0,mlx5_1:2", [2]),
    ],
)
def test_an_inherited_nccl_list_narrows_the_candidates(value, expected):
    machine = Machine().nic("mlx5_1", 1, 0).nic("mlx5_11", 2, 0).nic("mlx5_2", 3, 0)
    assert adapters(machine, 1, {"NCCL_IB_HCA": value}, "near") == [",".join(f"mlx5_{number}:1" for number in expected)]


def test_a_cluster_preset_only_chooses_the_candidates():
    machine = Machine().nvidia(1, 0, "a").nic("mlx5_4", 2, 0, "a").nic("mlx5_6", 3, 1)
    assert (adapters(machine), adapters(machine, cluster="selene")) == (["mlx5_4:1"], ["mlx5_6:1"])
    assert variable(machine.plan(cluster="selene", ib="single"), "NCCL_IB_HCA") == [None]


def test_slingshot_has_its_own_variable_and_efa_none():
    slingshot = Machine()
    slingshot.links["sys/class/cxi/cxi0/device"] = "/" + slingshot.folder_of(slingshot.pci(1, "17db:0501", "0200", 0))
    efa = Machine().nic("rdmap1s0", 1, 0, layer="Unknown", ids="1d0f:efa1")
    for machine, kind, expected in ((slingshot, "slingshot", {"FI_CXI_DEVICE_NAME"}), (efa, "efa", set())):
        (rank,) = machine.plan(ib="single").ranks
        assert (rank.nics[0].kind, rank.env.keys() - machine.plan().ranks[0].env.keys()) == (kind, expected)


def test_ranks_spread_over_cards_before_they_share_one_through_its_virtual_functions():
    machine = Machine(sockets=1).nic("mlx5_0", 1, 0).nic("mlx5_2", 2, 0)
    function = machine.folder_of("0000:01:00.0")[:-1] + "2"
    machine.links["sys/class/infiniband/mlx5_1"] = f"/{function}/infiniband/mlx5_1"
    machine.links[f"{function}/infiniband/mlx5_1/device"] = "../.."
    port = f"{function}/infiniband/mlx5_1/ports/1"
    machine.having({f"{function}/numa_node": 0, f"{port}/state": "4: ACTIVE", f"{port}/link_layer": "InfiniBand"})
    assert adapters(machine, 3) == ["mlx5_0:1", "mlx5_2:1", "mlx5_1:1"]


def test_ranks_that_outnumber_a_narrow_grants_cores_still_use_all_of_them():
    plan = dgx_a100().granted("10-16").plan(8)
    assert sorted(cpus_of(plan)) == ["10-15"] * 6 + ["16"] * 2


def test_jobs_on_npus_of_unknown_place_share_no_core():
    machine = atlas().lacking("commands/")
    plans = [machine.plan(1, {"ASCEND_RT_VISIBLE_DEVICES": str(number)}) for number in range(8)]
    assert [cpus_of(plan) for plan in plans] == [[f"{4 * number}-{4 * number + 3}"] for number in range(8)]


def test_an_explicit_scope_holds_with_every_cpu_policy():
    assert cpus_of(dgx_a100().plan(1, cpu="socket", scope="node")) == ["48-63,176-191"]
    assert cpus_of(dgx_a100().granted("0-2").plan(4, scope="socket")) == ["0-2"] * 4
    for policy in ("l3", "auto"):
        with pytest.raises(PlacementError, match="--scope node: this job has no core on the node"):
            dgx_a100().granted("64-127").plan(2, cpu=policy, scope="node")


def test_a_rank_without_a_device_measures_from_all_its_nodes():
    machine = Machine().nic("a", 0x10, 0).nic("b", 0x20, 1)
    assert (adapters(machine, 1, ib="near"), adapters(machine, 2, ib="near")) == (["a:1,b:1"], ["a:1", "b:1"])


def test_virtual_functions_draw_no_more_ranks_onto_their_cable():
    machine = Machine(sockets=1).nic("a", 0x10, 0).nic("b", 0x20, 0)
    for number in (1, 2, 3):
        machine.nic(f"vf{number}", f"0000:10:00.{number}", 0)
        machine.links[machine.folder_of(f"0000:10:00.{number}") + "/physfn"] = "/" + machine.folder_of("0000:10:00.0")
    assert adapters(machine, 4).count("b:1") == 2


def test_a_port_of_unknown_kind_does_not_displace_the_others():
    machine = Machine().nic("odd", 0x10, 1, gbps=10).nic("roce", 0x20, 0, layer="Ethernet")
    assert adapters(machine.lacking("odd/ports/1/link_layer"), 1) == ["roce:1"]


def test_open_mpi_is_told_the_port_where_a_card_has_several():
    plan = Machine().nic("mlx4_0", 0x10, 0, ports=(True, True)).plan(2, ib="single")
    assert variable(plan, "OMPI_MCA_btl_openib_if_include") == ["mlx4_0:1", "mlx4_0:2"]


def test_cards_of_unknown_place_beside_ours_get_a_note():
    assert "may share" in Machine().nvidia(1, 0).nvidia(2, -1, opens=False).plan(1).remarks[0]


@pytest.mark.parametrize("sign", [{"subsystem_device": "0x0087"}, {"vpd": "\x82SN\x0cMT2400X:MODL=C7010Z:SMDL=SW_MNG"}])
def test_the_ports_that_manage_a_b200s_switches_are_used_only_if_named(sign):
    machine = Machine().nvidia(1, 0).nic("mlx5_0", 2, 1, layer="Ethernet", gbps=400, ids="15b3:1021")
    machine.nic("mlx5_8", 3, 0, gbps=100, ids="15b3:1021")
    folder = machine.folder_of("0000:03:00.0")
    machine.having({f"{folder}/{name}": text for name, text in {**sign, "max_link_width": 2}.items()})
    assert (adapters(machine), adapters(machine, ib_devices=("mlx5_8",))) == (["mlx5_0:1"], ["mlx5_8:1"])
    assert adapters(machine.having({f"{folder}/max_link_width": 16})) == ["mlx5_8:1"]


def test_the_management_device_of_a_connectx_8_is_no_adapter():
    machine = Machine().nic("mlx5_0", 1, 0).nic("smi0", 1, 0, ports=(True,) * 4)
    assert [nic.label for nic in machine.probe().nics] == ["mlx5_0:1"]


def test_rocms_own_threads_are_kept_on_a_bound_ranks_cpus():
    machine, name = Machine().kfd(1, 0), "HSA_OVERRIDE_CPU_AFFINITY_DEBUG"
    plans = (machine.plan(), machine.plan(cpu="off"), machine.plan(env={name: "1"}), four_gpus().plan())
    assert [variable(plan, name) for plan in plans] == [["0"], [None], [None], [None]]


def test_a_display_gpu_amid_the_others_gets_a_warning_that_names_the_rest():
    machine = Machine()
    for bus in range(5):
        machine.nvidia(bus + 1, 0, model="DGX Display" if bus == 3 else "A100")
    assert "--devices: 0-2,4 would give only A100" in machine.plan(4).warnings[0]
    assert not machine.plan(3, cpu="off").warnings and not machine.plan(4, devices=(0, 1, 2, 4), cpu="off").warnings


@pytest.mark.parametrize("backend", ["xpu", "npu", "hpu"])
def test_the_name_of_a_backend_counts_the_devices(backend):
    assert len(make_plan(topology=atlas().probe(), nproc_per_node=backend).ranks) == 8


def test_nccls_configuration_file_counts_where_the_environment_is_silent():
    lines = ["#NCCL_IB_HCA=mlx5_0", "NCCL_IB_HCA=mlx5_1", "NCCL_IB_HCA=mlx5_0", "NCCL_IGNORE_CPU_AFFINITY=1"]
    machine = Machine().nvidia(1, 0).nic("mlx5_0", 2, 0).nic("mlx5_1", 3, 1).having({"etc/nccl.conf": "\n".join(lines)})
    assert (adapters(machine), adapters(machine, env={"NCCL_IB_HCA": "mlx5"})) == (["mlx5_1:1"], ["mlx5_0:1"])
    assert "NCCL's own threads" in machine.plan().remarks[-1]
    assert "NCCL" not in str(machine.plan(env={"NCCL_IGNORE_CPU_AFFINITY": "0"}).notes)
    (warning,) = machine.plan(env={"NCCL_IGNORE_CPU_AFFINITY": "1"}).warnings
    assert "near their GPU" in warning and "one CPU" not in warning


def test_a_users_configuration_file_of_nccl_is_about_this_machine_alone():
    env = {"NCCL_CONF_FILE": write("own.conf", "NCCL_IB_HCA==mlx5_3").name}
    assert read_settings(LiveSource(), env)["NCCL_IB_HCA"] == "=mlx5_3"
    assert read_settings(Machine().source(), env) == {}
