"""When to stop, to restart and to give up, and with which status. Pure: it reads the state and yields actions.

Whoever carries out an action tells the state what happens meanwhile, so the state has moved on after each `yield`.
"""

from collections.abc import Callable, Generator, Iterator
from signal import SIGCONT, SIGINT, SIGKILL, SIGTERM
from typing import NamedTuple, Optional

from bindlaunch.errors import REFUSED, counted
from bindlaunch.launch.supervise import actions
from bindlaunch.launch.supervise.actions import Action
from bindlaunch.launch.supervise.state import Attempt, JobState
from bindlaunch.notes import Message, remark, warning
from bindlaunch.options.supervision import TIMED_OUT, Supervision

NEVER = float("inf")
FIRST_BACK_OFF_S, LONGEST_BACK_OFF_S = 0.5, 30.0
LEFTOVER_PATIENCE_S = 1.0
CULPRIT_PATIENCE_S = 5.0
SLURM_PATIENCE_S = 1.0  # for the TERM that has reached a rank to reach us
HELPER_PATIENCE_S = 5.0
PATIENCE_S = 2.0  # before we say what we are waiting for
# By the signal that has stopped the job. Any other comes from a scheduler or a script, with nobody at a keyboard.
HOW_TO_INSIST: dict[Optional[int], str] = {None: "Ctrl-C twice kills them", SIGINT: "Ctrl-C again kills them"}


class Outcome(NamedTuple):
    """How an attempt ends."""

    status: int
    reason: Optional[Message] = None
    failed: Optional[str] = None
    may_restart: bool = False


def allowed_silence(supervision: Supervision, is_starting: bool) -> tuple[float, str]:
    """Return the seconds, and what to say when they are over."""
    allowed_s = (supervision.start_timeout if is_starting else supervision.hang_timeout) or NEVER
    what = "a line that matches --progress" if supervision.progress else "anything"
    option = "--start-timeout" if is_starting else "--hang-timeout"
    return allowed_s, f"no rank has written {what} for {allowed_s:g} s ({option})"


