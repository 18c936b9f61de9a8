"""Whole experiments on the real Slurm of two nodes."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.real.slurm.requeueing import ended, logs, submitted, warn
from tests.support import needs
from tests.support.cluster import SLURM
from tests.support.machines import Machine
from tests.support.running import EXAMPLES, call, output, read, run, wait_for_files, write

pytestmark = [*SLURM, pytest.mark.xdist_group("experiments")]
LONG = pytest.mark.long


def trials(folder="g.sweep"):
    return json.loads(output(run("sweep", folder, "--format", "json")))["trials"]


def test_the_example_workflow_here_and_in_the_queue():
    write("bin/marian", '#!/bin/sh\necho "$SLURM_GPUS_ON_NODE: $*" >> ran', 0o755)
    machine, env = Machine(), {"PATH": f"{os.getcwd()}/bin:{os.environ['PATH']}"}
    for bus in range(1, 5):
        machine.nvidia(bus, 0, model="Tesla V100-SXM2-32GB")
    file = EXAMPLES / "sweeps/translate.yaml"
    assert "run on CPUs" in run("sweep", file, "--set", "SRC=sv", "--vendor", "none", env=env).stderr
    line = (file, "--set=SRC=fi", "--set=GPUS=4", "--set=HOURS=48", "--topology", machine.write())
    job = submitted(*line, "--cpu=off", "--mem=off", env=env)
    assert ended(job) == 0, logs()
    shown, (here, queued) = output(call("scontrol", "show", "job", job)), read("ran").splitlines()
    assert all(part in shown for part in ("JobName=fi-en", "TimeLimit=2-00:00:00", "gpu:4")), shown
    assert "--model work/sv-en/" in here and " --cpu-threads " in here
    assert queued.startswith("4: ") and "work/fi-en/" in queued and queued.endswith("-w 24000 --devices 0 1 2 3")
    assert submitted(*line, env=env) == ""
    assert ended(submitted(*line, "--cpu=off", "--mem=off", "--rerun", env=env)) == 0
    assert [trial["attempts"] for trial in trials("work/fi-en/runs")] == [2]


def test_the_generators_line_under_submit_runs_what_it_prints():
    write("t.sh", 'echo "sh t.sh $*" >> ran')
    line = ("--param_file", write("g.yaml", "hyperparameters: {a: [1, 2]}"), "--init_cmd", "sh t.sh", "--job_name", "j")
    assert ended(submitted("--trials-per-job", 2, *line)) == 0, logs()
    assert read("ran") == output(run("sweep", *line))


def test_wait_returns_the_failing_ranks_status_though_srun_has_stopped_others():
    script = "touch up.$RANK; [ $RANK = 1 ] || exec sleep 1000; until [ -e up.0 ]; do sleep 0.1; done; exit 7"
    assert run("submit", "--wait", "--nodes", 2, "--mpi", "pmi2", "sh", "-c", script).returncode == 7, logs()


def test_trials_span_nodes_and_their_array_continues():
    script = """
        echo $2 $RANK/$WORLD_SIZE $(uname -n) $MASTER_ADDR $OUT >> ran
        [ $2$SLURM_RESTART_COUNT != 2 ] || {
            trap 'touch saved.$RANK; exit 0' USR1; touch up.$RANK; while :; do sleep 0.1; done
        }
        echo loss $2
    """
    write("t.sh", script)
    write("g.yaml", "command: sh t.sh\nhyperparameters: {x: [1, 2]}\nenv: {OUT: 'o{x}{rank}'}\nsweep: {goal: loss=max}")
    job = submitted("--nodes", 2, "--trials-per-job", 2, "--continue", 3, "--time", "1h", "g.yaml")
    wait_for_files("up.*", 2)
    warn(job)
    assert ended(job) == 0, logs()
    assert len(list(Path().glob("saved.*"))) == 2
    assert set(read("ran").splitlines()) == {f"{x} {n}/2 n{n + 1} n1 o{x}{n}" for x in (1, 2) for n in (0, 1)}
    assert [(each["state"], each["attempts"], each["metrics"]["loss"]) for each in trials()] == [
        ("succeeded", 2, 2),
        ("succeeded", 1, 1),
    ]


@needs.module("optuna")
def test_a_search_works_across_an_array():
    write("t.sh", "echo $2 $SLURM_ARRAY_TASK_ID >> ran; echo loss $2")
    write("g.yaml", "command: sh t.sh\nhyperparameters: {x: {min: 0.0, max: 1.0}}\nsweep: {goal: loss=min}")
    line = ("--search-type", "bayes", "--trials", 14, "--trials-per-job", 5, "g.yaml")
    job = submitted("--sbatch=--hold", *line)
    assert submitted(*line) == ""
    output(call("scontrol", "release", job))
    assert ended(job) == 0, logs()
    values, elements = zip(*map(str.split, read("ran").splitlines()))
    assert (len(values), len(set(values)), set(elements)) == (14, 14, set("012"))
    assert [each["state"] for each in trials()] == ["succeeded"] * 14 and submitted(*line) == ""


@pytest.mark.long
@needs.module("optuna")
def test_a_trial_that_spans_nodes_is_stopped_early_with_its_grace():
    script = """
        trap 'sleep 1; touch saved.$RANK; exit 0' TERM
        touch up.$2.$RANK; until [ -e up.$2.0 ] && [ -e up.$2.1 ]; do sleep 0.1; done
        [ $RANK = 1 ] || echo loss $2
        [ $2 != 5 ] || while :; do sleep 0.1; done
    """
    write("t.sh", script)
    write("g.yaml", "command: sh t.sh\nhyperparameters: {x: [2, 5, 1]}\nsweep: {goal: loss=min, early-stop: 1}")
    assert ended(submitted("--nodes", 2, "--trials-per-job", 3, "g.yaml")) == 0, logs()
    assert [each["state"] for each in trials()] == ["succeeded", "succeeded", "stopped"]
    assert len(list(Path().glob("saved.*"))) == 2


TRAINING = """
    import os, signal, sys, time
    warnings = []
    signal.signal(signal.SIGUSR1, lambda *_: warnings.append(True))
    import torch, torch.distributed as dist

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    network = torch.nn.Linear(8, 1)
    model = torch.nn.parallel.DistributedDataParallel(network)
    optimizer, first = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9), 0
    if os.path.exists("state.pt"):
        weights, moments, first = torch.load("state.pt")
        network.load_state_dict(weights), optimizer.load_state_dict(moments)
        print("resumed at", first)
    for step in range(first, 1000):
        torch.manual_seed(2 * step + dist.get_rank())
        inputs = torch.randn(16, 8)
        optimizer.zero_grad()
        (model(inputs) - inputs.sin().sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        time.sleep(0 if first else float(sys.argv[1]))
        dist.all_reduce(warned := torch.tensor(len(warnings)))
        if warned:
            if dist.get_rank() == 0:
                torch.save((network.state_dict(), optimizer.state_dict(), step + 1), "state.pt")
            break
    else:
        sys.stdout.write(f"weights {network.weight.tolist()}\\n")
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.mark.long
@needs.module("torch")
def test_a_training_that_is_carried_over_a_time_limit_ends_with_the_weights_of_an_undisturbed_run():
    write("train.py", TRAINING)
    assert ended(submitted("--nodes", 2, "train.py", 0)) == 0, logs()
    assert ended(submitted("--nodes", 2, "--time", "3m", "--signal", "USR1@1m", "--continue", 3, "train.py", 1)) == 0
    weights = re.findall(r"weights (.*)", logs())
    assert (len(weights), len(set(weights)), logs().count("resumed at")) == (4, 1, 2), logs()
