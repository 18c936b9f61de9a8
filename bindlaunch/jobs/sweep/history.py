"""What a sweep's folder knows from earlier runs: how to read its results, and what is left to do."""

from __future__ import annotations

import importlib.util
import os
from collections import Counter
from collections.abc import Iterable, Iterator

from bindlaunch.errors import InputError, abridged, counted, excerpt
from bindlaunch.jobs.curves import Curve
from bindlaunch.jobs.grid import Span, length, values_at
from bindlaunch.jobs.sweep import store
from bindlaunch.jobs.sweep.description import Sweep, Trial, no_command
from bindlaunch.jobs.sweep.store import TrialFolder
from bindlaunch.jobs.sweep.versions import Versions
from bindlaunch.jobs.sweep.words import Masks
from bindlaunch.messages import say
from bindlaunch.options.declaration import Given, among, as_given, options_of, read
from bindlaunch.options.jobs import MAX_TRIALS, Results, Running

MEMORY_FILE = "sweep.json"
MOST_PENDING_ROWS = 10_000


def recalled(given: Given) -> Given:
    """Add the options of the results that the folder remembers. Patterns add up, and otherwise the new ones win."""
    path = os.path.join(read(Running, given).dir, MEMORY_FILE)
    if not os.path.isfile(path):
        return given
    stored = among(store.load(path, "options")["options"], options_of(Results))
    try:
        read(Results, old := as_given(stored, options_of(Results)))
    except InputError as error:
        raise error.about(path) from None
    patterns = [f"{name}={pattern.pattern}" for each in (old, given) for name, pattern in read(Results, each).metric]
    latest = {text.partition("=")[0]: text for text in patterns}
    return {**old, **given, **as_given({"metric": list(latest.values())}, options_of(Results))}


def prepare_folder(sweep: Sweep, due: list[Trial]) -> None:
    """Note what this run asks for, so that it holds for whoever carries on."""
    running, versions = sweep.options.running, Versions(sweep)
    versions.create_key()
    if asked := among(sweep.given, options_of(Results)):
        store.save(os.path.join(running.dir, MEMORY_FILE), {"options": asked})
    for trial in due if running.rerun or (running.retry_failed and sweep.is_bayes) else ():
        TrialFolder(running.dir, trial.id).ask_again()
    for trial, status in _with_results(sweep, due):
        attempt = status["attempts"][-1]
        noted = {} if "version" in attempt else {"version": versions.save(versions.inferred(trial, attempt))}
        if running.keep_results and versions.changes(trial, attempt):
            noted["kept_for"] = versions.save(versions.of(trial))
        if noted:
            attempt.update(noted)
            store.save(TrialFolder(running.dir, trial.id).file("status.json"), status)


def due_trials(sweep: Sweep) -> list[Trial]:
    """Return the trials to run. Refuse to mix their results with those of other code or settings."""
    due, running = unfinished_trials(sweep), sweep.options.running
    versions = Versions(sweep)
    finished = () if running.keep_results else _with_results(sweep, due)
    if changes := [each for trial, status in finished if (each := versions.changes(trial, status["attempts"][-1]))]:
        names = list(dict.fromkeys(name for each in changes for name in each))
        raise InputError(
            f"{abridged(names)} {'has' if len(names) == 1 else 'have'} changed since "
            f"{counted(len(changes), 'finished trial')} ran",
            remedy="--rerun runs all again, --keep-results accepts their results, and another --dir keeps both",
        )
    return due


def unfinished_trials(sweep: Sweep) -> list[Trial]:
    if not sweep.command:
        raise no_command()
    if sweep.count > MAX_TRIALS:
        raise InputError(
            f"the grid has {sweep.count} points, and {MAX_TRIALS} can be run", remedy="use --search-type random"
        )
    if sweep.is_bayes or sweep.options.stopping.early_stop:
        _require_optuna()
    running = sweep.options.running
    return [
        trial
        for trial in known_trials(sweep)
        if store.is_due(TrialFolder(running.dir, trial.id).status(), running.retries, running.retry_failed)
        or running.rerun
    ]


def _with_results(sweep: Sweep, due: list[Trial]) -> Iterator[tuple[Trial, store.Document]]:
    """Yield the trials whose results stay, each with its status."""
    folder, ids = sweep.options.running.dir, {trial.id for trial in due}
    for trial in known_trials(sweep) if sweep.is_bayes or len(ids) < sweep.count else ():
        status = {} if trial.id in ids else TrialFolder(folder, trial.id).status()
        if status.get("state") in (store.SUCCEEDED, store.STOPPED) and "again" not in status:
            yield trial, status


