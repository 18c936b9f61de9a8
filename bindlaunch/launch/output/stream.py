"""One pipe or pseudo-terminal from a rank. Its bytes go to the log files as they come, and on to the console."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from bindlaunch.launch.loop import Loop
from bindlaunch.launch.output.console import Verbatim
from bindlaunch.launch.output.text import TAIL_BYTES

if TYPE_CHECKING:
    from bindlaunch.launch.output.lines import Lines

READ_BYTES = 1 << 16
LAST_READS = 64  # a pseudo-terminal gives 4 KiB at a time


class LogFile:
    def __init__(self, path: str, keep_open: bool, on_error: Callable[[str, OSError], None]) -> None:
        self.path, self._keep_open, self._on_error = path, keep_open, on_error
        self._descriptor: int | None = None
        self.write(b"")

    def write(self, data: bytes) -> None:
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError as error:
            self._on_error(self.path, error)
        if not self._keep_open:
            self.close()

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            try:
                os.close(descriptor)
            except OSError as error:  # network file systems report a full disk here
                self._on_error(self.path, error)


class Stream:
    def __init__(
        self,
        loop: Loop,
        descriptor: int,
        console: Lines | Verbatim | None,
        logs: list[LogFile],
        listener: Callable[[bytes, float], None],
    ) -> None:
        self._loop, self._listener = loop, listener
        self.descriptor: int | None = descriptor
        self.console, self.logs = console, logs
        self.tail = bytearray()
        self.last_read = time.monotonic()  # or when the rank started
        self.is_held_up = False  # by a slow reader
        os.set_blocking(descriptor, False)
        loop.watch(descriptor, self._readable)

    def catch_up(self) -> None:
        """Take what is in the pipe, however full the sink."""
        for _ in range(LAST_READS):  # a writer that goes on must not keep us here
            if not self._read():
                break

    def finish(self) -> None:
        self.catch_up()
        self._close()
        for log in self.logs:
            log.close()

    def _readable(self) -> None:
        if self.console and self.console.sink.is_full and self.descriptor is not None:
            # The rank blocks on its pipe, as it would on the slow reader itself.
            self.is_held_up = True
            self._loop.forget(self.descriptor)
            self.console.sink.waiting.append(self._resume)
        else:
            for _ in range(LAST_READS):  # to the end of a line, since a long write may come in pieces
                if not self._read() or self.tail.endswith(b"\n") or (self.console and self.console.sink.is_full):
                    break

    def _resume(self) -> None:
        self.is_held_up = False
        if self.descriptor is not None:
            self._loop.watch(self.descriptor, self._readable)

    def _read(self) -> bool:
        if self.descriptor is None:
            return False
        try:
            data = os.read(self.descriptor, READ_BYTES)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno != errno.EIO:  # which is how a pseudo-terminal ends
                raise
            data = b""
        if data:
            self._take(data)
        # With the reader gone and no log, the rank gets the SIGPIPE that it would get without us.
        if not data or (self.console and self.console.sink.reader_is_gone and not self.logs):
            self._close()
        return bool(data)

    def _take(self, data: bytes) -> None:
        self.last_read = time.monotonic()
        self.tail += data
        del self.tail[:-TAIL_BYTES]
        for log in self.logs:
            log.write(data)
        if self.console and not self.console.sink.reader_is_gone:
            self.console.add(data)
        self._listener(data, self.last_read)

    def _close(self) -> None:
        if self.descriptor is not None:
            self._loop.forget(self.descriptor)
            os.close(self.descriptor)
            self.descriptor = None
            if self.console:
                self.console.flush()
