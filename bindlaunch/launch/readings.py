"""Read in the ranks' output what the restart policy needs: how far they came, and what --give-up-on names."""

from __future__ import annotations

import time
from typing import Optional

from bindlaunch.errors import BindlaunchError, excerpt
from bindlaunch.job import events, local
from bindlaunch.launch.observer import Context, Observer, Seen
from bindlaunch.launch.workers import Worker
from bindlaunch.masking import masked_text
from bindlaunch.notes import warning

FIRST_LOOK_S = 1.0
PATTERN_LIMIT_S = 2.0  # for all ranks of a node


class OutputReader(Observer):
    """Only the end of the output is kept. Rounds are also compared by where they began, so they look now and then."""

    def __init__(self, context: Context) -> None:
        self._context, self._supervision = context, context.spec.supervision
        self._earlier: events.Counters = {}  # of the node's first rank
        self._began = 0.0

    def see(self, record: Seen) -> None:
        if isinstance(record, events.Running) and self._supervision.warn_with:
            self._earlier, self._began = {}, time.monotonic()
            self._context.loop.cancel(self._look)
            self._context.loop.call_later(self._look, FIRST_LOOK_S)

    async def before(self, action: local.Action) -> None:
        workers = self._context.workers.all
        if not isinstance(action, local.Report) or action.ranks is not None:
            return
        if not (action.stopped or self._supervision.warn_with or any(worker.status for worker in workers)):
            return
        self._context.output.catch_up()
        fatal = await self._fatal(action.stopped)
        for worker in workers:
            if (counters := self._counters(worker)) or fatal:
                self._context.tell(events.Reading(worker.id, counters, fatal))

    def _look(self) -> None:
        if worker := self._first_rank():
            self._earlier = self._counters(worker)
        self._context.loop.call_later(self._look, max(FIRST_LOOK_S, (time.monotonic() - self._began) / 10))

    def _first_rank(self) -> Worker | None:
        return next((worker for worker in self._context.workers.all if not worker.rank.helper), None)

    def _counters(self, worker: Worker) -> events.Counters:
        from bindlaunch.control.counters import continued, read_counters

        return continued(self._earlier if worker is self._first_rank() else {}, read_counters(self._output(worker)))

    def _output(self, worker: Worker) -> str:
        return b"\n".join(reversed(self._context.output.tails(worker.rank))).decode(errors="replace")

    async def _fatal(self, stopped: frozenset[str]) -> str:
        for worker in self._context.workers.all:
            if worker.status in self._supervision.give_up_statuses and worker.rank.name not in stopped:
                return f"{worker.rank.name} ended with status {worker.status}"
        if not self._supervision.give_up_patterns:
            return ""
        try:
            found: str | None = await self._context.forks.call(self._match, Optional[str])
        except BindlaunchError as error:
            self._context.output.say(warning(error.message.text, remedy=error.message.remedy))
            return ""
        return found or ""

    def _match(self) -> str:
        from bindlaunch.control.rank_errors import plain_lines
        from bindlaunch.patterns import cost_limit

        outputs = {worker.rank.name: plain_lines(self._output(worker)) for worker in self._context.workers.all}
        for pattern in self._supervision.give_up_patterns:
            with cost_limit(pattern, "--give-up-on", PATTERN_LIMIT_S):
                for name, lines in outputs.items():
                    if line := next(filter(pattern.search, reversed(lines)), None):
                        return f"{name} printed {excerpt(masked_text(line, self._context.workers.secrets), 120)}"
        return ""
