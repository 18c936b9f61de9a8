"""The trials of a sweep that Slurm has queued or running."""

from __future__ import annotations

import glob
import os
import time
from typing import NamedTuple

from bindlaunch.errors import counted
from bindlaunch.jobs.sweep import store
from bindlaunch.jobs.sweep.description import Sweep
from bindlaunch.jobs.sweep.history import known_trials
from bindlaunch.messages import say
from bindlaunch.slurm import client
from bindlaunch.userfile import read_text

SUBMISSIONS = "submissions"  # within a sweep's folder
JOB_ID_FILE, MANIFEST = "job-id", "manifest.json"  # within a submission's folder
POLL_S = 5.0


class Queued(NamedTuple):
    """What the array elements hold that are still waiting or running."""

    ids: set[str]
    turns: int  # trials that a bayes search may yet take


def queued_trials(submissions: str) -> Queued:
    paths = glob.glob(os.path.join(glob.escape(submissions), "*", JOB_ID_FILE))
    folders = {read_text(path, "job id", 1).strip(): os.path.dirname(path) for path in paths}
    elements = client.queued_elements() if folders else set()
    ids, turns = set[str](), 0
    for job in {job for job, _ in elements} & folders.keys():
        manifest = store.load(os.path.join(folders[job], MANIFEST), "parts")
        for index, part in enumerate(manifest["parts"]):
            if (job, str(index)) in elements:
                ids.update(trial["id"] for trial in part)
                turns += 0 if part else manifest["turns"]
    return Queued(ids, turns)


def wait_for_sweep(sweep: Sweep) -> bool:
    """Wait for the trials that earlier submissions still hold. Say whether every trial has then succeeded."""
    folder, ids = sweep.options.running.dir, {trial.id for trial in sweep.trials()}

    def held() -> int:
        queued = queued_trials(os.path.join(folder, SUBMISSIONS))
        return queued.turns if sweep.is_bayes else len(ids & queued.ids)

    if count := held():
        say(f"waiting for {counted(count, 'trial')} that Slurm has queued or running")
    while count:
        time.sleep(POLL_S)
        count = held()
    states = [store.TrialFolder(folder, trial.id).status()["state"] for trial in known_trials(sweep)]
    unstarted = (store.PENDING,) if sweep.options.stopping.target is not None else ()
    if unfinished := sum(state not in (store.SUCCEEDED, store.STOPPED, *unstarted) for state in states):
        say(f"{unfinished} of {counted(len(states), 'trial')} did not succeed; see `bindlaunch sweep {folder}`")
    return not unfinished
