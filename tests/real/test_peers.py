"""Open MPI 5, Intel MPI and UCX, which .ci/run-long installs."""

import json
import os
import sys

import pytest

from bindlaunch.idlist import parse_ids
from tests.support import needs
from tests.support.cluster import ALL_REDUCE, PRIVATE_NETWORK
from tests.support.running import BINDLAUNCH, ROOT, call, lines, output, planned, read, write

pytestmark = [pytest.mark.long, needs.x86, needs.namespaces]
OPEN_MPI_5, INTEL_MPI = ROOT / ".venv/openmpi5", ROOT / ".venv/intelmpi"
# Each with the options of its mpirun, those that pin a task to a core, and its variables
PEERS = {
    OPEN_MPI_5: (
        ["--allow-run-as-root", "--oversubscribe"],
        ["--bind-to", "core"],
        {"MPI4PY_LIBMPI": f"{OPEN_MPI_5}/lib/libmpi.so.40", "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm"},
    ),
    INTEL_MPI: (
        ["-launcher", "fork", "-hosts", "localhost"],
        ["-genv", "I_MPI_PIN_DOMAIN", "core"],
        {"MPI4PY_LIBMPI": f"{INTEL_MPI}/lib/libmpi.so.12", "I_MPI_ROOT": str(INTEL_MPI), "I_MPI_FABRICS": "shm"},
    ),
}


@pytest.fixture(params=PEERS, ids=lambda home: home.name)
def mpirun(request):
    home, (options, pinning, env) = request.param, PEERS[request.param]
    if not home.is_dir():
        pytest.skip(f"needs {home.name}")

    def start(tasks, *command, pinned=False):
        words = [home / "bin/mpirun", *options, *(pinning if pinned else ()), "-n", tasks, *command]
        return call(*PRIVATE_NETWORK, *words, env={**env, "PATH": f"{home}/bin:{os.environ['PATH']}"})

    return start


@needs.module("mpi4py")
def test_an_all_reduce_works_through_exec_and_a_survey_is_gathered(mpirun):
    done = mpirun(3, *BINDLAUNCH, "exec", write("reduce.py", ALL_REDUCE))
    assert lines(done) == [f"{rank} {rank} of 3 sum 6" for rank in range(3)]
    assert output(mpirun(2, *BINDLAUNCH, "survey")).count("(1 node): sockets") == 1


@needs.two_cpus
def test_its_tasks_get_the_plan_of_a_launch_and_its_pinning_is_widened(mpirun):
    show = ("sh", "-c", "echo $LOCAL_RANK $BINDLAUNCH_CPUS $(taskset -pc $$ | cut -d: -f2)")
    for tasks in (1, 2):
        cpus = [rank["cpus"] for rank in planned("--nproc-per-node", tasks)["ranks"]]
        found = [line.split() for line in lines(mpirun(tasks, *BINDLAUNCH, "exec", *show, pinned=True))]
        assert [(int(rank), ids(told), ids(real)) for rank, told, real in found] == [
            (n, each, each) for n, each in enumerate(cpus)
        ]


@needs.two_cpus
def test_a_users_taskset_around_it_is_not_widened(mpirun):
    before, last = os.sched_getaffinity(0), max(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {last})
    try:
        assert lines(mpirun(1, *BINDLAUNCH, "exec", "printenv", "BINDLAUNCH_CPUS")) == [str(last)]
    finally:
        os.sched_setaffinity(0, before)


def ids(text):
    return sorted(parse_ids(text))


# Soft-RoCE has no PCI parent in sysfs, so each device is given that of the card that carries it.
UCX_IN_THE_GUEST = """
    touch /dev/nvidia{ctl,0,1,2,3}
    for card in /sys/class/net/eth*; do
        read -r node <$card/device/../numa_node
        mkdir -p /run/hca/rxe$node
        ln -s /sys/devices/virtual/infiniband/rxe$node/* /run/hca/rxe$node/
        ln -sfn $(realpath $card/device/..) /run/hca/rxe$node/device
    done
    busybox mount --bind /run/hca /sys/class/infiniband
    echo 0 | tee /sys/class/infiniband/*/ports/1/hw_counters/lifespan >/dev/null
    export UCX_TLS=rc_v,ud_v UCX_IB_GID_INDEX=0 CUDA_VISIBLE_DEVICES=2,0,3,1
    for device in 0 3; do
        "$@" --devices $device --ib single ucx_perftest -l -t tag_bw -s 4096 -n 50 -w 1 >&2 || exit
        echo $(cat /sys/class/infiniband/rxe[0-3]/ports/1/hw_counters/sent_pkts)
    done
    ip link set $(cat /sys/class/infiniband/rxe1/parent) down
    ulimit -l 64
    "$@" doctor --format json >doctor.json || true
"""


@needs.programs("qemu-system-x86_64", "busybox", "cpio", "kmod", "rdma", "ucx_perftest")
def test_ucx_sends_through_the_adapter_beside_the_device_and_doctor_sees_a_port_go_down():
    guest = (ROOT / "tests/lab/numa-guest", "bash", write("ucx", UCX_IN_THE_GUEST), sys.executable, "-m", "bindlaunch")
    text = output(call(*guest, env={"NUMA_GUEST_ACCEL": "nvidia", "NUMA_GUEST_TIMEOUT": "900"}, timeout=1000))
    first, second = ([int(count) for count in line.split()] for line in text.splitlines())
    assert first == [0, 0, first[2], 0] and first[2] >= 50
    assert second == [0, second[1], first[2], 0] and second[1] >= 50
    report = json.loads(read("doctor.json"))
    assert [finding["text"] for finding in report["findings"] if finding["broken"]] == ["port rxe1:1 is down"]
    assert [finding["kind"] for finding in report["findings"] if not finding["broken"]] == ["locked-memory"]
    assert {"iommu", "numa-balancing", "shared-memory"} <= set(report["sound"]) and "memory-errors" in report["unread"]
