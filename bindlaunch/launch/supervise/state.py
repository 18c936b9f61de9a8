"""What the events so far add up to. Pure: the time comes with each event."""

from __future__ import annotations

from collections.abc import Collection
from signal import SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2

from bindlaunch.launch.process.status import signal_name
from bindlaunch.launch.supervise import actions, events
from bindlaunch.notes import Message, remark

STOPPING = (SIGINT, SIGTERM, SIGHUP, SIGQUIT)
RELAYED = (SIGUSR1, SIGUSR2)
JOB_CONTROL = (SIGTSTP, SIGCONT)


class Attempt:
    """One start of the ranks."""

    def __init__(self) -> None:
        self.running: set[str] = set()
        self.helpers: set[str] = set()
        self.succeeded: set[str] = set()
        self.stopped: set[str] = set()  # on purpose, so however they end is no failure
        self.failures: list[events.Exited] = []
        self.lacks_culprit = False
        self.refusal: events.Refused | None = None
        self.stuck: Message | None = None
        self.all_gone = True

    @property
    def failure(self) -> events.Exited | None:
        return next((each for each in self.failures if each.rank not in self.stopped), None)


class JobState:
    def __init__(self, stopping_signals: Collection[int], now: float) -> None:
        self._stopping_signals = stopping_signals
        self._suspended_s = 0.0
        self.now = now
        self.attempt = Attempt()
        self.silent_s, self.is_starting = 0.0, False
        self.is_suspended = False
        self.stop_signal: int | None = None
        self.ranks_have_stop_signal = False
        self.launcher_is_gone = False
        self.must_kill = False

    def told_to_stop(self) -> bool:
        return self.stop_signal is not None or self.launcher_is_gone

    @property
    def awake_s(self) -> float:
        """A clock that stands still from Ctrl-Z to `fg`."""
        return self.now - self._suspended_s

    def hear(self, event: events.Event, now: float) -> list[actions.Action]:
        """Take in an event. Return what is to be done at once, whatever else is under way."""
        if self.is_suspended:
            self._suspended_s += now - self.now
        self.now = now
        if isinstance(event, events.Signalled):
            return self._signalled(event)
        if isinstance(event, events.Tick):
            self.silent_s, self.is_starting = event.silent_s, event.is_starting
        elif isinstance(event, events.Started):
            self.attempt.running.add(event.rank)
            self.attempt.all_gone = False
            if event.is_helper:
                self.attempt.helpers.add(event.rank)
        elif isinstance(event, events.Exited):
            self._exited(event)
        elif isinstance(event, events.Weighed):
            self.attempt.lacks_culprit = event.lacks_culprit
        elif isinstance(event, events.Refused):
            self.attempt.refusal = event
        elif isinstance(event, events.AllGone):
            self.attempt.all_gone = True
        elif isinstance(event, events.Stuck):
            self.attempt.stuck = event.report
        elif isinstance(event, events.LauncherGone):
            self.launcher_is_gone = self.must_kill = True
        return []

    def _exited(self, event: events.Exited) -> None:
        attempt = self.attempt
        attempt.running.discard(event.rank)
        if not event.status:
            attempt.succeeded.add(event.rank)
        elif self.told_to_stop():
            attempt.stopped.add(event.rank)
        else:
            attempt.failures.append(event)

    def _signalled(self, event: events.Signalled) -> list[actions.Action]:
        number = event.number
        if number in JOB_CONTROL:
            self.is_suspended = number == SIGTSTP
            return [actions.Suspend(self.is_suspended)]
        if number not in self._stopping_signals:
            return [] if event.ranks_have_it else [actions.SignalRanks(number)]
        if self.stop_signal is None:
            self.stop_signal = number
            self.ranks_have_stop_signal = event.ranks_have_it and number in (SIGTERM, *RELAYED)
            if self.ranks_have_stop_signal:
                return self._stopped_by_slurm(number)
            return [] if number == SIGINT else [actions.Say(remark(f"stopping on {signal_name(number)}"))]
        self.must_kill |= number in (SIGINT, SIGQUIT)  # schedulers repeat their TERM; only a person insists
        return []

    def _stopped_by_slurm(self, number: int) -> list[actions.Action]:
        """Its signal often reaches ranks before us, and their end is then no failure."""
        attempt = self.attempt
        if attempt.failure and attempt.failure.status == 128 + number:
            attempt.stopped.update(each.rank for each in attempt.failures)
        return [actions.Say(remark(f"stopped by Slurm; stopping on {signal_name(number)}"))]
