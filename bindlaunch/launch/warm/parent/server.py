"""The parent's second part: fork on request.

A rank has to be the supervisor's own child. It becomes one when the process that forked it ends, as the supervisor
adopts orphans. So each start of the ranks uses up a parent, and one that is needed again forks a copy for that.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from . import rank
from .protocol import Document, as_bytes, receive, send


class Server:
    def __init__(
        self, channel: socket.socket, words: list[bytes], env: dict[bytes, bytes], staleness: Callable[[], str]
    ) -> None:
        """Make it before any module is hidden."""
        self._channel, self._words, self._env, self._staleness = channel, words, env, staleness
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # a scheduler's are for the ranks
        self._modules = dict(sys.modules)
        self._stale: str | None = None  # looked up once for each start of the ranks
        rank.mark_as_warm()

    def serve(self) -> None:
        """Return in each rank."""
        copies: list[int] = []
        is_here, still_here = os.pipe()
        while True:
            request, descriptors = receive(self._channel)
            if not request:
                os._exit(0)
            copies = [copy for copy in copies if not os.waitpid(copy, os.WNOHANG)[0]]
            if request["for"] == "rank" and self._stale is None:
                self._stale, self._has_said = self._staleness(), mmap.mmap(-1, 1)
            server = os.getpid()
            if pid := os.fork():
                for descriptor in descriptors:
                    os.close(descriptor)
                copies += [] if request["for"] == "rank" else [pid]
                continue
            os.close(still_here)
            if request["for"] == "rank":
                os.setpgid(0, 0)
                send(self._channel, {"pid": os.getpid()})
                os.read(is_here, 1)
                os.close(is_here)
                return self._become_rank(request, descriptors, server)
            os.close(is_here)
            self._channel.close()
            self._channel = socket.socket(fileno=descriptors[0])
            if request["for"] == "supervisor":
                self._put_a_supervisor_above(descriptors[1:])
            copies, (is_here, still_here) = [], os.pipe()

    def _become_rank(self, request: Document, streams: list[int], server: int) -> None:
        try:
            rank.become(request, streams, self._words, self._env)
            self._pid, self._folder = os.getpid(), os.getcwd()
            rank.renew(self._modules)
        except OSError as error:
            with contextlib.suppress(OSError):  # another rank may have been first
                send(self._channel, {"complaint": f"cannot put {request['name']} in its place: {error.strerror}"})
            os._exit(request["refused"])
        while os.getppid() == server:  # its pipe closes a moment before its children are handed on
            time.sleep(0.0005)
        rank.die_with(request["supervisor"])
        self._channel.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        if self._stale:
            self.start_cold(f"{self._stale} has changed since the warm parent loaded it")

    def start_cold(self, reason: str) -> NoReturn:
        """Replace this rank with its command. As a rule only one of the ranks says so."""
        if os.getpid() != self._pid:
            raise ImportError(f"{reason}, and a rank's child cannot start cold; leave out --preload")
        if not self._has_said[0]:
            self._has_said[0] = 1
            with contextlib.suppress(OSError):
                os.write(2, os.fsencode(f"bindlaunch: ranks start cold, since {reason}\n"))
        os.chdir(self._folder)
        os.execve(sys.executable, self._words, self._env)

    def _put_a_supervisor_above(self, descriptors: list[int]) -> None:
        """Return in a child, and become the supervisor of one job. No other process could adopt that child's ranks."""
        os.setsid()
        if pid := os.fork():
            self._exec_supervisor(pid, *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)

    def _exec_supervisor(self, parent: int, link: int, *others: int) -> NoReturn:
        self._channel.close()
        connection = socket.socket(fileno=link)
        request, _ = receive(connection)
        os.chdir(as_bytes(request["folder"]))
        words = list(map(as_bytes, [*request["words"], *map(str, (parent, link, *others))]))
        os.execve(words[0], words, {as_bytes(name): as_bytes(value) for name, value in request["env"].items()})
