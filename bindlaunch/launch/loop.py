"""The supervisor's one event loop. With no deadline and nothing happening, it never wakes."""

from __future__ import annotations

import select
import time
from collections.abc import Callable

LONGEST_WAIT_S = 86400.0  # epoll counts milliseconds in an int


class Loop:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[], None]] = {}
        self._timers: dict[Callable[[], None], float] = {}

    def watch(self, descriptor: int, handler: Callable[[], None], writable: bool = False) -> None:
        if descriptor not in self._handlers:
            self._epoll.register(descriptor, select.EPOLLOUT if writable else select.EPOLLIN)
            self._handlers[descriptor] = handler

    def forget(self, descriptor: int) -> None:
        if self._handlers.pop(descriptor, None):
            self._epoll.unregister(descriptor)

    def call_soon(self, handler: Callable[[], None], delay_s: float) -> None:
        """Call the handler after this delay, unless it is due already."""
        self._timers.setdefault(handler, time.monotonic() + delay_s)

    def cancel(self, handler: Callable[[], None]) -> None:
        self._timers.pop(handler, None)

    def step(self, deadline: float) -> None:
        """Handle what happens next, waiting no longer than until `deadline` on the monotonic clock."""
        due = min([deadline, *self._timers.values()])
        timeout_s = min(max(0.0, due - time.monotonic()), LONGEST_WAIT_S) if due < float("inf") else None
        for descriptor, _ in self._epoll.poll(timeout_s):
            if handler := self._handlers.get(descriptor):
                handler()
        for handler, due in list(self._timers.items()):
            if due <= time.monotonic() and handler in self._timers:
                del self._timers[handler]
                handler()

    def until(self, done: Callable[[], object], limit_s: float) -> bool:
        deadline = time.monotonic() + limit_s
        while not done():
            if time.monotonic() >= deadline:
                return False
            self.step(deadline)
        return True
