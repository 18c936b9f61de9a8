"""A progress bar on a terminal, and plain lines in a log."""

from __future__ import annotations

import contextlib
import os
import select
import signal
from typing import TYPE_CHECKING

from bindlaunch.control.node import STOPPING
from bindlaunch.launch.launcher import Launcher
from bindlaunch.launch.signals import heeded
from bindlaunch.messages import encoded, message
from bindlaunch.report.columns import printable

if TYPE_CHECKING:
    import rich.progress

READER_PATIENCE_S = 0.5


class Progress:
    """The launcher blocks signals, so a write that nobody reads must not be entered: no TERM could end it."""

    def __init__(self, total: int, noun: str, launcher: Launcher) -> None:
        self._total, self._done, self._launcher = total, 0, launcher
        self._unread: set[int] = set()
        self._bar: rich.progress.Progress | None = None
        self.refresh_s: float | None = None  # how often `refresh` wants to be called
        if total and os.isatty(2) and os.environ.get("TERM") != "dumb":
            from rich import progress
            from rich.console import Console

            columns = (noun, progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
            # No refresh thread, since this process forks.
            self._bar = progress.Progress(
                *columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False, redirect_stderr=False
            )
            self._task, self.refresh_s = self._bar.add_task(noun, total=total), 1.0

    def __enter__(self) -> Progress:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar and self._has_room(2):
            self._bar.stop()
        self._bar = None

    def advance(self, text: str, notable: bool = False) -> None:
        self._done += 1
        if self._bar:
            self._bar.advance(self._task)
        if notable or not self._bar:
            self.say(f"[{self._done}/{self._total}] {text}")

    def say(self, text: str) -> None:
        if not self._bar:
            with contextlib.suppress(OSError):
                self._write(2, message(printable(text)))
        elif self._has_room(2):
            self._bar.console.out(f"bindlaunch: {printable(text)}", highlight=False)

    def print(self, text: str) -> None:
        self._write(1, encoded(text))

    def refresh(self) -> None:
        if self._bar and self._has_room(2):
            self._bar.refresh()

    def _write(self, descriptor: int, data: bytes) -> None:
        written = 0
        while written < len(data) and self._has_room(descriptor):
            written += os.write(descriptor, data[written : written + select.PIPE_BUF])

    def _has_room(self, descriptor: int) -> bool:
        """Wait for the reader, until we are told to stop."""
        while descriptor not in self._unread and not select.select([], [descriptor], [], READER_PATIENCE_S)[1]:
            if self._launcher.stop_signal or signal.sigpending() & heeded(*STOPPING):
                self._unread.add(descriptor)
        return descriptor not in self._unread
