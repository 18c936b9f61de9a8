"""What a sweep's folder knows from earlier runs: how to read its results, and what is left to do."""

from __future__ import annotations

import hashlib
import importlib.util
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bindlaunch.errors import InputError, counted
from bindlaunch.jobs.sweep import store
from bindlaunch.jobs.sweep.arguments import expand_home
from bindlaunch.jobs.sweep.description import Sweep, Trial, no_command
from bindlaunch.jobs.sweep.store import TrialFolder
from bindlaunch.messages import say
from bindlaunch.options.declaration import Given, among, as_given, options_of, read
from bindlaunch.options.jobs import MAX_TRIALS, Results, Running
from bindlaunch.planning.target import find_target

MEMORY_FILE = "sweep.json"
SCRIPT_BYTES = 1 << 24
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
    running = sweep.options.running
    if asked := among(sweep.given, options_of(Results)):
        store.save(os.path.join(running.dir, MEMORY_FILE), {"options": asked})
    for trial in due if running.rerun or (running.retry_failed and sweep.is_bayes) else ():
        TrialFolder(running.dir, trial.id).ask_again()


def due_trials(sweep: Sweep) -> list[Trial]:
    if not sweep.command:
        raise no_command()
    if sweep.count > MAX_TRIALS:
        raise InputError(
            f"the grid has {sweep.count} points, and {MAX_TRIALS} can be run", remedy="use --search-type random"
        )
    if sweep.is_bayes or sweep.options.stopping.early_stop:
        _require_optuna()
    running, script, due, outdated = sweep.options.running, script_of(sweep), [], 0
    for trial in known_trials(sweep):
        status = TrialFolder(running.dir, trial.id).status()
        if running.rerun or store.is_due(status, running.retries, running.retry_failed):
            due.append(trial)
        else:
            outdated += status["attempts"][-1].get("script", script.digest) != script.digest
    if outdated:
        say(f"{script.path} has changed since {counted(outdated, 'finished trial')} ran; --rerun runs them again")
    return due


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


class Script(NamedTuple):
    path: str
    digest: str | None


def script_of(sweep: Sweep) -> Script:
    path = find_target([expand_home(word) for word in sweep.command], sweep.launch, os.environ).program[-1]
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return Script(path, None)
    with open(path, "rb") as file:
        return Script(path, hashlib.sha256(file.read(SCRIPT_BYTES)).hexdigest()[:16])


def trials_to_show(sweep: Sweep) -> Iterable[Trial]:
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
    places = {frozenset(trial.parameters.items()): place for place, trial in enumerate(trials)}
    placed = ((places.get(frozenset(trial.parameters.items())), trial) for trial in stored)
    return [trial for _, trial in sorted(pair for pair in placed if pair[0] is not None)]


def _stored_in_sweep(sweep: Sweep) -> Iterator[Trial]:
    """Yield the folder's trials that differ from the sweep's in nothing but the values of the axes."""
    folder = sweep.options.running.dir
    for trial in store.stored_trials(folder) if os.path.isdir(folder) else ():
        ours = sweep.recipe.trial({name: trial.parameters.get(name) for name in sweep.axes})
        if ours.id == trial.id if sweep.command else ours.parameters == trial.parameters:
            yield trial
