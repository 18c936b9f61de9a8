"""Real gloo jobs in which rank 1 breaks, and rank 0 suffers for it."""

import sys

import pytest

from tests.support import blame, needs
from tests.support.running import ROOT, read

pytestmark = needs.module("torch")
JOB = ("--nproc-per-node", 2, ROOT / "tests/support/broken_job.py")


def report():
    return read("err").partition("bindlaunch: ")[2]


@pytest.mark.parametrize(
    ("kind", "status", "verdict"),
    [
        ("slow-death", 1, "ValueError: bad batch"),
        ("early-exit", 1, "rank 1 left with status 0"),
        pytest.param("exception", 1, "ValueError: bad batch", marks=pytest.mark.long),
        pytest.param("segfault", 139, "rank 1 was killed by SIGSEGV", marks=pytest.mark.long),
    ],
)
def test_the_report_names_the_rank_that_broke(jobs, kind, status, verdict):
    assert jobs.run("--label", *JOB, kind) == status
    assert report().startswith("rank 1 ") and verdict in report() and "guess" not in report(), read("err")


@pytest.mark.long
def test_a_loop_of_warnings_is_caught_and_its_rank_is_named(jobs):
    assert jobs.run("--progress", "^step", "--start-timeout", "1m", "--hang-timeout", 3, *JOB, "warning-loop") == 124
    assert "matches --progress for 3 s" in report() and "suspect: rank 1 " in report(), report()


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=str(case), marks=() if str(case) == "stuck-standin-live" else pytest.mark.long)
        for case in blame.CASES
        if case.kind != "oom" and (case.backend == "standin" or not case.is_live)  # test_why.py has the others
    ],
)
def test_the_rank_that_broke_is_named_with_no_option(case):
    cause = blame.by_bindlaunch(case)["cause"]
    assert case.is_named_by(cause), cause


@pytest.mark.long
@pytest.mark.parametrize(
    "case",
    [blame.Case("noisy-exit"), blame.Case("never-joins"), blame.Case("stuck", "standin", nodes=2, culprit=2)],
    ids=str,
)
def test_the_rank_that_broke_is_found_in_torchruns_log(case):
    blame.by_torchrun(case)
    assert case.is_named_by(blame.why("err")["cause"]), read("err")


@needs.programs("mpirun.openmpi")
@pytest.mark.parametrize(("kind", "failure"), [("exception", "bug"), ("segfault", "crash")])
def test_the_rank_that_broke_is_found_in_mpiruns_log(jobs, kind, failure):
    mpirun = ("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--tag-output", "-n", 2)
    script = 'RANK=$OMPI_COMM_WORLD_RANK WORLD_SIZE=2 exec "$@"'
    assert jobs.popen(*mpirun, "sh", "-c", script, "-", sys.executable, blame.JOB, kind, 1, 60, "standin").wait(60)
    cause = blame.why("err")["cause"]
    assert (cause["rank"], cause["failure"]) == (1, failure), read("err")
