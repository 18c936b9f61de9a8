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
        self._costs: dict[str, float | None] = {}
        is_studied = sweep.is_bayes or bool(self._stopping.early_stop)
        needs_past = is_studied or self._stopping.target is not None
        known = {trial.id: trial for trial in known_trials(sweep)} if needs_past else {}
        if is_studied:
            from bindlaunch.jobs.sweep.study import Study  # Optuna takes a second

            self._study = Study(sweep, lambda name, cost: name in known and not self._stands(name, cost))
        # The study may be new, a run may have been killed before it told of its last trials, or --metric may be new.
        for trial in known.values():
            status = self._folder(trial.id).status()
            if store.is_due(status, self._options.running.retries, retry_failed=False):
                continue
            if self._study and self._study.lacks(trial, self._cost(trial.id, status), status["state"] == store.STOPPED):
                self.started(trial, status)
            self.ended(trial, status)

    def proposals(self) -> Iterator[Trial]:
        while self._study and self._is_bayes and (trial := self._study.propose()):
            yield trial

    def started(self, trial: Trial, status: store.Document) -> None:
        if self._study:
            self._study.open(trial)
        if self._stopping.early_stop:
            series = MetricValues(self._name, self._folder(trial.id), status, self._options.results)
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
        if store.is_due(status, self._options.running.retries, retry_failed=False):
            return
        cost, target = self._cost(trial.id, status), self._stopping.target
        if self._study:
            self._study.close(trial, cost, was_stopped=status["state"] == store.STOPPED)
        if cost is not None and target is not None and cost <= self._sign * target and not self.has_reached_target:
            self.has_reached_target = True
            value = self._sign * cost
            self._say(f"{trial.id} has reached the target with {self._name} {value}, so no more trials are started")

    def _stands(self, trial_id: str, cost: float | None) -> bool:
        """Say whether what the study knows of a trial is still true. A stopped one has no cost."""
        status = self._folder(trial_id).status()
        return "again" not in status and self._cost(trial_id, status) == cost

    def _cost(self, trial_id: str, status: store.Document) -> float | None:
        if status["state"] != store.SUCCEEDED:
            return None
        if (key := f"{trial_id}/{len(status['attempts'])}") not in self._costs:
            metrics, problems = measure(self._folder(trial_id), status, self._options.results)
            value = metrics.get(self._name)
            self._costs[key] = None if (number := finite(value)) is None else self._sign * number
            if value is None and not self._has_warned and (self._study or self._name not in problems):
                self._has_warned = True
                ways = f"print `{self._name}: NUMBER`, write it to $BINDLAUNCH_METRICS, or see --metric"
                problem = problems.get(self._name)
                self._say(f"{trial_id}: {problem}" if problem else f"{trial_id} gave no {excerpt(self._name)}; {ways}")
        return self._costs[key]

    def _folder(self, trial_id: str) -> store.TrialFolder:
        return store.TrialFolder(self._options.running.dir, trial_id)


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
