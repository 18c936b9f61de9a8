"""Look at the ranks' stacks, for `bindlaunch why` and when the coordinator asks.

A fork does the looking, so the loop never blocks and imports nothing for it. Until somebody asks, all that this costs
is a listening socket. That is abstract, so it leaves no file behind.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from bindlaunch import processes
from bindlaunch.job import events, local
from bindlaunch.job.stacks import ANSWER_S, SPAN_S, RankView
from bindlaunch.launch.observer import Context, Observer, Seen
from bindlaunch.launch.tree import ProcessTree, signal_each
from bindlaunch.processes import Process

AF_UNIX, SOCK_STREAM, SOL_SOCKET, BACKLOG = 1, 1, 1, 16
SO_PEERCRED = 21 if os.uname().machine.startswith("ppc") else 17
ABORT_WAIT_S = 3.0
_libc = ctypes.CDLL(None)  # importing socket would add a twentieth to every launch


def address(uid: int, supervisor: int) -> str:
    """The time of its start tells a supervisor from one with the same pid in another container."""
    process = processes.describe(supervisor)
    return f"bindlaunch/{uid}/{supervisor}/{process.start_ticks if process else 0}"


class StackObserver(Observer):
    def __init__(self, context: Context) -> None:
        self._context, self._loop = context, context.loop
        self._job, self._earlier = "", list[events.AttemptEnded]()
        self._views: Sequence[RankView] = ()  # the last that this attempt's coordinator has asked for
        name = AF_UNIX.to_bytes(2, sys.byteorder) + b"\0" + address(os.geteuid(), os.getpid()).encode()
        self._socket: int = _libc.socket(AF_UNIX, SOCK_STREAM | os.O_NONBLOCK | os.O_CLOEXEC, 0)
        # Where a sandbox forbids this the job runs all the same, and `why` says that it gets no answer.
        if _libc.bind(self._socket, name, len(name)) == 0 == _libc.listen(self._socket, BACKLOG):
            self._loop.watch(self._socket, self._accept)

    def see(self, record: Seen) -> None:
        if isinstance(record, events.Start):
            self._job, self._views = record.job, ()
        elif isinstance(record, events.AttemptEnded):
            self._earlier.append(record)
        elif isinstance(record, events.Ask) and record.what == "stacks":
            self._loop.start(self._send_stacks())

    async def before(self, action: local.Action) -> None:
        """A Python that py-spy could not read aborts, and its faulthandler prints the stack.

        One that can save on TERM gets that first, and is aborted only if it is still there when its grace is over.
        """
        if not (self._views and isinstance(action, (local.AskToEnd, local.KillAll))):
            return
        from bindlaunch.launch.stopping import catches

        workers = {each.id: each for each in self._context.workers.followed() or self._context.workers.all}
        for view in self._views:
            # Aborting a wrapper may end what it started, and a rank raises an exception if its data loader dies first.
            unread = sorted(
                (each for each in view.processes if each.problem), key=lambda each: (each.is_fork, -each.pid)
            )
            pythons = [process for each in unread if (process := self._alive(each.pid))]
            trainers = filter(None, (self._alive(each.pid) for each in view.processes if not each.is_fork))
            if isinstance(action, local.AskToEnd) and any(catches(each, signal.SIGTERM) for each in trainers):
                continue
            for python in pythons:
                if catches(python, signal.SIGABRT) and view.rank in workers and not self._context.is_hurried():
                    rank = workers[view.rank].rank
                    self._context.output.say(f"stack of {rank.name} (pid {python.pid}), which aborts to print it:")
                    self._context.output.show_errors(rank)
                    await self._abort(python)

    async def _abort(self, python: Process) -> None:
        with contextlib.suppress(OSError):  # a core file of a training process can fill a disk
            resource.prlimit(python.pid, resource.RLIMIT_CORE, (0, 0))
        signal_each([python], signal.SIGABRT)
        signal_each([python], signal.SIGCONT)
        for _ in range(round(ABORT_WAIT_S / 0.02)):
            if self._alive(python.pid) and not self._context.is_hurried():
                await self._loop.sleep(0.02)
        self._context.output.catch_up()

    def _alive(self, pid: int) -> Process | None:
        return next((each for each in self._context.tree.everyone() if each.pid == pid), None)

    async def _send_stacks(self) -> None:
        context = self._context

        def look() -> Sequence[RankView]:
            from bindlaunch.launch.stacks.answering import look

            return look(context, SPAN_S, memories)

        def ask() -> object:
            from bindlaunch.launch.stacks.answering import requested_dumps

            return requested_dumps(context)

        def is_too_late() -> bool:
            return context.is_stopping() or not context.tree.running

        with open_memories(self._context.tree) as memories:
            views = await context.forks.call(look, Sequence[RankView], is_too_late, ANSWER_S, memories.values())
        self._views = views or ()
        if may_have_pipes(context) and (dumps := await context.forks.call(ask, Any, is_too_late, ANSWER_S)):
            context.tell(events.Findings(dumps, were_requested=True))
        context.tell(events.Stacks(self._views))

    def _accept(self) -> None:
        asker: int = _libc.accept4(self._socket, None, None, os.O_CLOEXEC)
        if asker < 0:  # out of descriptors: the socket stays readable, and the loop must not spin on it
            self._loop.forget(self._socket)
            self._loop.call_later(lambda: self._loop.watch(self._socket, self._accept), 1.0)
            return

        def answer() -> None:
            from bindlaunch.launch.stacks.answering import answer

            answer(asker, self._context, self._job, self._earlier, memories)

        peer = (ctypes.c_uint * 3)()  # pid, uid, gid
        is_known = _libc.getsockopt(asker, SOL_SOCKET, SO_PEERCRED, peer, ctypes.byref(ctypes.c_uint(12))) == 0
        if is_known and peer[1] == os.geteuid():
            with (
                open_memories(self._context.tree) as memories,
                contextlib.suppress(OSError),
            ):  # the asker sees its stream close
                self._context.forks.start(answer, {asker, *memories.values()})
        os.close(asker)


def may_have_pipes(context: Context) -> bool:
    """Say whether the flight recorder can be asked, which it can only on devices."""
    return any(rank.devices for rank in context.workers.plan.ranks)


@contextlib.contextmanager
def open_memories(tree: ProcessTree) -> Iterator[dict[int, int]]:
    """Open the memory of our descendants for a fork to read. Under Yama only an ancestor may."""
    memories = {}
    for process in tree.everyone():
        with contextlib.suppress(OSError):
            memories[process.pid] = os.open(f"/proc/{process.pid}/mem", os.O_RDONLY)
    try:
        yield memories
    finally:
        for descriptor in memories.values():
            os.close(descriptor)
