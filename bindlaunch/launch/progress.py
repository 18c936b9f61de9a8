"""Tell the coordinator when this node's ranks make progress, for its hang clock."""

from __future__ import annotations

import time

from bindlaunch.errors import InputError
from bindlaunch.job.events import Progress, Running, Start
from bindlaunch.job.local import AskToEnd, Report, Suspend
from bindlaunch.launch.observer import Context, Observer, Seen
from bindlaunch.launch.output.terminals import is_at_a_prompt
from bindlaunch.notes import warning
from bindlaunch.patterns import cost_limit


class ProgressObserver(Observer):
    def __init__(self, context: Context, every_s: float) -> None:
        self._context, self._every_s, self._pattern = context, every_s, context.spec.supervision.progress
        self._last = self._reported = 0.0  # when there was progress
        self._is_suspended = False
        if self._pattern:
            context.output.on_lines = self._match

    def see(self, record: Seen) -> None:
        if isinstance(record, Start):
            self._reported = time.monotonic()
        elif isinstance(record, Running):
            self._context.loop.call_later(self._sample, self._every_s)
        elif isinstance(record, Suspend):
            self._is_suspended = record.is_suspended
        elif isinstance(record, AskToEnd) or (isinstance(record, Report) and record.ranks is None):
            self._context.loop.cancel(self._sample)

    def _match(self, lines: list[str]) -> None:
        if pattern := self._pattern:
            try:
                with cost_limit(pattern, "--progress"):
                    if any(map(pattern.search, lines)):
                        self._last = time.monotonic()
            except InputError as error:
                self._pattern, (_, text, remedy) = None, error.message
                self._context.output.say(warning(f"{text}, so any output now counts as progress", remedy=remedy))

    def _sample(self) -> None:
        self._context.loop.call_later(self._sample, self._every_s)
        context, streams = self._context, list(self._context.output.streams())
        if not self._pattern:
            self._last = max((stream.last_read for stream in streams if stream.tail), default=0.0)
        if self._last > self._reported:
            self._reported = self._last
            context.tell(Progress(time.monotonic() - self._last))
        is_waiting = self._is_suspended or any(stream.is_held_up for stream in streams) or is_at_a_prompt()
        if is_waiting or not context.tree.running:  # what the ranks have left running is bounded by the grace
            context.tell(Progress(has_begun=False))
