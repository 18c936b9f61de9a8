"""One warm parent for a series of jobs, such as a sweep's trials.

A rank must descend from the parent and be its supervisor's child, so the supervisor has to descend from the parent too.
The parent forks, and execs a supervisor above a copy of itself. The launcher's own fork stands in for that supervisor.
"""

import contextlib
import gc
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Optional

from bindlaunch import processes
from bindlaunch.job.codec import plain, typed
from bindlaunch.job.events import JobEnded
from bindlaunch.job.spec import JobSpec
from bindlaunch.launch.command import inherited_environment
from bindlaunch.launch.loop import Loop
from bindlaunch.launch.supervisor import run_job
from bindlaunch.launch.tree import KILL_ROUND_S, signal_each
from bindlaunch.launch.warm.kinds import kind_of
from bindlaunch.launch.warm.parent.protocol import receive, send
from bindlaunch.launch.warm.parents import Parent, Parents, as_latin1
from bindlaunch.messages import say
from bindlaunch.options.supervision import Supervision, Warm
from bindlaunch.system import kernel
from bindlaunch.system.limits import lowering_calls

HOME = __file__[: -len(f"/{__name__}.py")]
RESUME = f"""import gc, sys
gc.disable()
sys.path[0] = {HOME!r}
from bindlaunch.launch.launcher import resume
resume()"""


class Handover(NamedTuple):
    """What a supervisor that the parent has exec'd lacks, to be the launcher's own fork."""

    spec: JobSpec
    parent_env: Mapping[str, str]
    parent_read: Optional[list[str]]
    limits: Mapping[int, tuple[int, int]]
    blocked_signals: Sequence[int]


class Series:
    """The launcher's parents."""

    def __init__(self, supervision: Supervision, stopping: Collection[int], pids: set[int]) -> None:
        self._loop, self._inherited = Loop(), inherited_environment()
        self._loop.watch(kernel.open_signals(stopping), lambda: None)  # it wakes us, and the launcher takes it
        self._parents = Parents(supervision)
        self._parents.attach(self._loop, lambda: not signal.sigpending().isdisjoint(stopping), say, pids)
        self._parent: Optional[Parent] = None

    def prepare(self, spec: JobSpec) -> None:
        """Find or start the parent of the plan's first rank. Its supervisor starts any that the others need."""
        plan = spec.plan
        envs = [self._parents.environment(rank, self._inherited) for rank in plan.ranks]
        kinds = list(map(kind_of, plan.ranks, envs))
        alike = plan._replace(ranks=tuple(rank for rank, kind in zip(plan.ranks, kinds) if kind == kinds[0]))
        self._loop.run(self._parents.prepare(alike, self._inherited, lowering_calls(spec.supervision.ulimit)))
        self._parent = self._parents.find(plan.ranks[0], envs[0])

    def run_job(self, spec: JobSpec, launcher: int) -> JobEnded:
        """In the launcher's fork: have the job that was last prepared run from the parent, or else run it cold."""
        if not (self._parent and (handed := _hand_over(spec, self._parent, launcher))):
            return run_job(spec._replace(supervision=spec.supervision._replace(warm=Warm())), launcher)
        link, pid = handed
        supervisor = list(filter(None, [processes.describe(pid)]))
        signal.signal(signal.SIGTERM, lambda number, _: signal_each(supervisor, number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # by which a sweep stops one trial early
        with link:
            if not (result := receive(link)[0]):
                # The launcher clears up after a supervisor that was killed, but has its orphans only once it is dead.
                while (process := processes.describe(pid)) and process.state != "Z":
                    time.sleep(KILL_ROUND_S)
                os.kill(os.getpid(), signal.SIGKILL)
        ended: JobEnded = typed(result, JobEnded)
        return ended


def _hand_over(spec: JobSpec, parent: Parent, launcher: int) -> Optional[tuple[socket.socket, int]]:
    """Return the link to the new supervisor, and its pid."""
    (link, far_link), (parents_end, supervisors_end) = socket.socketpair(), socket.socketpair()
    kinds = (getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_"))
    limits, blocked = {each: resource.getrlimit(each) for each in kinds}, signal.pthread_sigmask(signal.SIG_BLOCK, ())
    spec = spec._replace(plan=spec.plan._replace(recipe=None))  # only joined nodes need it, and it is large
    with contextlib.suppress(OSError):
        with far_link, parents_end, supervisors_end:
            ends = [parents_end.fileno(), far_link.fileno(), supervisors_end.fileno(), launcher, 1]
            send(parent.channel, {"for": "supervisor"}, ends)
        env = {as_latin1(name): as_latin1(value) for name, value in inherited_environment().items()}
        words = list(map(as_latin1, (sys.executable, "-c", RESUME)))
        send(link, {"words": words, "env": env, "folder": as_latin1(os.getcwd())})
        send(link, plain(Handover(spec, parent.env, parent.read, limits, sorted(blocked))))
        if greeting := receive(link)[0]:
            return link, int(greeting["pid"])
    link.close()
    return None


def take_over() -> tuple[Callable[[], JobEnded], Callable[[JobEnded], None]]:
    """In a process that the parent has exec'd, return what runs the job, and what tells the launcher's fork."""
    pid, *descriptors = map(int, sys.argv[1:])
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    link, channel = (socket.socket(fileno=descriptor) for descriptor in descriptors[:2])
    handover: Handover = typed(receive(link)[0], Handover)
    for limit in handover.limits.items():
        resource.setrlimit(*limit)
    signal.pthread_sigmask(signal.SIG_SETMASK, handover.blocked_signals)
    gc.freeze()
    gc.enable()
    send(link, {"pid": os.getpid()})
    spec, launcher, output = handover.spec, *descriptors[2:]
    first = spec.plan.ranks[0]
    kind = kind_of(first, Parents(spec.supervision).environment(first, inherited_environment()))
    parents = [Parent(kind, pid, channel, handover.parent_env, handover.parent_read)] if kind else []
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    return partial(run_job, spec, launcher, parents=parents), lambda ended: send(link, plain(ended))
