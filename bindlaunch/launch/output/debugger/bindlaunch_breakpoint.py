"""pdb on the launcher's terminal, for one rank at a time.

It runs in the ranks' Python, which may be older than ours and lack bindlaunch, so it needs the standard library alone.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import pdb
import signal
import sys
import termios
import threading
import time
from collections.abc import Iterator
from typing import Any

STEP_PATIENCE_S = 1.0  # a longer step may be waiting in a collective, for a rank that waits for the terminal
SETTLING_S = 0.2  # for relayed lines to come before the prompt, and for a stop after another rank's `quit`


def set_trace(*, header: str | None = None, **options: Any) -> None:
    path = os.environ.get("BINDLAUNCH_TERMINAL", "")
    try:
        debugger: pdb.Pdb = SharedPdb(os.open(path, os.O_RDWR | os.O_NOCTTY), os.environ.get("RANK", "?"), header)
    except OSError:  # a job that a rank submitted has the variables, and not the terminal
        debugger = pdb.Pdb()
        if header:
            debugger.message(header)
    debugger.set_trace(sys._getframe(1), **options)


class SharedPdb(pdb.Pdb):
    """The ranks take turns through a lock on the terminal itself, which the kernel frees if its holder dies."""

    def __init__(self, terminal: int, rank: str, header: str | None) -> None:
        self._terminal, self._header = open(terminal, "w", buffering=1, errors="replace"), header  # noqa: SIM115
        super().__init__(stdout=self._terminal, nosigint=True)  # Ctrl-C goes on stopping the job
        self.use_rawinput = True
        self.prompt = f"[{rank}] {self.prompt}"
        self._release: threading.Timer | None = None
        self._is_stepping = False

    def interaction(self, *arguments: Any) -> None:
        if self._release:
            self._release.cancel()
            self._release.join()
        fcntl.flock(self._terminal, fcntl.LOCK_EX)
        if not self._is_stepping:
            time.sleep(SETTLING_S)
        self._is_stepping = True
        try:
            with _streams_on(self._terminal.fileno()), _modes_kept(self._terminal.fileno()):
                self.stdin = sys.stdin
                if self._header:
                    self.message(self._header)
                    self._header = None
                super().interaction(*arguments)
        finally:
            if self._is_stepping:
                self._release = threading.Timer(STEP_PATIENCE_S, fcntl.flock, (self._terminal, fcntl.LOCK_UN))
                self._release.daemon = True
                self._release.start()
            else:
                fcntl.flock(self._terminal, fcntl.LOCK_UN)

    def set_continue(self) -> None:
        self._is_stepping = False
        super().set_continue()

    def __del__(self) -> None:
        self._terminal.close()


@contextlib.contextmanager
def _streams_on(terminal: int) -> Iterator[None]:
    """Line editing needs the standard descriptors, and what a command prints belongs beside its prompt."""
    streams, descriptors = (sys.stdin, sys.stdout, sys.stderr), [os.dup(number) for number in range(3)]
    sys.stdout.flush()
    for number in range(3):
        os.dup2(terminal, number)
    sys.stdin, sys.stdout, sys.stderr = (
        open(number, mode, buffering=1, errors="replace", closefd=False)  # noqa: SIM115
        for number, mode in enumerate("rww")
    )
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stdin, sys.stdout, sys.stderr = streams
        for number, descriptor in enumerate(descriptors):
            os.dup2(descriptor, number)
            os.close(descriptor)


@contextlib.contextmanager
def _modes_kept(terminal: int) -> Iterator[None]:
    """Line editing turns the echo off, and would leave it so when the job is stopped at a prompt."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    modes, handler = termios.tcgetattr(terminal), signal.getsignal(signal.SIGTERM) or signal.SIG_DFL

    def leave(number: int, _: object) -> None:
        with contextlib.suppress(termios.error):  # it may have hung up
            termios.tcsetattr(terminal, termios.TCSANOW, modes)
        signal.signal(number, handler)
        os.kill(os.getpid(), number)

    signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
