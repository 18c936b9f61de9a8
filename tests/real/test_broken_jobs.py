"""Real gloo jobs in which rank 1 breaks, and rank 0 suffers for it."""

import pytest

from tests.support import needs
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
