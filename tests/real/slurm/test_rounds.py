"""`submit --continue`, and batch jobs that lose a node."""

import json
import os
import re
from pathlib import Path

import psutil
import pytest

from tests.real.slurm.requeueing import ended, hurry, logs, submitted, warn
from tests.support import needs
from tests.support.cluster import SLURM, slurm_cluster
from tests.support.running import call, output, read, wait_for, wait_for_files, write

pytestmark = [*SLURM, pytest.mark.xdist_group("rounds")]
LONG = pytest.mark.long
ROUNDS = ("--time", "1h", "--continue", 3)
SHORT_LEAD = ("--signal", "USR1@12s")


def shown(job, name):
    return re.search(rf"\b{name}=(\S*)", output(call("scontrol", "show", "job", job)))[1]


SAVING = """
    trap 'sleep 1; echo saved >> state.$RANK; exit 0' USR1
    round=${SLURM_RESTART_COUNT:-0}
    echo round $round; touch up.$round.$RANK
    [ $round != "$LAST" ] || exit $STATUS
    while :; do sleep 0.1; done
"""


@pytest.mark.parametrize(
    ("last", "status", "expected"),
    [("1", 0, 0), pytest.param("1", 7, 7, marks=LONG), pytest.param("never", 0, 124, marks=LONG)],
)
def test_continue_stops_on_success_on_a_real_failure_and_after_its_rounds(last, status, expected):
    options = ("--nodes", 2, "--time", "1h", "--continue", 2 if last == "never" else 5)
    job = submitted(*options, "sh", write("t.sh", SAVING), env={"LAST": last, "STATUS": str(status)})
    wait_for_files("up.0.*", 2)
    warn(job)
    if last == "never":
        warn(job, lambda: len(list(Path().glob("up.1.*"))) == 2)
    assert ended(job) == expected, logs()
    assert {"round 0", "round 1"} == set(re.findall(r"(?m)^round \d", logs()))
    assert read("state.0") == read("state.1") == "saved\n" * (2 if last == "never" else 1)


COUNTING = """
    import os, signal, subprocess, sys, time
    helper, stops = subprocess.Popen(["sleep", "600"]), []
    for name in sys.argv[1:]:
        signal.signal(signal.Signals[name], lambda *_: stops.append(1))
    for step in range(1, 10**6):
        print("step", step, flush=True)
        if step == 20:
            open("up." + os.environ.get("SLURM_RESTART_COUNT", "0"), "w").close()
        time.sleep(0.05)
        if stops or helper.poll() is not None or os.path.exists("finish"):
            break
    print("helper", helper.poll())
    helper.kill()
"""


def test_the_warning_kills_neither_a_rank_without_a_handler_nor_its_helper_and_a_finished_job_gets_no_round():
    job = submitted(*ROUNDS, "--on-event", "cat >> events", write("t.py", COUNTING))
    warn(job, lambda: os.path.exists("up.0"))
    wait_for(lambda: logs().partition("nearly over")[2].count("step") > 30)
    write("finish", "")
    assert (ended(job), shown(job, "Restarts")) == (0, "0") and "helper None" in logs()
    assert [json.loads(line)["event"] for line in read("events").splitlines()] == ["end"]


@LONG
@pytest.mark.parametrize("handled", [(), ("SIGUSR1",), ("SIGTERM",)])
def test_a_program_that_does_not_resume_is_told_what_to_add_and_gets_no_third_round(handled):
    job = submitted(*ROUNDS, *SHORT_LEAD, "--on-event", "cat >> events", write("t.py", COUNTING), *handled)
    for number in (0, 1):
        warn(job, lambda number=number: os.path.exists(f"up.{number}"))
    assert (ended(job), shown(job, "Restarts")) == (124, "1"), logs()
    assert "round 2 began at step 1, though" in logs() and "resume_from_checkpoint" in logs()
    assert ("no rank had a handler" in logs(), logs().count("helper None")) == ((False, 2) if handled else (True, 0))
    assert [json.loads(line)["event"] for line in read("events").splitlines()] == ["restart", "end"]


