"""The supervisor's end of the socket to its helper."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
from collections.abc import Callable, Mapping

from bindlaunch.launch.join import letters
from bindlaunch.launch.join.letters import Letter
from bindlaunch.launch.join.meeting import Meeting
from bindlaunch.launch.loop import Loop

HELPER = os.path.join(os.path.dirname(__file__), "helper.py")
FAREWELL_S = 1.0


def start_helper(python: str, env: Mapping[str, str], channel: int) -> int:
    """Return its pid. It is not our child, since all below us is stopped with the ranks, and it heeds only KILL."""
    env = {**env, "OMP_NUM_THREADS": "1", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}  # it needs no device's plug-in
    answer, tell = os.pipe()
    if (middle := os.fork()) == 0:
        with contextlib.suppress(BaseException):
            streams = [(os.POSIX_SPAWN_DUP2, channel, 0), (os.POSIX_SPAWN_DUP2, channel, 1)]
            silence = (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)
            pid = os.posix_spawnp(
                python, [python, HELPER], env, file_actions=[*streams, silence], setsigmask=signal.valid_signals()
            )
            os.write(tell, b"%d" % pid)
        os._exit(0)
    os.close(tell)
    os.waitpid(middle, 0)
    with open(answer, "rb") as pipe:
        return int(pipe.read() or 0)


class Link:
    """It takes letters from the start, since a signal may come while a warm parent is loaded for the helper."""

    def __init__(self, loop: Loop, meeting: Meeting, box: str, hear: Callable[[str, Letter], None]) -> None:
        self._loop, self._hear, self._box = loop, hear, box
        self._socket, self._helpers_end = socket.socketpair()
        self._socket.settimeout(meeting.patience.node_s)
        self._unread, self.is_open = bytearray(), True
        is_first = meeting.offer.terms.is_numbered and meeting.offer.number == 0
        settings = {"address": meeting.address, "port": meeting.port, "job": meeting.job, "is_first": is_first}
        self._write(json.dumps({**settings, "node": box}).encode())

    def open(self, start: Callable[[int], int]) -> None:
        """`start` gets the helper's end, and returns its pid."""
        with self._helpers_end:
            self._pid = start(self._helpers_end.fileno())
        self._loop.watch(self._socket.fileno(), self._read)

    def send(self, box: str, letter: Letter) -> None:
        self._write(box.encode() + b" " + letters.sealed(self._box, letter))

    def close(self) -> None:
        """Let the helper deliver what it still has, and see that it is gone."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        if not self._loop.until(lambda: not self.is_open, FAREWELL_S) and self._pid:
            with contextlib.suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)

    def _write(self, line: bytes) -> None:
        with contextlib.suppress(OSError):  # a helper that is dead or stuck shows in what we hear
            self._socket.sendall(line + b"\n", socket.MSG_NOSIGNAL)

    def _read(self) -> None:
        try:
            data = self._socket.recv(1 << 20)
        except OSError:
            data = b""
        if not data:
            self.is_open = False
            self._loop.forget(self._socket.fileno())
            self._hear("helper", letters.Disconnected("died"))
        self._unread += data
        if b"\n" in data:
            *lines, self._unread = self._unread.split(b"\n")
            for line in map(bytes, lines):
                # A line starts with ! if the helper itself speaks, and with + if it comes from the store.
                found = letters.opened(line[1:])
                if found and line[:1] == (b"!" if isinstance(found[1], letters.HELPERS_OWN) else b"+"):
                    self._hear(*found)
