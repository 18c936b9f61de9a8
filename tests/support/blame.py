"""Run a broken job, and return the rank that a launcher blames. The tests and a benchmark share it."""

import json
import os
import re
import socket
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support.running import BINDLAUNCH, PATIENCE_S, ROOT, Jobs, call, output, read, run, wait_for

JOB = ROOT / "tests/support/broken_job.py"
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--shutdown-timeout", 3)
TIMEOUT_S = 8  # of the collectives, where a job has to end by it


class Case(NamedTuple):
    """Three ranks on one node, or two on each of two."""

    kind: str
    backend: str = "gloo"
    nodes: int = 1
    is_live: bool = False  # it hangs, and `why` asks it while it runs
    culprit: object = 1

    def __str__(self):
        words = (self.kind, self.backend, "2-nodes" * (self.nodes > 1), "live" * self.is_live)
        return "-".join(filter(None, (*words, "all" * (self.culprit == "all"))))

    def is_named_by(self, cause):
        if self.culprit == "all":
            return bool(cause) and cause["all_ranks"] and cause["host"] is None
        return bool(cause) and cause["rank"] == self.culprit and cause["kind"] != "victim"


DYING = ("exception", "slow-death", "noisy-exit", "boxed", "cpp-exception", "loader-exception", "segfault", "killed")
CASES = (
    *map(Case, (*DYING, "early-exit", "never-joins", "oom")),
    Case("exception", culprit="all"),
    *(Case(kind, is_live=True) for kind in ("stuck-loader", "mismatch", "stopped", "warning-loop", "straggler")),
    *(Case(kind, nodes=2, culprit=2) for kind in ("slow-death", "segfault", "never-joins")),
    *(Case(kind, "standin") for kind in ("slow-death", "segfault", "early-exit", "stuck")),
    *(Case(kind, "standin", is_live=True) for kind in ("stuck-loader", "stuck", "mismatch", "straggler")),
    *(Case(kind, "standin", nodes=2, culprit=2) for kind in ("exception", "stuck")),
)


def why(job, *options, **more):
    return json.loads(output(run("why", "--format", "json", *options, job, **more)))


def _start(jobs, launcher, case, timeout_s, env=None):
    with socket.create_server(("127.0.0.1", 0)) as free:
        master = ("--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1])
    shapes = [("--nproc-per-node", 2, "--nnodes", 2, "--node-rank", node) for node in range(2)]
    job = (JOB, case.kind, case.culprit, timeout_s, case.backend)
    shapes = shapes if case.nodes > 1 else [("--nproc-per-node", 3)]
    return [jobs.popen(*launcher, *shape, *master, *job, env=env) for shape in shapes]


def by_bindlaunch(case):
    """Return what `why` says of a job that was launched with no option but its shape."""
    env = {"BINDLAUNCH_HISTORY": os.path.abspath("history"), "BINDLAUNCH_KEY": os.urandom(32).hex()}
    # With no option the nodes are not joined, and only its watchdog ends a rank of the stand-in on the other node.
    waits = case.kind in ("never-joins", "stuck", "early-exit") or (case.backend == "standin" and case.nodes > 1)
    with Jobs() as jobs:
        launchers = _start(jobs, BINDLAUNCH, case, TIMEOUT_S if waits and not case.is_live else 1800, env)
        if not case.is_live:
            for launcher in launchers:
                launcher.wait(10 * PATIENCE_S)
            return why("last", env=env)
        wait_for(Path("broken").exists, 3 * PATIENCE_S)
        account = why(launchers[0].pid, "--interval", 2, env=env)
        launchers[0].terminate()
        return account


def by_torchrun(case, timeout_s=TIMEOUT_S):
    """Return the rank of its first "Root Cause", and leave its log in `err`. It ends a hang only by a timeout."""
    with Jobs() as jobs:
        launchers = _start(jobs, TORCHRUN, case, timeout_s)
        if case.kind == "straggler":  # it never fails
            wait_for(Path("broken").exists, 3 * PATIENCE_S)
            launchers[0].terminate()
        wait_for(lambda: any(each.poll() is not None for each in launchers), 10 * PATIENCE_S)
        for launcher in launchers:  # as srun --kill-on-bad-exit would
            launcher.terminate()
            launcher.wait(PATIENCE_S)
    found = re.search(r"Root Cause.*?rank +: (\d+)", read("err"), re.DOTALL)
    return found and int(found[1])


def out_of_memory(launcher):
    """Return what `by_LAUNCHER` does for a job that outgrows its cgroup, which a guest's own kernel provides."""
    limit = "mount -t cgroup2 none /sys/fs/cgroup; cd /sys/fs/cgroup; echo +memory >cgroup.subtree_control; "
    limit += "mkdir job; echo 1200M >job/memory.max"
    arguments = "Case('oom')" if launcher == "bindlaunch" else "Case('oom'), 1800"
    code = f"import json; from tests.support.blame import *; print(json.dumps(by_{launcher}({arguments})))"
    script = f'({limit}; echo $$ >job/cgroup.procs) && PYTHONPATH="$0" exec "$@"'
    settings = {"NUMA_GUEST_TIMEOUT": "900"}
    guest = (ROOT / "tests/lab/numa-guest", "sh", "-c", script, ROOT, sys.executable, "-c", code)
    return json.loads(output(call(*guest, env=settings, timeout=1000)))