class Decisions:
    def __init__(self, supervision: Supervision, rank_count: int, state: JobState) -> None:
        self._supervision, self._rank_count, self._state = supervision, rank_count, state
        self._time_limit_s = NEVER if supervision.timeout is None else state.awake_s + supervision.timeout
        self._failure_grace_s = supervision.grace_s if supervision.failure_grace is None else supervision.failure_grace
        self.status = REFUSED  # the job's, once the actions have run out

    def __iter__(self) -> Iterator[Action]:
        """Run the job, with its restarts."""
        state, most = self._state, self._supervision.restarts
        outcome = yield from self._attempt(0)
        for restart in range(1, most + 1):
            if not outcome.may_restart or state.told_to_stop():
                break
            if state.now < self._deadline:
                yield from self._back_off(restart, state.told_to_stop)
            if state.told_to_stop():
                outcome = self._interrupted()
            elif state.now >= self._deadline:
                if outcome.reason != self._time_is_up():
                    yield actions.Say(self._time_is_up())
                outcome = Outcome(TIMED_OUT)
            else:
                outcome = yield from self._attempt(restart)
        self.status = outcome.status

    @property
    def _deadline(self) -> float:
        """When --timeout ends the job. The time from Ctrl-Z to `fg` does not count."""
        state = self._state
        return NEVER if state.is_suspended else self._time_limit_s + (state.now - state.awake_s)

    def wants_ranks(self) -> bool:
        """Say whether ranks are still to be started, and kept running."""
        state = self._state
        return not state.told_to_stop() and (not state.attempt.failure or self._supervision.on_failure == "wait")

    def _back_off(self, restart: int, interrupted: Callable[[], bool]) -> Iterator[Action]:
        pause_s = min(FIRST_BACK_OFF_S * 2 ** min(restart - 1, 16), LONGEST_BACK_OFF_S)
        if restart == 1 and self._supervision.warm.is_on:
            pause_s = 0
        yield actions.Say(remark(f"restart {restart} of {self._supervision.restarts} in {pause_s:g} s"))
        yield from self._wait(interrupted, min(self._state.now + pause_s, self._deadline))

    def _attempt(self, number: int) -> Generator[Action, None, Outcome]:
        attempt = self._state.attempt = Attempt()
        yield actions.StartRanks(number, self._deadline)
        if attempt.refusal:
            outcome = Outcome(attempt.refusal.status, attempt.refusal.reason)
        else:
            outcome = yield from self._watch(attempt)
        if not outcome.status:
            yield from self._let_leftovers_finish(attempt)
        attempt.stopped |= attempt.running
        if not (attempt.all_gone or self._state.must_kill):
            yield from self._ask_to_end(attempt, outcome)
        if not attempt.all_gone:
            yield actions.KillAll()
        if attempt.stuck:
            outcome = outcome._replace(status=outcome.status or REFUSED, may_restart=False)
        yield from self._end(attempt, outcome)
        return outcome

    def _end(self, attempt: Attempt, outcome: Outcome) -> Iterator[Action]:
        yield actions.EndAttempt(outcome.status, outcome.failed, frozenset(attempt.stopped))
        yield from map(actions.Say, filter(None, (outcome.reason, attempt.stuck)))

    def _watch(self, attempt: Attempt) -> Generator[Action, None, Outcome]:
        """Wait for a reason to stop."""
        state, supervision = self._state, self._supervision
        limit, announced = None, False
        while attempt.running - attempt.helpers and self.wants_ranks() and not limit:
            allowed_s, hang = allowed_silence(supervision, state.is_starting)
            silence_left_s = allowed_s - state.silent_s
            if attempt.failure and not announced:
                announced = True
                yield actions.Say(remark(f"{attempt.failure.rank} failed; --on-failure wait leaves the others running"))
            elif state.now >= self._deadline:
                limit = Outcome(TIMED_OUT, self._time_is_up())
            elif silence_left_s <= 0:
                limit = Outcome(TIMED_OUT, warning(hang), may_restart=True)
                if not attempt.failure:
                    yield from self._show_stacks(attempt)
            else:
                yield actions.Wait(min(state.now + silence_left_s, self._deadline))
        if not limit:
            patience_s = min(HELPER_PATIENCE_S, supervision.grace_s)
            yield from self._wait(lambda: not (attempt.running and self.wants_ranks()), state.now + patience_s)
        if attempt.failure and attempt.failure.may_be_slurms_doing:
            yield from self._wait(state.told_to_stop, state.now + SLURM_PATIENCE_S)
        if failure := attempt.failure:
            yield from self._wait_for_culprit(attempt)
            if supervision.on_failure == "stacks" and attempt.running and not state.told_to_stop():
                yield from self._show_stacks(attempt)
            return Outcome(failure.status, limit.reason if limit else None, failure.rank, may_restart=True)
        is_done = len(attempt.succeeded - attempt.helpers) >= self._rank_count and not attempt.stopped
        return limit or (Outcome(0) if is_done and not state.stop_signal else self._interrupted())

    def _wait_for_culprit(self, attempt: Attempt) -> Iterator[Action]:
        """A rank that closes its sockets and dies slowly has yet to say why. Our TERM would silence it."""
        state = self._state
        deadline = min(state.now + min(CULPRIT_PATIENCE_S, self._failure_grace_s), self._deadline)

        def may_wait() -> bool:
            return self._has_other_ranks(attempt) and not state.told_to_stop() and state.now < deadline

        while may_wait():
            yield actions.Weigh()
            if not (attempt.lacks_culprit and may_wait()):
                break
            yield actions.Wait(deadline)

    def _has_other_ranks(self, attempt: Attempt) -> bool:
        return bool(attempt.running)

    def _show_stacks(self, attempt: Attempt) -> Iterator[Action]:
        attempt.stopped |= attempt.running  # a rank may have to abort to show its own
        yield actions.ShowStacks()

    def _let_leftovers_finish(self, attempt: Attempt) -> Iterator[Action]:
        """After a success, what is left is often a filter, as in `exec > >(tee log)`, with its last lines."""
        deadline = self._state.now + min(LEFTOVER_PATIENCE_S, self._supervision.grace_s)
        yield from self._wait(lambda: attempt.all_gone or self._state.told_to_stop(), deadline)
        if not attempt.all_gone:
            yield actions.NameLeftovers("stopping what the ranks left running")

    def _ask_to_end(self, attempt: Attempt, outcome: Outcome) -> Iterator[Action]:
        """Send one signal, and wait until one deadline."""
        state = self._state
        grace_s = self._failure_grace_s if outcome.failed or attempt.refusal else self._supervision.grace_s
        began = state.awake_s

        def wait(done: Callable[[], bool], limit_s: float) -> Generator[Action, None, bool]:
            """Return whether the limit has run out. A rank loses none of its grace to Ctrl-Z."""
            while not (done() or state.must_kill):
                if (left_s := began + limit_s - state.awake_s) <= 0:
                    return True
                yield actions.Wait(NEVER if state.is_suspended else state.now + left_s)
            return False

        yield actions.AskToEnd(SIGCONT if state.ranks_have_stop_signal else state.stop_signal or SIGTERM)
        if grace_s > PATIENCE_S and (yield from wait(lambda: not attempt.running, PATIENCE_S)):
            cause = f"{outcome.failed} failed with status {outcome.status}; " if outcome.failed else ""
            waiting = f"{cause}waiting up to {grace_s:g} s for {counted(len(attempt.running), 'rank')} to end"
            yield actions.Say(remark(waiting, remedy=HOW_TO_INSIST.get(state.stop_signal, "")))
        if (yield from wait(lambda: attempt.all_gone, grace_s)) and grace_s:
            yield actions.NameLeftovers(f"killing what did not end within the --grace of {grace_s:g} s")

    def _wait(self, done: Callable[[], bool], deadline: float) -> Iterator[Action]:
        while not done() and self._state.now < deadline:
            yield actions.Wait(deadline)

    def _interrupted(self) -> Outcome:
        return Outcome(128 + (self._state.stop_signal or SIGKILL))

    def _time_is_up(self) -> Message:
        return warning(f"the job reached its --timeout of {self._supervision.timeout:g} s")
