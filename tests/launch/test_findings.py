"""What a running job adds to its verdict: the flight recorder, evidence from the node, and followed workers."""

import os
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import blame, needs
from tests.support.machines import Machine
from tests.support.running import BINDLAUNCH, call, run, wait_for, write


@pytest.fixture(autouse=True)
def _own_history(monkeypatch):
    monkeypatch.setenv("BINDLAUNCH_HISTORY", os.path.abspath("history"))


def on_devices():
    machine = Machine(sockets=1).nvidia(1, 0).nvidia(2, 0).write()
    return "--topology", machine, "--cpu", "off", "--mem", "off", "--nproc-per-node", 2


def skipping(timeout_s):
    return blame.JOB, "skips", 1, timeout_s, "standin"


def named(job="last"):
    return [(cause["rank"], cause["kind"]) for cause in blame.why(job)["culprits"]]


def test_the_recorder_names_the_rank_when_the_watchdog_has_aborted_a_victim():
    done = run(*on_devices(), "--hang-timeout", 600, "--grace", 1, *skipping(1))
    assert "rank 1 never began collective 4 of group 0" in done.stderr and named() == [(1, "missing-collective")]


@pytest.mark.long
def test_the_recorder_is_asked_by_why_and_at_a_hang(jobs):
    options = on_devices()
    launcher = jobs.start(*options, "--hang-timeout", 600, *skipping(600))
    wait_for(Path("broken").exists)
    wait_for(lambda: named(launcher.pid) == [(1, "missing-collective")])
    launcher.terminate()
    launcher.wait()
    os.mkdir("again")
    done = run(*options, "--hang-timeout", 3, "--start-timeout", 60, *skipping(600), cwd="again")
    assert done.returncode == 124 and named() == [(1, "missing-collective")], done.stderr


def test_a_device_that_has_vanished_is_the_cause():
    script = """[ $RANK = 0 ] || exec sleep 1000; rm machine/sys/bus/pci/devices/0000:02:00.0
        echo "RuntimeError: CUDA error: unspecified launch failure" >&2; exit 1"""
    assert "has vanished from the PCI bus" in run(*on_devices(), "sh", "-c", script).stderr
    cause = blame.why("last")["cause"]
    assert (cause["rank"], cause["fault"], cause["advice"]) == (1, "node", "swap")


@needs.namespaces
def test_a_full_disk_is_named_with_its_file():
    os.mkdir("small")
    rank = (
        'head -c 2000000 /dev/zero >small/model.pt 2>&-; echo "RuntimeError: unexpected pos 6784 vs 6676" >&2; exit 1'
    )
    script = 'mount -t tmpfs -o size=1m none small; exec "$@"'
    done = call("unshare", "--mount", "sh", "-c", script, "-", *BINDLAUNCH, "sh", "-c", rank)
    assert "small is full, and the job's last file there is" in done.stderr and "model.pt" in done.stderr


def test_a_torn_checkpoint_is_named():
    for name in ("whole.pt", "torn.pt"):
        with zipfile.ZipFile(name, "w") as archive:
            archive.writestr("data.pkl", "x" * 1000)
    os.truncate("torn.pt", 500)
    done = run("sh", "-c", "echo RuntimeError: PytorchStreamReader failed reading zip archive >&2; exit 1")
    assert "torn.pt is cut short" in done.stderr


def test_a_followed_programs_worker_is_the_cause():
    script = f"""
        import os, subprocess, sys
        command = [sys.executable, {str(blame.JOB)!r}, "exception", "1", "1", "standin"]
        ranks = [dict(os.environ, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2") for rank in range(2)]
        statuses = [worker.wait() for worker in [subprocess.Popen(command, env=env) for env in ranks]]
        sys.exit("RuntimeError: Connection closed by peer")
    """
    done = run("--follow", "--cpu", "off", sys.executable, write("t.py", script))
    assert "its worker, rank 1, raised ValueError: bad batch" in done.stderr and named() == [(1, "exception")]
