"""The agent of a node: it carries out what the node's pure state says, and tells that what happens.

An action returns at once. One that takes a while goes on as a coroutine, and ends in the event Done.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from bindlaunch import processes
from bindlaunch.control.node import RELAYED, STOPPING, Node
from bindlaunch.environment.recorder import dump_prefixes
from bindlaunch.errors import BindlaunchError, abridged
from bindlaunch.job import events, local
from bindlaunch.job.cause import Ending
from bindlaunch.job.events import JobEnded, NodeEvent
from bindlaunch.job.local import Action, Done, Event
from bindlaunch.launch.observer import Context, Observer, Seen
from bindlaunch.launch.signals import Signals, heeded
from bindlaunch.launch.spawn import Spawner
from bindlaunch.launch.tree import signal_each, signal_groups
from bindlaunch.notes import Message, remark, warning
from bindlaunch.policies.plan import Plan, RankPlan

RETRY_S = 0.2  # the kernel does not say when a process sets a handler
HOLD_S = 600.0
LASTING = (events.Start, local.AskToEnd, local.KillAll, local.Report, JobEnded)


class Link(Protocol):
    """The way to the coordinator. Its orders come to `Context.hear`."""

    def open(self) -> None: ...

    def send(self, event: NodeEvent) -> None: ...

    async def plan_for(self, start: events.Start) -> Plan: ...

    async def close(self, ended: JobEnded) -> None: ...


class Agent:
    def __init__(self, context: Context, launcher: int, on_start: Callable[[], None] | None) -> None:
        """`launcher` is the pipe through which that passes signals on. `on_start` is called when the ranks are up."""
        self._context, self._spec, self._on_start = context, context.spec, on_start
        self._loop, self._tree, self._output, self._workers = (
            context.loop,
            context.tree,
            context.output,
            context.workers,
        )
        stopping = heeded(*STOPPING, *self._spec.supervision.signals_to_handle)
        self.node = Node(self._spec, stopping, time.monotonic())
        numbers = stopping | heeded(*RELAYED)
        self._signals = Signals(self._loop, launcher, numbers, self._hear, self._tree.reap, self._on_resize)
        context.hear, context.tell = self._hear, self._tell
        context.is_stopping, context.is_hurried = self.node.is_stopping, self.node.is_hurried
        self._endings: list[Ending] = []  # of the last attempt
        self._stage = 0  # counts the lasting actions, so that a watch on leftovers knows when it is over
        self._has_reported = self._has_named_leftovers = False

    def run(self, link: Link, spawner: Spawner, observers: Sequence[Observer]) -> JobEnded:
        """Run the job, with its restarts. This is the only place where the loop turns."""
        self._link, self._spawner, self._observers = link, spawner, observers
        try:
            link.open()
            for action in self.node.actions():
                if isinstance(action, local.Wait):
                    self._loop.step(min(action.deadline, self.node.deadline()))
                else:
                    self._do(action)
                for due in self.node.hear(events.Tick(), time.monotonic()):
                    self._do(due)
        finally:
            self._workers.discard_scratch_folder()
        return self.node.outcome

    def _hear(self, event: Event) -> None:
        """Every source of events reports here."""
        if isinstance(event, (local.Exited, events.Stop)):
            self._signals.settle()  # a signal that ended the rank, or stopped another node, may be on its way to us too
        actions = self.node.hear(event, time.monotonic())
        if isinstance(event, (local.Exited, local.Noticed)):
            self._show(event)
        for action in actions:
            self._do(action)

    def _tell(self, event: NodeEvent) -> None:
        self._show(event)
        self._link.send(event)

    def _show(self, record: Seen) -> None:
        for observer in self._observers:
            observer.see(record)

    def _do(self, action: Action) -> None:
        if isinstance(action, local.Tell):
            return self._tell(action.event)
        self._show(action)
        if isinstance(action, LASTING):
            self._stage += 1
            self._loop.start(self._carry_out(action))
        elif isinstance(action, Message):
            self._output.say(action)
        elif isinstance(action, events.Signal) and action.number in RELAYED:
            self._loop.start(self._pass_on(action.number))
        elif isinstance(action, local.Suspend):
            self._tree.signal_all(signal.SIGSTOP if action.is_suspended else signal.SIGCONT)
            self._output.resize()  # a stopped job is not told of a new size
        elif isinstance(action, local.WatchLeftovers):
            self._watch_leftovers()
        elif isinstance(action, local.NameLeftovers) and (names := self._tree.names()):
            self._output.say(f"{action.heading}: {names}")
        elif isinstance(action, events.AttemptEnded) and action.first_failed:
            from bindlaunch.control.report import failure_report

            ranks = {each.id: each.rank for each in self._workers.all}
            if report := failure_report(action, self._endings, ranks, self._workers.processes()):
                self._output.say(report)
        return None

    async def _carry_out(self, action: Action) -> None:
        done = Done()
        try:
            if isinstance(action, events.Start):
                self._workers.all = []
                self._workers.plan = await self._link.plan_for(action)
            for observer in self._observers:
                await observer.before(action)
            if isinstance(action, events.Start):
                await self._start(action)
            elif isinstance(action, local.AskToEnd):
                self._ask_to_end(action)
            elif isinstance(action, local.KillAll):
                done = Done(await self._tree.kill())
            elif isinstance(action, local.Report):
                await self._report(action)
            elif isinstance(action, JobEnded):
                done = await self._finish(action)
        except BindlaunchError as error:
            done = Done(error.message, error.status)
        if isinstance(action, events.Start):
            self._has_reported = self._has_named_leftovers = False
            self._tell(events.Running(self._workers.processes(), dump_prefixes(self._workers.plan.ranks, os.environ)))
        self._hear(done)

    async def _start(self, start: events.Start) -> None:
        def variables(rank: RankPlan) -> dict[str, str]:
            return {name: value for observer in self._observers for name, value in observer.variables(rank).items()}

        # On several nodes, one that joins or leaves starts the ranks anew too.
        rules = self._spec.rules
        is_last = not (self._spec.joining or rules.restart_window_s) and start.attempt >= rules.terms.max_restarts
        if self.node.wants_ranks():
            await self._workers.start(self._spawner, start.attempt, is_last, variables, self.node.wants_ranks)
        if self._on_start and self.node.wants_ranks():
            self._on_start()
            self._on_start = None

    def _ask_to_end(self, action: local.AskToEnd) -> None:
        if processes.proc_is_ours():
            from bindlaunch.launch.stopping import Stopper  # a job that ends by itself needs none of it

            schedulers = [worker.pid for worker in self._workers.all if worker.rank.helper]
            Stopper(self._loop, self._tree, action, [worker.pid for worker in self._workers.followed()], schedulers)
        else:
            signal_groups(self._tree.running, action.number if action.number == signal.SIGCONT else signal.SIGTERM)

    def _watch_leftovers(self) -> None:
        from bindlaunch.launch.leftovers import watch_leftovers

        def on_wait() -> None:
            if not self._has_named_leftovers and (names := self._tree.names()):
                self._has_named_leftovers = True
                self._output.say(f"waiting, within the --grace, for what the ranks left running: {names}")

        stage = self._stage
        self._loop.start(watch_leftovers(self._context, lambda: stage != self._stage, on_wait))

    async def _report(self, action: local.Report) -> None:
        workers = self._workers
        if action.ranks is not None:
            self._output.catch_up()
            chosen = [each for each in workers.all if each.rank.name in action.ranks or not self._has_reported]
            self._has_reported = True
            return self._tell(
                events.Failed([workers.ending(each, each.rank.name in action.stopped) for each in chosen])
            )
        await self._output.end_attempt(self._context.forks)
        # On one node, what the ranks have printed matters only after trouble. On several, another may yet have some.
        with_error = bool(self._spec.joining or action.stopped or any(each.status for each in workers.all))
        self._endings = [workers.ending(each, each.rank.name in action.stopped, with_error) for each in workers.all]
        peaks = [each.peak_memory_bytes for each in workers.all]
        return self._tell(events.Ended(self._endings, peaks, action.was_killed, action.is_stuck))

    async def _finish(self, ended: JobEnded) -> Done:
        await self._link.close(ended)
        if self._tree.own - self._context.forks.outliving:
            self._tree.own &= self._context.forks.outliving
            await self._tree.kill()
        is_whole = await self._output.flush(self.node.is_hurried)
        return Done(status=0 if is_whole else 128 + signal.SIGPIPE)

    async def _pass_on(self, number: int) -> None:
        """USR1 and USR2 would kill a rank that has no handler yet, so they are held until it has."""
        failed = any(worker.status for worker in self._workers.all) or not self._tree.running
        finished = {worker.rank.local_rank for worker in self._workers.all if worker.status == 0 and not failed}
        waiting = [rank.local_rank for rank in self._workers.plan.ranks if rank.local_rank not in finished]
        name, give_up_at, has_said = events.signal_name(number), time.monotonic() + HOLD_S, False
        while waiting := [each for each in waiting if not self._signal_rank(each, number)]:
            names = abridged([rank.name for rank in self._workers.plan.ranks if rank.local_rank in waiting])
            if time.monotonic() >= give_up_at:
                return self._output.say(warning(f"dropped {name}: {names} set no handler in {HOLD_S:g} s"))
            if not has_said:
                has_said = True
                self._output.say(remark(f"holding {name} until there is a handler for it in {names}"))
            await self._loop.sleep(RETRY_S)
        return None

    def _signal_rank(self, local_rank: int, number: int) -> bool:
        """Signal a rank's program if it has a handler, and never its data loaders, which have none."""
        running = (each for each in self._workers.all if each.status is None and not each.rank.helper)
        pid = next((each.pid for each in running if each.rank.local_rank == local_rank), None)
        if pid and not processes.proc_is_ours():
            os.kill(pid, number)
            return True
        from bindlaunch.launch.stopping import ready_for

        pids = {pid, *(each.pid for each in self._workers.followed())} if pid else ()
        tops = filter(None, map(processes.describe, pids))
        ready = list({process.pid: process for top in tops for process in ready_for(top, number)}.values())
        signal_each(ready, number)
        return bool(ready)

    def _on_resize(self) -> None:
        """The kernel tells a terminal's foreground processes of its new size, and the ranks are not among them."""
        if os.isatty(1) or os.isatty(2):
            self._output.resize()
            self._tree.signal_all(signal.SIGWINCH)
