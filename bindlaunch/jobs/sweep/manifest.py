"""The frozen list of trials that a job array's indices point into, so that editing the grid changes no queued job."""

from __future__ import annotations

import os
from collections.abc import Sequence

from bindlaunch.errors import InputError
from bindlaunch.jobs.sweep import store
from bindlaunch.jobs.sweep.description import Sweep, Trial
from bindlaunch.options.declaration import (
    Given,
    read,
)
from bindlaunch.options.jobs import Running


def save_manifest(path: str, sweep: Sweep, parts: Sequence[Sequence[Trial]]) -> None:
    common = {
        "command": sweep.command,
        "device_parameters": sweep.by_device,
        "options": sweep.given,
        "axes": sweep.axes,
    }
    store.save(path, {**common, "parts": [[trial._asdict() for trial in part] for part in parts]})


def load_part(path: str, index: int) -> Sweep:
    manifest = store.load(path, "command", "device_parameters", "options", "axes", "parts")
    if index >= len(manifest["parts"]):
        raise InputError(
            f"{path} has parts 0 to {len(manifest['parts']) - 1}, not {index}", remedy="submit the sweep again"
        )
    trials = [Trial(trial["id"], store.restored(trial["parameters"])) for trial in manifest["parts"][index]]
    by_device = {model: store.restored(case) for model, case in manifest["device_parameters"].items()}
    given = _given(manifest)
    return Sweep(tuple(manifest["command"]), by_device, given, tuple(manifest["axes"]), len(trials), lambda: trials)


def failures_so_far(path: str) -> int:
    """Count the trials that have failed in any part, which --max-failures needs."""
    manifest = store.load(path, "options", "parts")
    running = read(Running, _given(manifest))
    if not running.max_failures:
        return 0
    folder, submitted = running.dir, os.path.getmtime(path)
    statuses = (store.TrialFolder(folder, trial["id"]).status() for part in manifest["parts"] for trial in part)
    return sum(status["state"] == store.FAILED and status["attempts"][-1]["ended"] > submitted for status in statuses)


def _given(manifest: store.Document) -> Given:
    return {name: tuple(typed) if isinstance(typed, list) else typed for name, typed in manifest["options"].items()}
