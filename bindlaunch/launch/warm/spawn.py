"""Have the ranks forked from a parent, and start cold those that cannot be."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable, Mapping, Sequence

from bindlaunch.errors import REFUSED, LaunchError
from bindlaunch.launch.command import RankCommand
from bindlaunch.launch.observer import Context
from bindlaunch.launch.spawn import Spawner
from bindlaunch.launch.warm.parent.protocol import Document, send
from bindlaunch.launch.warm.parents import FORK_PATIENCE_S, GONE, Parent, Parents, as_latin1
from bindlaunch.policies.plan import Plan
from bindlaunch.python_line import python_line
from bindlaunch.system import kernel
from bindlaunch.userfile import absolute

SPARE_AFTER_S = 0.5


class WarmSpawner(Spawner):
    """The ranks that it spawns wait until `confirm`, when they become our children."""

    def __init__(self, context: Context, limits: Sequence[Callable[[], None]], parents: Sequence[Parent]) -> None:
        super().__init__(context.loop, limits, context.is_stopping)
        # A failure on another node does not cut a request short, which would cost the next attempt its parent.
        self._inherited, self._is_hurried = context.workers.inherited, context.is_hurried
        self._parents = Parents(context.spec.supervision, context.spec.verbose, parents)
        self._parents.attach(context.loop, context.is_stopping, context.output.say, context.tree.own)
        self._channels: dict[Parent, socket.socket] = {}
        if context.spec.joining and not context.spec.plan.ranks[0].folder:  # the script may have to be staged first
            context.loop.call_later(lambda: self._load_meanwhile(context), SPARE_AFTER_S)

    def _load_meanwhile(self, context: Context) -> None:
        """A node that waits for a place, as a spare does, is ready when it gets one."""
        if not context.is_stopping():
            with contextlib.suppress(OSError, LaunchError):  # its first attempt tries again, and reports
                self._parents.start(context.workers.plan, self._inherited, self._limits)

    async def begin(self, plan: Plan, is_last: bool) -> None:
        """If no start of ranks can follow this one, the parents themselves are used up, and not copies."""
        self._is_last, self._channels = is_last, {}
        await self._parents.prepare(plan, self._inherited, self._limits)
        await super().begin(plan, is_last)

    def end(self) -> None:
        self._hang_up()
        for channel in self._channels.values():
            channel.close()
        super().end()

    async def spawn(self, command: RankCommand, has_stdin: bool, streams: Mapping[int, int]) -> int:
        if parent := self._parents.find(command.rank, command.env):
            descriptors = {0: 0 if has_stdin else self._nothing, 1: 1, 2: 2, **streams}
            with contextlib.suppress(OSError):
                send(channel := self._channel(parent), _request(command, parent), list(descriptors.values()))
                if reply := await self._parents.answer(channel, FORK_PATIENCE_S, self._is_hurried):
                    return int(_checked(reply)["pid"])
            self._parents.give_up(parent, GONE)
        return await super().spawn(command, has_stdin, streams)

    async def confirm(self) -> None:
        self._hang_up()
        for channel in self._channels.values():
            if channel.fileno() >= 0:  # it closes when the last rank is in its place
                _checked(await self._parents.answer(channel, FORK_PATIENCE_S, self._is_hurried) or {})
        await super().confirm()

    def _channel(self, parent: Parent) -> socket.socket:
        if parent not in self._channels and self._is_last:
            self._channels[parent] = parent.channel
        elif parent not in self._channels:
            self._channels[parent], theirs = socket.socketpair()
            with theirs:
                send(parent.channel, {"for": "copy"}, [theirs.fileno()])
        return self._channels[parent]

    def _hang_up(self) -> None:
        for parent, channel in self._channels.items():
            if channel is parent.channel:
                self._parents.let_go(parent)
            with contextlib.suppress(OSError):
                channel.shutdown(socket.SHUT_WR)


def _request(command: RankCommand, parent: Parent) -> Document:
    rank, env, line = command.rank, command.env, python_line(command.rank.argv)
    changed = dict.fromkeys(name for name, _ in sorted(env.items() ^ parent.env.items()))
    return {
        "for": "rank",
        "name": rank.name,
        "supervisor": os.getpid(),
        "refused": REFUSED,
        "arguments": list(map(as_latin1, line.arguments if line else ())),
        "changes": {as_latin1(name): as_latin1(env[name]) if name in env else None for name in changed},
        "folder": rank.folder and as_latin1(absolute(rank.folder)),
        "cpus": rank.cpus,
        "memory": rank.memory.policy != "off" and kernel.memory_policy_words(*rank.memory),
    }


def _checked(reply: Document) -> Document:
    if "complaint" in reply:
        raise LaunchError(reply["complaint"], remedy="if this container forbids binding, use --cpu off --mem off")
    return reply