@LONG
def test_n_rounds_are_n_though_the_program_requeues_its_job():
    script = "echo >> ran; scontrol requeue $SLURM_JOB_ID && exec sleep 60"
    job = submitted("--time", "1h", "--continue", 2, "sh", "-c", script)
    ended(job)
    assert (read("ran"), shown(job, "Restarts")) == ("\n\n", "1"), logs()


@LONG
def test_a_job_that_is_cancelled_after_its_warning_stays_cancelled():
    job = submitted(*ROUNDS, "--avoid-blamed", write("t.py", COUNTING))
    warn(job, lambda: os.path.exists("up.0"))
    wait_for(lambda: "nearly over" in logs())
    output(call("scancel", job))
    ended(job)
    assert (shown(job, "JobState"), shown(job, "Restarts")) == ("CANCELLED", "0")


ECC = "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')"


def test_the_next_round_leaves_out_a_faulty_node():
    write("t.py", f"import os\nprint(os.uname()[1], file=open('ran', 'a'))\nif os.uname()[1] == 'n1':\n    {ECC}")
    assert ended(submitted(*ROUNDS, "--avoid-blamed", "t.py")) == 0, logs()
    assert read("ran").split() == ["n1", "n2"] and "round 2 of 3 follows, without n1" in logs()


@LONG
@pytest.mark.parametrize(
    ("nodes", "line", "restarts"), [(1, "modle", "1"), (2, "import trochvision", "1"), (2, ECC, "2")]
)
def test_no_node_is_left_out_for_a_typo_or_if_no_other_could_come(nodes, line, restarts):
    write("t.py", f"import os, time\nif os.environ['RANK'] == '0':\n    {line}\ntime.sleep(60)")
    job = submitted("--nodes", nodes, *ROUNDS, "--avoid-blamed", "t.py")
    assert (ended(job), shown(job, "Restarts"), shown(job, "ExcNodeList")) == (1, restarts, "(null)"), logs()


@LONG
def test_a_node_that_saves_for_longer_than_killwait_after_a_term_has_its_grace():
    write(
        "t.sh",
        "trap 'sleep $((RANK * 12)); touch saved.$RANK; exit 0' TERM; touch up.$RANK; while :; do sleep 0.1; done",
    )
    job = submitted("--nodes", 2, "--time", "1h", "--signal", "TERM@5m", "sh", "t.sh")
    wait_for_files("up.*", 2)
    output(call("scancel", "--signal=TERM", job))
    ended(job)
    assert len(list(Path().glob("saved.*"))) == 2, logs()


WAITING = ("sh", "-c", 'echo $$ > up.$RANK; [ $WORLD_SIZE = 1 -o -n "$SLURM_RESTART_COUNT" ] || exec sleep 600')


def follower():
    """Return the rank whose launcher does not coordinate. On these nodes, which share an address, either may."""
    wait_for(lambda: read("up.0") and read("up.1"))
    ranks = [psutil.Process(int(read(f"up.{rank}"))) for rank in (0, 1)]
    (journal,) = wait_for(
        lambda: [each for each in Path(os.environ["XDG_STATE_HOME"]).rglob("*.journal") if read(each)]
    )
    coordinator, _ = json.loads(read(journal).splitlines()[0])["supervisor"]
    return next(rank for rank in ranks if rank.ppid() != coordinator)


def test_a_job_that_succeeds_without_a_lost_node_has_succeeded():
    job = submitted("--nnodes", "1:2", *WAITING)
    follower().parent().parent().kill()
    assert (ended(job), shown(job, "JobState")) == (0, "COMPLETED"), logs()
    assert "was lost" in logs()


