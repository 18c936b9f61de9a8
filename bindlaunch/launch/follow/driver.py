"""Ask a driver which device each process uses. A fork asks, because a driver can take seconds, or hang."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Mapping
from functools import partial

from bindlaunch.launch.follow.wire import MOST_BYTES, fields_of, packet_of
from bindlaunch.launch.loop import Loop
from bindlaunch.topology.probe import open_source
from bindlaunch.topology.vendors import VENDORS


class Driver:
    def __init__(self, loop: Loop, topology: str | None, on_answer: Callable[[Mapping[str, str]], None]) -> None:
        """The answer has a device's PCI address for each pid."""
        self._loop, self._topology, self._on_answer = loop, topology, on_answer
        self.asker = 0  # its pid, while a question is open

    def ask(self, vendor: str) -> None:
        users = next(each.users for each in VENDORS if each.name == vendor)
        if self.asker or not users:
            return
        with contextlib.suppress(OSError):
            answer, tell = os.pipe()
            if not (asker := os.fork()):
                try:
                    os.setpgid(0, 0)
                    # Workers often leave a stray context on device 0, so the device with most of their memory counts.
                    uses = sorted(users(open_source(self._topology)), key=lambda use: use[2])
                    os.write(tell, packet_of({str(pid): address for pid, address, _ in uses}))
                finally:
                    os._exit(0)
            self.asker = asker
            os.close(tell)
            self._loop.watch(answer, partial(self._hear, answer))

    def call_off(self) -> None:
        if self.asker:
            with contextlib.suppress(OSError):
                os.killpg(self.asker, signal.SIGKILL)

    def _hear(self, answer: int) -> None:
        self._loop.forget(answer)
        addresses, self.asker = fields_of(os.read(answer, MOST_BYTES)), 0
        os.close(answer)
        self._on_answer(addresses)
