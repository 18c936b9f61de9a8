"""A job on one node, fed histories: what happens, and at which second."""

from signal import SIGCONT, SIGINT, SIGTERM, SIGTSTP, SIGUSR1

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bindlaunch.control.node import STOPPING, Node
from bindlaunch.job.events import NEVER, Ask, AttemptEnded, JobEnded, Progress, Signal, Start, Tick
from bindlaunch.job.local import (
    AskToEnd,
    Connection,
    Done,
    Exited,
    KillAll,
    NameLeftovers,
    Noticed,
    Signalled,
    Started,
    Suspend,
    Wait,
)
from bindlaunch.notes import warning
from bindlaunch.options.supervision import Supervision
from bindlaunch.planning.spec import job_spec
from tests.support.replay import ALL_GONE, IDLE, LAUNCHER_GONE, PLAN, A, B, Replay

VICTIM = {A: "RuntimeError: Connection closed by peer"}


def all_exit(status):
    return Exited(A, status), Exited(B, status), ALL_GONE


def ends(job):
    return [(each.ended, each.status, each.first_failed and each.first_failed.rank) for each in job.attempts]


def test_a_healthy_job_is_not_touched_and_sets_no_timer():
    job = Replay((5, Exited(A, 0)), (9, Exited(B, 0), ALL_GONE))
    assert (job.status, job.of(Wait), job.said) == (0, [(0, NEVER), (5, NEVER)], [])
    assert not job.of(AskToEnd) + job.of(KillAll) and job.attempts[0].decision is None


def test_the_first_failure_stops_the_others_and_gives_the_status():
    job = Replay((5, Exited(B, 7)), (6, Exited(A, 143), ALL_GONE))
    assert (job.status, job.of(AskToEnd), job.of(KillAll)) == (7, [(5, SIGTERM, True)], [])
    assert ends(job) == [(6, 7, 1)] and job.attempts[0].cause.rank == 1


@pytest.mark.parametrize(
    ("then", "options", "asked_at"),
    [([], {}, 10), ([], {"failure_grace": 1}, 6), ([], {"timeout": 7}, 7), ([(6, Signalled(SIGINT))], {}, 6)],
)
def test_after_a_victims_failure_the_culprit_gets_a_moment_to_show_itself(then, options, asked_at):
    job = Replay((5, Exited(A, 1)), *then, errors=VICTIM, **options)
    assert (job.status, job.times(AskToEnd)) == (1, [asked_at])


def test_a_culprit_that_ends_in_that_moment_is_the_cause_and_does_not_give_the_status():
    job = Replay((5, Exited(A, 1)), (7, Exited(B, 9), ALL_GONE), errors=VICTIM)
    assert (job.of(AskToEnd), ends(job), job.attempts[0].cause.rank) == ([], [(7, 1, 0)], 1)


@pytest.mark.parametrize(("event", "killed_at"), [(Exited(B, 7), 8), (Signalled(SIGTERM), 65)])
def test_the_shorter_grace_is_for_failures_alone(event, killed_at):
    assert Replay((5, event), grace=60, failure_grace=3).times(KillAll) == [killed_at]


def test_a_rank_that_dies_of_our_stop_signal_is_no_failure_and_is_not_restarted():
    job = Replay((5, Signalled(SIGTERM, ranks_have_it=True), Exited(A, 143)), max_restarts=3)
    assert (job.status, ends(job), job.outcome.was_interrupted) == (143, [(35, 143, None)], True)
    assert job.of(AskToEnd) == [(5, SIGCONT, True)]  # and no second TERM


def test_a_stop_says_who_asked_for_it_and_whether_the_grace_was_enough():
    term = 5, Signalled(SIGTERM, sender="bash (pid 7)")
    saved, killed = (Replay(term, *more).attempts[0].text for more in ([(8, *all_exit(0))], []))
    assert saved == "the job was stopped by SIGTERM from bash (pid 7); the ranks ended 3.0 s later, within the grace"
    assert killed.endswith("what had not ended within the grace was killed")


@pytest.mark.parametrize(
    ("second", "killed_at"), [(Signalled(SIGINT), 6), (LAUNCHER_GONE, 6), (Signalled(SIGTERM), 35)]
)
def test_only_ctrl_c_or_a_lost_launcher_cuts_the_grace_short(second, killed_at):
    job = Replay((5, Signalled(SIGTERM)), (6, second))
    assert (job.status, job.times(KillAll)) == (143, [killed_at])


