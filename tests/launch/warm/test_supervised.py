"""Warm ranks are restarted, stopped and looked at as cold ones are."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.support import needs
from tests.support.running import (
    BINDLAUNCH,
    RANK,
    read,
    run,
    wait_for,
    wait_for_files,
    write,
)
from tests.support.warm import TWO, install, script


def parents(jobs):
    return [each for each in jobs.alive() if each.cmdline()[:1] == ["bindlaunch: warm parent of"]]


RESTARTING = """
import library, os, signal, edited
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
with open(f"draft{os.getpid()}", "w") as file:
    print(os.getpid(), library.PID, edited.VALUE, file=file)
os.rename(file.name, f"up.{attempt}.{os.environ['RANK']}")
signal.pause()
"""


def test_restarts_come_from_the_parent_with_edits_and_cold_once_it_has_died(jobs):
    def attempt(number):
        wait_for_files(f"up.{number}.*", 2)
        pid, importer, value = map(int, read(f"up.{number}.1").split())
        return psutil.Process(pid), importer, value

    write("edited.py", "VALUE = 1")
    launcher = jobs.start(*TWO, "--warm", "--max-restarts", 3, write("train.py", RESTARTING))
    rank, first, _ = attempt(0)
    write("edited.py", "VALUE = 22")
    os.kill(first, signal.SIGUSR1)  # as a scheduler sends to every process
    rank.kill()
    rank, importer, value = attempt(1)
    assert (importer, value) == (first, 22) and [each.pid for each in parents(jobs)] == [first]
    os.kill(first, signal.SIGKILL)
    wait_for(lambda: not psutil.pid_exists(first))
    for number in (2, 3):
        assert launcher.poll() is None and rank.status() != psutil.STATUS_ZOMBIE
        rank.kill()
        rank, importer, _ = attempt(number)
        assert importer == rank.pid
    launcher.terminate()
    assert launcher.wait() == 128 + signal.SIGTERM
    assert "restart 1 of 3 in 0 s" in read("err") and read("err").count("ranks start cold") == 1


@pytest.mark.parametrize("victim", ["launcher", "supervisor", "rank"])
@pytest.mark.parametrize("command", [("run", "--max-restarts", 1), ("sweep", "grid.yaml")], ids=["run", "sweep"])
def test_nothing_outlives_a_warm_job(jobs, command, victim):
    write("grid.yaml", "hyperparameters: {say: [a]}\n")
    write(
        "train.py",
        f"import library, runpy, sys\nsys.argv[1:] = 'family ready forever'.split()\nrunpy.run_path('{RANK}')",
    )
    launcher = jobs.start(*command, *TWO, "--warm", "train.py")
    for _ in range(2 if (command[0], victim) == ("run", "rank") else 1):
        wait_for_files("ready.*", 2)
        (rank,) = (
            each
            for each in jobs.alive()
            if each.environ().get("RANK") == "1" and each.pid == os.getpgid(each.pid) != os.getsid(each.pid)
        )
        assert "bindlaunch-inherited" in read(f"/proc/{rank.pid}/maps")
        for path in [*Path().glob("ready.*"), *Path().glob("child.*")]:
            path.unlink()
        {"launcher": launcher, "supervisor": rank.parent(), "rank": rank}[victim].kill()
    assert launcher.wait(60)


@pytest.mark.parametrize("command", [["run"], ["sweep", "grid.yaml"]], ids=["run", "sweep"])
def test_a_stop_ends_a_parent_that_is_still_loading(jobs, command):
    write("grid.yaml", "hyperparameters: {a: [1]}\n")
    install("library", "open('loading', 'w').close(); import time; time.sleep(1000)")
    launcher = jobs.start(*command, "--preload", "library", script("import library"))
    wait_for_files("loading", 1)
    launcher.terminate()
    assert launcher.wait(60) == 128 + signal.SIGTERM and "cold" not in read("err")


def test_a_parent_that_hangs_is_held_to_the_start_timeout(jobs):
    install("library", "import time; time.sleep(1000)")
    assert jobs.run("--preload", "library", "--start-timeout", 1, "--grace", 0, script("import library")) == 124


def test_check_and_why_see_warm_ranks_and_not_their_parent(jobs):
    write("edited.py", "VALUE = 1")
    launcher = jobs.start(*TWO, "--warm", "--max-restarts", 1, write("train.py", RESTARTING))
    wait_for_files("up.*", 2)
    expected = [(rank, int(read(f"up.0.{rank}").split()[0])) for rank in range(2)]
    audit, account = (json.loads(run(each, "--format", "json", launcher.pid).stdout) for each in ("check", "why"))
    assert [(each["rank"], each["pid"]) for each in audit["ranks"]] == expected and parents(jobs)
    assert [each["cpus"] for each in audit["ranks"]] == [each["planned_cpus"] for each in audit["ranks"]]
    assert [(each["rank"], each["pid"]) for each in account["ranks"]] == expected
    (group,) = account["groups"]
    assert group["ranks"] == [0, 1] and "train.py" in str(group["stack"]) and "warm/parent" not in str(group["stack"])
    launcher.terminate()


@needs.module("torch")
@needs.namespaces
@needs.programs("ip")
def test_joined_nodes_restart_warm_and_go_on_cold_where_a_parent_has_died(jobs):
    def attempt(number):
        wait_for_files(f"up.{number}.*", 2)
        return [tuple(map(int, read(f"up.{number}.{rank}").split()[:2])) for rank in range(2)]

    write("edited.py", "VALUE = 1")
    write("train.py", RESTARTING)
    both = 'ip link set lo up; for n in 0 1; do { "$@" --node-rank $n train.py; echo $? >status.$n; } & done; wait'
    node = ("--warm", "--nnodes", 2, "--master-addr", "127.0.0.1", "--max-restarts", 2)
    shell = jobs.popen("unshare", "--net", "sh", "-c", both, "-", *BINDLAUNCH, *node)
    importers = [importer for _, importer in attempt(0)]
    os.kill(attempt(0)[1][0], signal.SIGKILL)
    assert [importer for _, importer in attempt(1)] == importers
    os.kill(importers[0], signal.SIGKILL)
    wait_for(lambda: not psutil.pid_exists(importers[0]))
    os.kill(attempt(1)[1][0], signal.SIGKILL)
    (pid, importer), (_, other) = attempt(2)
    assert (importer, other) == (pid, importers[1])
    os.kill(pid, signal.SIGKILL)
    assert shell.wait(60) == 0 and read("status.0") == read("status.1") == "137\n"


def test_a_rank_that_is_interrupted_before_its_script_begins_shows_no_traceback():
    install("library", "import signal; os.register_at_fork(after_in_child=lambda: signal.raise_signal(signal.SIGINT))")
    done = run("--warm", script("import library"))
    assert (done.returncode, done.stdout) == (130, "") and "Traceback" not in done.stderr
