"""What the signals mean, and how the supervisor hears each of them once."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable

from bindlaunch import processes
from bindlaunch.launch.loop import Loop
from bindlaunch.launch.process import kernel

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
RELAYED = (signal.SIGUSR1, signal.SIGUSR2)
JOB_CONTROL = (signal.SIGTSTP, signal.SIGCONT)
# `pkill` and `timeout` reach us twice for one signal, and Slurm may signal the whole tree.
SAME_SIGNAL_S = 0.05
SLURM_ECHO_S = 2.0


def heeded(*numbers: int) -> set[int]:
    """Leave out the signals that we were started with ignored, as under nohup."""
    return {number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN}


class Listener:
    """Hears the signals that the launcher passes through a pipe, and those sent to the supervisor itself."""

    def __init__(
        self,
        loop: Loop,
        launcher: int,
        numbers: set[int],
        on_signal: Callable[[int, bool], None],
        on_child: Callable[[int], None],
    ) -> None:
        self._loop, self._launcher, self._on_signal, self._on_child = loop, launcher, on_signal, on_child
        self._own = kernel.open_signals({*numbers, signal.SIGCHLD})
        self._heard: dict[int, bool] = {}  # whether the ranks have it already
        self._echo_due: dict[int, float] = {}
        self.launcher_is_gone = False
        loop.watch(launcher, self._from_launcher)
        loop.watch(self._own, self._from_outside)

    def settle(self) -> None:
        heard, self._heard = self._heard, {}
        for number, ranks_have_it in heard.items():
            self._on_signal(number, ranks_have_it)

    def _hear(self, number: int, ranks_have_it: bool = False) -> None:
        self._heard[number] = self._heard.get(number, False) or ranks_have_it
        self._loop.call_soon(self.settle, SAME_SIGNAL_S)

    def _from_launcher(self) -> None:
        numbers = os.read(self._launcher, 256)
        if not numbers:
            self.launcher_is_gone = True
            self._loop.forget(self._launcher)
        for number in numbers:
            if number in JOB_CONTROL:
                self._on_signal(number, False)
            elif time.monotonic() > self._echo_due.pop(number, 0.0):
                self._hear(number)

    def _from_outside(self) -> None:
        first_child = None
        for number, sender in kernel.read_signals(self._own):
            if number == signal.SIGCHLD:
                first_child = sender
                continue
            # slurmstepd signals its task alone, which is the launcher, or else every process below it.
            from_slurm = processes.read(sender, "comm").startswith("slurmstepd")
            if from_slurm and number not in self._heard:
                self._echo_due[number] = time.monotonic() + SLURM_ECHO_S
            self._hear(number, from_slurm)
        if first_child is not None:
            self._on_child(first_child)
