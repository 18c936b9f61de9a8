"""Launchers whose numbering of tasks is not what it seems."""

import pytest

from bindlaunch.context.model import Ancestor
from bindlaunch.errors import InputError
from tests.support.machines import Machine, buses, four_gpus
from tests.support.planning import launch_on


@pytest.fixture
def rank_under(monkeypatch):
    def launch(env, machine=None, as_task=True, **options):
        env = {name: str(value) for name, value in env.items()}
        topology = (machine or Machine()).probe(**env)
        with monkeypatch.context() as patch:
            for name, value in env.items():
                patch.setenv(name, value)
            patch.setattr("os.sched_getaffinity", lambda pid: topology.grant.cpus)
            patch.setattr("bindlaunch.planning.host._ancestors", lambda: [Ancestor(1, "python", {}, frozenset())])
            return launch_on(topology, as_task, options).plan.ranks[0]

    return launch


def step(layout, **task_ids):
    """Yield the variables of each task. The keywords give each node's tasks, in the order of SLURM_NODEID."""
    for node_id, (node, ids) in enumerate(task_ids.items()):
        for local_id, task_id in enumerate(ids):
            own = {"PROCID": task_id, "LOCALID": local_id, "NODEID": node_id, "GTIDS": ",".join(map(str, ids))}
            own.update(STEP_NUM_TASKS=sum(map(len, task_ids.values())), STEP_NUM_NODES=len(task_ids), STEP_ID=0)
            own.update(STEP_TASKS_PER_NODE=layout, STEP_NODELIST=",".join(sorted(task_ids)), JOB_ID=7)
            yield {"SLURMD_NODENAME": node, **{f"SLURM_{name}": value for name, value in own.items()}}


def places(ranks):
    return [(rank.rank, rank.env["MASTER_ADDR"]) for rank in ranks]


BY_SWITCH = list(step("2(x2),1", a=[3, 4], b=[0, 1], c=[2]))


@pytest.mark.parametrize("stated", [{}, {"MASTER_ADDR": "a"}])
def test_rank_0_is_on_the_first_node_wherever_slurm_put_task_0(rank_under, stated):
    assert places(rank_under({**env, **stated}) for env in BY_SWITCH) == [(rank, "a") for rank in range(5)]


def test_a_stated_master_that_has_task_0_keeps_slurms_numbers(rank_under):
    assert places(rank_under(env, master_addr="b") for env in BY_SWITCH) == [(rank, "b") for rank in (3, 4, 0, 1, 2)]
    for env in BY_SWITCH[2:]:
        with pytest.raises(InputError, match="host of rank 0"):
            rank_under(env, master_addr="c")


def test_a_launcher_a_node_is_numbered_by_the_list_of_nodes(rank_under):
    ranks = (rank_under(env, as_task=False, nproc_per_node=2) for env in step("1(x3)", a=[2], b=[0], c=[1]))
    assert places(ranks) == [(0, "a"), (2, "a"), (4, "a")]


def test_a_heterogeneous_step_has_its_counts_in_another_order_than_its_node_ids(rank_under):
    ranks = [rank_under(env) for env in step("3,1", b=[0], a=[1, 2, 3])]
    assert places(ranks) == [(rank, "a") for rank in (3, 0, 1, 2)]
    assert [rank.env["LOCAL_WORLD_SIZE"] for rank in ranks] == ["1", "3", "3", "3"]


def test_a_cyclic_step_keeps_its_numbers(rank_under):
    tasks = step("2,1", a=[0, 2], b=[1])
    assert [rank_under({**env, "SLURM_DISTRIBUTION": "cyclic"}).rank for env in tasks] == [0, 2, 1]


def test_a_hexadecimal_entry_of_map_cpu_is_a_cpus_number(rank_under):
    binding = {"SLURM_CPU_BIND_TYPE": "map_cpu:", "SLURM_CPU_BIND_LIST": "0x10,3"}
    first, _ = step("2", a=[0, 1])
    assert rank_under({**first, **binding}, Machine(cores=16, threads=1).granted("16")).cpus == (3,)


def test_the_workers_of_torchruns_virtual_local_rank_share_no_core_and_keep_its_zero(rank_under):
    agent = {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 4, "GROUP_WORLD_SIZE": 2, "GROUP_RANK": 1}
    agent.update(LOCAL_RANK=0, MASTER_ADDR="a")
    ranks = [rank_under({**agent, "RANK": 4 + n, "CUDA_VISIBLE_DEVICES": n}, four_gpus()) for n in range(4)]
    assert sorted(cpu for rank in ranks for cpu in rank.cpus) == list(range(16))
    assert [buses(rank.devices) for rank in ranks] == [[0x10], [0x20], [0x30], [0x40]]
    assert {(rank.env["LOCAL_RANK"], rank.env["DEVICE_ID"]) for rank in ranks} == {("0", "0")}
