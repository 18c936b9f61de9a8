"""Tell the coordinator when this node's ranks make progress, and which steps they have reached."""

from __future__ import annotations

import time

from bindlaunch.control.pace import sample_every_s
from bindlaunch.job.events import Ended, Progress, Running, Start
from bindlaunch.job.local import AskToEnd, Suspend
from bindlaunch.launch.observer import Context, Observer, Seen
from bindlaunch.launch.output.terminals import is_at_a_prompt
from bindlaunch.launch.progress.output import OutputReader


class ProgressObserver(Observer):
    def __init__(self, context: Context) -> None:
        """It may be made while the ranks run, and then reads what they have written so far."""
        self._context, self._every_s = context, sample_every_s(context.spec.rules)
        self._output = OutputReader(context.spec.supervision.progress, context.output.say)
        self._is_suspended = False
        self._begin()
        context.output.listen(lambda rank, stream, data, now: self._output.read(rank, stream, data, now))

    def _begin(self) -> None:
        self._output = OutputReader(self._output.pattern, self._context.output.say)
        self._last = time.monotonic() - 1e6  # when there was progress
        self._has_begun = self._is_stopping = False
        self._told: object = self._last, None

    def see(self, record: Seen) -> None:
        if isinstance(record, Start):
            self._begin()
        elif isinstance(record, Running):
            self._context.loop.call_later(self._sample, self._every_s)
        elif isinstance(record, Suspend):
            self._is_suspended = record.is_suspended
        elif isinstance(record, (AskToEnd, Ended)):
            self._context.loop.cancel(self._sample)
            self._report()
            self._is_stopping = True

    def _sample(self) -> None:
        context = self._context
        context.loop.call_later(self._sample, self._every_s)
        is_held_up = any(stream.is_held_up for stream in context.output.streams())
        # What the ranks have left running is bounded by the grace.
        if self._is_suspended or is_held_up or is_at_a_prompt() or not context.tree.running:
            self._last = time.monotonic()
        self._report()

    def _report(self) -> None:
        output, now = self._output, time.monotonic()
        if shown := output.last_step if output.pattern or self._is_stopping else output.last_output:
            self._last, self._has_begun = max(self._last, shown), True
        progress, count = Progress(now - self._last, self._has_begun), output.count(now)
        if count and count.first:
            (first, first_at), (last, last_at) = count.first, count.last
            progress = Progress(
                *progress[:2], last, now - last_at, first, now - first_at, count.stride or 1, count.total
            )
        if (news := (self._last, progress.step)) != self._told:
            self._told = news
            self._context.tell(progress)
