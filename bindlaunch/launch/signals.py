"""Signals as a source of events: the supervisor hears each of them once."""

from __future__ import annotations

import os
import signal
import struct
import time
from collections.abc import Callable

from bindlaunch import processes
from bindlaunch.control.node import JOB_CONTROL
from bindlaunch.job.local import Event, Noticed, Signalled
from bindlaunch.launch.loop import Loop
from bindlaunch.system import kernel

# `pkill` and `timeout` reach us twice for one signal, and Slurm may signal the whole tree.
SAME_SIGNAL_S = 0.05
SLURM_ECHO_S = 2.0
PASSED_ON = struct.Struct("ii")  # what the launcher writes to the pipe: a signal, and the pid of its sender
PROBE = 0  # in place of a signal, to see whether the supervisor still reads


def heeded(*numbers: int) -> set[int]:
    """Leave out the signals that we were started with ignored, as under nohup."""
    return {number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN}


class Signals:
    """Hears the signals that the launcher passes through a pipe, and those sent to the supervisor itself."""

    def __init__(
        self,
        loop: Loop,
        launcher: int,
        numbers: set[int],
        hear: Callable[[Event], None],
        on_child: Callable[[int], None],
        on_resize: Callable[[], None],
    ) -> None:
        self._loop, self._launcher, self._hear, self._on_child = loop, launcher, hear, on_child
        self._on_resize = on_resize
        self._own = kernel.open_signals({*numbers, signal.SIGCHLD})
        self._held: dict[int, Signalled] = {}
        self._echo_due: dict[int, float] = {}
        loop.watch(launcher, self._from_launcher)
        loop.watch(self._own, self._from_outside)

    def settle(self) -> None:
        """Report those that were held for their doubles."""
        held, self._held = self._held, {}
        for event in held.values():
            self._hear(event)

    def _hold(self, number: int, sender: int, ranks_have_it: bool = False) -> None:
        if ranks_have_it or number not in self._held:
            self._held[number] = Signalled(number, ranks_have_it, _sender_name(sender))
        self._loop.call_later(self.settle, SAME_SIGNAL_S)

    def _from_launcher(self) -> None:
        data = os.read(self._launcher, 64 * PASSED_ON.size)
        if not data:
            self._loop.forget(self._launcher)
            self._on_child(-1)  # ranks that have just finished still count as a success
            self._hear(Noticed("launcher gone"))
        for number, sender in PASSED_ON.iter_unpack(data):
            if number in JOB_CONTROL:
                self._hear(Signalled(number))
            elif number == signal.SIGWINCH:
                self._loop.call_later(self._on_resize, SAME_SIGNAL_S)
            elif number != PROBE and time.monotonic() > self._echo_due.pop(number, 0.0):
                self._hold(number, sender)

    def _from_outside(self) -> None:
        first_child = None
        for number, sender in kernel.read_signals(self._own):
            if number == signal.SIGCHLD:
                first_child = sender
                continue
            # slurmstepd signals its task alone, which is the launcher, or else every process below it.
            from_slurm = processes.read(sender, "comm").startswith("slurmstepd")
            if from_slurm and number not in self._held:
                self._echo_due[number] = time.monotonic() + SLURM_ECHO_S
            self._hold(number, sender, from_slurm)
        if first_child is not None:
            self._on_child(first_child)


def _sender_name(pid: int) -> str:
    if not pid:  # the kernel sends a terminal's signals, and hides a sender outside our container
        return "the terminal" if os.isatty(0) or os.isatty(2) else ""
    if "\0run\0--remote=" in processes.read(pid, "cmdline"):
        return "the command with --hosts"
    name = processes.read(pid, "comm").strip()
    return f"{name} (pid {pid})" if name else f"pid {pid}"
