"""What --hosts runs on each host: the parent of that host's launcher, and its link to the user through ssh.

It writes READY and then frames: what the launcher prints, what it adds to the journal, and its status. It reads one
line of further options, and then single bytes: signals, and heartbeats.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import struct
import sys
import tempfile
import termios
import threading
import time
from collections.abc import Sequence
from fcntl import ioctl

from bindlaunch.errors import REFUSED
from bindlaunch.options.supervision import STDERR, STDOUT
from bindlaunch.system import kernel
from bindlaunch.system.network import claim_port

READY = "bindlaunch is ready:"  # followed by a free port, and the two ends of SSH_CONNECTION
FRAME = struct.Struct("!BI")  # its kind, and the size of what follows
JOURNAL, EXIT = 3, 4  # the kinds beside STDOUT and STDERR. An empty frame is a heartbeat
HEARTBEAT, READER_GONE = 0, 128  # the bytes beside signals. A stream's number is added to the second
BEAT_S = 0.25
LOGIN_S = 30.0  # for a host to answer at first, unless --node-timeout is longer
LINE_WAIT_S = 0.05  # for the rest of a line, so that another host's does not come in between
CHUNK_BYTES = 1 << 16
PIPE, SAME = "pipe", "same"  # what a stream is at the user's end, if it is not a terminal of ROWSxCOLUMNS


def fork_launcher(settings: str) -> tuple[dict[str, str], str]:
    """Return only in the child, which is to be the launcher, with its further options and its journal's path."""
    timeout_s, *streams = settings.split(",")
    client, _, server, *_ = [*os.environ.get("SSH_CONNECTION", "").split(), "-", "-", "-"]
    os.write(1, f"\n{READY} {claim_port()} {client} {server}\n".encode())
    line = b""
    signal.alarm(round(min(2 * max(LOGIN_S, float(timeout_s)), 1e6)))  # the link is dead if it takes so long
    while not line.endswith(b"\n"):
        if not (byte := os.read(0, 1)):
            os._exit(REFUSED)
        line += byte
    signal.alarm(0)
    channels = {number: _channel(kind) for number, kind in zip((STDOUT, STDERR), streams) if kind != SAME}
    with tempfile.TemporaryFile() as nameless:
        journal, parent = os.dup(nameless.fileno()), os.getpid()
    if launcher := os.fork():
        for _, end in channels.values():
            os.close(end)
        try:
            _Relay(launcher, {source: number for number, (source, _) in channels.items()}, float(timeout_s)).run(
                journal
            )
        finally:
            os._exit(0)
    kernel.die_with_parent()
    os.setpgid(0, 0)  # the kernel stops no process of a group that has no parent outside it
    with open(os.devnull, "rb", buffering=0) as nothing:
        os.dup2(nothing.fileno(), 0)
    for number in (STDOUT, STDERR):
        os.dup2(channels.get(number, channels[STDOUT])[1], number)
    for descriptor in (journal, *(each for ends in channels.values() for each in ends)):
        os.close(descriptor)
    options = dict(word.split("=", 1) for word in line.decode().split())
    return options, f"/proc/{parent}/fd/{journal}"


def _channel(kind: str) -> Sequence[int]:
    """Where the user has a terminal, the launcher gets one too, so that its ranks draw their bars and colours."""
    if kind != PIPE:
        from bindlaunch.launch.output.terminals import open_terminal

        with contextlib.suppress(OSError):
            source, end = open_terminal(-1, b"")
            ioctl(source, termios.TIOCSWINSZ, struct.pack("4H", *map(int, kind.split("x")), 0, 0))
            return source, end
    return os.pipe()


class _Relay:
    """One thread writes, and may wait for a slow reader. The other heeds the user meanwhile."""

    def __init__(self, launcher: int, sources: dict[int, int], timeout_s: float) -> None:
        self._launcher, self._sources, self._timeout_s = launcher, sources, timeout_s
        self._unread: set[int] = set()  # the streams whose reader has gone
        self._is_reaped = self._is_cut_off = False

    def run(self, journal: int) -> None:
        threading.Thread(target=self._heed, daemon=True).start()
        unfinished, next_beat = dict.fromkeys(self._sources, b""), 0.0
        while self._sources:
            ready = select.select(list(self._sources), [], [], LINE_WAIT_S if any(unfinished.values()) else BEAT_S)[0]
            for source, number in list(self._sources.items()):
                chunk = _read(source) if source in ready and number not in self._unread else b""
                data = unfinished[source] + chunk
                goes_on = chunk and len(data) < 4 * CHUNK_BYTES
                end = (data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1) if goes_on else len(data)
                unfinished[source] = data[end:]
                if end:
                    self._send(number, data[:end])
                if source in ready and not chunk:
                    os.close(source)
                    del self._sources[source]
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + BEAT_S
                self._send(JOURNAL, os.read(journal, 16 * CHUNK_BYTES))
        self._is_reaped = True
        returncode = os.waitstatus_to_exitcode(os.waitpid(self._launcher, 0)[1])
        while data := os.read(journal, CHUNK_BYTES):
            self._send(JOURNAL, data)
        self._send(EXIT, b"%d" % returncode)

    def _send(self, kind: int, data: bytes) -> None:
        with contextlib.suppress(OSError):
            if not self._is_cut_off:
                sys.stdout.buffer.write(FRAME.pack(kind, len(data)) + data)
                sys.stdout.buffer.flush()

    def _heed(self) -> None:
        """If the user's command was killed, so is the job. If it only is out of reach, the ranks may still save."""
        limit_s: float | None = self._timeout_s
        while select.select([0], [], [], limit_s)[0]:
            if not (orders := _read(0)):
                return self._cut_off(signal.SIGKILL)
            for order in filter(None, orders):
                if order > READER_GONE:
                    self._unread.add(order - READER_GONE)
                else:
                    self._signal(order)
                    limit_s = None if order == signal.SIGTSTP else self._timeout_s
        return self._cut_off(signal.SIGTERM)

    def _cut_off(self, number: int) -> None:
        """The other thread may be waiting to write to a dead link, and only an exit ends that wait."""
        self._is_cut_off = True
        self._signal(number)
        if number != signal.SIGKILL:
            with contextlib.suppress(OSError):
                os.waitid(os.P_PID, self._launcher, os.WEXITED | os.WNOWAIT)
            os._exit(0)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            if not self._is_reaped:
                os.kill(self._launcher, number)


def _read(source: int) -> bytes:
    try:
        return os.read(source, CHUNK_BYTES)
    except OSError:  # a pseudo-terminal's way to end
        return b""
