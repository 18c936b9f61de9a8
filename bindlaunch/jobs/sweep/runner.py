"""Keep every slot busy with the trials that are due. Each trial is a job with a supervisor of its own."""

from __future__ import annotations

import contextlib
import os
import signal
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

from bindlaunch.context.model import DEFAULT_PORT
from bindlaunch.errors import BindlaunchError, InputError, LaunchError, counted
from bindlaunch.job.events import JobEnded
from bindlaunch.job.journal import SUFFIX
from bindlaunch.jobs.foreign import wandb_agent, wandb_log
from bindlaunch.jobs.progress import Progress
from bindlaunch.jobs.sweep import history, store
from bindlaunch.jobs.sweep.description import Sweep, Trial
from bindlaunch.jobs.sweep.guide import Guide
from bindlaunch.jobs.sweep.lock import Lock
from bindlaunch.jobs.sweep.placing import Placer, plan_sweep
from bindlaunch.jobs.sweep.store import TrialFolder
from bindlaunch.jobs.sweep.versions import Versions
from bindlaunch.jobs.sweep.words import Masks
from bindlaunch.launch.execute import detach
from bindlaunch.launch.launcher import Launcher
from bindlaunch.messages import say
from bindlaunch.notes import warning
from bindlaunch.options.jobs import MAX_TRIALS
from bindlaunch.planning.host import usable_topology
from bindlaunch.planning.reserve import reserve
from bindlaunch.planning.spec import restart_rules, trial_spec
from bindlaunch.policies.slots import Slot
from bindlaunch.system.network import claim_port
from bindlaunch.userfile import absolute, new_folder, os_errors

SOME_FAILED = 1
LOCK_PATIENCE_S = 3.0  # after a SIGKILL, the last run's supervisors need a moment to end their trials


class _Claimed(NamedTuple):
    """A trial whose lock we hold, and which has a slot."""

    trial: Trial
    folder: TrialFolder
    lock: Lock
    status: store.Document
    port: int
    slot: Slot


def lock_sweep(folder: str, beside_others: bool) -> Lock:
    """The elements of job arrays may work in one folder together; a sweep that is run by hand has it alone."""
    lock = Lock(os.path.join(folder, "lock"))
    if not lock.take(beside_others, LOCK_PATIENCE_S):
        raise LaunchError(f"another sweep is running in {folder}", remedy="wait for it, or choose another --dir")
    return lock


def run_sweep(sweep: Sweep, report: Callable[[], str], in_background: bool = False) -> int:
    """Run what is due, and print the report. Return 0 if every trial has then succeeded."""
    history.require_booleans(sweep)
    due, folder = history.due_trials(sweep), sweep.options.running.dir
    runner = Runner(sweep, due, beside_others=False)
    history.prepare_folder(sweep, due)
    if in_background and runner.total:
        return detach(partial(runner.run, report), runner.placer.whole, new_folder(os.path.join(folder, "detached")))
    return runner.run(report)


def _mount_point(path: str) -> str:
    path = os.path.realpath(path)
    while not os.path.ismount(path):
        path = os.path.dirname(path)
    return path


