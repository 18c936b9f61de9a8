"""One node's part in a job: start the ranks when told to, report on them, and clear them away.

Whether the job stops, restarts or ends is the coordinator's to say. The node decides that only for itself: when it
gets a signal, runs out of time, or loses the coordinator.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Iterator
from signal import SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2

from bindlaunch.control.roster import JoinWait
from bindlaunch.errors import REFUSED, counted
from bindlaunch.job import local
from bindlaunch.job.events import NEVER, Ask, AttemptEnded, JobEnded, Leaving, Signal, Start, Stop, signal_name
from bindlaunch.job.local import Action, Event, Tell
from bindlaunch.job.spec import JobSpec
from bindlaunch.notes import Message, remark, warning
from bindlaunch.options.supervision import TIMED_OUT

STOPPING = (SIGINT, SIGTERM, SIGHUP, SIGQUIT)
RELAYED = (SIGUSR1, SIGUSR2)
JOB_CONTROL = (SIGTSTP, SIGCONT)
SLURM_WAIT_S = 1.0  # for the TERM that has reached a rank to reach us
HELPER_WAIT_S = 5.0
QUIET_WAIT_S = 2.0  # before we say what we are waiting for
ANSWER_WAIT_S = 5.0  # for the coordinator, beyond the other nodes' grace
# By the signal that has stopped the job. Any other comes from a scheduler or a script, with nobody at a keyboard.
HOW_TO_INSIST: dict[int | None, str] = {None: "Ctrl-C twice kills them", SIGINT: "Ctrl-C again kills them"}


class Ranks:
    """What has become of this node's ranks in one attempt."""

    def __init__(self) -> None:
        self.running: set[str] = set()
        self.helpers: set[str] = set()
        self.succeeded: set[str] = set()
        self.stopped: set[str] = set()  # on purpose, so however they end is no failure
        self.failures: list[local.Exited] = []
        self.reported = 0  # of the failures
        self.all_gone = True
        self.are_idle = self.were_held_up = False  # what they have left running
        self.stop: Stop | None = None


