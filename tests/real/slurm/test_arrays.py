"""Sweeps as job arrays."""

import json
import shlex
import subprocess

import pytest

from tests.support.cluster import SLURM, ended, logs
from tests.support.running import (
    BINDLAUNCH,
    PATIENCE_S,
    call,
    output,
    read,
    run,
    wait_for_files,
    write,
)

pytestmark = [*SLURM, pytest.mark.xdist_group("slurm")]


def test_a_sweep_is_an_array_over_a_frozen_list_and_submitting_again_covers_what_is_unfinished():
    command = shlex.join(["sh", "-c", 'echo "$2" >> ran; [ "$2" != "c d" ] || [ -e mended ]', "-"])
    grid = f"command: {json.dumps(command)}\nhyperparameters:\n  x: [%s]\n"
    write("my grid.yaml", grid % "a, $b, c d")
    job = output(run("submit", "--sbatch=--hold", "my grid.yaml", "--max-running", 2)).strip()
    write("my grid.yaml", grid % "a, $b, c d, e")
    output(call("scontrol", "release", job))
    ended(job)
    assert sorted(read("ran").splitlines()) == ["$b", "a", "c d"], logs()
    write("mended", "")
    ended(output(run("submit", "--retry-failed", "--trials-per-job", 2, "my grid.yaml")).strip())
    assert sorted(read("ran").splitlines()) == ["$b", "a", "c d", "c d", "e"]
    assert output(run("submit", "my grid.yaml")) == ""
    assert output(run("sweep", "my grid.yaml", "--results")).count("succeeded") == 4


def states():
    return [
        trial["state"]
        for trial in json.loads(output(run("sweep", "g.yaml", "--results", "--format", "json")))["trials"]
    ]


@pytest.mark.parametrize(("handler", "how"), [("-", []), ("'exit 0'", []), ("'exit 0'", ["--signal=USR1"])])
def test_trials_that_slurm_ends_are_interrupted_however_they_exit(handler, how):
    write("trial.sh", f"trap {handler} TERM USR1; touch up.$2; sleep 1000 & wait")
    write("g.yaml", "command: sh trial.sh\nhyperparameters: {x: [1, 2, 3, 4, 5, 6]}")
    job = output(run("submit", "--signal", "USR1@1m", "--time", "1h", "g.yaml")).strip()
    wait_for_files("up.*", 6)
    assert output(run("submit", "g.yaml")) == ""
    output(call("scancel", *how, job))
    ended(job)
    assert states() == ["interrupted"] * 6


def test_max_failures_holds_across_an_array():
    write("g.yaml", "command: 'false'\nhyperparameters: {x: [1, 2, 3]}")
    ended(output(run("submit", "--max-failures", 1, "--max-running", 1, "g.yaml")).strip())
    assert sorted(states()) == ["failed", "pending", "pending"]


def test_wait_on_a_sweep_covers_the_trials_of_earlier_submissions():
    write("trial.sh", "touch up; until [ -e go ]; do sleep 0.1; done; exit 3")
    write("g.yaml", "command: sh trial.sh")
    output(run("submit", "g.yaml"))
    wait_for_files("up", 1)
    with subprocess.Popen([*BINDLAUNCH, "submit", "--wait", "g.yaml"], stderr=subprocess.PIPE, text=True) as waiting:
        assert any("waiting" in line for line in waiting.stderr)
        write("go", "")
        assert waiting.wait(PATIENCE_S) == 1 and states() == ["failed"]