def require_booleans(sweep: Sweep) -> None:
    """Leaving a flag out passes `false` only if that is the program's default, which we cannot know."""
    running = sweep.options.running
    if sweep.dialect.origin != "bindlaunch" or sweep.options.grid.style == "hydra" or "booleans" in sweep.given:
        return
    listed = ((name, axis) for name, axis in sweep.recipe.axes.items() if not isinstance(axis, (Span, Curve)))
    points = [values_at(name, axis, place) for name, axis in listed for place in range(length(name, axis))]
    points += [sweep.recipe.defaults, *sweep.by_device.values()]
    names = {name: None for point in points for name, value in point.items() if value is False}
    if not (names and (unfinished_trials(sweep) or yet_to_propose(sweep))):
        return
    # The ids of trials that have begun stand for flags, so a sweep that goes on has chosen.
    for trial in known_trials(sweep) if not running.rerun else ():
        if os.path.exists(TrialFolder(running.dir, trial.id).file("status.json")):
            names = {name: None for name in names if trial.parameters.get(name, False) is not False}
    for name in names:
        flag = name if name.startswith("-") else f"--{name}"
        raise InputError(
            f"{excerpt(name)} is false, which can be passed in two ways",
            remedy=f"under `sweep:`, write `booleans: flag` to leave {flag} out, or `booleans: value` for "
            f"`{flag} false` (or give --booleans)",
        )


def _require_optuna() -> None:
    if not importlib.util.find_spec("optuna"):
        raise InputError("a bayes search and --early-stop need Optuna", remedy="pip install 'bindlaunch[search]'")


def known_trials(sweep: Sweep) -> Iterable[Trial]:
    return _stored_in_sweep(sweep) if sweep.is_bayes else sweep.trials()


def yet_to_propose(sweep: Sweep) -> int:
    """Return how many trials a bayes search has still to choose."""
    return max(0, (sweep.options.grid.trials or 0) - sum(1 for _ in _stored_in_sweep(sweep))) if sweep.is_bayes else 0


def summary(states: Counter[str], has_run: bool) -> str:
    text = ", ".join(f"{count} {state}" for state, count in states.items()) or "there is no trial to run"
    if states[store.FAILED]:
        text += "; --retry-failed runs the failed ones again"
    return text if has_run or not states else f"nothing ran: {text}; --rerun runs all again"


def trials_to_show(sweep: Sweep) -> Iterable[Trial]:
    return map(Masks(sweep).trial, _trials_to_show(sweep))


def _trials_to_show(sweep: Sweep) -> Iterable[Trial]:
    """Without the command, which is part of an id, trials are told by their parameters."""
    folder = sweep.options.running.dir
    started = set(os.listdir(folder)) if os.path.isdir(folder) else set()
    if not sweep.is_bayes and sweep.count > len(started) + MOST_PENDING_ROWS:
        say(f"of {sweep.count} trials, only those that have run are shown")
        return _stored_in_sweep(sweep)
    trials = list(known_trials(sweep))
    if sweep.is_bayes or any(trial.id in started for trial in trials):
        return trials
    stored = list(store.stored_trials(folder))
    if sweep.command and stored:
        say(f"none of these trials has run in {folder}; `sweep {folder} --results` shows the {len(stored)} that have")
    if sweep.command:
        return trials
    masks = Masks(sweep)
    places = {_point(trial, masks): place for place, trial in enumerate(trials)}
    placed = ((places.get(_point(trial, masks)), trial) for trial in stored)
    return [trial for _, trial in sorted(pair for pair in placed if pair[0] is not None)]


def _stored_in_sweep(sweep: Sweep) -> Iterator[Trial]:
    """Yield the folder's trials that differ from the sweep's in nothing but the values of the axes."""
    folder, masks = sweep.options.running.dir, Masks(sweep)
    for trial in store.stored_trials(folder) if os.path.isdir(folder) else ():
        ours = sweep.recipe.trial({name: trial.parameters.get(name) for name in sweep.axes})
        if ours.id == trial.id if sweep.command else _point(ours, masks) == _point(trial, masks):
            yield ours._replace(id=trial.id)  # whose parameters are not masked


def _point(trial: Trial, masks: Masks) -> object:
    return frozenset(masks.trial(trial).parameters.items())
