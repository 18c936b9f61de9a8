"""The hang clock, and the pace of an attempt."""

import pytest

from bindlaunch.job.events import AttemptEnded, Pace, Progress
from tests.support.replay import Cluster


def steps(first, last, total=None):
    return Progress(1, True, last, 1, first, 8, 1, total)


def pace_of(job, **reports):
    job.run("ab")
    job.wait(10)
    for host, report in reports.items():
        job.send(host, report)
    job.fail("a", "b")
    return job.last("journal", AttemptEnded).pace


def test_the_pace_has_the_steps_of_whichever_node_prints_them():
    assert pace_of(Cluster("ab"), b=steps(3, 9), a=Progress(0.5)) == Pace(9.5, 3, 2, 9, 9)
    assert pace_of(Cluster("ab"), a=Progress(4)) == Pace(6)


@pytest.mark.parametrize(("total", "expected"), [(100, (1, 30)), (60, (41, 70)), (120, (None, None))])
def test_a_resumed_bar_that_counts_only_what_is_left_goes_on_from_its_checkpoint(total, expected):
    job = Cluster("ab", restarts=1)
    pace_of(job, a=steps(1, 50, 100))
    job.restart("ab")
    pace = pace_of(job, a=steps(1, 30, total))
    assert (pace.first_step, pace.last_step) == expected
