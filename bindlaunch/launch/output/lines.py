"""One stream's way to the console: in whole, labelled lines, but for prompts and progress bars."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import IO

from bindlaunch.launch.loop import Loop
from bindlaunch.launch.output.console import Sink
from bindlaunch.launch.output.text import latest_state

SPOOL_ABOVE_BYTES = 1 << 16
LONGEST_BAR_BYTES = 4096
PROMPT_DELAY_S = 0.05  # Python's print writes a line and its end separately
BAR_INTERVAL_S = 3.0
_BINARY = rb"[\x00-\x06\x0e-\x1a]"


class Lines:
    def __init__(self, loop: Loop, sink: Sink, label: bytes, say: Callable[[str], None]) -> None:
        self._loop, self._say = loop, say
        self.sink, self.label = sink, label
        self._unfinished = b""
        self._spool: IO[bytes] | None = None  # the start of the unfinished line, if that is long
        self._shown_state = b""  # of the bar on the unfinished line, in a file or pipe

    def add(self, data: bytes) -> None:
        if end := data.rfind(b"\n") + 1:
            self._unfinished += data[:end]
            self.flush()
        self._unfinished += data[end:]
        if len(self._unfinished) > SPOOL_ABOVE_BYTES:
            if self.sink.is_terminal:
                self._show()
            else:
                self._spill()
        if self.sink.is_terminal and self._unfinished:
            self._loop.call_later(self._show, PROMPT_DELAY_S)
        elif b"\r" in self._unfinished:
            self._loop.call_later(self._show_bar, BAR_INTERVAL_S)

    def flush(self) -> None:
        """Show all that waits, since a line or the stream has ended."""
        self._loop.cancel(self._show_bar)
        if self._shown_state:
            last, _, rest = self._unfinished.partition(b"\n")
            if self._is_bar(last):
                self._show_state(last)
                self._unfinished = rest
            elif not (last or self._spool):  # the bar's own line end
                self._unfinished = rest
            self._shown_state = b""
        self._show()

    def _is_bar(self, line: bytes) -> bool:
        return b"\r" in line[-LONGEST_BAR_BYTES:] and not re.search(_BINARY, line)

    def _show_bar(self) -> None:
        if self._is_bar(self._unfinished):
            self._show_state(self._unfinished)
            self._unfinished = b""

    def _show_state(self, bar: bytes) -> None:
        """Make a whole line of the bar's latest state, and drop the earlier ones."""
        if self._spool:
            self._spool.close()
            self._spool = None
        if (state := latest_state(bar)) not in (b"", self._shown_state):
            self._shown_state = state
            self._put(state + b"\n")

    def _spill(self) -> None:
        """Keep a long line on disk until it ends. Holding the other ranks up instead could deadlock the job."""
        import tempfile

        try:
            if self._spool is None:
                self._spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - the sink closes it
                self._unfinished = (b"" if self.sink.open_line_of is self else self.label) + self._unfinished
            while len(self._unfinished) > LONGEST_BAR_BYTES:
                self._unfinished = self._unfinished[self._spool.write(self._unfinished[:-LONGEST_BAR_BYTES]) :]
        except OSError as error:
            self._say(f"cannot keep a very long line in TMPDIR ({error.strerror}); other ranks' lines may break it up")
            self._show()

    def _show(self) -> None:
        text, spool = self._unfinished, self._spool
        self._unfinished, self._spool = b"", None
        if spool:
            self.sink.put_file(self, spool)
        if text:
            self._put(text)

    def _put(self, text: bytes) -> None:
        sink, label = self.sink, self.label
        redraws = sink.is_terminal and text.startswith(b"\r") and not text.startswith(b"\r\n")
        if label:
            text = text[:-1].replace(b"\n", b"\n" + label) + text[-1:]
            if sink.is_terminal:  # a progress bar returns to the start of the line, over the label
                text = text.replace(b"\r", b"\r" + label).replace(b"\r" + label + b"\n", b"\r\n")
        if redraws:
            sink.redraw(self, text)
        else:
            sink.put(self, text if sink.open_line_of is self else label + text)
