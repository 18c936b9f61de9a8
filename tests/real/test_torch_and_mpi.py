import json
import os
import sys

import pytest

from tests.support import needs
from tests.support.cluster import ALL_REDUCE, OPEN_MPI, PRIVATE_NETWORK, mpich
from tests.support.running import (
    BINDLAUNCH,
    EXAMPLES,
    RANK,
    TRAIN,
    assert_trained,
    call,
    lines,
    output,
    planned,
    run,
    wait_for_files,
    write,
)

pytestmark = [needs.namespaces, needs.programs("ip")]
TORCHRUN = (
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr",
    "localhost",
    "--nproc-per-node",
    2,
)
MPIRUNS = [
    pytest.param(
        ("mpirun.openmpi", "--oversubscribe"), lambda: OPEN_MPI, marks=needs.programs("mpirun.openmpi"), id="Open MPI"
    ),
    pytest.param(("mpirun.mpich",), mpich, marks=needs.programs("mpirun.mpich"), id="MPICH"),
]


def privately(*command, **options):
    return call(*PRIVATE_NETWORK, *command, **options)


@needs.module("torch")
def test_the_example_trains_even_with_an_inherited_agent_store():
    done = privately(
        *BINDLAUNCH,
        "--nproc_per_node",
        2,
        TRAIN,
        env={"TORCHELASTIC_USE_AGENT_STORE": "True", "CUDA_VISIBLE_DEVICES": ""},
    )
    assert_trained(output(done), 2)


@needs.gpu
@needs.module("torch")
def test_the_example_trains_on_every_gpu():
    ranks = len(planned("--nproc-per-node", "gpu")["ranks"])
    assert_trained(output(privately(*BINDLAUNCH, "--nproc_per_node", "gpu", TRAIN)), ranks)


@needs.module("torch")
@pytest.mark.long
def test_the_example_trains_under_torchrun():
    assert_trained(
        output(privately(*TORCHRUN, "--no-python", *BINDLAUNCH, "exec", TRAIN, env={"CUDA_VISIBLE_DEVICES": ""})), 2
    )


@needs.module("torch")
def test_check_finds_the_ranks_of_torchrun_and_that_they_share_cores(jobs):
    launcher = jobs.popen(*PRIVATE_NETWORK, *TORCHRUN, RANK, "ready", "wait=go")
    wait_for_files("ready.*", 2)
    done = run("check", "--format", "json", "--vendor", "none", launcher.pid)
    write("go", "")
    audit = json.loads(done.stdout)
    assert (done.returncode, [rank["rank"] for rank in audit["ranks"]]) == (1, [0, 1])
    assert [finding["kind"] for finding in audit["findings"]] == ["shared-cores"]


@needs.module("torch")
@needs.two_cpus
@pytest.mark.long
def test_bind_in_processes_that_torch_spawned():
    script = """
        import os, bindlaunch, torch, torch.multiprocessing
        def work(index):
            rank = bindlaunch.bind(index, 2)
            follows = torch.get_num_threads() == int(rank.env["OMP_NUM_THREADS"])
            print(f"{index} {sorted(os.sched_getaffinity(0))} {follows}")
        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
    """
    expected = [f"{rank['rank']} {rank['cpus']} True" for rank in planned("--nproc-per-node", 2)["ranks"]]
    assert lines(call(sys.executable, write("spawn.py", script))) == expected


@needs.module("mpi4py")
@pytest.mark.parametrize(("mpirun", "variables"), MPIRUNS)
def test_an_all_reduce_works_through_exec(mpirun, variables):
    done = privately(
        *mpirun, "-n", 3, *BINDLAUNCH, "exec", "--ib=single", write("reduce.py", ALL_REDUCE), env=variables()
    )
    assert lines(done) == [f"{rank} {rank} of 3 sum 6" for rank in range(3)]
    assert done.stderr.count("bindlaunch:") == len(planned("--nproc-per-node", 3, "--ib=single")["notes"])


@needs.two_cpus
@pytest.mark.parametrize(("mpirun", "variables"), MPIRUNS)
def test_mpiruns_pinning_is_widened_and_a_users_is_not(mpirun, variables):
    show, one = (*BINDLAUNCH, "exec", "printenv", "BINDLAUNCH_CPUS"), min(os.sched_getaffinity(0))
    whole = planned()["ranks"][0]["env"]["BINDLAUNCH_CPUS"]
    assert lines(privately(*mpirun, "-n", 1, "-bind-to", "core", *show, env=variables())) == [whole]
    assert lines(privately(*mpirun, "-n", 1, "taskset", "-c", one, *show, env=variables())) == [str(one)]


@needs.module("mpi4py")
@needs.programs("mpirun.mpich")
def test_one_launcher_a_node_agrees_on_the_master_through_mpi():
    two_nodes = ("mpirun.mpich", "-launcher", "fork", "-hosts", "localhost,127.0.0.2", "-ppn", 1, "-n", 2)
    launch = (
        *two_nodes,
        *BINDLAUNCH,
        "--nproc-per-node",
        2,
        "sh",
        "-c",
        "echo $RANK $WORLD_SIZE $MASTER_ADDR:$MASTER_PORT",
    )
    found = [line.split() for line in lines(privately(*launch, env=mpich()))]
    assert found == [[str(rank), "4", found[0][2]] for rank in range(4)] and found[0][2].startswith(
        os.uname().nodename + ":"
    )
    done = privately(*launch, env={"PYTHONPATH": str(write("broken/mpi4py.py", "raise ImportError('none')").parent)})
    assert done.returncode and not done.stdout.startswith("0 ") and "give --master-addr" in done.stderr


def test_bindlaunch_comes_into_an_old_image_by_a_read_only_mount():
    # The image has a shell, no Python program, and variables that would mislead one.
    bundle = os.path.abspath("bundle")
    output(call("sh", EXAMPLES / "make_bundle.sh", sys.executable, bundle))
    enter = f"""
        mkdir -p image && mount -t tmpfs none image && cd image && mkdir -p bin dev proc sys tmp opt/bindlaunch
        for folder in lib lib64 usr/lib usr/lib64; do
            [ ! -d /$folder ] || {{ mkdir -p $folder; mount --bind /$folder $folder; }}
        done
        for folder in dev proc sys; do mount --rbind /$folder $folder; done
        cp /bin/sh /bin/grep /usr/bin/dirname /usr/bin/readlink bin/
        mount --bind -o ro {bundle} opt/bindlaunch
        chroot=$(PATH=$PATH:/usr/sbin command -v chroot)
        PATH=/bin PYTHONPATH=/old PYTHONHOME=/old exec $chroot . "$@"
    """
    inside = ("unshare", "--mount", "sh", "-ec", enter, "-", "/opt/bindlaunch/bindlaunch")
    rank = "echo $RANK $PYTHONHOME $LD_LIBRARY_PATH; grep -c Cpus_allowed_list /proc/self/status"
    env = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "LD_LIBRARY_PATH": "/images/own"}
    done = call(*inside, "exec", "--", "sh", "-c", rank, env=env)
    assert output(done) == "0 /old /images/own\n1\n"
    assert "socket 0" in output(call(*inside, "topo")) and "--print" in output(call(*inside, "sweep", "--help"))
    assert output(call(*inside, "sweep", "/dev/stdin", "--print", input="command: train")) == "train\n"
