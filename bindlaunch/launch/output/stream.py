"""One pipe from a rank. Its bytes go to the log files as they come, and to the console in whole, labelled lines."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import IO

from bindlaunch.launch.loop import Loop
from bindlaunch.launch.output.console import Sink

READ_BYTES = 1 << 16
TAIL_BYTES = 4096
SPOOL_ABOVE_BYTES = 1 << 16
PROMPT_DELAY_S = 0.05  # Python's print writes a line and its end separately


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
        sink: Sink | None,
        label: bytes,
        logs: list[LogFile],
        say: Callable[[str], None],
    ) -> None:
        self._loop, self._label, self._say = loop, label, say
        self._descriptor: int | None = descriptor
        self._unfinished = b""
        self._spool: IO[bytes] | None = None
        self.sink, self.logs = sink, logs
        self.tail = b""
        self.last_heard = time.monotonic()
        self.is_held_up = False
        os.set_blocking(descriptor, False)
        loop.watch(descriptor, self._readable)

    def finish(self) -> None:
        """Take what is left in the pipe, however full the sink, and close it."""
        for _ in range(16):  # a writer that we could not kill must not keep us here
            if not self._read():
                break
        self._close()
        for log in self.logs:
            log.close()

    def _readable(self) -> None:
        if self.sink and self.sink.is_full and self._descriptor is not None:
            # The rank blocks on its pipe, as it would on the slow reader itself.
            self.is_held_up = True
            self._loop.forget(self._descriptor)
            self.sink.waiting.append(self._resume)
        else:
            self._read()

    def _resume(self) -> None:
        self.is_held_up, self.last_heard = False, time.monotonic()
        if self._descriptor is not None:
            self._loop.watch(self._descriptor, self._readable)

    def _read(self) -> bool:
        if self._descriptor is None:
            return False
        try:
            data = os.read(self._descriptor, READ_BYTES)
        except BlockingIOError:
            return False
        if data:
            self.last_heard = time.monotonic()
            self.tail = (self.tail + data[-TAIL_BYTES:])[-TAIL_BYTES:]
            for log in self.logs:
                log.write(data)
            if self.sink and not self.sink.reader_is_gone:
                self._to_console(self.sink, data)
        # With the reader gone and no log, the rank gets the SIGPIPE that it would get without us.
        if not data or (self.sink and self.sink.reader_is_gone and not self.logs):
            self._close()
        return bool(data)

    def _to_console(self, sink: Sink, data: bytes) -> None:
        end = data.rfind(b"\n") + 1
        if end:
            self._unfinished += data[:end]
            self._show()
        self._unfinished += data[end:]
        if sink.is_terminal and len(self._unfinished) <= SPOOL_ABOVE_BYTES:
            if self._unfinished:
                self._loop.call_soon(self._show, PROMPT_DELAY_S)
        elif sink.is_terminal:
            self._show()
        elif len(self._unfinished) > SPOOL_ABOVE_BYTES:
            self._spill(sink)

    def _spill(self, sink: Sink) -> None:
        """Keep a long line on disk until it ends. Holding the other ranks up instead could deadlock the job."""
        import tempfile

        try:
            if self._spool is None:
                self._spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - the sink closes it
                self._unfinished = (b"" if sink.open_line_of is self else self._label) + self._unfinished
            while self._unfinished:
                self._unfinished = self._unfinished[self._spool.write(self._unfinished) :]
        except OSError as error:
            self._say(f"cannot keep a very long line in TMPDIR ({error.strerror}); other ranks' lines may break it up")
            self._show()

    def _show(self) -> None:
        sink, label, text = self.sink, self._label, self._unfinished
        if sink is None:
            return
        if self._spool:
            sink.put_file(self, self._spool)
        self._unfinished, self._spool = b"", None
        if text and label:
            text = text[:-1].replace(b"\n", b"\n" + label) + text[-1:]
            if sink.is_terminal:  # a progress bar returns to the start of the line, over the label
                text = text.replace(b"\r", b"\r" + label).replace(b"\r" + label + b"\n", b"\r\n")
        if text:
            sink.put(self, text if sink.open_line_of is self else label + text)

    def _close(self) -> None:
        if self._descriptor is not None:
            self._loop.forget(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None
            self._show()
