"""The frozen list of trials that a job array's indices point into, so that editing the grid changes no queued job."""

from __future__ import annotations

import os
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from bindlaunch.errors import InputError
from bindlaunch.jobs.curves import Curve
from bindlaunch.jobs.grid import Axis, Linked, Span
from bindlaunch.jobs.jobfile import Dialect
from bindlaunch.jobs.sweep import store
from bindlaunch.jobs.sweep.description import Recipe, Sweep, Trial, settings_of
from bindlaunch.options.declaration import read
from bindlaunch.options.jobs import Running


def save_manifest(path: str, sweep: Sweep, parts: Sequence[Sequence[Trial]], turns: int) -> None:
    """A bayes search has empty parts, each of which takes up to `turns` trials as they come."""
    manifest = {
        "format": store.NEWEST_FORMAT,
        "command": sweep.command,
        "device_parameters": sweep.by_device,
        "options": sweep.given,
        "axes": sweep.axes,
        "recipe": recipe_document(sweep.recipe),
        "dialect": sweep.dialect._asdict(),
        "step": sweep.step,
        "settings": sweep.settings,
        "turns": turns,
        "parts": [[trial._asdict() for trial in part] for part in parts],
    }
    store.save(path, manifest, private=True)


def load_part(path: str, index: int) -> Sweep:
    manifest = store.load(path, "command", "device_parameters", "options", "axes", "parts")
    if index >= len(manifest["parts"]):
        raise InputError(
            f"{path} has parts 0 to {len(manifest['parts']) - 1}, not {index}", remedy="submit the sweep again"
        )
    trials = [Trial(**store.restored(trial)) for trial in manifest.pop("parts")[index]]
    common = store.restored(manifest)
    recipe = Recipe(**common.get("recipe", {}))
    return Sweep(
        common["command"],
        common["device_parameters"],
        common["options"],
        common["axes"],
        len(trials) or common["turns"],
        lambda: trials,
        recipe._replace(axes={name: _axis(*entry) for name, entry in common.get("recipe", {}).get("axes", {}).items()}),
        Dialect(**common.get("dialect", {})),
        common.get("step", ()),
        common["settings"] if "settings" in common else settings_of(common["options"], common["device_parameters"]),
    )


def recipe_document(recipe: Recipe) -> store.Document:
    def entry(axis: Axis) -> tuple[object, ...]:
        if isinstance(axis, Span):
            return "Span", str(axis.low), str(axis.high), axis.step and str(axis.step), axis.log, axis.whole
        return type(axis).__name__, *axis

    return {**recipe._asdict(), "axes": {name: entry(axis) for name, axis in recipe.axes.items()}}


def _axis(kind: str, *fields: Any) -> Axis:
    if kind == "Span":
        low, high, step, log, whole = fields
        return Span(Decimal(low), Decimal(high), step and Decimal(step), log, whole, "the manifest")
    return Linked(*fields) if kind == "Linked" else Curve(*fields) if kind == "Curve" else fields


def failures_so_far(path: str) -> int:
    """Count the trials that have failed in any part, which --max-failures needs."""
    manifest = store.load(path, "options", "parts")
    running = read(Running, store.restored(manifest["options"]))
    if not running.max_failures:
        return 0
    folder, submitted = running.dir, os.path.getmtime(path)
    ids = [trial["id"] for part in manifest["parts"] for trial in part] or os.listdir(folder)
    statuses = (store.TrialFolder(folder, each).status() for each in ids)
    return sum(status["state"] == store.FAILED and status["attempts"][-1]["ended"] > submitted for status in statuses)
