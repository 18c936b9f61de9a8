"""Tasks and launchers find their places under srun, sbatch and mpirun."""

import os
import re
import shlex
import sys

import pytest

from tests.support import needs
from tests.support.cluster import A_TASK_A_NODE, ALL_REDUCE, PLACE, SLURM, ended, mpich, queued
from tests.support.running import (
    EXAMPLES,
    RANK,
    TRAIN,
    assert_trained,
    call,
    lines,
    output,
    read,
    write,
)

pytestmark = [*SLURM, pytest.mark.xdist_group("slurm")]


@needs.module("torch")
@pytest.mark.parametrize(
    ("launch", "ranks"),
    [(("srun", "-N2", "-n3", "bindlaunch", "exec"), 3), ((*A_TASK_A_NODE, "bindlaunch", "--nproc_per_node=2"), 4)],
)
@pytest.mark.long
def test_the_example_trains_across_two_nodes_with_no_address_typed(launch, ranks):
    assert_trained(output(call(*launch, TRAIN, "--steps", 40)), ranks)


def test_uneven_and_cyclic_layouts():
    done = call("srun", "-N2", "-n3", "--ntasks-per-node=2", "--distribution=cyclic", "bindlaunch", *PLACE)
    assert lines(done) == ["0/3 0/2 n1 n1", "1/3 0/1 n2 n1", "2/3 1/2 n1 n1"]


def test_a_heterogeneous_step_has_rank_0_on_its_master():
    done = call("srun", "-n1", "-wn2", "bindlaunch", "exec", *PLACE, ":", "-n2", "-wn1", "bindlaunch", "exec", *PLACE)
    assert lines(done) == ["0/3 0/2 n1 n1", "1/3 1/2 n1 n1", "2/3 0/1 n2 n1"]


def test_a_warning_comes_once_a_node_and_ranks_within_ranks_are_refused():
    step = ("srun", "-N2", "--ntasks-per-node=3", "bindlaunch")
    assert call(*step, "exec", "--ib=single", "true").stderr.count("no active adapter") == 2
    done = call(*step, "--nproc-per-node=3", "touch", "started")
    assert done.returncode == 125 and not os.path.exists("started")


def test_with_a_gpu_per_task_each_is_told_device_0():
    assert lines(
        call("srun", "-N1", "-n2", "--gpus-per-task=1", "bindlaunch", "exec", "sh", "-c", "echo $LOCAL_RANK $DEVICE_ID")
    ) == ["0 0", "1 0"]


def test_a_step_that_did_not_inherit_its_cpus_names_the_option():
    assert ended(queued("-n1", "-c4", "--wrap", "srun --exact bindlaunch exec true")) == ("COMPLETED", "0")
    assert "give srun --cpus-per-task=4" in read("job.out")


@needs.module("mpi4py")
@needs.programs("mpirun.mpich", "mpirun.openmpi")
@pytest.mark.parametrize("launcher", ["srun --mpi=pmi2", "mpirun.openmpi"])
def test_an_all_reduce_works_through_exec_in_a_batch_job(launcher):
    write("reduce.py", ALL_REDUCE)
    job = queued(
        "-N2",
        "--ntasks-per-node=2",
        "--wrap",
        f"{launcher} bindlaunch exec reduce.py",
        env=mpich() if "srun" in launcher else {},
    )
    assert ended(job) == ("COMPLETED", "0"), read("job.out")
    assert sorted(re.findall(r"\d \d of .*", read("job.out"))) == [f"{rank} {rank} of 4 sum 10" for rank in range(4)]


@pytest.mark.parametrize(("script", "python"), [("task_per_rank.sbatch", [sys.executable]), ("dcu_node.sbatch", [])])
class TestTheExampleScripts:
    def test_succeed(self, script, python):
        job = queued("-c2", EXAMPLES / "slurm" / script, *python, EXAMPLES / "show_binding.py")
        assert ended(job) == ("COMPLETED", "0"), read("job.out")
        assert sorted(re.findall(r"rank (\d) of 4", read("job.out"))) == list("0123")

    def test_fail_with_a_rank(self, script, python, jobs):
        write(
            "rank.py",
            f"import sys\nsys.argv[1:] = ['ready', 'meet', '2:exit=7', 'forever']\nexec(open('{RANK}').read())",
        )
        state, status = ended(queued("-c2", EXAMPLES / "slurm" / script, *python, "rank.py", env=jobs.env))
        assert state == "FAILED" and status in ("7", "143" if python else "7")  # srun returns its tasks' highest


@pytest.mark.parametrize(
    "submitter", [("srun", "-N2", "-n2"), ("srun", "-N1", "-n2"), ("bindlaunch", "--nproc-per-node=2")]
)
@pytest.mark.parametrize("start", ["", "exec"])
def test_a_batch_job_that_a_task_submitted_is_not_that_task(submitter, start):
    write("next", f"#!/bin/sh\n{start} bindlaunch --nproc-per-node 3 printenv WORLD_SIZE\n")
    submit = '[ "${RANK:-$SLURM_PROCID}" != 0 ] || sbatch --parsable -N1 -n1 -c3 --output=job.out next'
    job = output(call(*submitter, "sh", "-c", submit)).strip()
    assert ended(job)[0] == "COMPLETED" and read("job.out").splitlines().count("3") == 3, read("job.out")


@needs.programs("mpirun.mpich")
def test_uneven_mpich_tasks_learn_their_nodes_from_slurm():
    show = "echo $RANK/$WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE $MASTER_ADDR"
    done = call("salloc", "-N2", "--ntasks-per-node=2", "mpirun.mpich", "-n", 3, "bindlaunch", "sh", "-c", show)
    assert lines(done) == ["0/3 0/2 n1", "1/3 0/2 n1", "2/3 1/2 n1"]


def test_in_an_arbitrary_layout_the_master_is_not_guessed():
    step = ("srun", "-n2", "--distribution=arbitrary", "--nodelist=n2,n1", "bindlaunch")
    assert "--master-addr" in call(*step, "true").stderr
    assert lines(call(*step, "--master-addr", "n2", *PLACE)) == ["0/2 0/1 n2 n2", "1/2 0/1 n1 n2"]


def test_bind_minds_no_master():
    code = "import bindlaunch; print(bindlaunch.bind().rank)"
    assert lines(call("srun", "-N2", "-n2", sys.executable, "-c", code, env={"MASTER_ADDR": "n2"})) == ["0", "1"]


@needs.module("torch")
@pytest.mark.parametrize("outer", ["srun", "exec"])
def test_exec_may_stand_both_outside_and_inside_torchrun(outer):
    inner = "torchrun --nproc-per-node 2 --master-port 29514 --no-python bindlaunch exec printenv WORLD_SIZE"
    job = queued("-N1", "-n1", "-c2", write("job", f"#!/bin/sh\n{outer} bindlaunch exec {inner}\n"))
    assert ended(job)[0] == "COMPLETED" and read("job.out").splitlines().count("2") == 2, read("job.out")


@needs.module("torch")
@needs.programs("mpirun.mpich")
def test_the_nodes_of_mpirun_are_joined_with_nothing_more_typed():
    launch = ("mpirun.mpich", "-n", "2", "-ppn", "1", "bindlaunch", "--hang-timeout=1m", *PLACE)
    assert ended(queued("-N2", "-n2", f"--wrap={shlex.join(launch)}"))[0] == "COMPLETED", read("job.out")
    assert sorted(line for line in read("job.out").splitlines() if "waiting" not in line) == [
        "0/2 0/1 n1 n1",
        "1/2 0/1 n2 n1",
    ]
