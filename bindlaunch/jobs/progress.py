"""A progress bar on a terminal, and plain lines in a log."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from bindlaunch.messages import say
from bindlaunch.report.columns import printable

if TYPE_CHECKING:
    import rich.progress


class Progress:
    def __init__(self, total: int, noun: str) -> None:
        self._total, self._done = total, 0
        self._bar: rich.progress.Progress | None = None
        self.refresh_s: float | None = None  # how often `refresh` wants to be called
        if os.isatty(2) and os.environ.get("TERM") != "dumb":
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
        if self._bar:
            self._bar.stop()

    def advance(self, text: str, notable: bool = False) -> None:
        self._done += 1
        if self._bar:
            self._bar.advance(self._task)
        if notable or not self._bar:
            self.say(f"[{self._done}/{self._total}] {text}")

    def say(self, text: str) -> None:
        if self._bar:
            self._bar.console.out(f"bindlaunch: {printable(text)}", highlight=False)
        else:
            say(printable(text))

    def refresh(self) -> None:
        if self._bar:
            self._bar.refresh()
