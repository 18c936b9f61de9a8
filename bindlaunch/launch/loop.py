"""The supervisor's one event loop. With no deadline and nothing happening, it never wakes.

What takes several steps is a coroutine, which awaits `until`. asyncio would do, but takes as long to import as all of
a launch takes.
"""

from __future__ import annotations

import select
import time
from collections.abc import Callable, Coroutine, Generator
from typing import Any

NEVER = float("inf")
LONGEST_WAIT_S = 86400.0  # epoll counts milliseconds in an int
Task = Coroutine[Any, Any, Any]


class Until:
    def __init__(self, done: Callable[[], object], limit_s: float) -> None:
        self.done, self.deadline = done, time.monotonic() + limit_s

    def __await__(self) -> Generator[Until, None, bool]:
        if not self.done():
            yield self
        return bool(self.done())

    def is_over(self) -> bool:
        return bool(self.done()) or time.monotonic() >= self.deadline


class Loop:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._watched: dict[int, tuple[Callable[[], None], int]] = {}
        self._timers: dict[Callable[[], None], float] = {}
        self._tasks: dict[Task, Until] = {}
        self._is_in_a_step = False

    def watch(self, descriptor: int, handler: Callable[[], None], writable: bool = False) -> None:
        # One shot at a time, because epoll then lists descriptors in the order in which they became ready.
        if descriptor not in self._watched:
            mask = select.EPOLLONESHOT | (select.EPOLLOUT if writable else select.EPOLLIN)
            self._epoll.register(descriptor, mask)
            self._watched[descriptor] = handler, mask

    def forget(self, descriptor: int) -> None:
        if self._watched.pop(descriptor, None):
            self._epoll.unregister(descriptor)

    def call_later(self, handler: Callable[[], None], delay_s: float) -> None:
        """Call the handler after this delay, unless a call is due already."""
        self._timers.setdefault(handler, time.monotonic() + delay_s)

    def cancel(self, handler: Callable[[], None]) -> None:
        self._timers.pop(handler, None)

    def start(self, task: Task) -> None:
        """Run the coroutine up to its first wait, and the rest in later steps."""
        try:
            self._tasks[task] = task.send(None)
        except StopIteration:
            self._tasks.pop(task, None)

    def until(self, done: Callable[[], object], limit_s: float = NEVER) -> Until:
        """Await this for whether the condition has come true in time."""
        return Until(done, limit_s)

    def sleep(self, seconds: float) -> Until:
        return Until(bool, seconds)

    def step(self, deadline: float) -> None:
        """Handle what happens next, waiting no longer than until `deadline` on the monotonic clock."""
        assert not self._is_in_a_step, "a handler must not wait"
        self._is_in_a_step = True
        waits = (0 if wait.done() else wait.deadline for wait in self._tasks.values())
        due = min([deadline, *self._timers.values(), *waits])
        timeout_s = min(max(0.0, due - time.monotonic()), LONGEST_WAIT_S) if due < NEVER else None
        ready = {descriptor: self._watched[descriptor] for descriptor, _ in self._epoll.poll(timeout_s)}
        for descriptor, watched in ready.items():
            if self._watched.get(descriptor) is watched:  # an earlier handler may have closed it, or reused its number
                watched[0]()
                if self._watched.get(descriptor) is watched:
                    self._epoll.modify(descriptor, watched[1])
        for handler, due in sorted(self._timers.items(), key=lambda timer: timer[1]):
            if due <= time.monotonic() and self._timers.get(handler) == due:
                del self._timers[handler]
                handler()
        for task, wait in list(self._tasks.items()):
            if wait.is_over():
                self.start(task)
        self._is_in_a_step = False

    def run(self, task: Task) -> None:
        """Step until the coroutine has ended, in a process that has no other use for the loop."""
        self.start(task)
        while task in self._tasks:
            self.step(NEVER)
