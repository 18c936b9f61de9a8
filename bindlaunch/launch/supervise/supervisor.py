"""The parent of the ranks. It starts and watches them, and ends every descendant on every way out.

It is a process of its own in a session of its own, so that it outlives a SIGKILL of the launcher or of the launcher's
process group, and it adopts orphans, so that neither setsid nor a double fork takes a process out of its sight.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from bindlaunch.errors import REFUSED, LaunchError, abridged, counted
from bindlaunch.launch.loop import Loop
from bindlaunch.launch.output.writer import Output
from bindlaunch.launch.process import kernel
from bindlaunch.launch.process.children import Children
from bindlaunch.launch.process.descendants import signal_name
from bindlaunch.launch.process.entry import Image, inherited_environment
from bindlaunch.launch.process.limits import lowering_calls
from bindlaunch.launch.process.spawn import Starts
from bindlaunch.launch.process.worker import Worker
from bindlaunch.launch.supervise.evidence import Evidence
from bindlaunch.launch.supervise.signals import JOB_CONTROL, RELAYED, STOPPING, Listener, heeded
from bindlaunch.options.supervision import TIMED_OUT, Supervision
from bindlaunch.policies.plan import Plan, RankPlan
from bindlaunch.processes import Process

if TYPE_CHECKING:
    from bindlaunch.launch.output.record import Record

FIRST_BACK_OFF_S, LONGEST_BACK_OFF_S = 0.5, 30.0
LEFTOVER_PATIENCE_S = 1.0
LATE_SIGNAL_S = 0.3
PATIENCE_S = 2.0  # before we say what we are waiting for


class Supervisor:
    def __init__(
        self,
        plan: Plan,
        supervision: Supervision,
        launcher: int,
        evidence: Evidence,
        record: Record | None,
        on_start: Callable[[], None] | None,
    ) -> None:
        self._plan, self._supervision, self._record, self._on_start = plan, supervision, record, on_start
        self._stopping = heeded(*STOPPING, *supervision.signals_to_handle)
        self._loop = Loop()
        self._children = Children(self._loop, self._on_exit)
        self._listener = Listener(
            self._loop, launcher, self._stopping | heeded(*RELAYED), self._on_signal, self._children.reap
        )
        self._output = Output(self._loop, plan, supervision, record.folder if record else None)
        self._evidence = evidence
        self._deadline = None if supervision.timeout is None else time.monotonic() + supervision.timeout
        self._failed: Worker | None = None
        self._stop_signal: int | None = None
        self._ranks_have_stop_signal = False
        self._suspended_at: float | None = None
        self._suspended_s = 0.0
        self._forced = False

    def run(self) -> int:
        """Run the job, with its restarts, and return its exit status."""
        kernel.adopt_orphans()
        try:
            attempt = 0
            status, may_restart = self._attempt(attempt)
            while may_restart and attempt < self._supervision.max_restarts:
                pause_s = min(FIRST_BACK_OFF_S * 2 ** min(attempt, 16), LONGEST_BACK_OFF_S)
                attempt += 1
                self._output.say(f"restart {attempt} of {self._supervision.max_restarts} in {pause_s:g} s")
                self._loop.until(self.told_to_stop, min(pause_s, self._time_left_s()))
                if self.told_to_stop() or self._time_left_s() <= 0:
                    status = self._stop_status() if self.told_to_stop() else TIMED_OUT
                    break
                status, may_restart = self._attempt(attempt)
        except BaseException:
            self._children.kill()
            raise
        finally:
            self._evidence.discard()
        if self._record:
            self._record.finish(status, self._output.say)
        is_accounted_for = self._output.flush(self.told_to_stop)
        return status or (0 if is_accounted_for else 128 + signal.SIGPIPE)

    def _attempt(self, attempt: int) -> tuple[int, bool]:
        """Run the ranks once. Return the status, and whether another attempt might do better."""
        self._failed = None
        self._evidence.begin()
        workers: list[Worker] = []
        try:
            self._start(attempt, workers)
            refusal = None
        except LaunchError as error:
            refusal = error
        if self._record:
            self._record.begin_attempt(workers, self._output)
        status, reason, may_restart = (refusal.status, str(refusal), False) if refusal else self._watch(workers)
        failed = None if reason else self._failed
        if not status:
            self._let_leftovers_finish()
        cause = f"{failed.rank.name} failed with status {failed.status}; " if failed else ""
        stuck = self._stop(self._grace_s(after_failure=bool(failed or refusal)), cause)
        self._output.end_attempt()
        if failed:
            from bindlaunch.launch.supervise.failure import failure_report

            reason = failure_report(failed, workers, self._output, self._evidence)
        for text in filter(None, (reason, stuck)):
            self._output.say(text)
        status = status or (REFUSED if stuck else 0)
        if self._record:
            self._record.end_attempt(status, failed, self._output)
        return status, may_restart and not stuck and not self.told_to_stop()

    def _start(self, attempt: int, workers: list[Worker]) -> None:
        """Start the ranks, adding each to `workers`, and wait until all have become their program."""
        inherited = inherited_environment()
        limits = [*filter(None, [self._output.restore_limits]), *lowering_calls(self._supervision.ulimit)]
        with Starts(self._loop) as starts:
            for rank in (*self._plan.helpers, *self._plan.ranks):
                error_file = self._evidence.error_file(rank, attempt, self._output.rank_folder(rank, attempt))
                env = {**inherited, **rank.env, **self._attempt_variables(attempt, error_file)}
                image = Image(rank, self._plan.binder, env)
                try:
                    with self._output.streams(rank, attempt, env) as pipes:
                        pid = starts.spawn(image, self._has_stdin(rank), pipes, limits)
                except OSError as error:
                    raise LaunchError(
                        f"cannot start {rank.name}: {error.strerror}", remedy="start fewer, or see --ulimit"
                    ) from error
                workers.append(Worker(rank, pid, error_file))
                self._children.add(workers[-1])
                self._loop.step(deadline=0)
                if self.told_to_stop() or (self._failed and self._supervision.on_failure != "wait"):
                    break
            starts.confirm(self.told_to_stop, self._time_left_s())
        if self._on_start and not self._failed:
            self._on_start()
            self._on_start = None

    def _attempt_variables(self, attempt: int, error_file: str) -> dict[str, str]:
        env = {"PYTHONFAULTHANDLER": "1"} if self._supervision.dumps_stacks else {}
        if self._output.is_relayed:  # Python would hold its output back, seeing a pipe, and seem to hang
            env["PYTHONUNBUFFERED"] = "1"
        if "TORCHELASTIC_RESTART_COUNT" in self._plan.ranks[0].env:  # otherwise they are those of a torchrun above us
            env["TORCHELASTIC_RESTART_COUNT"] = str(attempt)
            env["TORCHELASTIC_MAX_RESTARTS"] = str(self._supervision.max_restarts)
            env["TORCHELASTIC_ERROR_FILE"] = error_file
        return env

    def _has_stdin(self, rank: RankPlan) -> bool:
        chosen = self._supervision.stdin_rank
        return rank is self._plan.ranks[0] if chosen is None else rank.local_rank == chosen and not rank.helper

    def _watch(self, workers: list[Worker]) -> tuple[int, str | None, bool]:
        """Wait for a reason to stop. Return the status, what to say unless a rank failed, and whether to restart."""
        supervision = self._supervision
        announced = False
        while self._children.running and not self.told_to_stop():
            if self._failed and supervision.on_failure != "wait":
                if supervision.on_failure == "stacks":
                    self._dump_stacks()
                break
            if self._failed and not announced:
                announced = True
                self._output.say(f"{self._failed.rank.name} failed; --on-failure wait leaves the others running")
            silence_left_s = (supervision.hang_timeout or float("inf")) - self._output.silent_for_s()
            if self._failed and min(silence_left_s, self._time_left_s()) <= 0:
                break
            if self._time_left_s() <= 0:
                return TIMED_OUT, f"the job reached its --timeout of {supervision.timeout:g} s", False
            if silence_left_s <= 0:
                reason = f"no rank has written anything for {supervision.hang_timeout:g} s (--hang-timeout)"
                self._dump_stacks()
                return TIMED_OUT, reason, True
            wait_s = min(silence_left_s, self._time_left_s())
            self._loop.step(None if wait_s == float("inf") else time.monotonic() + wait_s)
        if self._failed:
            return self._failed.status or REFUSED, None, True
        self._children.reap()
        finished = not (self._children.running or self._stop_signal or any(worker.returncode for worker in workers))
        return (0 if finished and len(workers) >= len(self._plan.ranks) else self._stop_status()), None, False

    def _dump_stacks(self) -> None:
        from bindlaunch.launch.supervise.stacks import dump_stacks

        self._children.mark_stopped()
        dump_stacks(list(self._children.running.values()), self._output, self._loop, self.told_to_stop)

    def _let_leftovers_finish(self) -> None:
        """After a success, what is left is often a filter, as in `exec > >(tee log)`, with its last lines."""
        children = self._children
        patience_s = min(LEFTOVER_PATIENCE_S, self._supervision.grace_s)
        self._loop.until(lambda: children.are_gone or self.told_to_stop(), patience_s)
        if not children.are_gone and (left := children.everyone()):
            self._output.say(f"stopping what the ranks left running: {_named(left)}")

    def _stop(self, grace_s: float, cause: str) -> str | None:
        """TERM, one deadline, KILL. Return a report if something survives even that."""
        children = self._children
        children.mark_stopped()
        children.reap()
        if children.are_gone or self._must_kill():
            return children.kill()
        began = self._clock()

        def wait(done: Callable[[], object], limit_s: float) -> bool:
            while not (done() or self._must_kill()) and (left_s := began + limit_s - self._clock()) > 0:
                self._loop.step(None if self._suspended_at else time.monotonic() + left_s)
            return bool(done()) or self._must_kill()

        told = frozenset[int]()
        if self._stop_signal in RELAYED and not self._ranks_have_stop_signal:
            children.signal_ranks(self._stop_signal)
        elif self._stop_signal not in RELAYED:
            told = children.signal_all(signal.SIGCONT if self._ranks_have_stop_signal else signal.SIGTERM)
        if grace_s > PATIENCE_S and not wait(lambda: not children.running, PATIENCE_S):
            self._output.say(
                f"{cause}waiting up to {grace_s:g} s for {counted(len(children.running), 'rank')} to end; "
                f"Ctrl-C {'again' if self._stop_signal else 'twice'} kills them"
            )
        if wait(lambda: not children.running, grace_s) and not (children.running or children.are_gone):
            children.signal_all(signal.SIGTERM, told)  # one that was being forked as we looked has missed its turn
        if not wait(lambda: children.are_gone, grace_s) and grace_s and (late := children.everyone()):
            self._output.say(f"killing what did not end within the --grace of {grace_s:g} s: {_named(late)}")
        return children.kill()

    def _on_exit(self, worker: Worker) -> None:
        if worker.returncode and not self._failed:
            self._listener.settle()  # a signal that killed it may be on its way to us too
            worker.was_stopped |= self.told_to_stop()
            self._failed = None if worker.was_stopped else worker

    def _on_signal(self, number: int, ranks_have_it: bool) -> None:
        if number in JOB_CONTROL:
            pausing = number == signal.SIGTSTP
            self._children.signal_all(signal.SIGSTOP if pausing else signal.SIGCONT)
            self._output.suspended(pausing)
            self._suspended_s = time.monotonic() - self._clock()
            self._suspended_at = time.monotonic() if pausing else None
        elif number not in self._stopping:
            if not ranks_have_it:
                self._children.signal_ranks(number)
        elif self._stop_signal is None:
            self._stop_signal = number
            self._ranks_have_stop_signal = ranks_have_it and number in (signal.SIGTERM, *RELAYED)
            if number != signal.SIGINT:
                self._output.say(f"stopping on {signal_name(number)}")
        elif number in (signal.SIGINT, signal.SIGQUIT):
            self._forced = True

    def _clock(self) -> float:
        """Return a time that stands still from Ctrl-Z to `fg`, so that a rank loses none of its grace."""
        return (self._suspended_at or time.monotonic()) - self._suspended_s

    def was_interrupted(self, status: int) -> bool:
        """Say whether the job was stopped from outside. Slurm signals the ranks first, so ours may be yet to come."""
        if status > 128 or "SLURM_JOB_ID" in os.environ:
            self._loop.until(self.told_to_stop, LATE_SIGNAL_S)
        self._listener.settle()
        return self._stop_signal is not None or (self._listener.launcher_is_gone and status != 0)

    def _grace_s(self, after_failure: bool) -> float:
        shorter = self._supervision.failure_grace
        return shorter if after_failure and shorter is not None else self._supervision.grace_s

    def told_to_stop(self) -> bool:
        return self._stop_signal is not None or self._listener.launcher_is_gone

    def _must_kill(self) -> bool:
        return self._forced or self._listener.launcher_is_gone

    def _stop_status(self) -> int:
        return 128 + (self._stop_signal or signal.SIGKILL)

    def _time_left_s(self) -> float:
        return float("inf") if self._deadline is None else self._deadline - time.monotonic()


def _named(family: list[Process]) -> str:
    return abridged([f"{process.name} (pid {process.pid})" for process in family], limit=4)