def test_the_grace_stands_still_from_ctrl_z_to_fg():
    job = Replay((5, Signalled(SIGTERM)), (15, Signalled(SIGTSTP)), (115, Signalled(SIGCONT)))
    assert (job.of(Suspend), job.times(KillAll)) == ([(15, True), (115, False)], [135])


def test_usr1_is_passed_on_unless_the_ranks_have_it_and_stops_the_job_only_on_request():
    usr1 = Signalled(SIGUSR1)
    history = (1, usr1), (2, Signalled(SIGUSR1, ranks_have_it=True)), (2.5, usr1), (3, *all_exit(0))
    job = Replay(*history)
    assert (job.status, job.of(Signal), job.of(AskToEnd)) == (0, [(1, SIGUSR1), (2.5, SIGUSR1)], [])
    job = Replay(*history, stopping=[SIGUSR1])
    assert (job.status, job.of(Signal), job.of(AskToEnd)) == (138, [], [(1, SIGUSR1, True)])


def test_the_time_limit_stands_still_from_ctrl_z_to_fg():
    job = Replay((4, Signalled(SIGTSTP)), (104, Signalled(SIGCONT)), timeout=10)
    assert (job.status, job.times(AskToEnd)) == (124, [110])


@pytest.mark.parametrize(
    ("then", "status", "asked"),
    [((12, Exited("scheduler", 143), ALL_GONE), 0, [10]), ((7, Exited("scheduler", 3), ALL_GONE), 3, [])],
)
def test_a_helper_that_outlasts_the_ranks_can_fail_the_job_but_not_hold_it(then, status, asked):
    job = Replay((5, Exited(A, 0), Exited(B, 0)), then, at_start=[Started("scheduler", is_helper=True)])
    assert (job.status, job.times(AskToEnd)) == (status, asked)


def test_restarts_back_off_up_to_half_a_minute_and_run_out():
    job = Replay(at_start=all_exit(4), max_restarts=8)
    assert (job.status, job.times(Start)) == (4, [0, 0.5, 1.5, 3.5, 7.5, 15.5, 31.5, 61.5, 91.5])


def test_a_signal_between_two_attempts_gives_the_status():
    job = Replay((0.2, Signalled(SIGINT)), at_start=all_exit(4), max_restarts=8)
    assert (job.status, len(job.of(Start))) == (130, 1)


@pytest.mark.parametrize(
    ("status", "how"),
    [
        (124, {}),
        (124, {"at_start": all_exit(1), "max_restarts": 9}),
        (124, {"at_start": [Exited(A, 1)], "max_restarts": 9}),
        (124, {"at_start": [Exited(A, 1)], "max_restarts": 9, "on_failure": "wait"}),
        (1, {"at_start": [Exited(A, 1)], "on_failure": "wait"}),
    ],
)
def test_the_time_limit_is_named_once_wherever_it_ends_the_job(status, how):
    job = Replay(timeout=1, **how)
    assert (job.status, job.said.count("the job reached its --timeout of 1 s")) == (status, 1)


def test_a_hang_shows_stacks_and_is_restarted():
    job = Replay((4, Progress()), (16, *all_exit(143)), (20, *all_exit(0)), hang_timeout=10, max_restarts=1)
    assert (job.status, job.of(Ask)[-1], ends(job)) == (0, (14, "stacks"), [(16, 124, None), (20, 0, None)])


@pytest.mark.parametrize(("begins", "at", "limit"), [(False, 65, "60 s (--start"), (True, 15, "10 s (--hang")])
def test_start_up_has_a_limit_of_its_own(begins, at, limit):
    job = Replay((5, Progress(has_begun=begins)), start_timeout=60, hang_timeout=10)
    assert (job.status, job.of(Ask)[-1]) == (124, (at, "stacks")) and f"for {limit}-timeout)" in job.said[-1]


def test_a_refused_start_is_not_tried_again():
    job = Replay(at_start=all_exit(127), refusal=Done(warning("no such program"), 127), max_restarts=3)
    assert (job.status, job.said, ends(job)) == (127, ["no such program"], [(0, 127, None)])


@pytest.mark.parametrize(("ranks", "status"), [(7, 7), (0, 125)])
def test_a_process_that_outlasts_sigkill_ends_the_job_as_a_failure(ranks, status):
    job = Replay((1, Exited(A, 0), Exited(B, ranks)), stuck=warning("stuck"), max_restarts=3)
    assert (job.status, job.said, len(job.of(Start))) == (status, ["stuck"], 1)


