"""What a sweep decides from its goal: which trial comes next, which is not worth finishing, and when to end."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import count

from bindlaunch.errors import excerpt
from bindlaunch.jobs.sweep import store
from bindlaunch.jobs.sweep.description import Sweep, Trial
from bindlaunch.jobs.sweep.history import known_trials
from bindlaunch.jobs.sweep.measuring import MetricValues, finite, measure
from bindlaunch.options.jobs import Stopping

POLL_S = 0.2


class Guide:
    def __init__(self, sweep: Sweep, say: Callable[[str], None]) -> None:
        self._options, self._say, self._is_bayes = sweep.options, say, sweep.is_bayes
        self._stopping, goals = self._options.stopping, self._options.results.goal
        self._name, self._sign = goals[0] if goals else ("", 1)
        self._watches: dict[str, _Watch] = {}
        self._has_warned = self.has_reached_target = False
        self.poll_s = POLL_S if self._stopping.early_stop else None
        self._study = None
        if sweep.is_bayes or self._stopping.early_stop:
            from bindlaunch.jobs.sweep.study import Study  # Optuna takes a second

            self._study = Study(sweep)
        if self._study or self._stopping.target is not None:
            # A run that was killed may not have told of its last trials.
            for trial in known_trials(sweep):
                if self._stopping.target is not None or (self._study and self._study.awaits(trial)):
                    self._conclude(trial, store.TrialFolder(self._options.running.dir, trial.id).status())

    def proposals(self) -> Iterator[Trial]:
        while self._study and self._is_bayes and (trial := self._study.propose()):
            yield trial

    def started(self, trial: Trial, status: store.Document) -> None:
        if self._study:
            self._study.open(trial)
        if self._stopping.early_stop:
            folder = store.TrialFolder(self._options.running.dir, trial.id)
            series = MetricValues(self._name, folder, status, self._options.results)
            self._watches[trial.id] = _Watch(series, self._sign, self._stopping)

    def is_hopeless(self, trial: Trial, has_ended: bool = False) -> bool:
        if not (self._study and (watch := self._watches.get(trial.id))):
            return False
        return any(self._study.lags(trial, band, cost) for band, cost in watch.bands_passed(has_ended))

    def ended(self, trial: Trial, status: store.Document) -> None:
        self.is_hopeless(trial, has_ended=True)  # later trials are held against its last lines too
        self._watches.pop(trial.id, None)
        if self._name:
            self._conclude(trial, status)

    def _conclude(self, trial: Trial, status: store.Document) -> None:
        running, results, target = self._options.running, self._options.results, self._stopping.target
        if store.is_due(status, running.retries, retry_failed=False):
            return
        folder = store.TrialFolder(running.dir, trial.id)
        value = measure(folder, status, results).get(self._name) if status["state"] == store.SUCCEEDED else None
        if status["state"] == store.SUCCEEDED and value is None and not self._has_warned:
            self._has_warned = True
            self._say(
                f"{trial.id} gave no {excerpt(self._name)}; print `{self._name}: NUMBER`, "
                "write it to $BINDLAUNCH_METRICS, or see --metric"
            )
        cost = None if (number := finite(value)) is None else self._sign * number
        if self._study:
            self._study.close(trial, cost, was_stopped=status["state"] == store.STOPPED)
        if cost is not None and target is not None and cost <= self._sign * target and not self.has_reached_target:
            self.has_reached_target = True
            self._say(f"{trial.id} has reached the target with {self._name} {value}, so no more trials are started")


class _Watch:
    """Counts a running trial's values up to each band: a count at which trials are compared."""

    def __init__(self, series: MetricValues, sign: int, stopping: Stopping) -> None:
        self._series, self._sign, self._is_strict = series, sign, stopping.early_stop_strict
        first, *more = stopping.early_stop
        bands = sorted({first, *more}) if more else (first * stopping.early_stop_factor**n for n in count())
        self._bands = enumerate(bands)
        self._next = next(self._bands, None)
        self._seen, self._cost = 0, math.inf

    def bands_passed(self, has_ended: bool) -> Iterator[tuple[int, float]]:
        """Yield the number of each band that is newly reached, and the trial's cost there."""
        for value in self._series.new_numbers(has_ended) if self._next else ():
            cost = math.inf if math.isnan(value) else self._sign * value
            self._seen, self._cost = self._seen + 1, cost if self._is_strict else min(cost, self._cost)
            if self._next and self._seen == self._next[1]:
                band, self._next = self._next[0], next(self._bands, None)
                yield band, self._cost
