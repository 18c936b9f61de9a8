"""A rank hears first, and keeps its helpers while it saves."""

import os
import signal
import sys

import pytest

from tests.support import needs
from tests.support.running import PATIENCE_S, RANK, read, wait_for, wait_for_files, write

WRAPPER = (sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])")


def has_news(process):
    with open(f"/proc/{process.pid}/status") as status:
        return any(line.startswith("ShdPnd") and int(line.split()[1], 16) for line in status)


@pytest.mark.parametrize(
    ("wrapper", "number", "helpers"),
    [
        ((), signal.SIGTERM, 0),
        (("bash", "-c", '"$@"; touch went-on', "-"), signal.SIGINT, 0),
        (("bash", "-c", 'trap : TERM; "$@"; true', "-"), signal.SIGTERM, 0),
        (("sh", "-c", 'sleep 1000 & "$@" | tee log', "-"), signal.SIGHUP, 2),
        (("timeout", "1000"), signal.SIGTERM, 0),
        (WRAPPER, signal.SIGINT, 0),
    ],
)
def test_helpers_of_every_kind_outlive_the_save(jobs, wrapper, number, helpers):
    launcher = jobs.start(
        "--grace", "1h", *wrapper, sys.executable, RANK, "family", "save-on-term=go", "ready", "forever"
    )
    wait_for_files("ready.*", 1)
    kept = [each for each in jobs.alive() if each.name() in ("sleep", "tee") or each.cmdline()[1:2] == [str(RANK)]]
    launcher.send_signal(number)
    wait_for_files("saving.*", 1)
    launcher.send_signal(signal.SIGUSR2)  # its answer shows that the supervisor has dealt with all before it
    wait_for(lambda: "holding SIGUSR2" in read("err"))
    assert len(kept) == 4 + helpers and set(kept) <= set(jobs.alive()) and not any(map(has_news, kept))
    write("go", "")
    assert launcher.wait(PATIENCE_S) == 128 + number
    assert os.path.exists("saved.0") and not os.path.exists("went-on") and not jobs.alive()


@needs.module("torch")
def test_a_rank_with_a_data_loader_saves_on_term(jobs):
    script = """
        import signal, torch
        told = []
        batches = iter(torch.utils.data.DataLoader(range(10**9), num_workers=2))
        next(batches)
        signal.signal(signal.SIGTERM, lambda *_: told.append(1))
        open("ready", "w")
        while not told:
            next(batches)
        torch.save([next(batches) for _ in range(200)], "checkpoint")
    """
    launcher = jobs.start("bash", "-c", '"$0" "$1"; true', sys.executable, write("train.py", script))
    wait_for_files("ready", 1)
    launcher.terminate()
    assert launcher.wait(PATIENCE_S) == 143 and os.path.exists("checkpoint"), read("err")


@pytest.mark.parametrize("wrapper", [(), ("bash", "-c", '"$@"; true', "-"), WRAPPER])
def test_ctrl_c_runs_finally(jobs, wrapper):
    write("train.py", "import time\ntry:\n    open('ready', 'w'); time.sleep(1000)\nfinally:\n    open('saved', 'w')")
    launcher = jobs.start(*wrapper, sys.executable, "train.py")
    wait_for_files("ready", 1)
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(PATIENCE_S) == 130 and os.path.exists("saved")


def test_a_rank_gets_the_signal_that_we_got_only_if_it_catches_that_and_not_term(jobs):
    steps = ("count=HUP", "1:count=TERM", "ready", "forever")
    launcher = jobs.start("--nproc-per-node", 2, "--grace", "1h", RANK, *steps)
    wait_for_files("ready.*", 2)
    launcher.send_signal(signal.SIGHUP)
    wait_for(lambda: read("got.0") and read("got.1"))
    launcher.send_signal(signal.SIGINT)
    assert (launcher.wait(PATIENCE_S), read("got.0"), read("got.1")) == (129, "HUP\n", "TERM\n")


def test_usr1_waits_for_a_handler_across_a_restart_and_below_a_shell(jobs):
    script = '[ $TORCHELASTIC_RESTART_COUNT = 0 ] && exec "$@" ready wait=fail exit=1; "$@" count=USR1 wait=go; true'
    launcher = jobs.start("--max-restarts", 1, "sh", "-c", script, "-", sys.executable, RANK)
    wait_for_files("ready.*", 1)
    launcher.send_signal(signal.SIGUSR1)
    wait_for(lambda: "holding SIGUSR1" in read("err"))
    write("fail", "")
    wait_for(lambda: read("got.0"))
    write("go", "")
    assert (launcher.wait(PATIENCE_S), read("got.0")) == (0, "USR1\n") and "killed" not in read("err")


def test_a_lingering_scheduler_does_not_hold_the_job(jobs):
    assert jobs.run("--msrun", "--grace", 0.5, "sh", "-c", "[ $MS_ROLE = MS_WORKER ] || exec sleep 1000") == 0
    assert "left running: sleep" in read("err")
