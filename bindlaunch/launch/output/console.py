"""Our standard output and error, written so that a slow, closed or full one never blocks the supervisor."""

from __future__ import annotations

import contextlib
import os
import select
import stat
from collections import deque
from collections.abc import Callable
from typing import IO

from bindlaunch.launch.loop import Loop

FULL_BYTES = 1 << 20
FILE_CHUNK_BYTES = 1 << 18
ERASE_LINE = b"\r\x1b[K"


class Sink:
    """One destination. O_NONBLOCK is shared with every other writer, so it polls and writes what surely fits."""

    def __init__(self, loop: Loop, descriptor: int, name: str, say: Callable[[str], None]) -> None:
        self._loop, self._name, self._say = loop, name, say
        self.is_terminal = os.isatty(descriptor)
        if self.is_terminal:
            # A terminal that polls as writable may have room for one byte, so it is opened anew, for us alone.
            with contextlib.suppress(OSError):
                if not (path := os.ttyname(descriptor)).endswith("ptmx"):
                    descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
        mode = os.fstat(descriptor).st_mode
        self.descriptor = descriptor
        self._can_block = self.is_terminal or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLOUT)
        self._queue: deque[bytes | IO[bytes]] = deque()
        self._written = 0  # of the first in the queue
        self.has_failed = False
        self.backlog_bytes = 0
        self.reader_is_gone = False
        self.open_line_of: object = None  # who wrote the last line, if it is unfinished
        self._open_line_is_bar = False
        self.waiting: list[Callable[[], None]] = []  # to be called when there is room again

    @property
    def is_full(self) -> bool:
        return self.backlog_bytes > FULL_BYTES

    def put(self, writer: object, data: bytes) -> None:
        self._begin(writer, data, len(data))
        self.open_line_of = None if data.endswith(b"\n") else writer
        self._flush()

    def pass_on(self, data: bytes) -> None:
        """Write a rank's bytes as they are, into the middle of another's line too."""
        self._queue.append(data)
        self.backlog_bytes += len(data)
        self.open_line_of = None if data.endswith(b"\n") else self
        self._flush()

    def redraw(self, writer: object, data: bytes) -> None:
        """Draw a bar, from its carriage return on. The ranks' bars share a line, or they would flood the terminal."""
        if self._open_line_is_bar and self.open_line_of not in (None, writer):
            self.open_line_of, data = writer, ERASE_LINE + data
        self.put(writer, data)
        self._open_line_is_bar = data.rfind(b"\r") > data.rfind(b"\n")

    def put_file(self, writer: object, file: IO[bytes]) -> None:
        """Write what the file holds up to its position, an unfinished line, and close it."""
        size = file.tell()
        file.seek(0)
        self._begin(writer, file, size)
        self.open_line_of = writer
        self._flush()

    def _begin(self, writer: object, item: bytes | IO[bytes], size: int) -> None:
        if self.open_line_of not in (None, writer):
            self._queue.append(b"\n")
            self.backlog_bytes += 1
        self._open_line_is_bar = False
        self._queue.append(item)
        self.backlog_bytes += size

    def _flush(self) -> None:
        queue = self._queue
        while queue:
            head = queue[0]
            if not isinstance(head, bytes):
                if chunk := head.read(FILE_CHUNK_BYTES):
                    queue.appendleft(chunk)
                else:
                    head.close()
                    queue.popleft()
            elif self._written == len(head):
                queue.popleft()
                self._written = 0
            elif not self._write(head):
                break
        if queue:
            self._loop.watch(self.descriptor, self._flush, writable=True)
        else:
            self._loop.forget(self.descriptor)
        while self.waiting and not self.is_full:
            self.waiting.pop()()

    def _write(self, data: bytes) -> bool:
        start, end = self._written, len(data)
        if self._can_block:
            if not self._poll.poll(0):
                return False
            if end - start > select.PIPE_BUF:  # whole lines, as other processes may write to the same pipe
                end = data.rfind(b"\n", start, start + select.PIPE_BUF) + 1 or start + select.PIPE_BUF
        failure = None
        try:
            count = os.write(self.descriptor, memoryview(data)[start:end])
        except BlockingIOError:
            return False
        except OSError as error:
            count, failure = len(data) - start, error
        self._written += count
        self.backlog_bytes -= count
        if isinstance(failure, (BrokenPipeError, ConnectionResetError)):
            self.reader_is_gone = True
        elif failure and not self.has_failed:
            self.has_failed = True
            self._say(f"cannot write to {self._name}: {failure.strerror}; the job goes on, and that output is lost")
        return True


class Console:
    def __init__(self, loop: Loop, say: Callable[[str], None]) -> None:
        self.stderr = Sink(loop, 2, "standard error", lambda _: None)
        # After 2>&1 the two are one, and only one writer can keep its lines apart.
        same = os.path.samestat(os.fstat(1), os.fstat(2))
        self.stdout = self.stderr if same else Sink(loop, 1, "standard output", say)

    @property
    def backlog_bytes(self) -> int:
        return sum(sink.backlog_bytes for sink in {self.stdout, self.stderr})


class Verbatim:
    """One stream's way to the console when no option asks for whole lines: as if the rank wrote there itself."""

    label = b""

    def __init__(self, sink: Sink) -> None:
        self.sink = sink

    def add(self, data: bytes) -> None:
        self.sink.pass_on(data)

    def flush(self) -> None:
        """Nothing is held back."""
