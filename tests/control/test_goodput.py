"""The account of a job's time."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bindlaunch.control.goodput import Cost, Shares, goodput
from bindlaunch.job.cause import Cause, Ending, RankError
from bindlaunch.job.events import AttemptEnded, Pace


def steps(first, first_at, last, **more):
    """A step takes a second."""
    last_at = first_at + last - first
    return Pace(last_at, first, first_at, last, last_at, **more)


def crashed(started, failed, ended, pace, kind="exception", host="n2"):
    first = Ending(1, host, 1, ended=failed, error=RankError("victim"))
    cause = Cause(1, host, kind, "raised KeyError", True)
    return AttemptEnded(0, started, ended, "failed", 1, "failure", "", [cause], first, host, pace=pace)


def finished(started, ended, pace):
    return AttemptEnded(0, started, ended, "succeeded", 0, pace=pace)


def test_a_crash_a_hang_and_a_lost_node_each_cost_their_share_and_the_start_that_follows():
    attempts = [
        crashed(5, 65, 67, steps(1, 16, 50)),
        AttemptEnded(1, 70, 200, "hung", 124, "hang", node="n1", pace=steps(41, 81, 80)),
        AttemptEnded(2, 200, 260, "failed", 125, "lost", node="n2", pace=steps(81, 211, 100)),
        finished(300, 345, steps(91, 311, 120)),
    ]
    spent = goodput(attempts, (0, 345))
    assert spent.shares == Shares(345, useful_s=125, starting_s=40, hung_s=110, redone_s=20, waiting_s=50)
    assert spent.causes == [Cost("a hang", 90, 1), Cost("a lost node", 90, 1), Cost("raised KeyError", 25, 1)]
    assert spent.nodes == [Cost("n2", 115, 2), Cost("n1", 90, 1)]


@pytest.mark.parametrize(
    ("first", "second", "redone_s"),
    [
        (steps(1, 11, 50), steps(1, 111, 100), 50),  # it does not resume
        (steps(0, 11, 49), steps(0, 111, 99), 50),
        (steps(10, 20, 50, stride=10), steps(40, 120, 100, stride=10), 20),
        (steps(1, 11, 50, total_steps=100), steps(1, 111, 60, total_steps=60), 10),  # tqdm(range(40, 100))
        (steps(1, 11, 50), steps(51, 111, 100), 0),
    ],
)
def test_steps_are_counted_however_they_are_printed(first, second, redone_s):
    end = second.last_step_at
    shares = goodput([crashed(0, 60, 60, first), finished(100, end, second)], (0, end)).shares
    assert (shares.useful_s, shares.starting_s, shares.redone_s) == (100, 20, redone_s)


def test_the_wait_of_a_victim_is_hung_time_and_so_is_a_stall():
    assert goodput([crashed(0, 660, 661, steps(1, 11, 50), "unresponsive")], (0, 661)).shares == Shares(
        661, 50, 10, 600, 0, 1
    )
    assert goodput([crashed(0, 660, 661, Pace(0))], (0, 661)).shares.hung_s == 0  # a silent job whose rank has raised
    stalled = finished(0, 760, Pace(760, 1, 11, 50, 760))
    assert goodput([stalled], (0, 760), stalls=[(30, 730)]).shares == Shares(760, 50, 10, 700, 0, 0)


def test_an_attempt_that_dies_before_its_first_step_was_starting():
    attempts = [crashed(0, 4, 4, Pace(1)), finished(4, 64, steps(1, 15, 50))]
    assert goodput(attempts, (0, 64)).shares == Shares(64, 50, 14, 0, 0, 0)


def test_what_cannot_be_known_is_none():
    hung, done = AttemptEnded(0, 1, 90, "hung", 124, "hang", pace=Pace(60)), finished(92, 200, Pace(200))
    assert goodput([hung], (0, 90)).shares == Shares(90, None, None, 30, 0, 1)
    assert goodput([hung, done], (0, 200)).shares == Shares(200, None, None, 30, None, 3)
    assert goodput([hung], (0, 90), matches=[11, 60]).shares == Shares(90, 49, 10, 30, 0, 1)
    assert goodput([hung, done], (0, 200), matches=[11, 60, 100]).shares == Shares(200, None, 18, 30, None, 3)
    assert goodput([hung, finished(92, 200, steps(1, 94, 107))], (0, 200)).shares.useful_s is None


TIMES, COUNTS = st.floats(0, 1e6), st.none() | st.integers(0, 100)
PACES = st.builds(Pace, TIMES, COUNTS, TIMES, COUNTS, TIMES, COUNTS, st.integers(1, 20))


@given(
    st.lists(
        st.builds(crashed, TIMES, TIMES, TIMES, PACES, st.sampled_from(["exception", "unresponsive"])), max_size=4
    ),
    TIMES,
)
def test_the_shares_add_up_whatever_the_clocks_say(attempts, end):
    total_s, *shares = goodput(attempts, (0, end)).shares
    known = [each for each in shares if each is not None]
    assert min(known) >= 0 and sum(known) <= total_s + 0.01
    assert None in shares or sum(known) == pytest.approx(total_s, abs=0.01)


def test_the_seconds_that_a_failed_rank_takes_to_exit_are_no_work():
    spent = goodput([crashed(0, 64, 65, steps(1, 11, 50)), finished(65, 95, steps(41, 76, 60))], (0, 95))
    assert (spent.shares.redone_s, spent.shares.waiting_s) == (11, 4)


def test_a_bar_that_shows_only_at_the_exit_says_nothing_of_the_useful_time():
    shares = goodput([crashed(0, 60, 61, steps(25, 60, 25)), finished(62, 100, Pace())], (0, 100)).shares
    assert (shares.useful_s, shares.starting_s) == (None, None)
