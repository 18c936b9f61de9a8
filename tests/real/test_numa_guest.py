"""A real kernel on an emulated machine confirms the binding. One boot runs all the scenarios that are selected.

Node N of 0-3 has CPUs 4N to 4N+3, of which neighbours share a core, and a stand-in GPU and adapter; node 4 has no CPUs.
"""

import json
import re
import shlex
import sys
from typing import NamedTuple

import pytest

from tests.support import needs
from tests.support.cluster import OPEN_MPI, SLURM, SLURM_UP
from tests.support.machines import npu_smi_info
from tests.support.running import ROOT, call, output, read, write

TOOLS = ("qemu-system-x86_64", "busybox", "cpio", "kmod", "rdma", "numactl", "mpirun.openmpi")
pytestmark = [*SLURM, needs.x86, needs.programs(*TOOLS), pytest.mark.xdist_group("guest")]
SCENARIOS = {}
# Ranks are shell scripts, since Python takes a second to start here.
FILES = {
    "cpus": "set -- $(grep Cpus_allowed_list /proc/$$/status); echo $RANK $2 $UCX_NET_DEVICES",
    "hold": "rm -f held.$RANK; dd if=/dev/zero bs=24M count=1 status=none | { head -c 1 >held.$RANK; "
    "exec sleep 1000; }",
    "pages": """
        rm -f held.$RANK pipe.$RANK; mkfifo pipe.$RANK
        dd if=/dev/zero bs=24M count=1 status=none >pipe.$RANK & exec 3<pipe.$RANK; head -c 1 <&3 >/dev/null
        echo $RANK $(grep -E 'anon=6[0-9]{3} ' /proc/$!/numa_maps); kill $!
    """.replace("pipe.$RANK", "/tmp/pipe.$$"),
    "audit": """
        rm -f held.*; "$@" >/dev/null 2>&1 & job=$!
        until [ -s held.0 ]; do kill -0 $job || exit 1; sleep 0.2; done
        bindlaunch check --format json $job; pkill -P $job; kill $job; wait
    """,
}


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def ranks(self):
        assert self.status == 0, self.err
        return [line.partition(" ")[2] for line in sorted(self.out.splitlines())]


def scenarios(*rows, names=()):
    """Each row starts with a shell line, which the test receives as its `result`."""
    for line, *_ in rows:
        SCENARIOS.setdefault(line, len(SCENARIOS))
    return pytest.mark.parametrize(
        ("result", *names), rows if names else [pytest.param(*row) for row in rows], indirect=["result"]
    )


@pytest.fixture(scope="module")
def guest(tmp_path_factory, request):
    chosen = {item.callspec.params["result"] for item in request.session.items if item.path == request.path}
    folder = tmp_path_factory.mktemp("guest")
    for name, text in FILES.items():
        write(folder / "bin" / name, f"#!/bin/sh\n{text}\n", 0o755)
    npus = npu_smi_info([(card, "0", 0x23 + 0x20 * node) for card, node in enumerate((2, 0, 3, 1))])
    write(folder / "bin/npu-smi", f"#!/bin/sh\necho '{npus}'", 0o755)
    write(folder / "bin/bindlaunch", f'#!/bin/sh\nexec {sys.executable} -m bindlaunch "$@"', 0o755)
    script = [
        f"export PATH=$PWD/bin:$PATH {' '.join(map('='.join, OPEN_MPI.items()))}",
        "touch /dev/nvidia{ctl,0,1,2,3}",
    ]
    script += [
        f"timeout 200 bash -c {shlex.quote(line)} >{n}.out 2>{n}.err; echo $? >{n}.status"
        for line, n in SCENARIOS.items()
        if line in chosen
    ]
    settings = {"NUMA_GUEST_ACCEL": "nvidia", "NUMA_GUEST_HCA": "mlx5", "NUMA_GUEST_TIMEOUT": "900"}
    output(
        call(
            ROOT / "tests/lab/numa-guest",
            "bash",
            write(folder / "all", "\n".join(script)),
            cwd=folder,
            env=settings,
            timeout=1000,
        )
    )
    return folder


@pytest.fixture
def result(guest, request):
    status, out, err = (read(guest / f"{SCENARIOS[request.param]}.{kind}") for kind in ("status", "out", "err"))
    return Result(int(status), out, err)


NO_GPUS = "bindlaunch --vendor none --nproc-per-node"
REVERSED = "CUDA_VISIBLE_DEVICES=3,2,1,0"


