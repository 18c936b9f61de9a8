"""What Slurm's queue says about jobs that we have submitted."""

from __future__ import annotations

import glob
import os
import subprocess
import time

from bindlaunch.errors import counted
from bindlaunch.jobs.sweep import store
from bindlaunch.jobs.sweep.description import Sweep
from bindlaunch.messages import say
from bindlaunch.userfile import read_text

SUBMISSIONS = "submissions"  # within a sweep's folder
JOB_ID_FILE = "job-id"
POLL_S = 5.0
ENDED_EARLY = ("CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "DEADLINE", "BOOT_FAIL", "OUT_OF_MEMORY")


def queued_trials(submissions: str) -> set[str]:
    """Return the ids of the trials in array elements that are still waiting or running."""
    paths = glob.glob(os.path.join(glob.escape(submissions), "*", JOB_ID_FILE))
    folders = {read_text(path, "job id", 1).strip(): os.path.dirname(path) for path in paths}
    if not folders:
        return set()
    elements: dict[str, set[str]] = {}
    for line in _squeue("--array", f"--user={os.getuid()}", "--format=%F %K"):
        job, _, index = line.partition(" ")
        elements.setdefault(job, set()).add(index.strip())
    return {
        trial["id"]
        for job in elements.keys() & folders.keys()
        for index, part in enumerate(store.load(os.path.join(folders[job], "manifest.json"), "parts")["parts"])
        if str(index) in elements[job]
        for trial in part
    }


def wait_for_sweep(sweep: Sweep) -> bool:
    """Wait for the trials that earlier submissions still hold. Say whether every trial has then succeeded."""
    folder, ids = sweep.options.running.dir, {trial.id for trial in sweep.trials()}
    submissions = os.path.join(folder, SUBMISSIONS)
    if queued := ids & queued_trials(submissions):
        say(f"waiting for {counted(len(queued), 'trial')} that Slurm has queued or running")
    while queued:
        time.sleep(POLL_S)
        queued &= queued_trials(submissions)
    unfinished = sum(store.TrialFolder(folder, each).status()["state"] != store.SUCCEEDED for each in ids)
    if unfinished:
        say(f"{unfinished} of {counted(len(ids), 'trial')} did not succeed; see `bindlaunch sweep --results`")
    return not unfinished


def early_end(job: str, cluster: str) -> str | None:
    """Return the state of a job that did not run to its end. sbatch --wait gives 0 for one that never began."""
    states = _squeue("--states=all", "--format=%T", f"--jobs={job}", *([f"--clusters={cluster}"] if cluster else []))
    return next((state for state in states if state in ENDED_EARLY), None)


def _squeue(*options: str) -> list[str]:
    try:
        done = subprocess.run(["squeue", "--noheader", *options], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return []
    return done.stdout.splitlines()
