import pytest

from bindlaunch.errors import InputError
from bindlaunch.topology.probe import probe
from bindlaunch.topology.source import FolderSource, MemorySource
from tests.support.machines import CPU, NODE, Machine


@pytest.mark.parametrize("threads", [1, 2, 4, 8])
def test_cores_of_any_width(threads):
    cores = Machine(sockets=1, cores=3, threads=threads).probe().cores
    assert [core.cpus for core in cores] == [tuple(range(first, 3 * threads, 3)) for first in range(3)]


def test_interleaved_numbers_are_sorted_by_place():
    cores = Machine(cores=2, threads=1, interleaved=True).probe().cores
    assert [(core.cpus, core.socket, core.node) for core in cores] == [
        ((0,), 0, 0),
        ((2,), 0, 0),
        ((1,), 1, 1),
        ((3,), 1, 1),
    ]


def test_offline_cpus_leave_their_cores_and_nodes():
    topology = Machine(sockets=1, cores=2).having({f"{CPU}/online": "1-2"}).probe()
    assert [core.cpus for core in topology.cores] == [(1,), (2,)]
    assert topology.grant.cpus == {1, 2}


def test_an_old_kernel_with_masks_and_no_lists():
    files = {
        f"{CPU}/cpu{cpu}/topology/thread_siblings": mask
        for cpu, mask in ((0, "01,00000001"), (1, "2"), (32, "1,00000001"))
    }
    files.update(
        {f"{CPU}/cpu2/online": "0", f"{NODE}/node0/cpumap": "1,00000001", f"{NODE}/node8/cpumap": "0,00000006"}
    )
    topology = probe(MemorySource({path: text.encode() for path, text in files.items()}, {}), {})
    assert [(core.cpus, core.node) for core in topology.cores] == [((0, 32), 0), ((1,), 8)]


def test_no_node_folder_is_one_node():
    topology = Machine().lacking(NODE).probe()
    assert [node.id for node in topology.nodes] == [0]
    assert {(core.socket, core.node) for core in topology.cores} == {(0, 0), (1, 0)}


def test_distances_follow_sparse_node_numbers():
    machine = Machine().lacking("node1/").node(8, "4-7,12-15").having({f"{NODE}/node8/distance": "40 10"})
    first, second = machine.probe().nodes
    assert (first.distance(8), second.id, second.distance(0)) == (32, 8, 40)


def test_nodes_without_cpus_or_without_memory():
    nodes = Machine().node(1, "4-7,12-15", gibibytes=0).node(2, gibibytes=16).probe().nodes
    assert [node.memory_bytes >> 30 for node in nodes] == [128, 0, 16]


def test_a_cpu_in_no_node_has_none():
    assert {core.node for core in Machine().lacking("node0/").probe().cores} == {None, 1}


def test_nodes_that_all_claim_every_cpu_become_one():
    topology = Machine().node(0, "0-15").node(1, "0-15").probe()
    assert [node.id for node in topology.nodes] == [0]
    assert "firmware" in topology.notes[0]


def test_sibling_lists_that_contradict_each_other_give_each_cpu_one_core():
    machine = Machine(sockets=1, cores=2).having({f"{CPU}/cpu1/topology/thread_siblings_list": "0-3"})
    assert [core.cpus for core in machine.probe().cores] == [(0, 2), (1, 3)]


def test_l3_groups():
    assert [core.l3 for core in Machine(sockets=1, cores=6, l3=3).probe().cores] == [0, 0, 0, 3, 3, 3]
    assert {core.l3 for core in Machine().lacking("/cache/").probe().cores} == {None}


@pytest.mark.parametrize(
    "files",
    [
        {"sys/devices/cpu_atom/cpus": "2-3"},
        {f"{CPU}/cpu{cpu}/cpu_capacity": value for cpu, value in enumerate((1024, 997, 731, 718))},
        {f"{CPU}/cpu{cpu}/cpufreq/cpuinfo_max_freq": value for cpu, value in enumerate((5200, 5000, 3900, 3900))},
    ],
)
def test_slow_cores_are_told_from_merely_less_favoured_ones(files):
    cores = Machine(sockets=1, threads=1).having(files).probe().cores
    assert [core.fast for core in cores] == [True, True, False, False]


def test_the_grant_is_the_mask_within_a_version_2_cpuset_and_the_tightest_quota_above():
    top = "sys/fs/cgroup"
    files = {
        "proc/self/cgroup": "0::/slurm/job",
        f"{top}/slurm/cpu.max": "250000 100000",
        f"{top}/slurm/job/cpu.max": "max 100000",
    }
    files.update({f"{top}/slurm/job/cpuset.cpus.effective": "2-9", f"{top}/slurm/job/cpuset.mems.effective": "1"})
    files[f"{top}/cpuset.cpus.effective"] = "0-1"  # what a partition leaves to its parent
    grant = Machine().granted("0-5").having(files).probe().grant
    assert (grant.cpus, grant.memory_nodes, grant.cpu_quota) == ({2, 3, 4, 5}, {1}, 2.5)


def test_version_1_cgroups_of_a_container_that_mounts_its_own_as_the_top():
    mounts = "30 1 0:1 /docker/abc /sys/fs/cgroup/{0} ro shared:5 - cgroup cgroup rw,{0}"
    files = {
        "proc/self/mountinfo": "\n".join(map(mounts.format, ("cpuset", "cpu,cpuacct"))),
        "proc/self/cgroup": "3:cpuset:/docker/abc/inner\n2:cpu,cpuacct:/docker/abc/inner\n0::/",
        "sys/fs/cgroup/cpuset/cpuset.cpus": "0-3",
        "sys/fs/cgroup/cpu,cpuacct/inner/cpu.cfs_quota_us": "-1",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "150000",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "50000",
    }
    grant = Machine().having(files).probe().grant
    assert (grant.cpus, grant.cpu_quota) == ({0, 1, 2, 3}, 3)


def test_a_cpuset_mounted_elsewhere_without_prefixes():
    files = {"proc/mounts": "none /dev/cpuset cgroup rw,cpuset,noprefix 0 0", "proc/self/cpuset": "/torque/7"}
    assert Machine().having({**files, "dev/cpuset/torque/7/cpus": "6-7"}).probe().grant.cpus == {6, 7}


def test_a_folder_gives_the_model_that_its_files_describe():
    machine = Machine(nodes=2, l3=2).nvidia(0x10, 3, "a").nic("mlx5_0", 0x11, 3, "a")
    assert probe(FolderSource(str(machine.write())), {}) == machine.probe()


def test_a_tree_without_cpus_is_refused():
    with pytest.raises(InputError, match="describes no CPU"):
        Machine().lacking(CPU).probe()


def test_cgroup_files_count_without_a_list_of_the_processs_cgroups():
    files = {"sys/fs/cgroup/cpuset.cpus.effective": "0-3", "sys/fs/cgroup/cpu.max": "200000 100000"}
    grant = Machine().having(files).probe().grant
    assert (sorted(grant.cpus), grant.cpu_quota) == ([0, 1, 2, 3], 2)