@scenarios(
    (f"{NO_GPUS} 8 --cpu exclusive cpus", [f"{first}-{first + 1}" for first in range(0, 16, 2)]),
    (f"{NO_GPUS} 2 --cpu exclusive,nosmt cpus", ["0,2,4,6", "8,10,12,14"]),
    (f"{NO_GPUS} 8 --cpu node cpus", ["0-3", "0-3", "4-7", "4-7", "8-11", "8-11", "12-15", "12-15"]),
    (f"{NO_GPUS} 4 --cpu socket cpus", ["0-7", "0-7", "8-15", "8-15"]),
    (f"{NO_GPUS} 2 --cpu l3 cpus", ["0-7", "8-15"]),
    (f"{NO_GPUS} 2 --cpu off cpus", ["0-15", "0-15"]),
    (f"taskset -c 2-9 {NO_GPUS} 2 --cores-per-rank 1 --cpu-list 4-15 cpus", ["4-5", "8-9"]),
    (f"{NO_GPUS} 2 --binder taskset cpus", ["0-7", "8-15"]),
    (f"{NO_GPUS} 2 --binder numactl cpus", ["0-7", "8-15"]),
    ("echo 'bind_cpu_nodes=(3 1)' >m.sh; bindlaunch --nproc-per-node 2 --cpu m.sh cpus", ["12-15", "4-7"]),
    ("CUDA_VISIBLE_DEVICES=3,1 bindlaunch --nproc-per-node auto --ib single cpus", ["12-15 mlx5_3:1", "4-7 mlx5_1:1"]),
    (f"{REVERSED} mpirun.openmpi -n 2 bindlaunch exec cpus", ["12-15", "8-11"]),
    names=["expected"],
)
@pytest.mark.long
def test_the_kernel_confirms_the_cpus(result, expected):
    assert result.ranks == expected


OLD_KERNEL = f"{sys.executable} {ROOT}/tests/support/seccomp.py set_mempolicy:5 EINVAL"


@scenarios(
    (f"{NO_GPUS} 4 pages", [(f"prefer:{node}", {node}) for node in range(4)]),
    (f"{NO_GPUS} 2 pages", [("prefer (many):0-1", {0, 1}), ("prefer (many):2-3", {2, 3})]),
    (f"{NO_GPUS} 2 --mem interleave pages", [("interleave:0-1", {0, 1}), ("interleave:2-3", {2, 3})]),
    (f"{NO_GPUS} 1 --mem off --cpu-list 4-7 pages", [("default", {1})]),
    (f"{REVERSED} bindlaunch --nproc-per-node 2 --mem node --cpu off pages", [("bind:3", {3}), ("bind:2", {2})]),
    (f"{REVERSED} bindlaunch --nproc-per-node 1 --mem node --binder numactl pages", [("bind:3", {3})]),
    (f"{REVERSED} bindlaunch --nproc-per-node 1 --binder taskset pages", [("prefer:3", {3})]),
    (f"{NO_GPUS} 1 --cpu-list 8-15 --binder numactl pages", [("prefer (many):2-3", {2, 3})]),
    ("echo 'bind_mem=(4)' >m.sh; bindlaunch --mem m.sh pages", [("bind:4", {4})]),
    (f"{OLD_KERNEL} {NO_GPUS} 1 --cpu-list 8-15 pages", [("local", {2, 3})]),
    names=["expected"],
)
def test_the_kernel_confirms_the_policy_and_the_place_of_touched_pages(result, expected):
    assert len(result.ranks) == len(expected)
    for line, (policy, nodes) in zip(result.ranks, expected):
        used = {int(node) for node in re.findall(r" N(\d)=", line)}
        assert f" {policy} anon=" in line and (used == nodes if "interleave" in policy else set() < used <= nodes)


FOLLOWED = (
    "import os; block = b'x' * (24 << 20); "
    "pages = [line for line in open('/proc/self/numa_maps') if ' anon=6' in line and 'file=' not in line]; "
    "print(0, sorted(os.sched_getaffinity(0)), os.environ['UCX_NET_DEVICES'], pages[0])"
)


@scenarios((f'{REVERSED} bindlaunch --follow --ib single env LOCAL_RANK=1 {sys.executable} -c "{FOLLOWED}"',))
def test_a_followed_worker_has_the_cores_pages_and_adapter_next_to_its_device(result):
    line = result.ranks[-1]
    assert line.startswith("[8, 9, 10, 11] mlx5_2:1 ") and " prefer:2 " in line
    assert re.findall(r" N(\d)=", line) == ["2"]


HOLDER = "env RANK=0 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1"


