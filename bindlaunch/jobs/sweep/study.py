"""Optuna's side of a search. The trials' folders are the truth; its journal holds what it has learnt from them."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator

import optuna
from optuna import distributions
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from bindlaunch.errors import InputError
from bindlaunch.jobs.curves import Curve
from bindlaunch.jobs.grid import Axis, Parameters, Span, is_excluded, length, values_at
from bindlaunch.jobs.metrics import as_number
from bindlaunch.jobs.sweep.description import Sweep, Trial
from bindlaunch.jobs.sweep.history import known_trials
from bindlaunch.jobs.sweep.lock import Lock
from bindlaunch.jobs.sweep.manifest import recipe_document
from bindlaunch.jobs.sweep.store import TrialFolder
from bindlaunch.jobs.sweep.words import Masks
from bindlaunch.jobs.yamlfile import Value
from bindlaunch.userfile import os_errors

JOURNAL = "optuna.journal"
MOST_RANDOM_STARTS = 10
OUR_ID = "bindlaunch_id"
MODEL_TRIES, TRIES = 5, 200  # to find a point that is new


class Study:
    def __init__(self, sweep: Sweep, is_outdated: Callable[[str, float | None], bool]) -> None:
        """`is_outdated` takes a finished trial's id and cost."""
        options, self._recipe, self._masks = sweep.options, sweep.recipe, Masks(sweep)
        self._grid, self._folder, self._factor = options.grid, options.running.dir, options.stopping.early_stop_factor
        self._path = os.path.join(self._folder, JOURNAL)
        self._space = {name: _distribution(name, axis) for name, axis in sweep.recipe.axes.items() if sweep.is_bayes}
        self._ids = {trial.id for trial in known_trials(sweep)} if sweep.is_bayes else set()
        # An edited file, or another goal, begins another study in the same journal.
        stopping = options.stopping._replace(target=None)
        key = json.dumps([recipe_document(sweep.recipe), options.results.goal[0], options.results.reduce, stopping])
        stem = hashlib.sha256(key.encode()).hexdigest()[:16]
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with self._alone():
            self._storage = JournalStorage(JournalFileBackend(self._path, _HeldAlready()))  # type: ignore[arg-type]
            count = sum(name.startswith(stem) for name in optuna.get_all_study_names(self._storage))
            self._load(f"{stem}-{count}" if count > 1 else stem)
            # So does a result that has changed, as Optuna cannot take one back.
            if any(
                is_outdated(each.user_attrs[OUR_ID], each.value if each.state == TrialState.COMPLETE else None)
                for each in self._ours()
                if each.state in (TrialState.COMPLETE, TrialState.PRUNED)
            ):
                self._load(f"{stem}-{count + 1}")
            self._states = {each.user_attrs[OUR_ID]: each.state for each in self._ours()}
            self._open = {each.user_attrs[OUR_ID]: each.number for each in self._ours() if not each.state.is_finished()}

    def lacks(self, trial: Trial, cost: float | None, was_stopped: bool) -> bool:
        """Say whether the study had yet to learn of a finished trial's outcome when it was opened."""
        return self._states.get(trial.id) != _state(cost, was_stopped)

    def propose(self) -> Trial | None:
        """Choose a new trial, and create its folder. Return nothing if there are enough, or no others."""
        with self._alone():
            newer = {each.user_attrs[OUR_ID] for each in self._ours()} - self._ids
            self._ids.update(each for each in newer if os.path.isdir(os.path.join(self._folder, each)))
            usual = min(MOST_RANDOM_STARTS, max(2, math.ceil((self._grid.trials or 0) / 3)))
            starts = usual if self._grid.random_starts is None else self._grid.random_starts
            for attempt in range(TRIES if len(self._ids) < (self._grid.trials or 0) else 0):
                # Seeded anew each time, or a resumed sweep and each element of an array would draw the same.
                seed = (self._grid.seed * 1_000_003 + len(self._study.get_trials(deepcopy=False))) % 2**32
                model = optuna.samplers.TPESampler(seed=seed, constant_liar=True, n_startup_trials=starts)
                self._study.sampler = model if attempt < MODEL_TRIES else optuna.samplers.RandomSampler(seed)
                asked = self._study.ask(self._space)
                point: dict[str, Value] = {}
                for name, axis in self._recipe.axes.items():
                    point.update(_values(name, axis, asked.params[name]))
                trial = self._recipe.trial(point)
                if trial.id not in self._ids and not is_excluded(point, self._recipe.exclusions):
                    TrialFolder(self._folder, trial.id).describe(trial, self._masks)
                    self._adopt(trial, asked)
                    self._ids.add(trial.id)
                    return trial
                self._study.tell(asked, state=TrialState.FAIL)
        return None

    def open(self, trial: Trial) -> None:
        """An interrupted trial goes on under its number. One that had ended gets another, at the same point."""
        if trial.id in self._open:
            return
        with self._alone():
            earlier = next((each for each in reversed(self._ours()) if each.user_attrs[OUR_ID] == trial.id), None)
            if earlier and not earlier.state.is_finished():
                self._open[trial.id] = earlier.number
            elif self._space and (params := self._params(trial)):
                self._study.enqueue_trial(params)
                self._adopt(trial, self._study.ask(self._space))
            else:
                self._adopt(trial, self._study.ask())

    def lags(self, trial: Trial, band: int, cost: float) -> bool:
        step = self._factor**band  # where the pruner has its bands
        with self._alone():
            key = self._storage.get_trial_id_from_study_id_trial_number(self._key, self._open[trial.id])
            if step in (frozen := self._storage.get_trial(key)).intermediate_values or frozen.state.is_finished():
                return False
            own = optuna.Trial(self._study, key)
            own.report(cost if math.isfinite(cost) else math.nan, step)
            return own.should_prune()

    def close(self, trial: Trial, cost: float | None, was_stopped: bool) -> None:
        if (number := self._open.pop(trial.id, None)) is not None:
            with self._alone():
                self._study.tell(number, cost, _state(cost, was_stopped), skip_if_finished=True)

    def _load(self, name: str) -> None:
        pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=self._factor)
        self._study = optuna.create_study(storage=self._storage, study_name=name, pruner=pruner, load_if_exists=True)
        self._key = self._storage.get_study_id_from_name(name)

    def _params(self, trial: Trial) -> dict[str, float | None]:
        """Return a trial's place in the space, or nothing if an edit has left it outside."""
        params = {name: _drawn(name, axis, trial.parameters) for name, axis in self._recipe.axes.items()}
        return {} if None in params.values() else params

    def _adopt(self, trial: Trial, asked: optuna.Trial) -> None:
        asked.set_user_attr(OUR_ID, trial.id)
        self._open[trial.id] = asked.number

    def _ours(self) -> list[FrozenTrial]:
        return [each for each in self._study.get_trials(deepcopy=False) if OUR_ID in each.user_attrs]

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        lock = Lock(os.path.join(self._folder, "optuna.lock"))
        try:
            lock.take(patience_s=math.inf)
            with os_errors(f"cannot use {self._path}"):
                _drop_unfinished_line(self._path)
                yield
        except json.JSONDecodeError:
            raise InputError(
                f"{self._path} is damaged", remedy="remove it; the trials and their results stay"
            ) from None
        finally:
            lock.release()


