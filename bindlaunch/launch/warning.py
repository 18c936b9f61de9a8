"""Warn the ranks that a round of `submit --continue` is nearly over, each by a signal for which it has a handler."""

from __future__ import annotations

import signal

from bindlaunch import processes
from bindlaunch.job import events
from bindlaunch.launch.observer import Context, Observer, Seen
from bindlaunch.launch.stopping import programs, ready_for
from bindlaunch.launch.tree import signal_each

RETRY_S = 0.5  # the kernel does not say when a process sets a handler


class RoundWarning(Observer):
    """A rank with no handler works on, and is warned as soon as it has one."""

    def __init__(self, context: Context, number: int) -> None:
        self._context, self._number = context, number
        self._has_come = False
        self._heed: dict[int, events.Heed] = {}  # by pid

    def see(self, record: Seen) -> None:
        if isinstance(record, events.Signal) and record.number == signal.SIGURG and not self._has_come:
            self._has_come = True
            self._context.loop.call_later(self._warn, 0)

    def _warn(self) -> None:
        workers = self._context.workers
        for worker in workers.followed() or workers.all:
            if worker.status is None and not worker.rank.helper and self._heed.get(worker.pid) != "heeded":
                heed: events.Heed = "heeded" if self._signal(worker.pid) else "unheeded"
                if heed != self._heed.get(worker.pid):
                    self._heed[worker.pid] = heed
                    self._context.tell(events.Reading(worker.id, warning=heed))
        self._context.loop.call_later(self._warn, RETRY_S)

    def _signal(self, pid: int) -> bool:
        """The Trainer of Transformers saves on TERM. A wrapper that catches TERM would only end its program."""
        if not (top := processes.describe(pid)):
            return False
        if ready := ready_for(top, self._number):
            signal_each(ready, self._number)
        else:
            ready = [each for program in programs(top)[1] for each in ready_for(program, signal.SIGTERM)]
            signal_each(ready, signal.SIGTERM)
        return bool(ready)
