"""Signals, ends and restarts of batch jobs."""

import json
import re
import shlex
import time
from pathlib import Path

import psutil
import pytest

from tests.support import needs
from tests.support.cluster import SLURM, ended, queued
from tests.support.running import (
    EXAMPLES,
    PATIENCE_S,
    RANK,
    TRAIN,
    call,
    output,
    read,
    run,
    wait_for,
    wait_for_files,
    write,
)

pytestmark = [*SLURM, pytest.mark.xdist_group("slurm")]


def test_scancel_leaves_nothing(jobs):
    job = queued(EXAMPLES / "slurm/preemptible.sbatch", RANK, "family", "count=TERM", "ready", "forever", env=jobs.env)
    wait_for_files("ready.*", 2)
    output(call("scancel", job))
    assert ended(job)[0] == "CANCELLED" and (read("got.0"), read("got.1")) == ("TERM\n", "TERM\n")


def test_a_signal_from_slurm_reaches_each_rank_once(jobs):
    job = queued(
        EXAMPLES / "slurm/preemptible.sbatch", RANK, "count=USR1", "count=USR2", "ready", "wait=go", env=jobs.env
    )
    wait_for_files("ready.*", 2)
    for name in ("USR1", "USR2"):
        output(call("scancel", f"--signal={name}", job))
        wait_for(lambda name=name: name in read("got.0") and name in read("got.1"))
    write("go", "")
    assert (ended(job), read("got.0"), read("got.1")) == (("COMPLETED", "0"), "USR1\nUSR2\n", "USR1\nUSR2\n")


@needs.module("torch")
@pytest.mark.long
def test_ranks_checkpoint_on_the_preemption_signal_and_the_requeued_job_resumes():
    job = queued(EXAMPLES / "slurm/preemptible.sbatch", TRAIN, "--steps", 10**7, "--checkpoint", "state.pt")
    wait_for(lambda: read("job.out").count(": training") == 2, 2 * PATIENCE_S)
    output(call("scancel", "--signal=USR1", job))
    wait_for(lambda: read("job.out").count("checkpoint at") == 2)
    output(call("scontrol", "requeue", job))
    wait_for(lambda: call("squeue", "--noheader", "--format=%T", f"--jobs={job}").stdout == "PENDING\n")
    # Slurm would wait two minutes. It revokes a job that comes back within the second in which it was ended.
    requeued = time.time()
    wait_for(lambda: time.time() > requeued + 2)
    output(call("scontrol", "update", f"job={job}", "StartTime=now"))
    wait_for(lambda: read("job.out").count("resumed at") == 2, 2 * PATIENCE_S)
    saved = re.findall(r"rank (\d): checkpoint at step (\d+)", read("job.out"))
    assert len(saved) == 2 and set(re.findall(r"resumed at step (\d+)", read("job.out"))) == {dict(saved)["0"]}


UNTIL_STOPPED = ("sh", "-c", "touch up.$TORCHELASTIC_RESTART_COUNT.$RANK; exec sleep 600")


@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=needs.module("torch"))])
def test_a_job_that_slurm_ends_is_no_failure_and_is_not_restarted(nodes):
    launch = ("srun", "bindlaunch", "--nproc-per-node=2", "--max-restarts=3", "--log-dir=logs", *UNTIL_STOPPED)
    job = queued(f"--nodes={nodes}", "--ntasks-per-node=1", "--cpus-per-task=2", f"--wrap={shlex.join(launch)}")
    wait_for_files("up.0.*", 2 * nodes)
    live = json.loads(output(run("why", "--format", "json", f"slurm:{job}")))
    assert [(rank["host"], rank["state"]) for rank in live["ranks"]] == [
        (f"n{1 + rank // 2}", "sleeping") for rank in range(2 * nodes)
    ]
    call("scancel", job)
    ended(job)
    assert "stopped by Slurm" in read("job.out") and not re.search("restart|rank [0-9]", read("job.out"))
    after = json.loads(output(run("why", "--format", "json", f"slurm:{job}")))
    assert (after["state"], after["cause"], len(after["ranks"])) == ("stopped", None, 2 * nodes)


@needs.module("torch")
@pytest.mark.long
def test_a_submitted_job_restarts_on_both_nodes_with_nothing_more_typed():
    script = "echo $TORCHELASTIC_RESTART_COUNT $RANK $(uname -n) >> seen; until [ $(wc -l < seen) -gt 1 ]; do :; done; "
    script += "[ $TORCHELASTIC_RESTART_COUNT$RANK != 01 ]"
    output(run("submit", "--nodes", 2, "--time", "5m", "--max-restarts", 1, "--wait", "sh", "-c", script))
    assert sorted(read("seen").splitlines()) == ["0 0 n1", "0 1 n2", "1 0 n1", "1 1 n2"]


@needs.module("torch")
@pytest.mark.long
def test_a_range_under_srun_goes_on_without_a_launcher_that_is_killed():
    rank = "echo $PPID > up.$TORCHELASTIC_RESTART_COUNT.$RANK; [ $WORLD_SIZE = 1 ] || exec sleep 600"
    job = output(run("submit", "--nnodes", "1:2", "--time", "5m", "sh", "-c", rank)).split()[-1]
    psutil.Process(int(wait_for(lambda: read("up.0.0") and read("up.0.1")))).parent().kill()
    ended(job)
    assert read("up.1.0") and "node 1 (n2) was lost" in read(next(Path().glob("bindlaunch-jobs/*/*.out")))
