"""`why` on a job that Slurm requeues."""

import contextlib
import json
import shlex
import time

import psutil
import pytest

from bindlaunch.job import history
from tests.support.cluster import SLURM, ended, queued
from tests.support.running import PATIENCE_S, call, output, run, wait_for, wait_for_files, write

pytestmark = [*SLURM, pytest.mark.xdist_group("slurm")]
WAITING = ("sh", "-c", "touch up.${SLURM_RESTART_COUNT:-0}.$RANK; until [ -e go ]; do sleep 0.1; done")


def rounds(job):
    account = json.loads(output(run("why", "--format", "json", job)))
    return account["state"], [(each["round"], each["state"]) for each in account["attempts"]], len(account["ranks"])


@pytest.mark.long
def test_a_round_whose_first_node_died_is_told_while_the_next_runs_and_after_it(jobs):
    launch = shlex.join(("srun", "bindlaunch", "--max-restarts=1", *WAITING)) + "; [ -e go ] || sleep 600"
    env = {**jobs.env, "BINDLAUNCH_KEY": "k" * 64}
    job = queued("--nodes=2", "--ntasks-per-node=1", "--requeue", f"--wrap={launch}", env=env)
    wait_for_files("up.0.*", 2)
    (journal,) = wait_for(lambda: [each for each in history.journals() if len(history.read(each).endings) == 2])
    assert rounds("last") == ("running", [(1, "running")], 2)
    node = [each for each in jobs.alive() if each.environ().get("SLURMD_NODENAME") == journal.start.host]
    node = [each for each in node if "SLURM_STEP_ID" in each.environ()]
    for step in (psutil.Process.suspend, psutil.Process.kill):
        for process in node:
            with contextlib.suppress(psutil.NoSuchProcess):
                step(process)
    output(call("scontrol", "requeue", job))
    wait_for(lambda: call("squeue", "--noheader", "--format=%T", f"--jobs={job}").stdout == "PENDING\n")
    requeued = time.time()
    assert rounds("last") == rounds(f"slurm:{job}") == ("stopped", [(1, "stopped")], 2)
    wait_for(lambda: time.time() > requeued + 2)  # Slurm revokes a job that comes back within the second
    output(call("scontrol", "update", f"job={job}", "StartTime=now"))
    wait_for(lambda: len(history.slurm_attempts(job)) == 2, 2 * PATIENCE_S)
    wait_for_files("up.1.*", 2)
    assert rounds(f"slurm:{job}") == ("running", [(1, "stopped"), (2, "running")], 2)
    write("go", "")
    assert ended(job) == ("COMPLETED", "0")
    assert rounds(f"slurm:{job}") == ("succeeded", [(1, "stopped"), (2, "succeeded")], 2)
