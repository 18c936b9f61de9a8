"""One parent for all the jobs of a sweep or of `tune`."""

import json
import re
from pathlib import Path

import psutil

import bindlaunch
from tests.support.running import (
    output,
    read,
    run,
    wait_for,
    write,
)

NOTE_THE_PARENT = "import library, os, sys\nprint(library.PID, os.getpid(), *sys.argv[1:], file=open('noted', 'a'))"


def importers():
    rows = [line.split() for line in read("noted").splitlines()]
    return ["cold" if importer == pid else importer for importer, pid, *_ in rows]


def test_one_parent_serves_all_trials_and_they_fail_as_cold_ones_do(jobs):
    write("grid.yaml", "launch: {warm: true, nproc_per_node: 2}\nhyperparameters: {a: [1, 2, 3, 4]}\n")
    write("train.py", f"{NOTE_THE_PARENT}\nprint('loss', sys.argv[-1]); sys.exit(7 * sys.argv[-1].endswith('3'))")
    assert jobs.run("sweep", "grid.yaml", "--on-failure", "wait", "train.py") == 1
    assert len(importers()) == 8 and len({*importers()} - {"cold"}) == 1 and "cold" not in importers()
    trials = json.loads(output(run("sweep", "grid.yaml", "--results", "--format", "json")))["trials"]
    assert sorted((int(each["parameters"]["a"]), each["status"]) for each in trials) == [(1, 0), (2, 0), (3, 7), (4, 0)]
    logs = map(read, Path().glob("grid.sweep/*/attempt-1.log"))
    assert [sorted(re.findall(r"(?m)^\[(\d)\] loss", log)) for log in logs] == [["0", "1"]] * 4


def test_one_trial_can_be_stopped_through_the_process_that_the_sweep_takes_for_its_supervisor(jobs):
    write("grid.yaml", "hyperparameters: {a: [1]}\n")
    write("train.py", f"{NOTE_THE_PARENT}\nimport signal; signal.pause()")
    launcher = jobs.start("sweep", "grid.yaml", "--warm", "train.py")
    (importer,) = wait_for(lambda: read("noted").endswith("\n") and importers())
    (stand_in,) = (each for each in psutil.Process(launcher.pid).children() if each.pid != int(importer))
    stand_in.terminate()
    launcher.wait(60)
    assert "stopping on SIGTERM" in read(next(Path().glob("grid.sweep/*/attempt-1.log")))


def test_a_sweep_goes_on_cold_if_its_parent_dies(jobs):
    write("grid.yaml", "hyperparameters: {a: [1, 2, 3]}\n")
    killing = "import psutil\nif library.PID != os.getpid(): (p := psutil.Process(library.PID)).kill(); p.wait()"
    write("train.py", f"{NOTE_THE_PARENT}\n{killing}")
    assert jobs.run("sweep", "grid.yaml", "--parallel", 1, "--warm", "train.py") == 0
    assert importers()[1:] == ["cold", "cold"] != importers()[:2] and read("err").count("ranks start cold") == 1


def test_tune_the_api_and_submit_take_it(jobs):
    write("train.py", NOTE_THE_PARENT)
    settings = ("--try=--grace 1", "--try=--grace 2", "--repeat", 2, "--warmup", 0)
    assert jobs.run("tune", "--warm", *settings, "train.py") == 0
    assert len(importers()) == 4 and len({*importers()}) == 1 and "cold" not in importers()
    assert bindlaunch.run(bindlaunch.make_plan(["train.py"]), preload=["library"]) == 0
    assert len(importers()) == 5 and "cold" not in importers()
    assert "--warm" in output(run("submit", "--print", "--warm", "train.py"))
