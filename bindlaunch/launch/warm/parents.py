"""Start the parents, one for each kind of rank, and say what they could not do."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from bindlaunch.environment.supervision import attempt_variables
from bindlaunch.errors import REFUSED
from bindlaunch.launch.command import RankCommand, restore_signals
from bindlaunch.launch.loop import NEVER, Loop
from bindlaunch.launch.output.debugger import with_debugger
from bindlaunch.launch.warm.kinds import Kind, kind_of, report_messages, varying
from bindlaunch.launch.warm.parent.protocol import ORDERS, Document, receive
from bindlaunch.messages import encoded
from bindlaunch.notes import Message, warning
from bindlaunch.options.supervision import Supervision
from bindlaunch.policies.plan import Memory, Plan, RankPlan
from bindlaunch.system import kernel

BOOT = os.path.join(os.path.dirname(__file__), "parent", "boot.py")
MOST_PARENTS = 8
FORK_PATIENCE_S = 30.0
GONE = "the warm parent has ended, or does not answer"


class Parent:
    def __init__(
        self, kind: Kind, pid: int, channel: socket.socket, env: Mapping[str, str], read: list[str] | None = None
    ) -> None:
        self.kind, self.pid, self.channel, self.env = kind, pid, channel, env
        self.read = read  # the variables that its libraries have read, once it is ready


class Parents:
    def __init__(self, supervision: Supervision, verbose: bool = False, inherited: Sequence[Parent] = ()) -> None:
        self._supervision, self._verbose = supervision, verbose
        self._by_kind: dict[Kind, Parent | None] = {parent.kind: parent for parent in inherited}  # None once used up
        self._said: set[Message] = set()

    def attach(
        self, loop: Loop, interrupted: Callable[[], bool], say: Callable[[Message], None], pids: set[int]
    ) -> None:
        """The parents go into `pids`. Whoever reaps our children leaves those in peace, and takes out any that ends."""
        self._loop, self._interrupted, self._say, self._pids = loop, interrupted, say, pids
        pids.update(parent.pid for parent in self._by_kind.values() if parent)

    async def prepare(self, plan: Plan, inherited: Mapping[str, str], limits: Sequence[Callable[[], None]]) -> None:
        """Start those that are lacking, all at once, and wait until they have loaded the libraries."""
        self.start(plan, inherited, limits)
        supervision = self._supervision
        limits_s = filter(None, (supervision.timeout, supervision.start_timeout or supervision.shortest_silence_s))
        deadline = time.monotonic() + min(limits_s, default=NEVER)
        for parent in filter(None, self._by_kind.values()):
            if parent.read is None:
                report = await self.answer(parent.channel, deadline - time.monotonic(), self._interrupted)
                if report is not None or not self._interrupted():  # else it goes on loading, for the next attempt
                    self._hear(parent, report)

    def start(self, plan: Plan, inherited: Mapping[str, str], limits: Sequence[Callable[[], None]]) -> None:
        if plan.following:
            return self.say_cold("under --follow it is the target that starts them", "leave out --warm")
        if plan.binder != "native":
            return self.say_cold(f"--binder {plan.binder} has to start each", "use --binder native")
        for rank in plan.ranks:
            env = self.environment(rank, inherited)
            if not (kind := kind_of(rank, env)):
                reason = f"their command, {rank.argv[0]}, is not Python with a script or module"
                self.say_cold(reason, "give the script itself as TARGET, with no --wrap")
            elif kind not in self._by_kind and len(self._by_kind) >= MOST_PARENTS:
                reason = f"they would need more than {MOST_PARENTS} parents"
                self.say_cold(reason, "give them all the same script, number of CPUs and number of threads")
            elif kind not in self._by_kind:
                self._by_kind[kind] = self._start(kind, rank, env, varying(plan.ranks), limits)
        return None

    def environment(self, rank: RankPlan, inherited: Mapping[str, str]) -> Mapping[str, str]:
        """Return the rank's variables, as far as they are known before an attempt."""
        return with_debugger({**inherited, **rank.env, **attempt_variables(rank, self._supervision, None)})

    def find(self, rank: RankPlan, env: Mapping[str, str]) -> Parent | None:
        kind = kind_of(rank, env)
        if not (kind and (parent := self._by_kind.get(kind))) or parent.read is None:
            return None
        if parent.pid not in self._pids:
            self.give_up(parent, GONE)
            return None
        if changed := [name for name in parent.read if env.get(name) != parent.env.get(name)]:
            self.say_cold(f"a library has read {changed[0]}, which has changed since")
            return None
        return parent

    async def answer(self, channel: socket.socket, limit_s: float, unless: Callable[[], bool]) -> Document | None:
        """Return None if it takes too long or `unless` comes true, and an empty document if the other side is gone."""
        heard: list[Document] = []

        def hear() -> None:
            self._loop.forget(channel.fileno())
            heard.append(receive(channel)[0])

        self._loop.watch(channel.fileno(), hear)
        await self._loop.until(lambda: heard or unless(), limit_s)
        self._loop.forget(channel.fileno())
        return heard[0] if heard else None

    def give_up(self, parent: Parent, reason: str) -> None:
        if parent.pid in self._pids:
            os.kill(parent.pid, signal.SIGKILL)
        self.let_go(parent).close()
        self.say_cold(reason)

    def let_go(self, parent: Parent) -> socket.socket:
        """It will serve no later start, and is from now on a process like any other."""
        self._by_kind[parent.kind] = None
        self._pids.discard(parent.pid)
        return parent.channel

    def say_cold(self, reason: str, remedy: str = "") -> None:
        if not self._interrupted():
            self._say_once(warning(f"ranks start cold, since {reason}", remedy=remedy))

    def _say_once(self, message: Message) -> None:
        if message not in self._said and (message.kind == "warning" or self._verbose):
            self._said.add(message)
            self._say(message)

    def _hear(self, parent: Parent, report: Document | None) -> None:
        if not report or "refusal" in report:
            ending = "did not load the libraries in time" if report is None else "ended while it loaded the libraries"
            return self.give_up(parent, (report or {}).get("refusal", f"the warm parent {ending}"))
        parent.read = report["read"]
        for message in report_messages(report):
            self._say_once(message)
        return None

    def _start(
        self, kind: Kind, rank: RankPlan, env: Mapping[str, str], names: list[str], limits: Sequence[Callable[[], None]]
    ) -> Parent:
        ours, theirs = socket.socketpair()
        orders = {
            "channel": theirs.fileno(),
            "cpus": sorted(os.sched_getaffinity(0)),
            "rank_variables": sorted(rank.env),
            "varying": names,
            "preload": self._supervision.warm.modules,
        }
        boot = rank._replace(argv=(*kind.python, BOOT, *kind.program), memory=Memory())
        command, starter = RankCommand(boot, "native", {**env, ORDERS: json.dumps(orders)}), os.getpid()
        with theirs:
            if (pid := os.fork()) == 0:
                _become_parent(command, theirs, limits, starter)
        self._pids.add(pid)
        return Parent(kind, pid, ours, {name: value for name, value in command.env.items() if name != ORDERS})


def _become_parent(
    command: RankCommand, channel: socket.socket, limits: Sequence[Callable[[], None]], starter: int
) -> NoReturn:
    with contextlib.suppress(BaseException):
        os.setpgid(0, 0)
        kernel.die_with_parent()
        channel.set_inheritable(True)
        nothing = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(nothing, stream)
        for set_limit in limits:
            set_limit()
        restore_signals()
        kernel.unblock_signals()
        if os.getppid() == starter:
            command.become()
    os._exit(REFUSED)


def as_latin1(text: str) -> str:
    """Words and variables travel so. This is the reverse of the parent's `as_bytes`."""
    return encoded(text).decode("latin-1")
