"""What a task plans, given the variables of a launcher and a stand-in machine."""

import pytest

from bindlaunch.errors import InputError
from bindlaunch.idlist import format_ids
from tests.support.machines import Machine, atlas, buses, four_gpus
from tests.support.planning import launch_on
from tests.support.tables import saved, table


@pytest.fixture
def step(monkeypatch):
    def launch(machine, local_rank, env=None, as_task=True, tasks=4, **options):
        variables = {
            "JOB_ID": 7,
            "STEP_ID": 0,
            "PROCID": tasks + local_rank,
            "LOCALID": local_rank,
            "NODEID": 1,
            "STEP_NUM_NODES": 2,
        }
        variables.update(STEP_NUM_TASKS=2 * tasks, STEP_TASKS_PER_NODE=f"{tasks}(x2)", STEP_NODELIST="gpu[07-08]")
        env = {**{f"SLURM_{name}": str(value) for name, value in variables.items()}, **(env or {})}
        topology = machine.probe(**env)
        with monkeypatch.context() as patch:
            for name, value in env.items():
                patch.setenv(name, value)
            patch.setattr("os.sched_getaffinity", lambda pid: topology.grant.cpus)
            return launch_on(topology, as_task, options)

    return launch


MASKS = {"SLURM_CPU_BIND_LIST": "0x03,0x0C,0x30,0xC0", "SLURM_CPU_BIND_TYPE": "mask_cpu:"}


def pinned(local_rank):
    return four_gpus(threads=1).granted(f"{2 * local_rank}-{2 * local_rank + 1}")


def test_tasks_pinned_far_from_their_devices_move_next_to_them(step):
    launches = [step(pinned(rank), rank, MASKS) for rank in range(4)]
    assert [format_ids(launch.plan.ranks[0].cpus) for launch in launches] == ["4-5", "6-7", "0-1", "2-3"]
    assert [launch.is_first_on_node for launch in launches] == [True, False, False, False]
    env = launches[2].plan.ranks[0].env
    assert [env[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR")] == [
        "6",
        "2",
        "8",
        "1",
        "gpu07",
    ]


def test_with_cpu_off_a_task_stays_where_it_was_put(step):
    assert step(pinned(0), 0, MASKS, cpu="off").plan.ranks[0].cpus == (0, 1)


@pytest.mark.parametrize("hint", [{"SLURMD_TRES_BIND": "gpu:per_task:1"}, {"SLURM_GPUS_ON_NODE": "4"}, {}])
@pytest.mark.parametrize("is_pinned", [True, False])
def test_with_a_gpu_per_task_each_uses_device_0_and_cores_of_its_own(step, hint, is_pinned):
    for rank in range(4):
        env = {**hint, "CUDA_VISIBLE_DEVICES": str(rank), **(MASKS if is_pinned else {})}
        plan = step(pinned(rank) if is_pinned else four_gpus(threads=1), rank, env).plan
        (own,) = plan.ranks
        assert (own.cpus, buses(own.devices)) == ((2 * rank, 2 * rank + 1), [0x10 * (rank + 1)])
        assert (own.env["DEVICE_ID"], own.env["LOCAL_RANK"]) == ("0", str(rank))
        assert "GPUs per node" in plan.warnings[0]


def test_tasks_that_all_see_the_jobs_one_gpu_share_its_part(step):
    env = {"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_ON_NODE": "1"}
    assert [step(four_gpus(threads=1), rank, env, tasks=2).plan.ranks[0].cpus for rank in (0, 1)] == [(4,), (5,)]


def test_dcus_need_no_variable(step):
    machine = Machine()
    for bus in range(1, 5):
        machine.kfd(bus, bus % 2, "1d94:54b7", opens=bus > 2)
    assert [buses(step(machine, rank, tasks=2).plan.ranks[0].devices) for rank in (0, 1)] == [[3], [4]]


def test_a_plain_launch_in_a_step_acts_as_exec_and_cannot_start_8_by_8(step):
    assert step(Machine(), 1, as_task=False).replaces_us
    assert not step(Machine(), 1, as_task=False, timeout=5).replaces_us
    with pytest.raises(InputError, match="several tasks on a node"):
        step(Machine(), 1, as_task=False, nproc_per_node=4)


@pytest.mark.parametrize(
    ("env", "options", "master", "ranks"),
    [
        ({}, {}, "gpu07", [2, 3]),
        ({"MASTER_ADDR": "localhost"}, {}, "gpu07", [2, 3]),
        ({"MASTER_ADDR": "fast07"}, {}, "fast07", [2, 3]),
        ({}, {"nnodes": 2, "rdzv_backend": "c10d", "rdzv_endpoint": "gpu08:29400"}, "gpu08", [0, 1]),
        ({}, {"standalone": True}, "127.0.0.1", [0, 1]),
    ],
)
def test_with_a_task_a_node_rank_0_is_always_on_the_master(step, env, options, master, ranks):
    plan = step(Machine(), 0, env, as_task=False, tasks=1, nproc_per_node=2, **options).plan
    assert ([rank.rank for rank in plan.ranks], plan.ranks[0].env["MASTER_ADDR"]) == (ranks, master)


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"rdzv_endpoint": "localhost:29500"}, "sends each of srun's 2 nodes to itself"),
        ({"node_rank": 0}, "--node-rank is 0 on srun's node 1"),
        ({"node_rank": 1, "master_addr": "gpu07"}, None),
    ],
)
def test_options_that_would_split_a_step_are_named(step, options, warning):
    warnings = step(Machine(), 0, as_task=False, tasks=1, **options).plan.warnings
    assert [warning in text for text in warnings] == ([True] if warning else [])


