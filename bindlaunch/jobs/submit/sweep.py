"""The batch job of a job file: an array over its unfinished trials, or else one launch."""

from __future__ import annotations

import os

from bindlaunch import userfile
from bindlaunch.environment.placeholders import RANK_PLACEHOLDERS
from bindlaunch.errors import InputError, counted
from bindlaunch.jobs.submit.batch import Batch
from bindlaunch.jobs.submit.launch import ENV_OPTION, JOBS_FOLDER, check_launch, launch_batch, launch_words
from bindlaunch.jobs.submit.queue import MANIFEST, SUBMISSIONS, queued_trials
from bindlaunch.jobs.submit.resources import (
    Directives,
    ListNodes,
    cores_for_devices,
    device_count,
    directives,
    trials_at_once,
)
from bindlaunch.jobs.submit.rounds import saving_s
from bindlaunch.jobs.submit.script import Commands, launcher, launcher_outside_image, step_words
from bindlaunch.jobs.sweep import history
from bindlaunch.jobs.sweep.arguments import expand_home
from bindlaunch.jobs.sweep.description import Sweep, Trial, env_option, no_command
from bindlaunch.jobs.sweep.manifest import save_manifest
from bindlaunch.jobs.sweep.runner import lock_sweep
from bindlaunch.jobs.sweep.words import TrialWords
from bindlaunch.notes import Notes
from bindlaunch.options import values
from bindlaunch.options.declaration import among, given_by, without
from bindlaunch.options.jobs import TRIAL_OPTIONS, Running, Slurm
from bindlaunch.options.launch import Program
from bindlaunch.options.placement import Placement
from bindlaunch.options.supervision import Output, Supervision


def is_array(slurm: Slurm, sweep: Sweep) -> bool:
    """Say whether a job file becomes a job array, whose trials the sweep's folder keeps track of."""
    return not _has_steps(slurm) or bool(sweep.axes or sweep.by_device or sweep.dialect.origin == "wandb")


def _has_steps(slurm: Slurm) -> bool:
    """A trial that spans nodes, or uses MPI, is a step of srun. Other trials run side by side within one."""
    return slurm.nodes not in (None, 1) or bool(slurm.mpi)


