"""The parent of the ranks. It reports what happens as events, and does what `decisions` says.

It is a process of its own in a session of its own, so that it outlives a SIGKILL of the launcher or of the launcher's
process group, and it adopts orphans, so that neither setsid nor a double fork takes a process out of its sight.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from bindlaunch.control.verdict import lacks_culprit
from bindlaunch.environment.supervision import RESTART_COUNT, attempt_variables
from bindlaunch.errors import LaunchError, abridged
from bindlaunch.job.cause import Ending
from bindlaunch.launch.loop import Loop
from bindlaunch.launch.obstacles import system_limits
from bindlaunch.launch.output.debugger import with_debugger
from bindlaunch.launch.output.writer import Output
from bindlaunch.launch.process.command import RankCommand, inherited_environment
from bindlaunch.launch.process.fork import Forker
from bindlaunch.launch.process.limits import lowering_calls
from bindlaunch.launch.process.tree import ProcessTree
from bindlaunch.launch.process.worker import Worker
from bindlaunch.launch.supervise import actions, events
from bindlaunch.launch.supervise.decisions import Decisions
from bindlaunch.launch.supervise.error_files import ErrorFiles
from bindlaunch.launch.supervise.failure import ending_of, failure_report
from bindlaunch.launch.supervise.lookout import Lookout
from bindlaunch.launch.supervise.oom import OomWatch
from bindlaunch.launch.supervise.signals import Listener, heeded
from bindlaunch.launch.supervise.state import RELAYED, STOPPING, JobState
from bindlaunch.options.supervision import Supervision
from bindlaunch.policies.plan import Plan, RankPlan
from bindlaunch.system import kernel

if TYPE_CHECKING:
    from bindlaunch.launch.output.record import Record
    from bindlaunch.launch.warm.parents import Parents

LATE_SIGNAL_S = 0.3


class Supervisor:
    def __init__(
        self,
        plan: Plan,
        supervision: Supervision,
        launcher: int,
        oom: OomWatch,
        record: Record | None = None,
        on_start: Callable[[], None] | None = None,
        parents: Parents | None = None,
    ) -> None:
        self._plan, self._supervision, self._record, self._on_start = plan, supervision, record, on_start
        stopping = heeded(*STOPPING, *supervision.signals_to_handle)
        self._state, self._decisions = self._new_decisions(stopping)
        self._loop = Loop()
        self._tree = ProcessTree(self._loop, self._on_exit, lambda: self._hear(events.AllGone()))
        self._listener = Listener(
            self._loop, launcher, stopping | heeded(*RELAYED), self._hear, self._tree.reap, self._on_resize
        )
        self._output = Output(self._loop, plan, supervision, record.folder if record else None)
        self._lookout = Lookout(self._loop, self._output, self._endings_to_show)
        self._inherited = inherited_environment()
        self._limits = [*filter(None, [self._output.restore_limits]), *lowering_calls(supervision.ulimit)]
        self._oom, self._error_files = oom, ErrorFiles()
        self._workers: list[Worker] = []  # of this attempt
        self._follower = None
        if plan.following:
            from bindlaunch.launch.follow.follower import Follower  # it brings socket

            env = {**self._inherited, **plan.ranks[0].env}
            self._follower = Follower(plan.following, self._loop, env, self._output.say)
            self._tree.followed = self._follower.workers
        self._parents = parents
        if parents:
            parents.attach(self._loop, self._state.told_to_stop, self._output.say, self._tree.residents)

    def run(self) -> int:
        """Run the job, with its restarts, and return its exit status."""
        kernel.adopt_orphans()
        try:
            for action in self._decisions:
                self._do(action)
                self._tick()
        except BaseException:
            self._tree.kill()
            raise
        finally:
            self._close()
        status = self._decisions.status
        if self._record:
            self._record.finish(status, self._output.say)
        is_accounted_for = self._output.flush(self._state.told_to_stop)
        return status or (0 if is_accounted_for else 128 + signal.SIGPIPE)

    def was_interrupted(self, status: int) -> bool:
        """Say whether the job was stopped from outside. Slurm signals the ranks first, so ours may be yet to come."""
        if status > 128 or "SLURM_JOB_ID" in os.environ:
            self._loop.until(self._state.told_to_stop, LATE_SIGNAL_S)
        self._listener.settle()
        return self._state.stop_signal is not None or (self._state.launcher_is_gone and status != 0)

    def _new_decisions(self, stopping: Collection[int]) -> tuple[JobState, Decisions]:
        state = JobState(stopping, time.monotonic())
        return state, Decisions(self._supervision, len(self._plan.ranks), state)

    def _close(self) -> None:
        self._tree.evict()
        self._error_files.discard()

    def _tick(self) -> None:
        self._hear(events.Tick(self._output.silent_for_s(), self._output.is_starting()))

    def _hear(self, event: events.Event) -> None:
        """Every source of events reports here."""
        for action in self._state.hear(event, time.monotonic()):
            self._do(action)

    def _on_exit(self, worker: Worker) -> None:
        if not self._tree.running:
            self._lookout.call_off()
            if self._follower:
                self._follower.stop_looking()
        if worker.status and not self._state.attempt.failure:
            self._listener.settle()  # a signal that killed it may be on its way to us too
        may_be_slurms_doing = worker.status == 128 + signal.SIGTERM and "SLURM_JOB_ID" in os.environ
        self._hear(events.Exited(worker.rank.name, worker.status or 0, may_be_slurms_doing))

    def _on_resize(self) -> None:
        """The kernel tells a terminal's foreground processes of its new size, and the ranks are not among them."""
        if os.isatty(1) or os.isatty(2):
            self._output.resize()
            self._tree.signal_all(signal.SIGWINCH)

    def _do(self, action: actions.Action) -> None:
        tree, output = self._tree, self._output
        if isinstance(action, actions.Wait):
            self._loop.step(action.deadline)
        elif isinstance(action, actions.StartRanks):
            self._begin_attempt(action)
        elif isinstance(action, actions.SignalRanks):
            self._notify(action.number)
        elif isinstance(action, actions.Suspend):
            tree.signal_all(signal.SIGSTOP if action.is_suspended else signal.SIGCONT)
            output.suspended(action.is_suspended)
        elif isinstance(action, actions.ShowStacks):
            self._lookout.show_stacks(self._state.told_to_stop)
        elif isinstance(action, actions.Weigh):
            self._loop.step(deadline=0)  # a rank's last words may still be in its pipe
            self._hear(events.Weighed(lacks_culprit(self._endings().values())))
        elif isinstance(action, actions.AskToEnd):
            tree.ask_to_end(action.number)
        elif isinstance(action, actions.KillAll):
            if report := tree.kill():
                self._hear(events.Stuck(report))
        elif isinstance(action, actions.Say):
            output.say(action.message)
        elif isinstance(action, actions.NameLeftovers):
            if names := [f"{process.name} (pid {process.pid})" for process in tree.everyone()]:
                output.say(f"{action.heading}: {abridged(names, limit=4)}")
        elif isinstance(action, actions.EndAttempt):
            self._wind_up(action.stopped)
            self._end_attempt(action)

    def _notify(self, number: int) -> None:
        from bindlaunch.launch.supervise.notices import post  # few jobs get one

        attempt, ranks = self._state.attempt, [rank.name for rank in self._plan.ranks]
        finished = attempt.succeeded if attempt.running and not attempt.failure else set()
        post(number, [rank for rank in ranks if rank not in finished], self._tree, self._loop, self._output.say)

    def _begin_attempt(self, action: actions.StartRanks) -> None:
        self._workers = []
        self._oom.reset()
        try:
            with system_limits("cannot start the ranks"), self._forker(action.attempt) as forker:
                for rank in (*self._plan.helpers, *self._plan.ranks):
                    self._start(rank, action.attempt, forker)
                    self._loop.step(deadline=0)
                    if not self._decisions.wants_ranks():
                        break
                forker.confirm(self._state.told_to_stop, action.deadline - time.monotonic())
            if self._on_start and not self._state.attempt.failure:
                self._on_start()
                self._on_start = None
        except LaunchError as error:
            self._hear(events.Refused(error.status, error.message))
        if self._record:
            self._record.begin_attempt(self._workers, self._output)

    def _forker(self, attempt: int) -> Forker:
        if not self._parents:
            return Forker(self._loop)
        from bindlaunch.launch.warm.spawn import WarmForker

        self._parents.prepare(self._plan, self._inherited, self._limits)
        return WarmForker(self._loop, self._parents, self._is_last(attempt))

    def _is_last(self, attempt: int) -> bool:
        return attempt >= self._supervision.restarts

    def _start(self, rank: RankPlan, attempt: int, forker: Forker) -> None:
        error_file = self._error_files.path(rank, attempt, self._output.rank_folder(rank, attempt))
        own = attempt_variables(rank, self._supervision, attempt if RESTART_COUNT in rank.env else None, error_file)
        own.update(self._follower.begin_attempt() if self._follower else {})
        env = with_debugger({**self._inherited, **rank.env, **own})
        command = RankCommand(rank, self._plan.binder, env)
        try:
            with self._output.streams(rank, attempt, env) as pipes:
                pid = forker.spawn(command, self._has_stdin(rank), pipes, self._limits)
        except OSError as error:
            raise LaunchError(
                f"cannot start {rank.name}: {error.strerror}", remedy="start fewer, or see --ulimit"
            ) from error
        self._workers.append(Worker(rank, pid, error_file))
        self._tree.add(self._workers[-1])
        self._hear(events.Started(rank.name, bool(rank.helper)))

    def _has_stdin(self, rank: RankPlan) -> bool:
        chosen = self._supervision.output.stdin_rank
        return rank is self._plan.ranks[0] if chosen is None else rank.local_rank == chosen and not rank.helper

    def _endings(self) -> dict[Worker, Ending]:
        out_of_memory = self._oom.saw_a_kill()
        return {worker: ending_of(worker, self._output, out_of_memory) for worker in self._workers}

    def _endings_to_show(self) -> dict[Worker, Ending]:
        return (self._follower and self._follower.as_ranks(self._plan.ranks[0].argv)) or self._endings()

    def _wind_up(self, stopped: frozenset[str]) -> None:
        self._output.end_attempt()
        for worker in self._workers:
            worker.was_stopped = worker.rank.name in stopped

    def _end_attempt(self, action: actions.EndAttempt) -> None:
        failed = next((worker for worker in self._workers if worker.rank.name == action.failed), None)
        if failed:
            self._output.say(failure_report(failed, self._endings(), self._output))
        state, stacks = self._lookout.end_attempt(action.status, failed is not None)
        if self._record:
            self._record.end_attempt(action.status, failed, self._output, self._endings(), state, stacks)