@LONG
@pytest.mark.parametrize("options", [(), ("--sbatch=--no-requeue",), ROUNDS])
def test_a_job_does_not_wait_for_slurm_to_give_up_a_dead_node(options, monkeypatch):
    monkeypatch.setenv("SLURM_UP_NODES", "3")
    with slurm_cluster() as variables, monkeypatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        job = submitted("--nodes", 2, *options, *WAITING)
        wait_for(lambda: read("up.0") and read("up.1"))
        step = next(each for each in psutil.Process(int(read("up.1"))).parents() if each.name() == "slurmstepd")
        daemon = psutil.Process(int(read(Path(variables["SLURM_CONF"]).parent / "pids/slurmd-n2").split()[0]))
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for process in (daemon, step, *step.children(recursive=True))[::-1]:
                action(process)
        wait_for(lambda: shown(job, "JobState") != "RUNNING")
        output(call("scontrol", "update", "node=n2", "state=down", "reason=test"))
        assert ended(job) == (125 if "--sbatch=--no-requeue" in options else 0), logs()


TRAINER = """
    import os, sys, time, torch, transformers
    from transformers.trainer_utils import get_last_checkpoint

    class Model(torch.nn.Linear):
        def forward(self, x):
            time.sleep(0.2)
            print(file=open("steps." + os.environ.get("SLURM_RESTART_COUNT", "0"), "a"))
            return {"loss": super().forward(x).pow(2).mean()}

    saving = {"enable_jit_checkpoint": True} if "jit" in sys.argv else {"save_steps": 10}
    arguments = transformers.TrainingArguments("out", use_cpu=True, max_steps=150, report_to=[], **saving)
    trainer = transformers.Trainer(Model(4, 1), arguments, train_dataset=[{"x": torch.ones(4)}] * 8000)
    trainer.train(resume_from_checkpoint=os.path.isdir("out") and get_last_checkpoint("out"))
"""
LIGHTNING = """
    import os, time, lightning, torch

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            time.sleep(0.2)
            if self.global_rank == 0:
                print(file=open("steps." + os.environ.get("SLURM_RESTART_COUNT", "0"), "a"))
            return self.model(batch).pow(2).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = lightning.Trainer(accelerator="cpu", num_nodes=2, strategy="ddp", max_steps=150)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(8000, 4)))
"""


@LONG
@pytest.mark.parametrize(
    ("script", "words", "most_lost"),
    [
        pytest.param(TRAINER, ["jit"], 1, marks=needs.module("transformers"), id="trainer on a signal"),
        pytest.param(TRAINER, [], 10, marks=needs.module("transformers"), id="trainer every 10 steps"),
        pytest.param(LIGHTNING, [], 2, marks=needs.module("lightning"), id="lightning"),
    ],
)
def test_an_unchanged_framework_goes_through_three_rounds(script, words, most_lost):
    nodes = ("--nodes", 1 + (script == LIGHTNING))
    job = submitted(*nodes, "--time", "1h", "--continue", 5, "--signal", "USR1@10s", write("t.py", script), *words)
    for number in (0, 1):
        warn(job, lambda number=number: len(read(f"steps.{number}")) >= 15)
    assert (ended(job), shown(job, "Restarts")) == (0, "2"), logs()
    assert 150 <= sum(len(read(f"steps.{number}")) for number in range(3)) <= 150 + 2 * most_lost, logs()


@LONG
def test_an_array_passes_the_warning_to_its_trials_alone_and_goes_on_with_them():
    write("t.py", COUNTING.replace("sys.argv[1:]", '["SIGUSR1"]'))
    job = submitted(*ROUNDS, write("g.yaml", "command: t.py\nhyperparameters: {x: [1]}"))
    warn(job, lambda: os.path.exists("up.0"))
    hurry(job, lambda: os.path.exists("up.1"))
    write("finish", "")
    assert (ended(job), shown(job, "Restarts"), logs().count("helper None")) == (0, "1", 2), logs()
