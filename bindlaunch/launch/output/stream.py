"""One pipe or pseudo-terminal from a rank. Its bytes go to the log files as they come, and on to the console."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Callable

from bindlaunch.launch.loop import Loop
from bindlaunch.launch.output.lines import Lines
from bindlaunch.launch.output.text import TAIL_BYTES, plain_lines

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
        console: Lines | None,
        logs: list[LogFile],
        listener: Callable[[list[str]], None] | None,
    ) -> None:
        self._loop, self._listener = loop, listener
        self.descriptor: int | None = descriptor
        self.console, self.logs = console, logs
        self.tail = b""
        self._last_read = time.monotonic()
        self.is_held_up = False
        os.set_blocking(descriptor, False)
        loop.watch(descriptor, self._readable)

    @property
    def last_heard(self) -> float:
        """When the rank last wrote, or else started. One that waits for our reader counts as writing."""
        return time.monotonic() if self.is_held_up else self._last_read

    def finish(self) -> None:
        """Take what is left in the pipe, however full the sink, and close it."""
        for _ in range(LAST_READS):  # a writer that we could not kill must not keep us here
            if not self._read():
                break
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
            self._read()

    def _resume(self) -> None:
        self.is_held_up, self._last_read = False, time.monotonic()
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
        begun = self.tail[max(self.tail.rfind(b"\n"), self.tail.rfind(b"\r")) + 1 :] if self._listener else b""
        self._last_read = time.monotonic()
        self.tail = (self.tail + data[-TAIL_BYTES:])[-TAIL_BYTES:]
        for log in self.logs:
            log.write(data)
        if self.console and not self.console.sink.reader_is_gone:
            self.console.add(data)
        if self._listener:
            self._listener(plain_lines(begun + data))

    def _close(self) -> None:
        if self.descriptor is not None:
            self._loop.forget(self.descriptor)
            os.close(self.descriptor)
            self.descriptor = None
            if self.console:
                self.console.flush()