def test_a_batch_script_of_two_nodes_that_forgets_srun_is_told(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "2")
    assert "without srun only this one" in launch_on(Machine().probe(), False, {}).plan.warnings[0]
    assert not launch_on(Machine().probe(), False, {"standalone": True}).plan.warnings


def test_an_unknown_master_is_an_error_and_never_localhost(step):
    with pytest.raises(InputError, match="--master-addr"):
        step(Machine(), 0, {"SLURM_STEP_NODELIST": "", "MASTER_ADDR": "127.0.0.1"}, as_task=False, tasks=1)


@pytest.mark.parametrize(("visible", "expected"), [(["0,1,2,3"] * 4, "0123"), (["0,1", "0,1", "2,3", "2,3"], "0101")])
def test_tasks_that_slurm_shows_the_closest_gpus_take_them_in_turn(step, visible, expected):
    envs = [{"SLURMD_TRES_BIND": "gpu:closest", "CUDA_VISIBLE_DEVICES": value} for value in visible]
    ranks = [step(four_gpus(), rank, env).plan.ranks[0] for rank, env in enumerate(envs)]
    assert "".join(rank.env["DEVICE_ID"] for rank in ranks) == expected
    assert len({rank.devices[0].location for rank in ranks}) == 4


def test_masks_are_kept_only_if_no_two_share_a_core(step):
    masks = {"0-1,8": "0x103", "2,9-10": "0x604", "3-4,11": "0x818"}
    env = {"SLURM_CPU_BIND_LIST": ",".join(masks.values()), "SLURM_GPUS_PER_TASK": "1"}
    held = [step(Machine().granted(own), rank, env, tasks=3).plan.ranks[0].cpus for rank, own in enumerate(masks)]
    cores = [{cpu % 8 for cpu in cpus} for cpus in held]
    assert sum(map(len, cores)) == len(set().union(*cores)) == 5


