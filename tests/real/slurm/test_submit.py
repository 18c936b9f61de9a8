"""`submit` of one launch."""

import json
import os
import re
import time
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.cluster import ALL_REDUCE, SLURM, ended, logs, mpich, queued
from tests.support.running import (
    PATIENCE_S,
    RANK,
    call,
    output,
    read,
    run,
    wait_for,
    write,
)

pytestmark = [*SLURM, pytest.mark.xdist_group("slurm")]


def test_a_job_that_submits_another_keeps_its_own_request_out_of_it():
    outer = {"SLURM_JOB_ID": "999", "SLURM_MEM_PER_CPU": "100", "SLURM_GPUS_PER_TASK": "1"}
    output(run("submit", "--wait", "--memory", "200M", "--nodes", 2, "echo", "arrived", env=outer))
    assert logs().count("arrived") == 2


def test_submit_on_two_nodes_from_an_awkward_folder_with_awkward_arguments(monkeypatch):
    monkeypatch.chdir(write('it\'s a "50%j" $HOME #dir/keep', "").parent)
    words = ["a b", "it's", '"$HOME"', "`id`;*", "two\nlines", ""]
    write(
        "my script.py",
        "import json, os, sys\nsys.stdout.write(json.dumps([os.environ['RANK'], os.getcwd(), *sys.argv[1:]]) + '\\n')",
    )
    slurm = (
        "--nodes",
        2,
        "--gres",
        "dcu:2",
        "--cores",
        2,
        "--memory",
        "1G",
        "--time",
        "10m",
        '--sbatch=--comment=a "b" \\c #d',
    )
    job = output(
        run("submit", *slurm, "--job-name", "it's $5", "--nproc-per-node", 2, "--mem", "off", "my script.py", *words)
    ).strip()
    assert ended(job) == ("COMPLETED", "0"), logs()
    found = sorted(json.loads(line) for line in logs().splitlines() if line.startswith("["))
    assert found == [[str(rank), os.getcwd(), *words] for rank in range(4)]
    again = queued("--hold", next(Path().rglob("job.sbatch")))  # the saved script alone asks for the same
    for shown in (output(call("scontrol", "show", "job", each)) for each in (job, again)):
        assert all(
            part in shown
            for part in ("JobName=it's $5", 'Comment=a "b" \\c #d', "TimeLimit=00:10:00", "dcu:2", "CPUs/Task=2")
        )


def test_submit_waits_and_returns_the_failing_ranks_status():
    done = run("submit", "--wait", "--nodes", 2, RANK, "ready", "meet", "1:exit=7", "forever")
    assert (done.returncode, done.stdout.strip().isdigit()) == (7, True), logs()


def test_submit_prints_the_id_at_once_and_a_cancelled_job_is_no_success(jobs):
    waiting = jobs.start("submit", "--wait", "--sbatch=--hold", "true")
    output(call("scancel", wait_for(lambda: read("out").strip())))
    assert waiting.wait(PATIENCE_S) == 1


def test_a_requeue_adds_to_the_log_and_the_ranks_get_their_secrets_again():
    script = 'echo "run ${SLURM_RESTART_COUNT:-0} with $COLOUR"; [ "$SLURM_RESTART_COUNT" ] || exec sleep 60'
    job = output(run("submit", "--env", "COLOUR=light blue", "sh", "-c", script)).strip()
    wait_for(lambda: "run 0" in logs())
    output(call("scontrol", "requeue", job))
    wait_for(lambda: call("squeue", "--noheader", "--format=%T", f"--jobs={job}").stdout == "PENDING\n")
    time.sleep(2)  # Slurm revokes a job that comes back within the second in which it was ended
    output(call("scontrol", "update", f"job={job}", "StartTime=now"))
    assert ended(job)[0] == "COMPLETED"
    assert re.findall(r"(?m)^run .*", logs()) == ["run 0 with light blue", "run 1 with light blue"]


@needs.module("mpi4py")
def test_submit_gives_mpi_a_task_for_each_rank_and_makes_the_logs_folder():
    options = ("--mpi", "pmi2", "--nodes", 2, "--gpus", 2, "--nproc-per-node", 2, "--sbatch=--output=new/log")
    assert ended(output(run("submit", *options, write("reduce.py", ALL_REDUCE), env=mpich())).strip())[0] == "COMPLETED"
    assert read("new/log").count("of 4 sum 10") == 4


@pytest.mark.parametrize(
    ("options", "cores"),
    [
        (("--gpus", 4, "--nproc-per-node", 4), "8"),
        (("--gres", "dcu:2"), "4"),
        (("--sbatch=--exclusive", "--nproc-per-node", 2), "8"),
        (("--exclusive", "--cores", 2), "8"),
    ],
)
def test_submit_gives_the_ranks_the_cores_that_go_with_the_request(options, cores):
    job = output(run("submit", *options, "printenv", "SLURM_CPUS_ON_NODE")).strip()
    assert ended(job)[0] == "COMPLETED" and set(re.findall(r"(?m)^\d+$", logs())) == {cores}, logs()


@pytest.mark.long
def test_the_ranks_of_a_submitted_job_start_warm():
    write("t.py", "import sys\nsys.stdout.write(f'loaded {\"xml.dom\" in sys.modules}\\n')")
    options = ("--nodes", 2, "--warm", "--preload", "xml.dom", "--wait")
    output(run("submit", *options, "t.py", env={"XDG_CACHE_HOME": os.getcwd()}))
    assert logs().count("loaded True") == 2, logs()


@pytest.mark.long
def test_a_term_before_the_time_limit_leaves_longer_to_save_than_the_usual_grace():
    write("t.sh", "trap 'sleep 40; touch saved; exit 0' TERM; while :; do sleep 0.1; done")
    ended(output(run("submit", "--time", "2m", "--signal", "TERM@90s", "sh", "t.sh")).strip())
    assert os.path.exists("saved"), logs()
