"""The hang clock, and the pace of an attempt."""

import pytest

from bindlaunch.job.events import Ask, AttemptEnded, Pace, Progress, Stall, Stop
from bindlaunch.job.local import AskToEnd, Exited
from tests.support.replay import ALL_GONE, A, B, Cluster, Replay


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


def beats(count, pause_s, **more):
    return Progress(beats=count, longest_pause_s=pause_s, **more)


def stopped_after(*history, **options):
    """Return the second at which each attempt was asked to end."""
    return Replay(*history, grace=0, **options).times(AskToEnd)


@pytest.mark.parametrize(
    ("report", "limit_s"), [(beats(9, 1), 1800), (beats(10, 1), 60), (beats(10, 100), 500), (beats(2, 1000), 5000)]
)
def test_auto_allows_five_of_the_longest_pause_once_it_knows_the_pace(report, limit_s):
    assert stopped_after((100, report), hang_timeout="auto") == [100 + limit_s]


def test_auto_remembers_earlier_attempts_and_gives_more_room_after_a_hang():
    history = (100, beats(10, 20)), (300, beats(10, 1))
    assert stopped_after(*history, hang_timeout="auto", max_restarts=1) == [200, 500]


def test_auto_lets_an_evaluation_go_on_that_matches_no_pattern_but_not_for_ever():
    alive = [(second, beats(10, 1, idle_s=second - 20, still_s=0)) for second in range(20, 3000, 20)]
    assert stopped_after(*alive[:20], hang_timeout="auto") == [400 + 60]
    assert stopped_after(*alive[:91], hang_timeout="auto") == [20 + 1800]


def test_with_no_option_each_stall_is_named_once_and_the_job_goes_on():
    job = Replay((50, Progress()), (5000, Progress()), (9000, Exited(A, 0), Exited(B, 0), ALL_GONE))
    assert job.status == 0 and [time for time, what in job.of(Ask) if what == "stacks"] == [650, 5600]
    assert len(job.said) == 2 and all("stood still for 10 minutes" in text for text in job.said)


def test_one_node_that_finds_life_keeps_all_running_and_one_that_does_not_answer_delays_little():
    job = Cluster("ab", hang_s=100)
    job.run("ab")
    for looks, seconds in enumerate([50, 25, 25], 1):
        job.wait(seconds)
        job.send("a", Progress(job.now, looks=looks))
        job.send("b", Progress(job.now if looks < 3 else 0, looks=looks))
    job.wait(119)
    assert {each.what for each in job.got("b", Ask)} == {"life"}
    job.wait(1)
    assert job.last("b", Ask) == Ask("stacks") and not job.got("b", Stop) and not job.got("journal", Stall)
