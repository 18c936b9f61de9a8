"""The supervisor's decisions, fed histories: what happens, and at which second."""

from signal import SIGCONT, SIGINT, SIGTERM, SIGTSTP, SIGUSR1

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bindlaunch.launch.supervise import actions
from bindlaunch.launch.supervise.decisions import NEVER, Decisions
from bindlaunch.launch.supervise.events import (
    AllGone,
    Exited,
    LauncherGone,
    Refused,
    Signalled,
    Started,
    Stuck,
    Tick,
    Weighed,
)
from bindlaunch.launch.supervise.state import STOPPING, JobState
from bindlaunch.notes import warning
from bindlaunch.options.supervision import Supervision

A, B = "rank 0", "rank 1"


class Replay:
    """Two ranks that write nothing, and do only what the history says. `at_start` follows each start of theirs."""

    def __init__(self, *history, at_start=(), at_kill=None, stopping=STOPPING, begins_at=0, **options):
        self._history, self._now, self._started = list(history), 0, 0
        self._state = JobState(stopping, 0)
        self.done = []
        decisions = Decisions(Supervision(**options), 2, self._state)
        for action in decisions:
            self.done.append((self._now, action))
            if isinstance(action, actions.StartRanks):
                self._started = self._now
                self._hear(Started(A), Started(B), *at_start)
            elif isinstance(action, actions.KillAll):
                self._hear(at_kill or AllGone())
            elif isinstance(action, actions.Wait):
                self._wait(action.deadline)
            self._hear(Tick(self._now - self._started, self._now < begins_at))
        self.status = decisions.status

    def _wait(self, deadline):
        if self._history and self._history[0][0] <= deadline:
            self._now, *events = self._history.pop(0)
            self._hear(*events)
        else:
            assert self._now < deadline < NEVER, "it would spin, or wait for ever"
            self._now = deadline

    def _hear(self, *events):
        for event in events:
            self.done += [(self._now, action) for action in self._state.hear(event, self._now)]

    def of(self, kind):
        """Return the time and the fields of each action of this kind."""
        return [(time, *action) for time, action in self.done if isinstance(action, kind)]

    @property
    def said(self):
        return [str(message) for _, message in self.of(actions.Say)]


def all_exit(status):
    return Exited(A, status), Exited(B, status), AllGone()


def test_a_healthy_job_is_not_touched_and_sets_no_timer():
    job = Replay((5, Exited(A, 0)), (9, Exited(B, 0), AllGone()))
    assert (job.status, job.of(actions.Wait)) == (0, [(0, NEVER), (5, NEVER)])
    assert {type(action) for _, action in job.done} == {actions.StartRanks, actions.Wait, actions.EndAttempt}


def test_the_first_failure_stops_the_others_and_gives_the_status():
    job = Replay((5, Exited(B, 7)), (6, Exited(A, 143), AllGone()))
    assert (job.status, job.of(actions.AskToEnd), job.of(actions.KillAll)) == (7, [(5, SIGTERM)], [])
    assert job.of(actions.EndAttempt) == [(6, 7, B, {A})]


@pytest.mark.parametrize(
    ("then", "options", "asked_at"),
    [
        ([], {}, 10),
        ([], {"failure_grace": 1}, 6),
        ([], {"timeout": 7}, 7),
        ([(6, Weighed(lacks_culprit=False))], {}, 6),
        ([(6, Signalled(SIGINT))], {}, 6),
    ],
)
def test_after_a_victims_failure_the_culprit_gets_a_moment_to_show_itself(then, options, asked_at):
    job = Replay((5, Exited(A, 1), Weighed(lacks_culprit=True)), *then, **options)
    assert (job.status, job.of(actions.AskToEnd)[0][0]) == (1, asked_at)


def test_a_culprit_that_ends_in_that_moment_was_not_stopped_and_does_not_give_the_status():
    job = Replay((5, Exited(A, 1), Weighed(lacks_culprit=True)), (7, Exited(B, 9), AllGone()))
    assert (job.of(actions.AskToEnd), job.of(actions.EndAttempt)) == ([], [(7, 1, A, set())])