class Node:
    """`actions` says what to do next. Whoever does it passes what happens meanwhile to `hear`."""

    def __init__(self, spec: JobSpec, stopping_signals: Collection[int], now: float) -> None:
        self._spec, self._supervision, self._stopping_signals = spec, spec.supervision, stopping_signals
        self._now, self._suspended_s, self._is_suspended = now, 0.0, False
        self._time_limit = NEVER if spec.supervision.timeout is None else now + spec.supervision.timeout
        self._ranks = Ranks()
        self._start: Start | None = None
        self._done: local.Done | None = None
        self._join_wait: JoinWait | None = JoinWait(spec.rules.join_s, now)  # None while connected
        self._obstacle = ""
        self._is_asked_to_offer = self._awaits_verdict = self._ranks_have_stop_signal = False
        self._has_restart = spec.rules.terms.max_restarts > 0
        self._leaving: Leaving | None = None
        self._must_kill = False
        self._end: JobEnded | None = None
        self.stop_signal: int | None = None
        self.outcome = JobEnded(REFUSED)  # once the actions have run out

    # Events

    def hear(self, event: Event, now: float) -> list[Action]:
        """Take in an event. Return what is to be done at once, whatever else is under way."""
        if self._is_suspended:
            self._suspended_s += now - self._now
        self._now = now
        actions = list(self._take(event))
        if now >= self.deadline():
            actions += self._time_passes()
        return actions

    def deadline(self) -> float:
        """Return when the node has to hear that time has passed."""
        time_limit = self._when_awake(self._time_limit)
        if self._leaving or self._end:
            return time_limit if time_limit > self._now else NEVER  # it ends the wait for a disk or a reader
        return min(time_limit, self._join_wait.due if self._join_wait else NEVER)

    def wants_ranks(self) -> bool:
        """Say whether further ranks are to be started."""
        return not self.is_stopping() and (not self._ranks.failures or self._spec.rules.on_failure == "wait")

    def is_hurried(self) -> bool:
        """Say whether somebody, or --timeout, wants the job to be over."""
        return bool(self.stop_signal) or self._must_kill or self._now >= self._when_awake(self._time_limit)

    def _take(self, event: Event) -> Iterator[Action]:
        ranks = self._ranks
        if isinstance(event, local.Signalled):
            yield from self._signalled(event)
        elif isinstance(event, local.Started):
            ranks.running.add(event.rank)
            ranks.all_gone = False
            if event.is_helper:
                ranks.helpers.add(event.rank)
            if self._is_suspended:
                yield local.Suspend(True)
        elif isinstance(event, local.Exited):
            self._exited(event)
        elif isinstance(event, local.Done):
            self._done = event
        elif isinstance(event, local.Noticed):
            yield from self._noticed(event)
        elif not self._end:
            yield from self._from_coordinator(event)

    def _from_coordinator(self, event: Event) -> Iterator[Action]:
        if isinstance(event, local.Connection):
            yield from self._connection(event)
        elif isinstance(event, Start):
            self._start, self._ranks, self._awaits_verdict = event, Ranks(), True
            self._has_restart &= not event.are_restarts_used_up
        elif isinstance(event, Stop):
            self._ranks.stop = event
        elif isinstance(event, Ask) and event.what == "offer":
            self._is_asked_to_offer = True
        elif isinstance(event, (Ask, Signal, Message)):
            yield event
        elif isinstance(event, AttemptEnded):
            self._awaits_verdict = False
            yield event
        elif isinstance(event, JobEnded):
            self._end = event

    def _exited(self, event: local.Exited) -> None:
        ranks = self._ranks
        ranks.running.discard(event.rank)
        if not event.status:
            ranks.succeeded.add(event.rank)
        elif self._leaving:
            ranks.stopped.add(event.rank)
        elif event.rank not in ranks.stopped:
            ranks.failures.append(event)

    def _noticed(self, event: local.Noticed) -> Iterator[Action]:
        if event.what == "all gone":
            self._ranks.all_gone = True
        elif event.what == "idle":
            self._ranks.are_idle = True
        elif event.what == "held up":
            self._ranks.were_held_up = True
        else:
            self._must_kill = True
            yield from self._leave(Leaving("lost", REFUSED, "was lost: its launcher was killed"))

    def _signalled(self, event: local.Signalled) -> Iterator[Action]:
        number, name = event.number, signal_name(event.number)
        if number in JOB_CONTROL:
            self._is_suspended = number == SIGTSTP
            yield local.Suspend(self._is_suspended)
        elif number not in self._stopping_signals:
            if not event.ranks_have_it:
                yield Signal(number) if self._join_wait else Tell(Signal(number))
        elif self.stop_signal:
            self._must_kill |= number in (SIGINT, SIGQUIT)  # schedulers repeat their TERM; only a person insists
        elif event.ranks_have_it and number in (SIGTERM, *RELAYED):
            self.stop_signal, self._ranks_have_stop_signal, ranks = number, True, self._ranks
            # Slurm's signal often reaches ranks before us, and their end is then no failure.
            if not ranks.reported and ranks.failures and ranks.failures[0].status == 128 + number:
                ranks.stopped.update(each.rank for each in ranks.failures)
                ranks.failures = []
            if not self._spec.offer.number:  # srun shows all nodes' messages together
                yield remark(f"stopped by Slurm; stopping on {name}")
            yield from self._leave(Leaving("slurm", 128 + number, "was stopped by Slurm"))
        else:
            self.stop_signal, sender = number, f" from {event.sender}" if event.sender else ""
            if number != SIGINT:
                yield remark(f"stopping on {name}")
            yield from self._leave(Leaving("signal", 128 + number, f"was stopped by {name}{sender}"))

    def _connection(self, event: local.Connection) -> Iterator[Action]:
        rules = self._spec.rules
        if event.state == "up":
            self._join_wait, self._is_asked_to_offer = None, True
        elif event.state == "failed":
            yield from self._give_up(event.text)
        elif self._join_wait:
            self._obstacle = event.text
        else:
            self._join_wait, self._start, self._awaits_verdict = JoinWait(rules.join_s, self._now), None, False
            self._ranks.stop = self._ranks.stop or Stop()
            # The job takes a node back only if it can go on without it, and a scheduler's job does not wait.
            can_return = not rules.launchers and (self._has_restart or rules.terms.fewest < rules.terms.most)
            if can_return and not self._leaving:
                yield warning(f"{event.text}; this node stops its ranks, and joins again if it can")
            else:
                yield from self._give_up(f"{event.text}, so the job ends")

    def _time_passes(self) -> Iterator[Action]:
        if self._now >= self._when_awake(self._time_limit):
            text = f"the job reached its --timeout of {self._supervision.timeout:g} s"
            yield from [warning(text)] if self._join_wait else []
            yield from self._leave(Leaving("timeout", TIMED_OUT, text))
        elif self._join_wait and self._spec.joining:
            obstacle = f" ({self._obstacle})" if self._obstacle else ""
            text = self._join_wait.news(f"the first node at {self._spec.joining.endpoint}{obstacle}", self._now)
            yield from self._give_up(text) if self._join_wait.is_over(self._now) else [warning(text)]

    def _leave(self, leaving: Leaving) -> Iterator[Action]:
        if not (self._leaving or self._end):
            self._leaving = leaving._replace(has_finished=self._has_finished())
            if self._join_wait:
                self._end = JobEnded(leaving.status, was_interrupted=leaving.kind != "timeout")
            else:
                yield Tell(self._leaving)

    def _give_up(self, text: str) -> Iterator[Action]:
        self._end = JobEnded(self._leaving.status if self._leaving else REFUSED, "failed", text)
        yield warning(text)

    # Actions

    def actions(self) -> Iterator[Action]:
        while not self._end and (self._start or not self._leaving):  # a Start that crossed our leaving needs an answer
            if start := self._start:
                self._start = None
                yield from self._attempt(start)
            elif self._is_asked_to_offer:
                self._is_asked_to_offer = False
                yield Tell(self._spec.offer)
            else:
                yield local.Wait(NEVER)
        if not self._end:
            others_s = self._supervision.longest_grace_s if self._awaits_verdict else 0
            yield from self._wait(lambda: bool(self._end or self._must_kill), self._now + others_s + ANSWER_WAIT_S)
        self.outcome = self._end or JobEnded(self._leaving.status if self._leaving else REFUSED, was_interrupted=True)
        self._end = self.outcome
        yield self.outcome
        if lost_output := (yield from self._until_done()).status:
            self.outcome = self.outcome._replace(status=self.outcome.status or lost_output)

    def _attempt(self, start: Start) -> Iterator[Action]:
        ranks = self._ranks
        yield start
        refusal = yield from self._until_done()
        if refusal.obstacle:
            yield from self._leave(Leaving("refusal", refusal.status, f"could not start its ranks: {refusal.obstacle}"))
            ranks.stopped.update(each.rank for each in ranks.failures)
            ranks.failures = []
        yield from self._watch(ranks)
        was_killed = yield from self._stop(ranks, bool(refusal.obstacle))
        stuck = None
        if not ranks.all_gone:
            yield local.KillAll()
            stuck = (yield from self._until_done()).obstacle
        if self._spec.late_signal_s:
            yield from self._wait_for_a_late_signal(ranks)
        yield from filter(None, (refusal.obstacle, stuck))
        yield local.Report(None, frozenset(ranks.stopped), was_killed, bool(stuck))
        yield from self._until_done()
        if self._end and not self._end.status and not self._has_finished():  # the coordinator had left before
            stopped = 128 + self.stop_signal if self.stop_signal else TIMED_OUT
            self._end = JobEnded(ranks.failures[0].status, "failed") if ranks.failures else JobEnded(stopped)

    def _watch(self, ranks: Ranks) -> Iterator[Action]:
        """Report failures, until the ranks have ended or are to be stopped."""
        deadline = NEVER
        while True:
            if not ranks.reported and ranks.failures and ranks.failures[0].may_be_slurms_doing:
                yield from self._wait(lambda: bool(self.stop_signal), self._now + SLURM_WAIT_S)
            if ranks.failures[ranks.reported :]:
                names = frozenset(each.rank for each in ranks.failures[ranks.reported :])
                ranks.reported = len(ranks.failures)
                yield local.Report(names, frozenset(ranks.stopped))
                yield from self._until_done()
            elif self.is_stopping() or not ranks.running or self._now >= deadline:
                return
            else:
                if not (ranks.running - ranks.helpers or ranks.failures):
                    deadline = min(deadline, self._now + min(HELPER_WAIT_S, self._supervision.grace_s))
                yield local.Wait(deadline)

    def _stop(self, ranks: Ranks, was_refused: bool) -> Generator[Action, None, bool]:
        """Give what is left its grace. Return whether that ran out."""
        has_failed = bool(ranks.failures or was_refused or (ranks.stop and ranks.stop.failure))
        grace_s = self._supervision.failure_grace_s if has_failed else self._supervision.grace_s
        are_leftovers = self._has_finished() and not self.is_stopping()
        ranks.stopped |= ranks.running if not are_leftovers else ranks.helpers
        if are_leftovers and not ranks.all_gone:
            if not ranks.running:
                yield from self._wait_for_leftovers(ranks, grace_s)
            yield local.NameLeftovers("stopping what the ranks left running")
            are_leftovers, ranks.are_idle = not (self.is_stopping() or ranks.running), False
        if ranks.all_gone or self._must_kill:
            return False
        number = SIGCONT if self._ranks_have_stop_signal else self.stop_signal or SIGTERM
        yield local.AskToEnd(number, spares_work=not are_leftovers)
        yield from self._until_done()
        yield local.WatchLeftovers()
        began = self._awake
        if grace_s > QUIET_WAIT_S and (yield from self._wait_awake(lambda: not ranks.running, QUIET_WAIT_S)):
            cause = "".join(f"{each.rank} failed with status {each.status}; " for each in ranks.failures[:1])
            where = f" on {self._spec.offer.host}" if self._spec.joining else ""
            waiting = f"{cause}waiting up to {grace_s:g} s for {counted(len(ranks.running), 'rank')}{where} to end"
            yield remark(waiting, remedy=HOW_TO_INSIST.get(self.stop_signal, ""))
        left_s = began + grace_s - self._awake
        has_run_out = yield from self._wait_awake(lambda: ranks.all_gone or (are_leftovers and ranks.are_idle), left_s)
        if has_run_out and grace_s:
            yield local.NameLeftovers(f"killing what did not end within the --grace of {grace_s:g} s")
        return has_run_out

    def _wait_for_leftovers(self, ranks: Ranks, grace_s: float) -> Iterator[Action]:
        """The grace begins anew if our own reader has held them up, or it would lose their lines."""
        yield local.WatchLeftovers()
        while (yield from self._wait_awake(lambda: ranks.all_gone or ranks.are_idle or self.is_stopping(), grace_s)):
            if not ranks.were_held_up:
                return
            ranks.were_held_up = False

    def _wait_for_a_late_signal(self, ranks: Ranks) -> Iterator[Action]:
        if self._spec.is_in_slurm or any(each.status > 128 for each in ranks.failures):
            yield from self._wait(lambda: bool(self._leaving), self._now + self._spec.late_signal_s)

    def is_stopping(self) -> bool:
        """A job that has ended with 0 lets the ranks finish: it was only the coordinator that left."""
        has_ended = self._end is not None and bool(self._end.status or self._ranks.failures or self.is_hurried())
        return bool(self._ranks.stop or self._leaving or has_ended)

    def _has_finished(self) -> bool:
        ranks = self._ranks
        return len(ranks.succeeded - ranks.helpers - ranks.stopped) >= len(self._spec.plan.ranks) and not ranks.failures

    @property
    def _awake(self) -> float:
        """A clock that stands still from Ctrl-Z to `fg`."""
        return self._now - self._suspended_s

    def _when_awake(self, time: float) -> float:
        return NEVER if self._is_suspended else time + self._suspended_s

    def _wait(self, done: Callable[[], bool], deadline: float) -> Iterator[Action]:
        while not done() and self._now < deadline:
            yield local.Wait(deadline)

    def _wait_awake(self, done: Callable[[], bool], limit_s: float) -> Generator[Action, None, bool]:
        """Return whether the limit has run out."""
        end = self._awake + limit_s
        while not (done() or self._must_kill):
            if self._now >= (deadline := self._when_awake(end)):
                return True
            yield local.Wait(deadline)
        return False

    def _until_done(self) -> Generator[Action, None, local.Done]:
        while self._done is None:
            yield local.Wait(NEVER)
        done, self._done = self._done, None
        return done
