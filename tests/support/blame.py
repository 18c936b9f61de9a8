"""Run a broken job of three ranks, and return the rank that a launcher blames. The tests and a benchmark share it."""

import json
import re
import sys
from pathlib import Path

from tests.support.running import PATIENCE_S, ROOT, Jobs, call, output, read, run, wait_for

JOB = ROOT / "tests/support/broken_job.py"
CULPRIT = 1
DYING = ("exception", "slow-death", "segfault", "early-exit")
HANGING = ("stuck-loader", "mismatch", "stopped", "warning-loop", "straggler")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "localhost")


def why(job, *options):
    return json.loads(output(run("why", "--format", "json", *options, job)))


def by_bindlaunch(kind):
    """Return what `why` says: of the live job if it hangs, and else of its logs."""
    with Jobs() as jobs:
        launcher = jobs.start("--nproc-per-node", 3, "--log-dir", "logs", "--grace", 3, JOB, kind, CULPRIT)
        if kind not in HANGING:
            launcher.wait(10 * PATIENCE_S)
            return why("logs")
        wait_for(Path("broken").exists, 3 * PATIENCE_S)
        account = why(launcher.pid, "--interval", 2)
        launcher.terminate()
        return account


def by_torchrun(kind, timeout_s):
    """Return the rank of its "Root Cause". It ends a hang only if the collectives time out, so they are made to."""
    with Jobs() as jobs:
        command = (*TORCHRUN, "--nproc-per-node", 3, "--shutdown-timeout", 3, JOB, kind, CULPRIT, timeout_s)
        launcher = jobs.popen(*command)
        if kind == "straggler":  # it never fails
            wait_for(Path("broken").exists, 3 * PATIENCE_S)
            launcher.terminate()
        launcher.wait(10 * PATIENCE_S)
    found = re.search(r"Root Cause.*?rank +: (\d+)", read("err"), re.DOTALL)
    return found and int(found[1])


def out_of_memory(launcher):
    """Return what `by_LAUNCHER` does for a job that outgrows its cgroup, which a guest's own kernel provides."""
    limit = "mount -t cgroup2 none /sys/fs/cgroup; cd /sys/fs/cgroup; echo +memory >cgroup.subtree_control; "
    limit += "mkdir job; echo 1200M >job/memory.max"
    arguments = "'oom'" if launcher == "bindlaunch" else "'oom', 1800"
    code = f"import json; from tests.support.blame import *; print(json.dumps(by_{launcher}({arguments})))"
    script = f'({limit}; echo $$ >job/cgroup.procs) && PYTHONPATH="$0" exec "$@"'
    settings = {"NUMA_GUEST_TIMEOUT": "900"}
    guest = (ROOT / "tests/lab/numa-guest", "sh", "-c", script, ROOT, sys.executable, "-c", code)
    return json.loads(output(call(*guest, env=settings, timeout=1000)))