@pytest.mark.parametrize(("event", "killed_at"), [(Exited(B, 7), 8), (Signalled(SIGTERM), 65)])
def test_the_shorter_grace_is_for_failures_alone(event, killed_at):
    assert Replay((5, event), grace=60, failure_grace=3).of(actions.KillAll) == [(killed_at,)]


def test_a_rank_that_dies_of_our_stop_signal_is_no_failure_and_is_not_restarted():
    job = Replay((5, Signalled(SIGTERM, ranks_have_it=True), Exited(A, 143)), max_restarts=3)
    assert (job.status, job.of(actions.EndAttempt)) == (143, [(35, 143, None, {A, B})])
    assert job.of(actions.AskToEnd) == [(5, SIGCONT)]  # and no second TERM


@pytest.mark.parametrize(
    ("second", "killed_at"), [(Signalled(SIGINT), 6), (LauncherGone(), 6), (Signalled(SIGTERM), 35)]
)
def test_only_ctrl_c_or_a_lost_launcher_cuts_the_grace_short(second, killed_at):
    job = Replay((5, Signalled(SIGTERM)), (6, second))
    assert (job.status, job.of(actions.KillAll)) == (143, [(killed_at,)])


def test_the_grace_stands_still_from_ctrl_z_to_fg():
    job = Replay((5, Signalled(SIGTERM)), (15, Signalled(SIGTSTP)), (115, Signalled(SIGCONT)))
    assert (job.of(actions.Suspend), job.of(actions.KillAll)) == ([(15, True), (115, False)], [(135,)])


def test_usr1_is_passed_on_unless_the_ranks_have_it_and_stops_the_job_only_on_request():
    history = (1, Signalled(SIGUSR1)), (2, Signalled(SIGUSR1, ranks_have_it=True)), (3, *all_exit(0))
    job = Replay(*history)
    assert (job.status, job.of(actions.SignalRanks), job.of(actions.AskToEnd)) == (0, [(1, SIGUSR1)], [])
    job = Replay(*history, stopping=[SIGUSR1])
    assert (job.status, job.of(actions.SignalRanks), job.of(actions.AskToEnd)) == (138, [], [(1, SIGUSR1)])


def test_the_time_limit_stands_still_from_ctrl_z_to_fg():
    job = Replay((4, Signalled(SIGTSTP)), (104, Signalled(SIGCONT)), timeout=10)
    assert (job.status, job.of(actions.AskToEnd)) == (124, [(110, SIGTERM)])


@pytest.mark.parametrize(
    ("then", "status", "asked"),
    [((99, AllGone()), 0, [(11, SIGTERM)]), ((7, Exited("scheduler", 3), AllGone()), 3, [])],
)
def test_a_helper_that_outlasts_the_ranks_can_fail_the_job_but_not_hold_it(then, status, asked):
    job = Replay((5, Exited(A, 0), Exited(B, 0)), then, at_start=[Started("scheduler", is_helper=True)])
    assert (job.status, job.of(actions.AskToEnd)) == (status, asked)


def test_restarts_back_off_up_to_half_a_minute_and_run_out():
    job = Replay(at_start=all_exit(4), max_restarts=8)
    assert [time for time, *_ in job.of(actions.StartRanks)] == [0, 0.5, 1.5, 3.5, 7.5, 15.5, 31.5, 61.5, 91.5]
    assert job.status == 4


def test_a_signal_between_two_attempts_gives_the_status():
    job = Replay((0.2, Signalled(SIGINT)), at_start=all_exit(4), max_restarts=8)
    assert (job.status, len(job.of(actions.StartRanks))) == (130, 1)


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
    job = Replay((11, *all_exit(134)), (15, *all_exit(0)), hang_timeout=10, max_restarts=1)
    assert (job.status, job.of(actions.ShowStacks)) == (0, [(10,)])
    assert job.of(actions.EndAttempt) == [(11, 124, None, {A, B}), (15, 0, None, set())]


