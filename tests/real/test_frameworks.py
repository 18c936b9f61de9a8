"""The frameworks themselves, on two CPUs: each worker has its own, and all end with the same result."""

import re
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.cluster import OPEN_MPI, PRIVATE_NETWORK, SLURM, slurm_cluster
from tests.support.machines import Machine
from tests.support.running import BINDLAUNCH, ROOT, call, output, read, wait_for, write

pytestmark = [pytest.mark.long, needs.two_cpus, needs.namespaces, needs.programs("ip")]
TRAIN = ROOT / "tests/support/frameworks.py"
ON_CPUS = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", **OPEN_MPI}
PATIENCE_S = 900


def launch(*words, before=()):
    machine = ("--topology", Machine(cores=1, threads=1).write(), "--mem", "off")
    return call(*PRIVATE_NETWORK, *before, *BINDLAUNCH, *machine, *words, env=ON_CPUS, timeout=PATIENCE_S)


def assert_two_bound_workers_agree(done):
    places = sorted(re.findall(r"placed (.*): (.*)", output(done)))
    assert [place for place, _ in places] == ["0 of 2 on [0]", "1 of 2 on [1]"], done.stdout
    assert places[0][1] == places[1][1]


def case(framework, *words):
    return pytest.param(framework, words, marks=needs.module(framework), id=" ".join(map(str, (framework, *words))))


@pytest.mark.parametrize(
    ("framework", "words"),
    [
        *(case(name, "--nproc-per-node", 2) for name in ("lightning", "accelerate", "transformers", "deepspeed")),
        case("jax", "--nproc-per-node", 2, "--framework", "jax"),
        case("lightning", "--follow"),
        case("transformers", "torchrun", "--master-addr", "127.0.0.1", "--nproc-per-node", 2),
        case("accelerate", "accelerate", "launch", "--multi_gpu", "--num_processes", 2),
        case("deepspeed", "deepspeed", "--master_addr", "127.0.0.1", "--num_accelerators", 2),
    ],
)
def test_a_framework_trains_with_each_worker_on_its_own_cpu(framework, words):
    assert_two_bound_workers_agree(launch(*words, TRAIN, framework))


@needs.module("deepspeed")
@needs.programs("mpirun.openmpi")
def test_deepspeed_under_one_launcher_that_mpirun_started():
    mpirun = ("mpirun.openmpi", "-n", 1, "--bind-to", "none")
    assert_two_bound_workers_agree(launch("--nproc-per-node", 2, TRAIN, "deepspeed", before=mpirun))


@needs.module("lightning")
def test_lightning_with_two_devices_in_one_rank_is_pointed_to_follow():
    done = launch(TRAIN, "lightning")
    assert done.returncode == 1 and "--follow" in done.stderr.partition("bindlaunch: ")[2]


def with_slurm(test):
    for mark in SLURM:
        test = mark(test)
    return test


@with_slurm
@needs.module("lightning")
def test_lightning_saves_and_requeues_on_slurms_signal():
    words = f"bindlaunch exec --cpu off --framework lightning {TRAIN} lightning waits"
    write("job.sh", f"#!/bin/sh\nsrun {words}")
    with slurm_cluster() as cluster:
        env = {**cluster, **ON_CPUS}
        shape = ("-N1", "--ntasks-per-node=2", "--overcommit", "--requeue", "--open-mode=append", "-o", "log")
        job = output(call("sbatch", "--parsable", *shape, "job.sh", env=env)).strip()
        wait_for(lambda: Path("training.0").exists() and Path("training.1").exists(), PATIENCE_S)
        output(call("scancel", "--signal=USR1", job, env=env))
        wait_for(lambda: "Restarts=1" in call("scontrol", "show", "job", job, env=env).stdout)
        call("scancel", job, env=env)
    assert list(Path().glob("hpc_ckpt_*.ckpt")), read("log")
