"""Whatever a vendor's tool, a driver or NCCL's configuration says, there is a result."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bindlaunch.policies.groups import best_groups
from bindlaunch.report.machine import machine_matrix
from bindlaunch.topology.vendors import BY_NAME, with_links
from tests.support.damage import damaged
from tests.support.gaudi import gaudis
from tests.support.machines import KFD, Machine, atlas, plan_on

ONE, TWO = "00000000:01:00.0", "00000000:02:00.0"


def hidden_gpus():
    return Machine().nvidia(1, -1).nvidia(2, -1).nic("mlx5_0", 3, 0).having({"commands/nvml_users": ""})


def two_amd():
    return Machine().kfd(1, 0).kfd(2, 1)


SAMPLES = [
    (hidden_gpus, "commands/nvml_links", f"{ONE}\t{TWO}\tswitch\n{TWO}\t{ONE}\tswitch"),
    (hidden_gpus, "commands/nvml_nodes", f"{ONE}\t1\n{TWO}\t0\t1"),
    (hidden_gpus, "commands/nvml_users", f"{ONE}\t4242\t100\t4243\t0"),
    (hidden_gpus, "etc/nccl.conf", "# x\nNCCL_IB_HCA=^=mlx5_1:1\nNCCL_TOPO_FILE=/a/t.xml\nNCCL_IGNORE_CPU_AFFINITY=1"),
    (hidden_gpus, "locality", "a file\nplace 0000:01:00.0 1 host a b\nlink 0000:01:00.0 0000:02:00.0 NV4"),
    (two_amd, f"{KFD}/1/io_links/0/properties", "type 11\nnode_to 2\nmax_bandwidth 50000"),
    (atlas, "commands/npu-smi_info_-t_topo", "NPU0 NPU1\nNPU0 X HCCS 0-3\nNPU1 HCCS X 4-7"),
    (gaudis, f"{gaudis().folder_of('0000:10:00.0')}/module_id", "1"),
]


@pytest.mark.parametrize(("machine", "path", "sample"), SAMPLES, ids=[row[1].rpartition("/")[2] for row in SAMPLES])
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_a_damaged_answer_still_gives_a_plan_and_a_best_pair(machine, path, sample, data):
    machine = machine().having({path: data.draw(damaged(sample)).encode(errors="replace").decode()})
    topology = with_links(machine.probe(), machine.source())
    assert len(set(next(best_groups(topology, topology.devices, 2)))) == 2 and machine_matrix(topology)
    first, second = plan_on(topology, 2, ib="single").ranks
    assert first.cpus and second.cpus and set(first.cpus).isdisjoint(second.cpus)
    users = BY_NAME[topology.devices[0].vendor].users
    assert not users or all(pid > 0 and memory >= 0 for pid, _, memory in users(machine.source()))