@pytest.mark.parametrize(
    ("then", "asked", "killed"),
    [
        ([(30, ALL_GONE)], [], []),
        ([(9, IDLE), (10, ALL_GONE)], [9], []),
        ([(9, IDLE), (13, IDLE)], [9], [13]),
        ([], [35], [65]),
    ],
    ids=["at work", "idle", "idle and deaf", "at work for ever"],
)
def test_what_a_success_leaves_behind_has_the_grace_while_it_works(then, asked, killed):
    job = Replay((5, Exited(A, 0), Exited(B, 0)), *then)
    assert (job.status, job.times(AskToEnd), job.times(KillAll)) == (0, asked, killed)
    assert job.times(NameLeftovers)[: len(asked)] == asked


EVENTS = [Exited(A, 0), Exited(B, 0), Exited(B, 7), LAUNCHER_GONE, *map(Signalled, (SIGINT, SIGTERM, SIGUSR1))]


@given(
    st.lists(st.tuples(st.integers(0, 120), st.sampled_from(EVENTS)), max_size=8),
    st.sampled_from(["stop", "stacks", "wait"]),
    st.sampled_from([None, 20]),
)
def test_every_history_ends_in_time_with_each_attempt_cleared(history, on_failure, hang_timeout):
    history.sort(key=lambda entry: entry[0])
    job = Replay(*history, timeout=100, max_restarts=2, on_failure=on_failure, hang_timeout=hang_timeout)
    steps = [Start, KillAll, AttemptEnded]
    assert [type(action) for _, action in job.done if type(action) in steps] in (steps, steps * 2, steps * 3)
    assert job.done[-1][0] <= 100 + 30  # the limit and the grace


def test_no_rank_has_failed_if_slurms_term_reaches_all_of_them_first():
    deaths = [Exited(rank, 143, may_be_slurms_doing=True) for rank in (A, B)]
    job = Replay((1, *deaths), (1.5, Signalled(SIGTERM, ranks_have_it=True), ALL_GONE), max_restarts=3)
    assert (ends(job), job.attempts[0].trouble) == ([(1.5, 143, None)], "slurm")


def test_a_rank_that_slurms_term_reaches_first_has_not_failed():
    history = (1, Exited(A, 143, may_be_slurms_doing=True)), (1.5, Signalled(SIGTERM, ranks_have_it=True))
    assert ends(Replay(*history, (2, Exited(B, 143), ALL_GONE), max_restarts=3)) == [(2, 143, None)]


@pytest.mark.parametrize(("number", "hint"), [(SIGINT, "; Ctrl-C again kills them"), (SIGTERM, "")])
def test_only_who_has_pressed_ctrl_c_is_told_to_press_it_again(number, hint):
    assert f"waiting up to 30 s for 2 ranks to end{hint}" in Replay((1, Signalled(number))).said


def test_ranks_that_restart_after_ctrl_z_stand_still_too():
    history = (1, *all_exit(4)), (1.1, Signalled(SIGTSTP)), (50, Signalled(SIGCONT)), (60, *all_exit(0))
    job = Replay(*history, max_restarts=1)
    restarted = job.times(Start)[1]
    assert restarted < 50 and (restarted, True) in job.of(Suspend)


def test_what_the_ranks_left_at_work_is_spared_when_a_helper_has_to_be_stopped():
    job = Replay((5, Exited(A, 0), Exited(B, 0)), (12, ALL_GONE), at_start=[Started("scheduler", is_helper=True)])
    assert job.of(AskToEnd) == [(10, SIGTERM, True)]


def test_the_grace_of_leftovers_begins_anew_if_our_reader_has_held_them_up():
    job = Replay((5, Exited(A, 0), Exited(B, 0)), (20, Noticed("held up")), (70, ALL_GONE))
    assert (job.status, job.times(AskToEnd)) == (0, [65])


def test_the_time_limit_still_wakes_a_node_that_waits_for_its_last_writes():
    node = Node(job_spec(PLAN, Supervision(timeout=10)), STOPPING, 0)
    node.hear(JobEnded(0), 5)
    assert (node.deadline(), node.is_hurried()) == (10, False)
    assert (node.hear(Tick(), 10), node.deadline(), node.is_hurried()) == ([], NEVER, True)


def test_a_start_that_crosses_a_signal_is_an_attempt_without_ranks():
    node = Node(job_spec(PLAN, Supervision()), STOPPING, 0)
    start = Start(1, "job", 0, 2, 0, 1, "host", 1000)
    for event in (Connection("up"), start, Signalled(SIGTERM)):
        node.hear(event, 1)
    assert next(node.actions()) == start and not node.wants_ranks()  # or it would report the last attempt's ranks
