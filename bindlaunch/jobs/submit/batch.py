"""A batch job for one launch, or an array for a sweep's unfinished trials."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from bindlaunch import userfile
from bindlaunch.environment.placeholders import RANK_PLACEHOLDERS
from bindlaunch.errors import InputError, counted
from bindlaunch.jobs.jobfile import split_command
from bindlaunch.jobs.submit.foresight import foresee
from bindlaunch.jobs.submit.nodes import cores_beside, is_configured
from bindlaunch.jobs.submit.queue import SUBMISSIONS, queued_trials
from bindlaunch.jobs.submit.resources import (
    device_count,
    directives,
    is_exclusive,
    known_ranks,
    node_count,
    trials_at_once,
    with_table_shape,
)
from bindlaunch.jobs.submit.rounds import saving_s
from bindlaunch.jobs.submit.script import Body, script_text, step_words
from bindlaunch.jobs.sweep import history
from bindlaunch.jobs.sweep.arguments import expand_home
from bindlaunch.jobs.sweep.description import Sweep, env_option
from bindlaunch.jobs.sweep.manifest import save_manifest
from bindlaunch.jobs.sweep.placing import no_command
from bindlaunch.jobs.sweep.runner import lock_sweep
from bindlaunch.jobs.sweep.words import TrialWords
from bindlaunch.messages import say
from bindlaunch.options import values
from bindlaunch.options.declaration import (
    Given,
    among,
    as_words,
    given_by,
    read,
    without,
)
from bindlaunch.options.jobs import TRIAL_OPTIONS, EndSignal, Running, Slurm
from bindlaunch.options.launch import LaunchOptions, Nodes, Program
from bindlaunch.options.placement import Placement
from bindlaunch.options.supervision import Output, Supervision
from bindlaunch.planning.target import interpreter

JOBS_FOLDER = "bindlaunch-jobs"
OUR_LAUNCHER = (sys.executable, "-m", "bindlaunch")
ENV_OPTION = env_option(("ANY=any",))


class Batch(NamedTuple):
    directives: dict[str, str | None]
    text: str
    folder: str  # of the script and the logs


class Words(NamedTuple):
    """What a script gives to bindlaunch."""

    main: Sequence[str] = ()
    blame: Sequence[str] = ()


def launch_batch(slurm: Slurm, given: Given, target: Sequence[str], folder: str, save: bool) -> Batch:
    launch = with_table_shape(slurm, read(LaunchOptions, given))
    asked = _request(slurm, launch, save)
    foresee(slurm, launch, target, node_count(slurm, launch), known_ranks(slurm, launch))

    def logs(home: str) -> str | None:
        """The verdict needs each node's record."""
        return launch.supervision.output.log_dir or os.path.join(home, "logs") if slurm.avoid_blamed else None

    def words(home: str) -> Words:
        kept = given_by(Output(log_dir=logs(home)))
        blame = ["submit", f"--blamed-in={logs(home)}", "--since"] if kept else []
        return Words([*_launch_words(slurm, {**given, **kept}), "--", *target], blame)

    return _batch(asked, slurm, os.path.basename(target[0]), folder, words, save)


def _launch_words(slurm: Slurm, given: Given) -> list[str]:
    fixed = None if read(Nodes, given).is_elastic else values.NodeRange(1, 1)
    counted_by_slurm = given_by(Nodes(nnodes=fixed), Placement(nproc_per_node=1 if slurm.mpi else None))
    # Ranks that the warning stops have until the end to save, and so have the peers of one that leaves on it.
    is_stopped = slurm.signal and (slurm.signal.name in ("TERM", "INT") or slurm.continue_) and not slurm.mpi
    grace = given_by(Supervision(grace=saving_s(slurm) if is_stopped else None))
    return ["exec" if slurm.mpi else "run", *as_words(without({**grace, **given}, counted_by_slurm))]


