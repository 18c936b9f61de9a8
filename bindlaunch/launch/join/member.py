"""What a joined node makes of its events and letters. Pure, as are the state and the decisions that it builds on.

A node stops its own ranks as it would alone. It tells the coordinator why, and leaves the rest to the verdict.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator

from bindlaunch.errors import REFUSED
from bindlaunch.launch.join import letters
from bindlaunch.launch.join.letters import Letter, Trouble, Verdict
from bindlaunch.launch.join.meeting import JoinWait, Meeting
from bindlaunch.launch.process.status import signal_name
from bindlaunch.launch.supervise import actions, events
from bindlaunch.launch.supervise.actions import Action, Tell
from bindlaunch.launch.supervise.decisions import NEVER, Decisions, Outcome, allowed_silence
from bindlaunch.launch.supervise.state import Attempt, JobState
from bindlaunch.notes import warning
from bindlaunch.options.supervision import TIMED_OUT, Supervision

DISCONNECTIONS = {
    "lost": "lost the node that hosts the job's store at {endpoint}, so the job ends",
    "died": "this node's link to the others, a process of {python}, has died, so the node leaves the job",
    "stranger": "{endpoint} is in use by another program; choose another port for this job",
    "other job": "another job meets at {endpoint}; choose another port, or give all nodes the same --rdzv-id",
    "error": "cannot join the other nodes with {python}: {detail}; name a Python whose torch works in PYTHON_EXEC",
}


class MemberState(JobState):
    def __init__(
        self, stopping_signals: Collection[int], now: float, meeting: Meeting, supervision: Supervision
    ) -> None:
        super().__init__(stopping_signals, now)
        self._meeting, self._supervision, self.offer = meeting, supervision, meeting.offer
        self._heard = self._beaten = now
        self._wait = JoinWait(meeting.patience.join_s, now)
        self._is_connected = self._has_left = self._is_quiet = self._has_progressed = self.has_ended = False
        self._obstacle = "PyTorch is still loading here"
        self.start: letters.Start | None = None
        self.stop: letters.Stop | None = None
        self.must_look = False
        self.verdicts: deque[Verdict] = deque()
        self.names: set[str] = set()  # of this attempt's ranks

    @property
    def is_halted(self) -> bool:
        return bool(self.stop or self.must_look or self.verdicts)

    def hear(self, event: events.Event, now: float) -> list[Action]:
        todo = super().hear(event, now)
        if isinstance(event, events.Heard):
            self._heard = now
            todo += self._read(event.letter)
        elif isinstance(event, events.Tick):
            todo += self._keep_in_touch() if self._is_connected else self._wait_for_the_store()
            self.silent_s = 0.0  # only the coordinator can tell a hang
        elif isinstance(event, events.Started):
            self.names.add(event.rank)
        elif isinstance(event, events.Refused):
            todo.append(Tell(Trouble("refusal", event.status, "could not start its ranks")))
        elif isinstance(event, events.Stuck):
            todo.append(Tell(Trouble("refusal", REFUSED, "has a process that cannot be killed")))
        if self.told_to_stop() and not self._has_left:
            self._has_left = True
            todo.append(Tell(self._departure()))
        return todo

    def _departure(self) -> Trouble:
        if not self.stop_signal:
            return Trouble("lost", REFUSED, "was lost: its launcher was killed")
        if self.ranks_have_stop_signal:
            return Trouble("slurm", 128 + self.stop_signal, "was stopped by Slurm")
        return Trouble("signal", 128 + self.stop_signal, f"was stopped by {signal_name(self.stop_signal)}")

    def _read(self, letter: Letter) -> list[Action]:
        if self.has_ended:
            return []
        if isinstance(letter, letters.Connected):
            self._is_connected = True
            return [Tell(self.offer)]
        if isinstance(letter, letters.Note):
            return [actions.Say(warning(letter.text))]
        if isinstance(letter, letters.Knocking):
            self._obstacle = letter.obstacle
        elif isinstance(letter, letters.Start):
            self.start, self.stop, self.names = letter, None, set()
            self.must_look = self._is_quiet = self._has_progressed = False
        elif isinstance(letter, letters.Progressed):  # the coordinator counts all as active again
            self._has_progressed, self._is_quiet = True, False
        elif isinstance(letter, letters.Stop):
            self.stop = letter
        elif isinstance(letter, letters.Look):
            self.must_look = True
        elif isinstance(letter, Verdict):
            self.verdicts.append(letter)
            self.has_ended = letter.restart is None
        elif isinstance(letter, letters.Disconnected):
            facts = {"endpoint": self._meeting.endpoint, "python": self._meeting.python, "detail": letter.detail}
            self._read(Verdict(REFUSED, DISCONNECTIONS[letter.kind].format(**facts)))
        return []

    def _wait_for_the_store(self) -> list[Action]:
        store = f"the node that hosts the job's store at {self._meeting.endpoint} ({self._obstacle})"
        news = self._wait.news(store, self.now)
        return self._read(news) if news else []

    def _keep_in_touch(self) -> Iterator[Action]:
        patience = self._meeting.patience
        if self.now - self._heard > patience.node_s:
            self._read(letters.Disconnected("lost"))
        if self.now - self._beaten >= patience.beat_s:
            self._beaten = self.now
            yield Tell(letters.Beat())
        if self.start and self.attempt.running:
            yield from self._share_the_hang_clock()

    def _share_the_hang_clock(self) -> Iterator[Action]:
        if self._supervision.start_timeout and not self.is_starting and not self._has_progressed:
            self._has_progressed = True
            yield Tell(letters.Progressed())
        allowed_s, reason = allowed_silence(self._supervision, self.is_starting and not self._has_progressed)
        if (self.silent_s >= allowed_s) != self._is_quiet:
            self._is_quiet = not self._is_quiet
            yield Tell(letters.Quiet(reason if self._is_quiet else None))


class MemberDecisions(Decisions):
    _state: MemberState

    def __iter__(self) -> Iterator[Action]:
        state = self._state
        while True:
            while not (state.start or state.verdicts or state.told_to_stop()) and state.now < self._deadline:
                yield actions.Wait(self._deadline)
            if state.start and not (state.verdicts or state.told_to_stop()):
                yield from self._attempt(state.start.attempt)
            elif not (state.verdicts or state.told_to_stop()):
                yield Tell(self._timeout())
                state.verdicts.append(Verdict(TIMED_OUT, self._timeout().text))
            verdict = state.verdicts.popleft() if state.verdicts else Verdict(self._interrupted().status)
            if verdict.text:
                yield actions.Say(warning(verdict.text))
            self.status, state.start = verdict.status, None
            if verdict.restart is None:
                return
            if verdict.restart:
                yield from self._back_off(verdict.restart, lambda: state.has_ended or state.told_to_stop())
            yield Tell(state.offer)

    def wants_ranks(self) -> bool:
        return super().wants_ranks() and not self._state.is_halted

    def _watch(self, attempt: Attempt) -> Generator[Action, None, Outcome]:
        state = self._state
        outcome = yield from super()._watch(attempt)
        if state.now >= self._deadline and outcome.status:
            yield Tell(self._timeout())
        elif state.must_look and not state.stop:
            yield from self._show_stacks(attempt)
        if state.stop and state.stop.failure and not outcome.failed:
            return Outcome(state.stop.failure, failed="another node")
        return outcome._replace(reason=None)

    def _has_other_ranks(self, attempt: Attempt) -> bool:
        return not self._state.is_halted

    def _wait_for_culprit(self, attempt: Attempt) -> Iterator[Action]:
        """A victim holds its news back, which would bring TERM to the culprit on another node."""
        yield from super()._wait_for_culprit(attempt)
        yield Tell(Trouble("failure", attempt.failure.status if attempt.failure else REFUSED))

    def _show_stacks(self, attempt: Attempt) -> Iterator[Action]:
        state = self._state
        yield from self._until(lambda: state.is_halted or state.told_to_stop())
        if state.must_look and not (state.stop or state.verdicts or state.told_to_stop()):
            yield from super()._show_stacks(attempt)

    def _end(self, attempt: Attempt, outcome: Outcome) -> Iterator[Action]:
        """Only the culprit's node adds its own account to the verdict."""
        state = self._state
        yield actions.ReportEndings(frozenset(attempt.stopped))
        yield from self._until(lambda: bool(state.verdicts) or state.must_kill)
        verdict = state.verdicts[0] if state.verdicts else Verdict(self._interrupted().status)
        is_here = verdict.cause and not state.names.isdisjoint((verdict.cause.rank, f"rank {verdict.cause.rank}"))
        yield from super()._end(attempt, Outcome(verdict.status, outcome.reason, outcome.failed if is_here else None))

    def _until(self, done: Callable[[], bool]) -> Iterator[Action]:
        """The coordinator answers, or else its silence becomes a verdict."""
        return self._wait(done, NEVER)

    def _timeout(self) -> Trouble:
        return Trouble("timeout", TIMED_OUT, self._time_is_up().text)