@scenarios(
    ("audit bindlaunch exec --devices 2 --ib single hold", [], "node"),
    (f"audit {HOLDER} numactl -C 0-3 -m 3 hold", ["remote-memory"], "node"),
    (f"audit {HOLDER} UCX_NET_DEVICES=mlx5_3:1 numactl -C 8-11 hold", ["far-from-device", "far-from-adapter"], "far"),
    names=["kinds", "distance"],
)
@pytest.mark.long
def test_check_sees_distance_and_remote_memory(result, kinds, distance):
    audit = json.loads(result.out)
    assert ([finding["kind"] for finding in audit["findings"]], audit["ranks"][0]["device"]["distance"]) == (
        kinds,
        distance,
    )


CGROUP = (
    "mountpoint -q /sys/fs/cgroup || mount -t cgroup2 none /sys/fs/cgroup; cd /sys/fs/cgroup; "
    "echo +cpu +cpuset +memory >cgroup.subtree_control"
)


def in_cgroup(name, **limits):
    """Enter a child of a cgroup that has these limits."""
    settings = "; ".join(f"echo {value} >{name}/{key.replace('_', '.')}" for key, value in limits.items())
    return f"({CGROUP}; mkdir -p {name}/job; {settings}; echo $$ >{name}/job/cgroup.procs);"


@scenarios(
    (
        f"{in_cgroup('a', cpuset_cpus='4-11', cpuset_mems=1, cpu_max='200000')} {NO_GPUS} 2 sh -c "
        "'echo $(cpus) $OMP_NUM_THREADS $(head -1 /proc/self/numa_maps)'",
    )
)
def test_the_limits_of_a_parent_cgroup_are_kept_to(result):
    assert [(words[0], words[1], words[3]) for words in map(str.split, result.ranks)] == [
        ("4-7", "1", "prefer:1"),
        ("8-11", "1", "prefer:1"),
    ]


@scenarios((f"{in_cgroup('b', memory_max='64M')} {NO_GPUS} 1 dd if=/dev/zero of=/dev/null bs=200M count=1",))
def test_out_of_memory_is_said_when_the_cgroup_counted_it(result):
    assert result.status == 137 and "out of memory" in result.err


BURN = (
    f"{CGROUP}; mkdir c; echo 5000 >c/cpu.max; echo $$ >c/cgroup.procs; cd $OLDPWD; echo >held.0; while :; do :; done"
)


@scenarios((f"audit {HOLDER} CUDA_VISIBLE_DEVICES= sh -c {shlex.quote(BURN)}",))
@pytest.mark.long
def test_check_sees_throttling(result):
    assert [finding["kind"] for finding in json.loads(result.out)["findings"]] == ["throttled"]


MOVED = (
    "import bindlaunch; block = b'x' * (24 << 20); bindlaunch.bind(3, 4); print(0, *(l for l in "
    "open('/proc/self/numa_maps') if 'anon=6' in l and len(l.split('anon=')[1].split()[0]) == 4), end='')"
)


@scenarios((f"numactl -m 0 {sys.executable} -c {shlex.quote(MOVED)}",))
@pytest.mark.long
def test_bind_moves_the_pages_that_exist_already(result):
    assert re.findall(r" N(\d)=", result.ranks[0]) == ["3"]


IN_SLURM = f'variables=$(SLURM_UP_NODES=1 SLURM_UP_CPUS=real {SLURM_UP} /tmp/slurm) && eval "$variables" || exit'
PINNED = (
    "srun -n2 -c8 --cpu-bind=cores sh -c 'echo before $SLURM_CPU_BIND_LIST $(cpus) >&2; "
    f"exec env {REVERSED} bindlaunch exec --devices 0,3 cpus'"
)


@scenarios((f"{IN_SLURM}; {PINNED}; status=$?; {SLURM_UP} stop /tmp/slurm; exit $status",))
@pytest.mark.long
def test_tasks_that_slurm_pinned_far_from_their_devices_end_up_next_to_them(result):
    assert "before 0x00FF,0xFF00 0-7" in result.err
    assert result.ranks == ["12-15", "0-3"]


AS_NPUS = (
    "echo 0x19e5 >/run/vendor; echo 0xd802 >/run/device; echo 0x120000 >/run/class; "
    "rm /dev/nvidia*; touch /dev/davinci{0,1,2,3}"
)


@scenarios((f"{AS_NPUS}; bindlaunch --nproc-per-node auto cpus",))  # last, as it changes the stand-ins
@pytest.mark.long
def test_each_rank_is_beside_its_npu_in_npu_smis_order(result):
    assert result.ranks == ["8-11", "0-3", "12-15", "4-7"]
