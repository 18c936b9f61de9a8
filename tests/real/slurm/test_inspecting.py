"""`check` and `survey` under Slurm."""

import json
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.cluster import A_TASK_A_NODE, SLURM, ended, mpich, queued
from tests.support.machines import Machine
from tests.support.running import (
    RANK,
    call,
    output,
    read,
    wait_for_files,
    write,
)

pytestmark = [*SLURM, pytest.mark.xdist_group("slurm")]


def test_check_finds_the_tasks_of_an_srun(jobs):
    srun = jobs.popen("srun", "-N1", "-n2", "bindlaunch", RANK, "ready", "wait=go")
    wait_for_files("ready.*", 2)
    done = call("nsenter", "--target", srun.pid, "--net", "bindlaunch", "check", "--format", "json", srun.pid)
    write("go", "")
    assert [rank["rank"] for rank in json.loads(done.stdout)["ranks"]] == [0, 1]


@needs.module("mpi4py")
def test_survey_folds_equal_nodes_and_names_the_odd_one():
    step = (*A_TASK_A_NODE, "--exclusive", "--mpi=pmi2")
    assert output(call(*step, "bindlaunch", "survey", env=mpich())).startswith("n[1-2] (2 nodes): sockets ")
    Machine().nvidia(1, 0).nvidia(2, 1).nic("mlx5_0", 3, 0).nic("mlx5_1", 4, 1).write("n1")
    Machine(threads=1).nvidia(1, 0).nic("mlx5_0", 3, 0, gbps=100).nic("mlx5_1", 4, 1, ports=(False,)).write("n2")
    done = call(*step, "sh", "-c", "exec bindlaunch survey --topology $SLURMD_NODENAME", env=mpich())
    assert done.returncode == 1 and "n2 differs:" in done.stdout
    for difference in (
        "threads a core: 1, not 2",
        "devices: 1 x nvidia",
        "mlx5_0:1: infiniband 100 Gb/s, not",
        "mlx5_1:1: down",
    ):
        assert difference in done.stdout
    plain = call(*A_TASK_A_NODE, "--exclusive", "sh", "-c", "exec bindlaunch survey --topology $SLURMD_NODENAME")
    assert (plain.returncode, plain.stdout) == (1, done.stdout) and "n2: broken: port mlx5_1:1 is down" in plain.stdout
    assert not list(Path().glob(".bindlaunch-survey*"))


def test_a_survey_under_plain_srun_names_a_node_that_does_not_answer():
    done = call(*A_TASK_A_NODE, "sh", "-c", "[ $SLURMD_NODENAME = n2 ] || exec bindlaunch survey --wait 0.2")
    assert done.returncode == 1 and "n2 differs:\n  error: no answer in 0.2 s" in done.stdout


@needs.programs("mpirun.mpich")
def test_check_follows_mpirun_through_the_step_of_its_daemons():
    script = """
        #!/bin/sh
        mpirun.mpich -n 2 sh -c 'touch up.$PMI_RANK; exec sleep 1000' &
        until [ -e up.0 ] && [ -e up.1 ]; do sleep 0.1; done
        bindlaunch check --format json $! > audit; kill $!
    """
    ended(queued("-N2", "-n2", write("job", script)))
    assert sorted(rank["rank"] for rank in json.loads(read("audit"))["ranks"]) == [0, 1]