class Runner:
    def __init__(self, sweep: Sweep, due: list[Trial], beside_others: bool, earlier_failures: int = 0) -> None:
        self._sweep, self._options, self._failures = sweep, sweep.options.running, earlier_failures
        self._due = due
        self.total = min(len(due) + history.yet_to_propose(sweep), sweep.count if beside_others else MAX_TRIALS)
        self._beside_others = beside_others
        topology = usable_topology(sweep.launch.machine)
        if sweep.step:
            from bindlaunch.jobs.sweep.spanning import StepPlacer  # each trial forks all that we have imported

            self.placer: Placer = StepPlacer(sweep, topology)
        else:
            self.placer = Placer(sweep, reserve(plan_sweep(sweep._replace(count=self.total), topology)))
        lock_sweep(self._options.dir, beside_others)
        self._versions, self._masks = Versions(sweep), Masks(sweep)
        self._versions.create_key()
        self._running: dict[int, _Claimed] = {}
        self._stopped: set[int] = set()
        self._free = self.placer.slots[::-1]
        self._states: dict[str, str] = {}  # of the trials of this run, whether or not the disk has taken them
        self._taken: set[str] = set()

    def run(self, report: Callable[[], str], on_start: Callable[[], None] = lambda: None) -> int:
        if self.total:
            for note in self.placer.whole.messages:
                say(note)
            say(f"running {counted(self.total, 'trial')}, {len(self._free)} at a time, in {self._options.dir}")
        grid, slots = self._sweep.options.grid, len(self._free)
        if self._sweep.is_bayes and self.total == grid.trials and slots > max(self.total / 2, 1):
            say(f"{slots} of the trials start before any has a result, so they are random; see --parallel")
        self._launcher = launcher = Launcher(self.placer.supervision)
        self._progress = progress = Progress(self.total, "trials", launcher)
        # Only now, so that the threads of a search's libraries have the launcher's signals blocked too.
        self._guide = Guide(self._sweep, progress.say)
        on_start()
        with progress:
            try:
                self._keep_busy(chain(self._due, self._guide.proposals()))
            finally:  # whatever went wrong here, the trials have their grace
                if self._running:
                    launcher.tell(signal.SIGTERM)
                while self._running:
                    for pid in launcher.wait():
                        del self._running[pid]
        # The other trials of a search are other elements' affair.
        trials = () if self._beside_others and self._sweep.is_bayes else history.known_trials(self._sweep)
        others = (TrialFolder(self._options.dir, trial.id) for trial in trials if trial.id not in self._states)
        states = Counter([*self._states.values(), *(folder.observed_status()["state"] for folder in others)])
        progress.say(history.summary(states, has_run=bool(self._states)))
        progress.print(report())
        launcher.wait(0)
        if launcher.stop_signal:
            return 128 + launcher.stop_signal
        good = {
            store.SUCCEEDED,
            store.STOPPED,
            store.RUNNING,
            *([store.PENDING] if self._guide.has_reached_target else []),
        }
        return 0 if states.keys() <= good else SOME_FAILED

    def _keep_busy(self, due: Iterator[Trial]) -> None:
        while True:
            while self._free and self._may_start() and len(self._taken) < self.total and (trial := next(due, None)):
                self._claim(trial)
            if not self._running:
                return
            for pid, exit_status in self._launcher.wait(self._guide.poll_s or self._progress.refresh_s).items():
                self._ended(pid, exit_status)
            for pid, running in self._running.items():
                if pid not in self._stopped and self._guide.is_hopeless(running.trial):
                    self._stopped.add(pid)
                    self.placer.stop(pid)
            self._progress.refresh()

    def _may_start(self) -> bool:
        if self._launcher.stop_signal or self._guide.has_reached_target:
            return False
        return self._failures < (self._options.max_failures or MAX_TRIALS)

    def _claim(self, trial: Trial) -> None:
        folder, retries = TrialFolder(self._options.dir, trial.id), self._options.retries
        with contextlib.ExitStack() as undo:
            try:
                undo.callback((lock := Lock(folder.file("lock"))).release)
                # The status may have changed since the list was made, so it is read again under the lock.
                if not (
                    lock.take(patience_s=0.1)
                    and store.is_due(status := folder.status(), retries, self._options.retry_failed)
                ):
                    return self._progress.advance(f"{trial.id} is left to another sweep", notable=True)
            except InputError as error:
                return self._not_started(trial, error)
            self._taken.add(trial.id)
            if not store.has_retry(status, retries) or "again" in status:
                status["forgiven"] = len(status["attempts"])
            ports = {running.port for running in self._running.values()}
            port = next(port for port in iter(lambda: claim_port() or DEFAULT_PORT, None) if port not in ports)
            if self._start(_Claimed(trial, folder, lock, status, port, self._free[-1])):
                self._free.pop()
                undo.pop_all()
        return None

    def _start(self, running: _Claimed) -> bool:
        def on_end(ended: JobEnded) -> None:
            with contextlib.suppress(InputError):  # we try again, and say so, once the supervisor has gone
                self._record(running, ended.status, store.outcome(ended.status, ended.was_interrupted))

        try:
            plan = self.placer.plan(running.trial, running.slot, running.port)
            running.folder.describe(running.trial, self._masks)
            version = self._versions.save(self._versions.of(running.trial))
            path = running.folder.begin(running.status, plan, self._masks, version)
            self._guide.started(running.trial, running.status)
            with os_errors(f"cannot write {path}"), open(path, "ab", buffering=0) as log:
                spec = trial_spec(plan, self.placer.supervision, absolute(path.removesuffix(".log") + SUFFIX))
                pid = self._launcher.start(spec, output=log.fileno(), on_end=on_end)
        except BindlaunchError as error:
            self._not_started(running.trial, error)
            return False
        self._running[pid] = running
        return True

    def _not_started(self, trial: Trial, error: BindlaunchError) -> None:
        self._taken.add(trial.id)
        self._states[trial.id] = "not started"
        self._progress.advance(f"{trial.id} was not started: {error}", notable=True)

    def _record(self, running: _Claimed, exit_status: int, state: str) -> None:
        folder, attempt = running.folder, running.status["attempts"][-1]
        folder.describe(running.trial, self._masks)
        if attempt.get("disk_full") or folder.ran_out_of_room(attempt, exit_status):
            attempt["disk_full"], state = True, store.INTERRUPTED
        if outputs := self._versions.written_by(running.trial, attempt):
            attempt["wrote"] = outputs
        folder.end(running.status, exit_status, state)
        for path in wandb_log.find_logs(folder.path) if self._sweep.dialect.origin == "wandb" else ():
            wandb_log.leave_sweep(path, wandb_agent.sweep_id(self._options.dir))

    def _settle(self, running: _Claimed, exit_status: int, was_stopped: bool) -> str:
        """Return how an attempt ended. Its supervisor has recorded that, unless it was killed or the disk failed."""
        with contextlib.suppress(InputError):
            if len((recorded := running.folder.status())["attempts"]) == len(running.status["attempts"]):
                running.status.update(recorded)
        state = known = running.status["state"]
        if state == store.RUNNING:
            state = store.outcome(exit_status, exit_status > 128 or bool(self._launcher.stop_signal))
        if was_stopped and state != store.SUCCEEDED:
            state = store.STOPPED
        try:
            if state != known:
                self._record(running, exit_status, state)
        except InputError as error:
            self._progress.say(f"that {running.trial.id} has {state} is not recorded: {error}")
        return store.INTERRUPTED if running.status["attempts"][-1].get("disk_full") else str(state)

    def _is_worth_a_retry(self, running: _Claimed) -> bool:
        """Ask the policy of --max-restarts. The attempts are counted here, since some may have left no journal."""
        from bindlaunch.control.restarts import decide
        from bindlaunch.job.history import of_trial, read

        status, folder = running.status, running.folder
        logs = [folder.file(each["log"]) for each in status["attempts"][status.get("forgiven", 0) :]]
        with contextlib.suppress(InputError):
            journals = {each.path.removesuffix(SUFFIX) + ".log": each for each in of_trial(folder.path)}
            attempts = [attempt for log in logs if log in journals for attempt in read(journals[log]).attempts]
            if logs[-1] not in journals or not attempts:
                return True
            decision = decide(attempts, restart_rules(self._sweep.launch.supervision, len(attempts)), nodes=1)
            if decision.action == "give-up":
                self._progress.say(str(warning(decision.reason, remedy=decision.remedy).about(running.trial.id)))
                folder.give_up(status)
        return not status["attempts"][-1].get("given_up")

    def _ended(self, pid: int, exit_status: int) -> None:
        running = self._running.pop(pid)
        trial, status = running.trial, running.status
        state = self._states[trial.id] = self._settle(running, exit_status, pid in self._stopped)
        self._stopped.discard(pid)
        failed = state == store.FAILED
        is_due = failed and status["state"] == state and store.is_due(status, self._options.retries, False)
        if is_due and self._may_start() and self._is_worth_a_retry(running):
            self._progress.say(f"{trial.id} failed with status {exit_status}; trying again")
            if self._start(running):
                return
        self._guide.ended(trial, status)
        running.lock.release()
        self._free.append(running.slot)
        point = " ".join(f"{name}={trial.parameters[name]}" for name in self._sweep.axes)
        log = running.folder.file(status["attempts"][-1]["log"])
        detail = f" with status {exit_status}; see {log}" if failed else ""
        if status["attempts"][-1].get("disk_full"):
            detail = f": the disk or quota of {_mount_point(log)} was full, so it stays due; make room, and resume"
        self._progress.advance(f"{trial.id} {point}{point and ' '}{state}{detail}", notable=bool(detail))
        self._failures += failed
        if failed and self._failures == self._options.max_failures:
            self._progress.say(f"{counted(self._failures, 'trial')} failed (--max-failures), so no more are started")