def _request(slurm: Slurm, launch: LaunchOptions, save: bool, trials: int | None = None) -> dict[str, str | None]:
    placement, asked = launch.placement, directives(slurm, launch, None, trials)
    if slurm.cores or placement.cores_per_rank or is_exclusive(slurm) or not device_count(slurm, placement):
        return asked
    share = cores_beside(slurm, placement) if save or is_configured() else None
    if share is None:
        say("Slurm does not say how many cores go with the devices, so each gets one; --cores N asks for more")
    return directives(slurm, launch, share, trials)


def _spans(slurm: Slurm) -> bool:
    return slurm.nodes not in (None, 1) or bool(slurm.mpi)


def is_array(slurm: Slurm, sweep: Sweep) -> bool:
    """Say whether a job file becomes a job array, whose trials the sweep's folder keeps track of."""
    return not _spans(slurm) or bool(sweep.axes or sweep.by_device or sweep.dialect.origin == "wandb")


def sweep_batch(slurm: Slurm, sweep: Sweep, name: str, save: bool) -> Batch | None:
    """Return nothing if no trial is left to do."""
    if not is_array(slurm, sweep):
        return _single_batch(slurm, sweep, save)
    if slurm.avoid_blamed:
        raise InputError("--avoid-blamed is for one launch, not for an array", remedy="see --retries")
    running, launch, array = sweep.options.running, sweep.launch, slurm.array
    submissions, due = os.path.join(running.dir, SUBMISSIONS), history.due_trials(sweep)
    words = [expand_home(word) for word in sweep.command]
    foresee(slurm, launch, words, node_count(slurm, launch), known_ranks(slurm, launch))
    wanted = len(due) + history.yet_to_propose(sweep)
    if save and wanted:
        lock_sweep(running.dir, beside_others=True).release()
    busy = queued_trials(submissions)
    due = [trial for trial in due if trial.id not in busy.ids]
    count = max(0, wanted - busy.turns) if sweep.is_bayes else len(due)
    if count < wanted:
        say(f"leaving out {counted(wanted - count, 'trial')} that Slurm has queued or running already")
    devices, is_packed = device_count(slurm, launch.placement), bool(sweep.axes) and not _spans(slurm)
    room = trials_at_once(array, running, launch.placement, devices) if is_packed else 1
    size = max(array.trials_per_job or room, -(-count // array.max_array_size))
    asked = _request(slurm, launch, save, min(room, size) if is_packed else None)
    if _spans(slurm) and slurm.signal:
        asked["signal"] = _through_the_sweep(slurm.signal, asked["signal"] or "")
    if not count:
        return None
    if save:
        history.prepare_folder(sweep, due)
    sweep = _for_elements(slurm, sweep, asked, devices)
    parts = [[] if sweep.is_bayes else due[start : start + size] for start in range(0, count, size)]
    asked["array"] = f"0-{len(parts) - 1}" + (f"%{array.max_running}" if array.max_running else "")

    def element(folder: str) -> Words:
        manifest = os.path.join(folder, "manifest.json")
        if save:
            save_manifest(manifest, sweep, parts, size)
        return Words(["sweep", f"--manifest={manifest}", "--part"])

    say(f"{counted(count, 'trial')} to do, in an array of {len(parts)}")
    return _batch(asked, slurm, name, submissions, element, save)


def _through_the_sweep(signal: EndSignal, asked: str) -> str:
    """A sweep that starts steps must hear the warning itself, or a trial that saves and leaves would seem finished."""
    if not signal.name.startswith("USR"):
        raise InputError(f"srun cannot pass {signal.name} on to trials that span nodes", remedy="warn them with USR1")
    return "B:" + asked.removeprefix("B:")


def _for_elements(slurm: Slurm, sweep: Sweep, asked: dict[str, str | None], devices: int) -> Sweep:
    placement, grace = sweep.launch.placement, sweep.launch.supervision.grace
    implied: list[NamedTuple] = []
    if devices and sweep.by_device and not placement.devices_per_rank:
        # Accelerators were asked for, so a node that shows none must not fall back to its CPUs.
        is_shared = (sweep.axes and not _spans(slurm)) or placement.nproc_per_node
        implied.append(Placement(devices_per_rank=1 if is_shared else devices))
    if end := slurm.signal:  # the end is near: trials may save, count as interrupted, and are followed by no others
        signals = values.signals(end.name)
        implied.append(Supervision(signals_to_handle=signals, grace=saving_s(slurm) if grace is None else grace))
    # The folder has noted which trials are to run again.
    noted = given_by(Running(rerun=True, retry_failed=sweep.is_bayes))
    given = without({**sweep.given, **given_by(*implied)}, noted)
    if not _spans(slurm):
        return sweep._replace(given=given)
    # The sweep fills in each trial's variables, and leaves the ranks' placeholders to the launchers.
    launch = {**without(among(given, TRIAL_OPTIONS), ENV_OPTION), **given_by(Program(expand=True))}
    launch.update(given_by(Supervision(output=Output(label=True))))
    step = (*step_words(asked, slurm, os.getcwd()), *_launcher(slurm), *_launch_words(slurm, launch))
    return sweep._replace(given=given, step=step)


def _single_batch(slurm: Slurm, sweep: Sweep, save: bool) -> Batch:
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
    folder = os.path.abspath(os.path.join(sweep.options.running.dir, trial.id))
    if save and any(folder in word for word in target):  # {trial_dir}
        with userfile.os_errors(f"cannot create {folder}"):
            os.makedirs(folder, exist_ok=True)
    return launch_batch(slurm, launch, target, JOBS_FOLDER, save)


def _batch(
    asked: dict[str, str | None], slurm: Slurm, name: str, parent: str, words: Callable[[str], Words], save: bool
) -> Batch:
    name = slurm.job_name or name
    folder = os.path.join(parent, f"{time.strftime('%Y%m%d-%H%M%S')}-{re.sub(r'[^A-Za-z0-9_.-]', '_', name)[:40]}")

    def made(folder: str, command: Words) -> Batch:
        home = os.path.abspath(folder) if save else "."
        # Slurm reads % in a log's name as a pattern, and does not create its folder.
        logs = home.replace("%", "%%")
        log = f"{logs}/slurm-{'%A_%a' if 'array' in asked else '%j'}.out"
        everything: dict[str, str | None] = {"job-name": name, "output": log, **asked}
        starts_steps = "array" in asked and _spans(slurm)
        outside = OUR_LAUNCHER if slurm.container_image else _launcher(slurm)  # for what runs in the script itself
        main = [*(outside if starts_steps else _launcher(slurm)), *command.main]
        blame = command.blame and [*outside, *command.blame]
        body = Body(
            os.getcwd(), home, _variables(slurm), main, "array" in asked, starts_steps, _active_bin(slurm), blame
        )
        return Batch(everything, script_text(everything, slurm, body), folder)

    if "\\" in os.path.abspath(folder):
        raise InputError(
            f"Slurm cannot write a log below {os.path.abspath(parent)}, which has a backslash",
            remedy="choose another --dir",
        )
    made(folder, Words())  # whatever cannot be written is refused before a folder is left behind
    if save:
        folder = userfile.new_folder(folder)
    return made(folder, words(os.path.abspath(folder)))


def _launcher(slurm: Slurm) -> Sequence[str]:
    if slurm.launcher:
        return split_command(slurm.launcher)
    return ["bindlaunch"] if slurm.container_image else OUR_LAUNCHER


def _active_bin(slurm: Slurm) -> str | None:
    """A login shell and its modules would put their own Python before the environment that is active here."""
    conda = os.environ.get("CONDA_PREFIX") if os.environ.get("CONDA_DEFAULT_ENV") != "base" else None
    active = os.environ.get("VIRTUAL_ENV") or conda
    return os.path.join(active, "bin") if active and slurm.modules and not slurm.container_image else None


def _variables(slurm: Slurm) -> dict[str, str]:
    """Scripts run with the Python that modules, setup lines or the image bring, or else as they would here."""
    if slurm.modules or slurm.setup or slurm.container_image:
        return {"PYTHON_EXEC": os.environ.get("PYTHON_EXEC") or "python3"}
    python = interpreter(os.environ)
    return {} if python == sys.executable else {"PYTHON_EXEC": python}