def test_a_task_says_what_is_wrong_with_its_own_devices(step):
    env = {"SLURM_GPUS_PER_TASK": "1", "ROCR_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "1"}
    (warning,) = map(str, step(Machine().kfd(1, 0).kfd(2, 1), 1, env, tasks=2).warnings)
    assert warning.startswith("rank 3: ") and "unset one" in warning


def test_a_master_that_is_not_rank_0s_node_is_refused(step):
    with pytest.raises(InputError, match="host of rank 0"):
        step(Machine(), 0, master_addr="gpu08")


def test_a_size_that_no_variable_gives_is_not_invented(step):
    pals = {"SLURM_PROCID": "", "PALS_RANKID": "5", "PALS_LOCAL_RANKID": "1", "PALS_LOCAL_SIZE": "4"}
    env = step(Machine(), 1, pals).plan.ranks[0].env
    assert (env["RANK"], env.get("WORLD_SIZE"), env.get("MASTER_ADDR")) == ("5", None, None)
    assert step(Machine(), 1, pals, nnodes=3).plan.ranks[0].env["WORLD_SIZE"] == "12"
    with pytest.raises(InputError, match="--nnodes"):
        step(Machine(), 0, {**pals, "PALS_LOCAL_RANKID": "0", "PALS_LOCAL_SIZE": "1"}, as_task=False)


def identity(monkeypatch, env, as_task=True, **options):
    for name, value in env.items():
        monkeypatch.setenv(name, str(value))
    launch = launch_on(Machine().probe(), as_task, options)
    names = ("RANK", "WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "MASTER_ADDR")
    return [launch.plan.ranks[0].env.get(name) for name in names]


SECOND_OF_TWO = {"nnodes": 2, "node_rank": 1, "master_addr": "first"}
HYDRA = {"PMI_RANK": 1, "PMI_SIZE": 2, "MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 2}
ONE_A_NODE = {"TORCHELASTIC_RUN_ID": "x", "RANK": 1, "WORLD_SIZE": 2, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}


@pytest.mark.parametrize(
    ("env", "options", "rank", "size"),
    [
        ({}, SECOND_OF_TWO, 1, 2),
        ({"PET_NNODES": 2, "PET_NODE_RANK": 1, "PET_NPROC_PER_NODE": "auto", "MASTER_ADDR": "first"}, {}, 1, 2),
        ({"LOCAL_RANK": 1}, {**SECOND_OF_TWO, "nproc_per_node": 2}, 3, 4),
        (
            {"LOCAL_RANK": 1, "PET_NNODES": 2, "PET_NODE_RANK": 1, "PET_MASTER_ADDR": "first"},
            {"nproc_per_node": 2},
            3,
            4,
        ),
        (HYDRA, SECOND_OF_TWO, 3, 4),
        (
            {"PMI_RANK": 2, "PMI_SIZE": 3, "MPI_LOCALRANKID": 0, "MPI_LOCALNRANKS": 1},
            {"nnodes": 2, "master_addr": "first"},
            2,
            3,
        ),
    ],
    ids=["alone", "pod", "shell loop", "loop in a pod", "an mpirun a node", "uneven mpirun"],
)
def test_exec_takes_from_the_options_what_its_launcher_does_not_know(monkeypatch, env, options, rank, size):
    assert identity(monkeypatch, env, **options) == [str(rank), str(size), "1", "2", "first"]


def test_exec_on_several_nodes_needs_a_master(monkeypatch):
    with pytest.raises(InputError, match="--master-addr"):
        identity(monkeypatch, {}, nnodes=2, node_rank=1)


@pytest.mark.parametrize("options", [{"nnodes": 3}, {"node_rank": 0}])
def test_exec_refuses_options_that_contradict_the_step(step, options):
    with pytest.raises(InputError, match="but srun says"):
        step(Machine(), 0, **options)


def test_torchruns_one_rank_on_a_node_stays_in_its_job(monkeypatch):
    env = {**ONE_A_NODE, "MASTER_ADDR": "first"}
    assert identity(monkeypatch, env, as_task=False) == ["1", "2", "1", "2", "first"]
    assert identity(monkeypatch, env, as_task=False, nproc_per_node=2) == ["2", "4", "1", "2", "first"]
    assert identity(monkeypatch, env, as_task=False, nproc_per_node=2, nnodes=2)[:2] == ["2", "4"]
    assert identity(monkeypatch, env, as_task=False, nproc_per_node=2, standalone=True)[:2] == ["0", "2"]
    with pytest.raises(InputError, match="torchrun holds the port"):
        identity(monkeypatch, {"TORCHELASTIC_USE_AGENT_STORE": True}, as_task=False, nproc_per_node=2)


@pytest.mark.parametrize(
    "pod", [{"PET_NNODES": "1:2", "PET_NODE_RANK": 0}, {"PET_NNODES": 2, "PET_RDZV_BACKEND": "c10d"}]
)
def test_exec_leaves_an_elastic_pod_to_the_torchrun_that_it_starts(monkeypatch, pod):
    assert identity(monkeypatch, pod)[:2] == ["0", "1"]


def test_the_master_of_an_earlier_launch_is_not_inherited_but_the_scripts_own_is(step):
    earlier = step(Machine(), 0, {"SLURM_STEP_NODELIST": "gpu[01-02]"}).plan.ranks[0].env
    left = {name: value for name, value in earlier.items() if "MASTER" in name}
    assert step(Machine(), 0, left).plan.ranks[0].env["MASTER_ADDR"] == "gpu07"
    assert step(Machine(), 0, {**left, "MASTER_ADDR": "gpu07-ib"}).plan.ranks[0].env["MASTER_ADDR"] == "gpu07-ib"


def test_tasks_that_a_rank_table_has_no_place_for_are_refused(step):
    one_server = saved(table(("a", range(4))))
    with pytest.raises(InputError, match="has 4 ranks, but srun started 8"):
        step(Machine(), 0, rank_table=one_server)
    with pytest.raises(InputError, match="has 1 server, but srun started 2"):
        step(Machine(), 0, as_task=False, tasks=1, rank_table=one_server)
    with pytest.raises(InputError, match="auto is for one server"):
        step(atlas(), 0, as_task=False, tasks=1, rank_table="auto")