class _HeldAlready:
    """We hold the kernel's lock around each decision. Optuna's own would outlast a SIGKILL by half a minute."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def _drop_unfinished_line(path: str) -> None:
    """Optuna would append to the half line that a full disk or a crash has left, and then not read past it."""
    with open(path, "ab+") as journal:
        if size := journal.tell():
            journal.seek(size - 1)
            if journal.read(1) != b"\n":
                journal.seek(0)
                journal.truncate(journal.read().rfind(b"\n") + 1)


def _state(cost: float | None, was_stopped: bool) -> TrialState:
    return TrialState.PRUNED if was_stopped else TrialState.FAIL if cost is None else TrialState.COMPLETE


def _distribution(name: str, axis: Axis) -> distributions.BaseDistribution:
    if isinstance(axis, Curve):
        return distributions.FloatDistribution(0, 1)
    if not isinstance(axis, Span):
        return distributions.CategoricalDistribution(range(length(name, axis)))
    if axis.step is not None:
        return distributions.IntDistribution(0, length(name, axis) - 1)
    if axis.whole:
        return distributions.IntDistribution(int(axis.low), int(axis.high), log=axis.log)
    return distributions.FloatDistribution(float(axis.low), float(axis.high), log=axis.log)


def _values(name: str, axis: Axis, drawn: float) -> Parameters:
    if isinstance(axis, Curve):
        return {name: axis.at(drawn)}
    if isinstance(axis, Span) and axis.step is None:
        return {name: str(drawn) if axis.whole else f"{drawn:.6g}"}
    return values_at(name, axis, int(drawn))


def _drawn(name: str, axis: Axis, parameters: Parameters) -> float | None:
    """The inverse of `_values`."""
    if not isinstance(axis, (Curve, Span)):
        places = range(length(name, axis))
        return next((n for n in places if values_at(name, axis, n).items() <= parameters.items()), None)
    if (number := as_number(str(parameters[name]))) is None:
        return None
    if isinstance(axis, Curve):
        sign, low, high = -1 if axis.power < 0 else 1, 0.0, 1.0
        for _ in range(40):
            middle = (low + high) / 2
            low, high = (middle, high) if sign * float(axis.at(middle)) < sign * number else (low, middle)
        return high if math.isclose(float(axis.at(high)), number, rel_tol=1e-4) else None
    if not float(axis.low) <= number <= float(axis.high):
        return None
    if axis.step is not None:
        return min(round((number - float(axis.low)) / float(axis.step)), length(name, axis) - 1)
    return round(number) if axis.whole else float(number)
