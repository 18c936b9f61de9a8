"""Have the ranks forked from a parent, and start cold those that cannot be."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable, Mapping, Sequence

from bindlaunch.errors import REFUSED, LaunchError
from bindlaunch.launch.loop import Loop
from bindlaunch.launch.process.command import RankCommand
from bindlaunch.launch.process.fork import Forker
from bindlaunch.launch.warm.parent.protocol import Document, send
from bindlaunch.launch.warm.parents import FORK_PATIENCE_S, GONE, Parent, Parents, as_latin1
from bindlaunch.python_line import python_line
from bindlaunch.system import kernel
from bindlaunch.userfile import absolute


class WarmForker(Forker):
    """The ranks that it spawns wait until `confirm`, when they become our children."""

    def __init__(self, loop: Loop, parents: Parents, is_last: bool) -> None:
        """If no start of ranks can follow this one, the parents themselves are used up, and not copies."""
        super().__init__(loop)
        self._parents, self._is_last = parents, is_last
        self._channels: dict[Parent, socket.socket] = {}

    def __exit__(self, *error: object) -> None:
        self._hang_up()
        for channel in self._channels.values():
            channel.close()
        super().__exit__(*error)

    def spawn(
        self, command: RankCommand, has_stdin: bool, streams: Mapping[int, int], limits: Sequence[Callable[[], None]]
    ) -> int:
        if parent := self._parents.find(command.rank, command.env):
            descriptors = {0: 0 if has_stdin else self._nothing, 1: 1, 2: 2, **streams}
            request = {**_request(command, parent), "learns": parent not in self._channels}
            with contextlib.suppress(OSError):
                send(channel := self._channel(parent), request, list(descriptors.values()))
                if reply := self._parents.answer(channel, FORK_PATIENCE_S):
                    return int(_checked(reply)["pid"])
            self._parents.give_up(parent, GONE)
        return super().spawn(command, has_stdin, streams, limits)

    def confirm(self, interrupted: Callable[[], bool], limit_s: float) -> None:
        self._hang_up()
        for channel in self._channels.values():
            if channel.fileno() >= 0:  # it closes when the last rank is in its place
                _checked(self._parents.answer(channel, limit_s) or {})
        super().confirm(interrupted, limit_s)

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
