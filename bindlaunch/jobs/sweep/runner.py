"""Keep every slot busy with the trials that are due. Each trial is a job with a supervisor of its own."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from bindlaunch.context.model import DEFAULT_PORT
from bindlaunch.errors import InputError, LaunchError, counted
from bindlaunch.jobs.progress import Progress
from bindlaunch.jobs.sweep import store
from bindlaunch.jobs.sweep.description import Sweep, Trial
from bindlaunch.jobs.sweep.placing import Placer, no_command, plan_sweep
from bindlaunch.jobs.sweep.store import Lock, TrialFolder
from bindlaunch.launch.supervise.launcher import Launcher
from bindlaunch.messages import say
from bindlaunch.options.jobs import MAX_TRIALS
from bindlaunch.options.supervision import Supervision
from bindlaunch.planning.host import usable_topology
from bindlaunch.planning.reserve import claim_port, reserve
from bindlaunch.policies.slots import Slot
from bindlaunch.userfile import os_errors

SOME_FAILED = 1
LOCK_PATIENCE_S = 3.0  # after a SIGKILL, the last run's supervisors need a moment to end their trials


class _Running(NamedTuple):
    trial: Trial
    folder: TrialFolder
    lock: Lock
    slot: Slot
    port: int


def due_trials(sweep: Sweep) -> list[Trial]:
    if not sweep.command:
        raise no_command()
    if sweep.count > MAX_TRIALS:
        raise InputError(
            f"the grid has {sweep.count} points, and {MAX_TRIALS} can be run", remedy="use --search-type random"
        )
    running = sweep.options.running
    return [
        trial
        for trial in sweep.trials()
        if store.is_due(TrialFolder(running.dir, trial.id).status(), running.retries, running.retry_failed)
    ]


def lock_sweep(folder: str, beside_others: bool) -> Lock:
    """The elements of job arrays may work in one folder together; a sweep that is run by hand has it alone."""
    lock = Lock(os.path.join(folder, "lock"))
    if not lock.take(beside_others, LOCK_PATIENCE_S):
        raise LaunchError(f"another sweep is running in {folder}", remedy="wait for it, or choose another --dir")
    return lock


def run_sweep(sweep: Sweep, beside_others: bool = False, earlier_failures: int = 0) -> int:
    """Run what is due. Return 0 if every trial has then succeeded."""
    folder, due = sweep.options.running.dir, due_trials(sweep)
    launch = reserve(plan_sweep(sweep._replace(count=len(due)), usable_topology(sweep.launch.machine)))
    placer = Placer(sweep, launch)
    lock_sweep(folder, beside_others)
    runner = _Runner(sweep, placer, launch.observed.options.supervision, earlier_failures)
    if due:
        for note in launch.plan.messages:
            say(note)
        say(f"running {counted(len(due), 'trial')}, {len(placer.slots)} at a time, in {folder}")
        with Progress(len(due), "trials") as progress:
            runner.run(iter(due), progress)
    states = Counter(TrialFolder(folder, trial.id).observed_status()["state"] for trial in sweep.trials())
    advice = "; --retry-failed runs the failed ones again" if states[store.FAILED] else ""
    say(", ".join(f"{count} {state}" for state, count in states.items()) + advice)
    if runner.launcher.stop_signal:
        return 128 + runner.launcher.stop_signal
    return 0 if states.keys() <= {store.SUCCEEDED, store.RUNNING} else SOME_FAILED


class _Runner:
    def __init__(self, sweep: Sweep, placer: Placer, supervision: Supervision, failures: int) -> None:
        self._sweep, self._options, self._placer = sweep, sweep.options.running, placer
        output = supervision.output._replace(label=supervision.output.label or len(placer.slots[0]) > 1)
        self._supervision = supervision._replace(output=output)
        self._running: dict[int, _Running] = {}
        self._free = placer.slots[::-1]
        self._failures = failures
        self.launcher = Launcher(supervision)

    def run(self, due: Iterator[Trial], progress: Progress) -> None:
        while True:
            while self._free and self._may_start() and (trial := next(due, None)):
                if not self._claim(trial):
                    progress.advance(f"{trial.id} is left to another sweep", notable=True)
            if not self._running:
                return
            for pid, exit_status in self.launcher.wait(progress.refresh_s).items():
                self._ended(self._running.pop(pid), exit_status, progress)
            progress.refresh()

    def _may_start(self) -> bool:
        return not self.launcher.stop_signal and self._failures < (self._options.max_failures or MAX_TRIALS)

    def _claim(self, trial: Trial) -> bool:
        folder = TrialFolder(self._options.dir, trial.id)
        lock = Lock(folder.file("lock"))
        retries = self._options.retries
        # The status may have changed since the list was made, so it is read again under the lock.
        if not (
            lock.take(patience_s=0.1) and store.is_due(status := folder.status(), retries, self._options.retry_failed)
        ):
            lock.release()
            return False
        if store.failures(status) > retries:
            status["forgiven"] = len(status["attempts"])
        ports = {running.port for running in self._running.values()}
        port = next(port for port in iter(lambda: claim_port() or DEFAULT_PORT, None) if port not in ports)
        self._start(_Running(trial, folder, lock, self._free.pop(), port), status)
        return True

    def _start(self, running: _Running, status: store.Document) -> None:
        plan = self._placer.plan(running.trial, running.slot, running.port)
        path = running.folder.begin(status, running.trial, self._sweep.command, plan)
        with os_errors(f"cannot write {path}"), open(path, "ab", buffering=0) as log:
            pid = self.launcher.start(
                plan, self._supervision, output=log.fileno(), on_end=partial(running.folder.end, status)
            )
        self._running[pid] = running

    def _ended(self, running: _Running, exit_status: int, progress: Progress) -> None:
        status = running.folder.status()
        if status["state"] == store.RUNNING:  # its supervisor was killed
            running.folder.end(status, exit_status, bool(self.launcher.stop_signal))
        attempt, failed = status["attempts"][-1], status["state"] == store.FAILED
        if failed and self._may_start() and store.is_due(status, self._options.retries, False):
            progress.say(f"{running.trial.id} failed with status {exit_status}; trying again")
            self._start(running, status)
            return
        running.lock.release()
        self._free.append(running.slot)
        point = " ".join(f"{name}={running.trial.parameters[name]}" for name in self._sweep.axes)
        detail = f" with status {exit_status}; see {running.folder.file(attempt['log'])}" if failed else ""
        progress.advance(f"{running.trial.id} {point}{point and ' '}{status['state']}{detail}", notable=failed)
        self._failures += failed
        if failed and self._failures == self._options.max_failures:
            progress.say(f"{counted(self._failures, 'trial')} failed (--max-failures), so no more are started")
