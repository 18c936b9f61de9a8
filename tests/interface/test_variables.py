"""What a rank of 0.1.0 finds. Later releases may set more."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.machines import atlas
from tests.support.running import ROOT, call, output, planned, run, write
from tests.support.tables import saved, table

DUMP = ["sh", "-c", 'env -0 > "tmp.$$"; mv "tmp.$$" "env.$RANK$MS_ROLE"']
ALWAYS = """ROLE_NAME=default TORCHELASTIC_RESTART_COUNT=0 TORCHELASTIC_MAX_RESTARTS=0
    TORCHELASTIC_USE_AGENT_STORE=False TORCH_NCCL_ASYNC_ERROR_HANDLING=1"""
SRUN = """SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_JOB_NUM_NODES=2 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=127.0.0.[2-3]
    SLURM_NODEID=1"""
TORCHRUN = """TORCHELASTIC_RUN_ID=theirs TORCHELASTIC_USE_AGENT_STORE=True TORCHELASTIC_RESTART_COUNT=2 RANK=3
    LOCAL_RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 GROUP_RANK=1 GROUP_WORLD_SIZE=2 MASTER_ADDR=127.0.0.2
    MASTER_PORT=1234"""
FOURTH_OF_FOUR = """RANK=3 RANK_ID=3 ROLE_RANK=3 LOCAL_RANK=1 DEVICE_ID=1 WORLD_SIZE=4 RANK_SIZE=4 ROLE_WORLD_SIZE=4
    LOCAL_WORLD_SIZE=2 GROUP_RANK=1 GROUP_WORLD_SIZE=2 MASTER_ADDR=127.0.0.2"""


def variables(text):
    return dict(word.split("=", 1) for word in text.split())


def found_by(rank):
    return dict(entry.split("=", 1) for entry in os.fsdecode(Path(f"env.{rank}").read_bytes()).split("\0")[:-1])


def assert_has(env, text):
    expected = variables(text)
    assert {name: env.get(name) for name in expected} == expected


def test_a_plain_launch():
    output(run("--nproc-per-node", 2, "--vendor", "none", *DUMP))
    env = found_by(1)
    assert_has(
        env,
        f"""{ALWAYS} RANK=1 RANK_ID=1 ROLE_RANK=1 LOCAL_RANK=1 DEVICE_ID=1 WORLD_SIZE=2 RANK_SIZE=2 ROLE_WORLD_SIZE=2
        LOCAL_WORLD_SIZE=2 GROUP_RANK=0 GROUP_WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 TORCHELASTIC_RUN_ID=none
        MASTER_PORT={found_by(0)["MASTER_PORT"]}""",
    )
    assert env["BINDLAUNCH_CPUS"] and env["TORCHELASTIC_ERROR_FILE"] and int(env["OMP_NUM_THREADS"]) > 0


def test_options_and_inherited_tuning_reach_the_rank():
    options = ["--role=trainer", "--rdzv-id=job7", "--max-restarts=1", "--label", "--nproc-per-node=2"]
    script = f'{DUMP[-1]}; [ "$RANK$TORCHELASTIC_RESTART_COUNT" != 10 ]'
    output(run(*options, "sh", "-c", script, env=variables("OMP_NUM_THREADS=5 TORCH_NCCL_ASYNC_ERROR_HANDLING=0")))
    assert_has(
        found_by(1),
        """ROLE_NAME=trainer TORCHELASTIC_RUN_ID=job7 TORCHELASTIC_MAX_RESTARTS=1 TORCHELASTIC_RESTART_COUNT=1
        PYTHONUNBUFFERED=1 OMP_NUM_THREADS=5 TORCH_NCCL_ASYNC_ERROR_HANDLING=0""",
    )


@pytest.mark.parametrize(
    ("words", "inherited", "port"),
    [
        (
            "exec",
            f"{SRUN} SLURM_PROCID=3 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=2(x2)",
            22494,
        ),
        (
            "run --nproc-per-node 2",
            f"{SRUN} SLURM_PROCID=1 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x2)",
            22494,
        ),
        (
            "run",
            "PET_NNODES=2 PET_NODE_RANK=1 PET_NPROC_PER_NODE=2 PET_MASTER_ADDR=127.0.0.2 PET_MASTER_PORT=1234",
            1234,
        ),
        ("run --nnodes 2 --node-rank 1 --nproc-per-node 2 --master-addr 127.0.0.2", "", 29500),
        ("run --nnodes 2 --node-rank 1 --nproc-per-node 2", "MASTER_ADDR=127.0.0.2 MASTER_PORT=1234", 1234),
    ],
)
def test_the_last_rank_of_two_nodes(words, inherited, port):
    output(run(*words.split(), "--vendor", "none", *DUMP, env=variables(inherited)))
    assert_has(found_by(3), f"{ALWAYS} {FOURTH_OF_FOUR} MASTER_PORT={port}")


def test_a_task_of_mpirun():
    inherited = (
        "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2"
    )
    output(run("exec", *DUMP, env=variables(inherited)))
    assert_has(found_by(1), f"{ALWAYS} RANK=1 LOCAL_RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1")


def test_a_worker_of_torchrun_keeps_what_torchrun_said():
    output(run("exec", "--vendor", "none", *DUMP, env=variables(TORCHRUN)))
    assert_has(found_by(3), f"{TORCHRUN} RANK_ID=3 RANK_SIZE=4 DEVICE_ID=1")


def test_a_rank_beside_a_gpu_and_an_adapter():
    machine = ["--topology", ROOT / "tests/stored/0.1.0/capture.tar.gz"]
    assert_has(
        planned(*machine, "--nproc-per-node", 8, "--ib", "single", "--isolate-devices")["ranks"][1]["env"],
        """DEVICE_ID=0 CUDA_VISIBLE_DEVICES=1 CUDA_DEVICE_ORDER=PCI_BUS_ID UCX_NET_DEVICES=mlx5_1:1 OMP_NUM_THREADS=4
        OMPI_MCA_btl_openib_if_include=mlx5_1 BINDLAUNCH_DEVICES=0000:0f:00.0
        BINDLAUNCH_CPUS=40-47,56-63,168-175,184-191""",
    )


def test_a_rank_of_a_rank_table():
    atlas().write("atlas")
    path = saved(table(("127.0.0.2", [4, 5]), ("127.0.0.3", [4, 5])))
    options = ["--rank-table", path, "--server-id", "127.0.0.3", "--hccl-connect-timeout", 600]
    output(run("--topology", "atlas", "--cpu", "off", *options, *DUMP))
    assert_has(
        found_by(3),
        """RANK=3 RANK_ID=3 LOCAL_RANK=1 WORLD_SIZE=4 RANK_SIZE=4 DEVICE_ID=5 ASCEND_DEVICE_ID=5 DEVICE_NUM=2
        MASTER_ADDR=127.0.0.2 MASTER_PORT=29504 HCCL_IF_BASE_PORT=60128 HCCL_CONNECT_TIMEOUT=600""",
    )
    assert found_by(3)["RANK_TABLE_FILE"] == os.path.realpath(path)


def test_the_workers_and_the_scheduler_of_msrun():
    output(
        run("--msrun", "--nproc-per-node", 2, "sh", "-c", f"{DUMP[-1]}; until [ -e env.*SCHED ]; do sleep .01; done")
    )
    worker, (scheduler,) = found_by("1MS_WORKER"), Path().glob("env.*SCHED")
    common = f"MS_WORKER_NUM=2 MS_SCHED_HOST=127.0.0.1 MS_SCHED_PORT={worker['MASTER_PORT']} MS_TOPO_TIMEOUT=600"
    assert_has(worker, f"{common} MS_ROLE=MS_WORKER MS_NODE_ID=1 RANK_ID=1")
    assert_has(found_by(scheduler.suffix[1:]), f"{common} MS_ROLE=MS_SCHED")


def test_a_trial():
    output(run("sweep", write("g.yaml", "hyperparameters: {x: [1]}"), "--", *DUMP))
    env, (folder,) = found_by(0), (path.parent for path in Path.cwd().glob("g.sweep/*/trial.json"))
    assert_has(env, f"{ALWAYS} RANK=0 WORLD_SIZE=1 BINDLAUNCH_TRIAL_ID={folder.name} TORCHELASTIC_RUN_ID={folder.name}")
    assert (env["BINDLAUNCH_TRIAL_DIR"], env["BINDLAUNCH_METRICS"]) == (str(folder), str(folder / "metrics.json"))


def test_placeholders_and_the_rank_folder():
    words = ["{rank}", "{local_rank}", "{world_size}", "{device_id}", "{device_ids}", "{other}", "{cores}"]
    output(run("--nproc-per-node", 2, "--vendor", "none", "--rank-dir", "R{rank}", "--expand", "echo", *words))
    *said, cores = Path("R1/log.txt").read_text().split()
    assert said == ["1", "1", "2", "1", "1", "{other}"] and int(cores) > 0
    assert "RANK=1" in Path("R1/env.log").read_text().splitlines()


def test_bind_launch_passes_the_local_rank():
    script = write("train.py", "import sys; print(sys.argv[1:])")
    said = output(call(sys.executable, "-m", "bind_launch", "--nproc_per_node", 1, "--no_mem", script, "a"))
    assert said == "['--local_rank=0', 'a']\n"
