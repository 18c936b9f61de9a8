"""One warm parent for a series of jobs, such as a sweep's trials.

A rank must descend from the parent and be its supervisor's child, so the supervisor has to descend from the parent too.
The parent forks, and execs a supervisor above a copy of itself. The launcher's own fork stands in for that supervisor.
"""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from bindlaunch import processes
from bindlaunch.launch.loop import Loop
from bindlaunch.launch.process.command import inherited_environment
from bindlaunch.launch.process.limits import lowering_calls
from bindlaunch.launch.process.signalling import KILL_ROUND_S, signal_each
from bindlaunch.launch.supervise.oom import OomWatch
from bindlaunch.launch.supervise.supervisor import Supervisor
from bindlaunch.launch.warm.kinds import kind_of
from bindlaunch.launch.warm.parent.protocol import receive, send
from bindlaunch.launch.warm.parents import Parent, Parents, as_latin1
from bindlaunch.messages import say
from bindlaunch.options.supervision import Supervision, Warm
from bindlaunch.policies.plan import Plan
from bindlaunch.system import kernel

HOME = __file__[: -len(f"/{__name__}.py")]
RESUME = f"""import gc, sys
gc.disable()
sys.path[0] = {HOME!r}
from bindlaunch.launch.supervise.launcher import resume
resume()"""


class Job(NamedTuple):
    plan: Plan
    supervision: Supervision
    oom: OomWatch


class Series:
    """The launcher's parents."""

    def __init__(self, supervision: Supervision, stopping: Collection[int], pids: set[int]) -> None:
        loop, self._inherited = Loop(), inherited_environment()
        loop.watch(kernel.open_signals(stopping), lambda: None)  # it wakes us, and is left for the launcher to take
        self._parents = Parents(supervision)
        self._parents.attach(loop, lambda: not signal.sigpending().isdisjoint(stopping), say, pids)

    def prepare(self, plan: Plan, supervision: Supervision) -> None:
        """Find or start the parent of the plan's first rank. Its supervisor starts any that the others need."""
        envs = [self._parents.environment(rank, self._inherited) for rank in plan.ranks]
        kinds = list(map(kind_of, plan.ranks, envs))
        alike = tuple(rank for rank, kind in zip(plan.ranks, kinds) if kind == kinds[0])
        self._parents.prepare(plan._replace(ranks=alike), self._inherited, lowering_calls(supervision.ulimit))
        self._parent = self._parents.find(plan.ranks[0], envs[0])

    def stand_in(self, plan: Plan, supervision: Supervision, launcher: int, oom: OomWatch) -> StandIn:
        """For the job that was last prepared."""
        return StandIn(Job(plan, supervision, oom), launcher, self._parent)


class StandIn:
    """Has the job run by a supervisor that comes from the parent, or else runs it cold."""

    def __init__(self, job: Job, launcher: int, parent: Parent | None) -> None:
        self._job, self._launcher, self._parent = job, launcher, parent
        self._pid = 0  # of the real supervisor
        self.was_interrupted: Callable[[int], bool]

    def run(self) -> int:
        if self._parent and (link := self._hand_over(self._parent)):
            real = list(filter(None, [processes.describe(self._pid)]))
            signal.signal(signal.SIGTERM, lambda number, _: signal_each(real, number))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # by which a sweep stops one trial early
            with link:
                if not (result := receive(link)[0]):
                    self._die_with_it()
            self.was_interrupted = lambda _: bool(result["interrupted"])
            return int(result["status"])
        plan, supervision, oom = self._job
        supervisor = Supervisor(plan, supervision._replace(warm=Warm()), self._launcher, oom)
        self.was_interrupted = supervisor.was_interrupted
        return supervisor.run()

    def _die_with_it(self) -> None:
        """The launcher clears up after a supervisor that was killed, but has its orphans only once it is a zombie."""
        while (process := processes.describe(self._pid)) and process.state != "Z":
            time.sleep(KILL_ROUND_S)
        os.kill(os.getpid(), signal.SIGKILL)

    def _hand_over(self, parent: Parent) -> socket.socket | None:
        (link, far_link), (parents_end, supervisors_end) = socket.socketpair(), socket.socketpair()
        limits = (getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_"))
        state = {each: resource.getrlimit(each) for each in limits}, signal.pthread_sigmask(signal.SIG_BLOCK, ())
        with contextlib.suppress(OSError):
            with far_link, parents_end, supervisors_end:
                ends = [parents_end.fileno(), far_link.fileno(), supervisors_end.fileno(), self._launcher, 1]
                send(parent.channel, {"for": "supervisor"}, ends)
            env = {as_latin1(name): as_latin1(value) for name, value in inherited_environment().items()}
            words = list(map(as_latin1, (sys.executable, "-c", RESUME)))
            send(link, {"words": words, "env": env, "folder": as_latin1(os.getcwd())})
            link.sendall(pickle.dumps((self._job, parent.kind, parent.env, parent.read, state)))
            if greeting := receive(link)[0]:
                self._pid = int(greeting["pid"])
                return link
        link.close()
        return None


def take_over() -> tuple[Callable[[], Supervisor], Callable[[int, bool], None]]:
    """In a process that the parent has exec'd, return what makes the supervisor, and how to tell the stand-in."""
    pid, *descriptors = map(int, sys.argv[1:])
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    link, channel = (socket.socket(fileno=descriptor) for descriptor in descriptors[:2])
    with link.makefile("rb") as orders:
        (plan, supervision, oom), kind, env, read, (limits, blocked) = pickle.load(orders)
    for limit in limits.items():
        resource.setrlimit(*limit)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    gc.freeze()
    gc.enable()
    send(link, {"pid": os.getpid()})
    parents = Parents(supervision, inherited=[Parent(kind, pid, channel, env, read)])
    launcher, output = descriptors[2:]
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    create = partial(Supervisor, plan, supervision, launcher, oom, parents=parents)
    return create, lambda status, interrupted: send(link, {"status": status, "interrupted": interrupted})
