"""The contracts of frameworks, by their variables. tests/real/test_frameworks.py runs the frameworks themselves."""

import json
import socket

import pytest

from tests.support.machines import four_gpus
from tests.support.running import output, planned, refusal, run, write

TWO = ("--vendor", "none", "--nproc-per-node", 2)
SECOND_NODE = ("--nnodes", 2, "--node-rank", 1, "--master-addr", "m0")


def step(tasks, nodes=1, **more):
    counts = {"STEP_NUM_TASKS": tasks * nodes, "STEP_NUM_NODES": nodes, "STEP_TASKS_PER_NODE": f"{tasks}(x{nodes})"}
    variables = {"JOB_ID": 7, "STEP_ID": 0, "PROCID": 0, "LOCALID": 0, "STEP_NODELIST": "n[1-2]", **counts, **more}
    return {f"SLURM_{name}": str(value) for name, value in variables.items()}


def last_env(*options, env=None):
    return planned(*options, env=env)["ranks"][-1]["env"]


def test_deepspeed_finds_its_variables_and_none_of_mpiruns_that_contradict_them():
    mpirun = {f"OMPI_COMM_WORLD_{name}": value for name, value in [("RANK", "1"), ("SIZE", "2"), ("LOCAL_RANK", "0")]}
    env = last_env(*TWO, "--master-addr", "m0", env={**mpirun, "OMPI_COMM_WORLD_LOCAL_SIZE": "1"})
    assert [env[name] for name in ("CROSS_RANK", "CROSS_SIZE", "LOCAL_SIZE")] == ["1", "2", "2"]
    assert [env[name] for name in mpirun] == ["3", "4", "1"]
    assert not any(name.startswith("OMPI_") for name in last_env(*TWO))


def test_jax_is_told_its_coordinator_and_devices():
    options = ("--topology", four_gpus().write(), "--nproc-per-node", 2, "--devices-per-rank", 2, *SECOND_NODE)
    env = last_env("--framework", "jax", *options)
    names = ("JAX_COORDINATOR_ADDRESS", "JAX_LOCAL_DEVICE_IDS", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    assert [env[name] for name in names] == ["m0:29500", "2,3", "3", "4"]


def test_tensorflow_is_told_of_every_worker():
    options = ("--framework", "tensorflow", *TWO)
    env = last_env(*options, "--master-port", 4000, env=step(1, nodes=2, PROCID=1, NODEID=1))
    workers = ["n1:4000", "n1:4001", "n2:4000", "n2:4001"]
    assert json.loads(env["TF_CONFIG"]) == {"cluster": {"worker": workers}, "task": {"type": "worker", "index": 3}}
    assert "--hostfile" in refusal(run(*options, *SECOND_NODE, "true"))


def test_lightning_takes_itself_for_a_task_of_slurm_only_within_a_batch_job():
    options = ("--framework", "lightning", *TWO)
    env = last_env(*options, env=step(1))
    assert "TORCHELASTIC_RUN_ID" not in env and [env["SLURM_PROCID"], env["SLURM_NTASKS"]] == ["1", "2"]
    assert "TORCHELASTIC_RUN_ID" in last_env(*options, env=step(1, JOB_NAME="bash")).keys() & last_env(*options).keys()


@pytest.mark.parametrize(
    ("settings", "script", "options", "is_said"),
    [
        ("mixed_precision: bf16", "import mylib", [], True),
        ("mixed_precision: 'no'", "from transformers import Trainer", [], True),
        ("mixed_precision: 'no'", "import mylib", [], False),
        ("mixed_precision: bf16", "import mylib", ["--framework", "pytorch"], False),
    ],
)
def test_an_accelerate_configuration_that_would_be_bypassed_is_said(settings, script, options, is_said):
    path = write("hf/accelerate/default_config.yaml", settings)
    write("train.py", f"if False: {script}")
    done = run(*options, "train.py", env={"HF_HOME": str(path.parents[1])})
    assert (output(done), str(path) in done.stderr) == ("", is_said)


def test_ranks_can_be_started_from_the_shell_of_an_interactive_step():
    plan = planned(*TWO, env=step(4, PTY_PORT=40000))
    assert (plan["world_size"], len(plan["ranks"])) == (2, 2)


def test_a_task_with_one_visible_gpu_is_told_how_to_make_local_rank_fit():
    machine, env = four_gpus().write(), {**step(4, GPUS_PER_TASK=1), "CUDA_VISIBLE_DEVICES": "0"}
    assert any("--virtual-local-rank" in note for note in planned("--topology", machine, env=env)["notes"])
    env.update(SLURM_PROCID="3", SLURM_LOCALID="3", CUDA_VISIBLE_DEVICES="3")
    plan = planned("--topology", machine, "--virtual-local-rank", env=env)
    assert [plan["ranks"][0]["env"][name] for name in ("LOCAL_RANK", "CUDA_VISIBLE_DEVICES")] == ["0", "3"]
    assert not any("LOCAL_RANK" in note for note in plan["notes"])


@pytest.mark.parametrize(
    ("words", "spelling"),
    [
        ("--nnode=1 true", "mean --nnodes"),
        ("-n 4 true", "mean --nproc-per-node"),
        ("-np 4 true", "-np; did you mean --nproc-per-node"),
        ("--num_gpus 4 true", "mean --nproc-per-node"),
        ("--machine_rank 0 true", "mean --node-rank"),
        ("help", "bindlaunch --help"),
    ],
)
def test_another_launchers_spelling_is_answered_with_ours(words, spelling):
    assert spelling in refusal(run(*words.split()), 127 if words == "help" else 125)


def test_tensorflow_needs_a_port_for_each_rank():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        holder.listen()
        port = holder.getsockname()[1]
        assert "is in use" in refusal(run("--framework", "tensorflow", *TWO, "--master-port", port - 1, "true"))
