"""The parent of the ranks. It starts and watches them, and ends every descendant on every way out.

It is a process of its own in a session of its own, so that it outlives a SIGKILL of the launcher or of the launcher's
process group, and it adopts orphans, so that neither setsid nor a double fork takes a process out of its sight.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from bindlaunch import processes
from bindlaunch.errors import REFUSED, LaunchError, counted
from bindlaunch.launch import kernel
from bindlaunch.launch.evidence import Evidence
from bindlaunch.launch.family import KILL_ROUND_S, KILL_WAIT_S, signal_each, signal_groups, signal_name, stuck_report
from bindlaunch.launch.image import Image, inherited_environment
from bindlaunch.launch.loop import Loop
from bindlaunch.launch.outcome import Worker
from bindlaunch.launch.output import Output
from bindlaunch.launch.signals import RELAYED, STOPPING, Listener, heeded
from bindlaunch.launch.spawn import Starts
from bindlaunch.launch.supervision import TIMED_OUT, Supervision
from bindlaunch.policies.plan import Plan, RankPlan

if TYPE_CHECKING:
    from bindlaunch.launch.record import Record

FIRST_BACK_OFF_S, LONGEST_BACK_OFF_S = 0.5, 30.0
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
        self._listener = Listener(self._loop, launcher, self._stopping | heeded(*RELAYED), self._on_signal, self._reap)
        self._output = Output(self._loop, plan, supervision, record.folder if record else None)
        self._evidence = evidence
        self._deadline = None if supervision.timeout is None else time.monotonic() + supervision.timeout
        self._running: dict[int, Worker] = {}
        self._failed: Worker | None = None
        self._childless = True
        self._stop_signal: int | None = None
        self._stop_signal_reached_ranks = False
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
            self._kill()
            raise
        finally:
            self._evidence.discard()
        if self._record:
            self._record.finish(status, self._output.say)
        self._output.flush(self.told_to_stop)
        return status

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
        stuck = self._stop(self._grace_s(after_failure=bool(failed or refusal)))
        self._output.end_attempt()
        if failed:
            from bindlaunch.launch.failure import failure_report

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
        with Starts(self._loop) as starts:
            for rank in (*self._plan.helpers, *self._plan.ranks):
                error_file = self._evidence.error_file(rank, attempt, self._output.rank_folder(rank, attempt))
                env = {**inherited, **rank.env, **self._attempt_variables(attempt, error_file)}
                image = Image(rank, self._plan.binder, env)
                try:
                    with self._output.streams(rank, attempt, env) as pipes:
                        pid = starts.spawn(image, self._has_stdin(rank), pipes, self._output.restore_limits)
                except OSError as error:
                    raise LaunchError(
                        f"cannot start {rank.name}: {error.strerror}; start fewer, or see --ulimit"
                    ) from error
                self._childless = False
                workers.append(Worker(rank, pid, error_file))
                self._running[pid] = workers[-1]
                self._loop.step(deadline=0)
                if self.told_to_stop() or (self._failed and self._supervision.on_failure != "wait"):
                    break
            starts.confirm(self.told_to_stop, self._time_left_s())
        if self._on_start and not self._failed:
            self._on_start()
            self._on_start = None

    def _attempt_variables(self, attempt: int, error_file: str) -> dict[str, str]:
        env = {"PYTHONFAULTHANDLER": "1"} if self._supervision.dumps_stacks else {}
        if self._supervision.relays:  # Python would hold its output back, seeing a pipe, and seem to hang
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
        while self._running and not self.told_to_stop():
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
        self._reap()
        finished = not (self._running or self._stop_signal or any(worker.returncode for worker in workers))
        return (0 if finished and len(workers) >= len(self._plan.ranks) else self._stop_status()), None, False

    def _dump_stacks(self) -> None:
        from bindlaunch.launch.stacks import dump_stacks

        self._mark_stopped()
        dump_stacks(list(self._running.values()), self._output, self._loop, self.told_to_stop)

    def _stop(self, grace_s: float) -> str | None:
        """TERM, one deadline, KILL. Return a report if something survives even that."""
        self._mark_stopped()
        self._reap()
        if not self._childless and not self._must_kill():
            deadline = time.monotonic() + grace_s
            relayed = self._stop_signal in RELAYED
            told = self._terminate(
                set(), self._stop_signal if relayed else signal.SIGTERM, self._stop_signal_reached_ranks
            )
            if not self._loop.until(lambda: not self._running or self._must_kill(), min(grace_s, PATIENCE_S)):
                if grace_s > PATIENCE_S:
                    self._output.say(
                        f"waiting up to {grace_s:g} s for {counted(len(self._running), 'rank')} to end; "
                        f"Ctrl-C {'again' if self._stop_signal else 'twice'} kills them"
                    )
                self._loop.until(lambda: not self._running or self._must_kill(), deadline - time.monotonic())
            if not self._running and not self._childless:  # one that was being forked as we looked has missed its turn
                self._terminate(set() if relayed else told, signal.SIGTERM, False)
            self._loop.until(lambda: self._childless or self._must_kill(), deadline - time.monotonic())
        return self._kill()

    def _terminate(self, told: set[int], number: int | None, told_by_others: bool) -> set[int]:
        """Signal, once each, the ranks' process groups and whatever has left them. Return the pids reached."""
        family = [process for process in processes.descendants(os.getpid()) if process.pid not in told]
        if number in RELAYED and not told_by_others:
            self._relay(number)
        elif number and not told_by_others:
            signal_groups(self._running, number)
            signal_each([process for process in family if process.group not in self._running], number)
        signal_each([process for process in family if process.state == "T"], signal.SIGCONT)
        return {process.pid for process in family}

    def _kill(self) -> str | None:
        deadline = time.monotonic() + KILL_WAIT_S
        self._reap()
        while not self._childless:
            if time.monotonic() > deadline:
                return stuck_report(processes.descendants(os.getpid()))
            signal_groups(self._running, signal.SIGKILL)
            signal_each(processes.descendants(os.getpid()), signal.SIGKILL)
            self._loop.until(lambda: self._childless, KILL_ROUND_S)
        return None

    def _reap(self, first: int = -1) -> None:
        """Collect the children that have ended. SIGCHLD names the earliest, which wait4 alone would not find."""
        if first > 0:
            with contextlib.suppress(ChildProcessError):
                self._collect(first)
        try:
            while self._collect(-1):
                pass
        except ChildProcessError:
            self._childless = True

    def _collect(self, which: int) -> bool:
        pid, wait_status, usage = os.wait4(which, os.WNOHANG)
        if worker := self._running.get(pid):
            worker.returncode = os.waitstatus_to_exitcode(wait_status)
            worker.ended, worker.peak_memory_bytes = time.time(), usage.ru_maxrss * 1024
            del self._running[pid]
            if worker.returncode and not self._failed:
                self._listener.settle()  # a signal that killed it may be on its way to us too
                worker.was_stopped |= self.told_to_stop()
                self._failed = None if worker.was_stopped else worker
        return bool(pid)

    def _on_signal(self, number: int, ranks_have_it: bool) -> None:
        if number in (signal.SIGTSTP, signal.SIGCONT):
            pausing = number == signal.SIGTSTP
            signal_groups(self._running, signal.SIGSTOP if pausing else number)
            signal_each(processes.descendants(os.getpid()), signal.SIGSTOP if pausing else number)
            self._output.suspended(pausing)
        elif number not in self._stopping:
            if not ranks_have_it:
                self._relay(number)
        elif self._stop_signal is None:
            self._stop_signal, self._stop_signal_reached_ranks = (
                number,
                ranks_have_it and number in (signal.SIGTERM, *RELAYED),
            )
            if number != signal.SIGINT:
                self._output.say(f"stopping on {signal_name(number)}")
        elif number in (signal.SIGINT, signal.SIGQUIT):
            self._forced = True

    def _relay(self, number: int) -> None:
        """Signal the ranks alone: their data loaders have no handler and would die."""
        for pid, worker in self._running.items():
            if not worker.rank.helper:
                with contextlib.suppress(OSError):
                    os.kill(pid, number)

    def _mark_stopped(self) -> None:
        for worker in self._running.values():
            worker.was_stopped = True

    def _grace_s(self, after_failure: bool) -> float:
        shorter = self._supervision.failure_grace
        return shorter if after_failure and shorter is not None else self._supervision.grace

    def told_to_stop(self) -> bool:
        return self._stop_signal is not None or self._listener.launcher_is_gone

    def _must_kill(self) -> bool:
        return self._forced or self._listener.launcher_is_gone

    def _stop_status(self) -> int:
        return 128 + (self._stop_signal or signal.SIGKILL)

    def _time_left_s(self) -> float:
        return float("inf") if self._deadline is None else self._deadline - time.monotonic()