@pytest.mark.parametrize(("begins_at", "at", "option"), [(NEVER, 60, "--start-timeout"), (5, 10, "--hang-timeout")])
def test_start_up_has_a_limit_of_its_own(begins_at, at, option):
    job = Replay((5, Tick()), begins_at=begins_at, start_timeout=60, hang_timeout=10)
    assert (job.status, job.of(actions.ShowStacks)) == (124, [(at,)])
    assert job.said[-1] == f"no rank has written anything for {at} s ({option})"


def test_a_refused_start_is_not_tried_again():
    job = Replay(at_start=[Refused(127, warning("no such program")), *all_exit(127)], max_restarts=3)
    assert (job.status, job.said, job.of(actions.EndAttempt)) == (127, ["no such program"], [(0, 127, None, set())])


@pytest.mark.parametrize(("ranks", "status"), [(7, 7), (0, 125)])
def test_a_process_that_outlasts_sigkill_ends_the_job_as_a_failure(ranks, status):
    job = Replay((1, Exited(A, 0), Exited(B, ranks)), at_kill=Stuck(warning("stuck")), max_restarts=3)
    assert (job.status, job.said, len(job.of(actions.StartRanks))) == (status, ["stuck"], 1)


def test_what_a_success_leaves_behind_gets_a_second_before_it_is_named_and_stopped():
    job = Replay((5, Exited(A, 0), Exited(B, 0)), (7, AllGone()))
    assert (job.status, job.of(actions.NameLeftovers)) == (0, [(6, "stopping what the ranks left running")])
    assert set(job.of(actions.AskToEnd)) == {(6, SIGTERM)}


EVENTS = [Exited(A, 0), Exited(B, 0), Exited(B, 7), LauncherGone(), *map(Signalled, (SIGINT, SIGTERM, SIGUSR1))]


@given(
    st.lists(st.tuples(st.integers(0, 120), st.sampled_from(EVENTS)), max_size=8),
    st.sampled_from(["stop", "stacks", "wait"]),
    st.sampled_from([None, 20]),
)
def test_every_history_ends_in_time_with_each_attempt_cleared(history, on_failure, hang_timeout):
    history.sort(key=lambda entry: entry[0])
    job = Replay(*history, timeout=100, max_restarts=2, on_failure=on_failure, hang_timeout=hang_timeout)
    steps = [actions.StartRanks, actions.KillAll, actions.EndAttempt]
    assert [type(action) for _, action in job.done if type(action) in steps] in (steps, steps * 2, steps * 3)
    assert job.done[-1][0] <= 100 + 1 + 30  # the limit, the leftovers' second and the grace


def test_no_rank_has_failed_if_slurms_term_reaches_all_of_them_first():
    deaths = [Exited(rank, 143, may_be_slurms_doing=True) for rank in (A, B)]
    job = Replay((1, *deaths), (1.5, Signalled(SIGTERM, ranks_have_it=True), AllGone()), max_restarts=3)
    assert [(failed, stopped) for _, _, failed, stopped in job.of(actions.EndAttempt)] == [(None, {A, B})]


def test_a_rank_that_slurms_term_reaches_first_has_not_failed():
    history = (1, Exited(A, 143, may_be_slurms_doing=True)), (1.5, Signalled(SIGTERM, ranks_have_it=True))
    job = Replay(*history, (2, Exited(B, 143), AllGone()), max_restarts=3)
    assert (job.status, [failed for _, _, failed, _ in job.of(actions.EndAttempt)]) == (143, [None])


@pytest.mark.parametrize(("number", "hint"), [(SIGINT, "; Ctrl-C again kills them"), (SIGTERM, "")])
def test_only_who_has_pressed_ctrl_c_is_told_to_press_it_again(number, hint):
    assert f"waiting up to 30 s for 2 ranks to end{hint}" in Replay((1, Signalled(number))).said