def array_batch(slurm: Slurm, sweep: Sweep, name: str, list_nodes: ListNodes, notes: Notes) -> Batch | None:
    """Return nothing if no trial is left to do."""
    if slurm.avoid_blamed:
        raise InputError("--avoid-blamed is for one launch, not for an array", remedy="give --retries in its place")
    if _has_steps(slurm):  # these then say how many ranks a trial has
        size_of_trial = {"--nodes": str(slurm.nodes or 1), "--gpus": slurm.gpus or slurm.gres or "0"}
        sweep = sweep._replace(settings={**sweep.settings, **size_of_trial})
    running, launch, array = sweep.options.running, sweep.launch, slurm.array
    submissions = os.path.join(running.dir, SUBMISSIONS)
    due, count = _left_to_submit(sweep, submissions, notes)
    check_launch(slurm, launch, [expand_home(word) for word in sweep.command])
    is_packed = bool(sweep.axes) and not _has_steps(slurm)
    room = trials_at_once(slurm, running, launch.placement) if is_packed else 1
    size = max(array.trials_per_job or room, -(-count // array.max_array_size))
    share = cores_for_devices(slurm, launch.placement, list_nodes, notes)
    asked = _with_signal_to_sweep(slurm, directives(slurm, launch, share, min(room, size) if is_packed else None))
    if not count:
        return None
    parts = [[] if sweep.is_bayes else due[start : start + size] for start in range(0, count, size)]
    asked["array"] = f"0-{len(parts) - 1}" + (f"%{array.max_running}" if array.max_running else "")
    element = _for_elements(slurm, sweep, asked)
    notes.remark(f"{counted(count, 'trial')} to do, in an array of {len(parts)}")

    def commands(folder: str) -> Commands:
        program = launcher_outside_image(slurm) if element.step else launcher(slurm)
        return Commands(
            [*program, "sweep", f"--manifest={folder}/{MANIFEST}", "--part"], starts_steps=bool(element.step)
        )

    def reserve(stem: str) -> str:
        lock_sweep(running.dir, beside_others=True).release()
        history.prepare_folder(sweep, due)
        folder = userfile.new_folder(stem)
        save_manifest(os.path.join(folder, MANIFEST), element, parts, size)
        return folder

    return Batch(slurm, asked, name, submissions, commands, reserve)


def _left_to_submit(sweep: Sweep, submissions: str, notes: Notes) -> tuple[list[Trial], int]:
    """Return the trials and their number. That of a bayes search includes those that it has yet to propose."""
    due, queued = history.due_trials(sweep), queued_trials(submissions)
    wanted = len(due) + history.yet_to_propose(sweep)
    due = [trial for trial in due if trial.id not in queued.ids]
    count = max(0, wanted - queued.turns) if sweep.is_bayes else len(due)
    if count < wanted:
        notes.remark(f"leaving out {counted(wanted - count, 'trial')} that Slurm has queued or running already")
    return due, count


def _with_signal_to_sweep(slurm: Slurm, asked: Directives) -> Directives:
    """A sweep that starts steps must hear the warning itself, or a trial that saves and leaves would seem finished."""
    if not (slurm.signal and _has_steps(slurm)):
        return asked
    if not (name := slurm.signal.name).startswith("USR"):
        raise InputError(f"srun cannot pass {name} on to trials that span nodes", remedy="warn them with USR1")
    return {**asked, "signal": "B:" + (asked["signal"] or "").removeprefix("B:")}


def _for_elements(slurm: Slurm, sweep: Sweep, asked: Directives) -> Sweep:
    """Return the sweep as the array's elements are to run it."""
    placement, grace = sweep.launch.placement, sweep.launch.supervision.grace
    implied: list[Placement | Supervision] = []
    if (devices := device_count(slurm, placement)) and sweep.by_device and not placement.devices_per_rank:
        # Accelerators were asked for, so a node that shows none must not fall back to its CPUs.
        is_shared = (sweep.axes and not _has_steps(slurm)) or placement.nproc_per_node
        implied.append(Placement(devices_per_rank=1 if is_shared else devices))
    if end := slurm.signal:  # the end is near: trials may save, count as interrupted, and are followed by no others
        signals = values.signals(end.name)
        implied.append(Supervision(signals_to_handle=signals, grace=saving_s(slurm) if grace is None else grace))
        implied.append(Supervision(warn_with=signals if slurm.continue_ and not _has_steps(slurm) else ()))
    # The folder has noted which trials are to run again.
    noted = given_by(Running(rerun=True, retry_failed=sweep.is_bayes))
    given = without({**sweep.given, **given_by(*implied)}, noted)
    if not _has_steps(slurm):
        return sweep._replace(given=given)
    # The sweep fills in each trial's variables, and leaves the ranks' placeholders to the launchers.
    launch = {**without(among(given, TRIAL_OPTIONS), ENV_OPTION), **given_by(Program(expand=True), Output(label=True))}
    return sweep._replace(given=given, step=(*step_words(asked, slurm), *launch_words(slurm, launch)))


def single_batch(slurm: Slurm, sweep: Sweep, list_nodes: ListNodes, notes: Notes) -> Batch:
    """A job file that is one run on several nodes is an ordinary launch."""
    if not sweep.command:
        raise no_command()
    (trial,) = sweep.trials()
    words = TrialWords(sweep)
    target = [expand_home(word) for word in words.of(trial, sweep.command)]
    env = tuple(f"{name}={value}" for name, value in words.env(trial, None).items())
    launch = {**among(sweep.given, TRIAL_OPTIONS), **env_option(env)}
    if any(name in word for word in target[len(sweep.command) :] for name in RANK_PLACEHOLDERS):
        launch.update(given_by(Program(expand=True)))
    trial_dir = os.path.abspath(os.path.join(sweep.options.running.dir, trial.id))

    def reserve(stem: str) -> str:
        if any(trial_dir in word for word in (*target, *env)):
            with userfile.os_errors(f"cannot create {trial_dir}"):
                os.makedirs(trial_dir, exist_ok=True)
        return userfile.new_folder(stem)

    return launch_batch(slurm, launch, target, JOBS_FOLDER, list_nodes, notes)._replace(reserve=reserve)
