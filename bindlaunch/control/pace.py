"""When a job counts as hung: one clock for all its nodes, which progress on any of them resets."""

from __future__ import annotations

from collections.abc import Sequence

from bindlaunch.job.events import NEVER, AttemptEnded, Pace, Progress, Rules

RAREST_SAMPLE_S = 2.0


def sample_every_s(rules: Rules) -> float | None:
    """Return how often a node looks at its ranks for progress, if it does."""
    limits = list(filter(None, (rules.hang_s, rules.start_s)))
    return min(min(limits) / 10, RAREST_SAMPLE_S) if limits else None


class HangClock:
    def __init__(self, rules: Rules, history: Sequence[AttemptEnded]) -> None:
        self._rules, self._last = rules, NEVER
        self.stall_deadline = NEVER  # when to name a suspect, and leave the job running
        self._is_starting = rules.start_s is not None

    def start(self, now: float) -> None:
        """All ranks have been started."""
        self._last = now

    def hear(self, progress: Progress, now: float) -> None:
        self._last = max(self._last, now - progress.idle_s)
        self._is_starting &= not progress.has_begun

    @property
    def deadline(self) -> float:
        """Progress is reported up to one sample late."""
        return self._last + self._limit_s + (sample_every_s(self._rules) or 0)

    def stalled(self, now: float) -> str:
        """The stall deadline has passed. Return what to say."""
        self.stall_deadline = NEVER
        return f"the job has stood still for {now - self._last:.0f} s"

    @property
    def pace(self) -> Pace:
        return Pace(self._last if self._last < NEVER else None)

    @property
    def text(self) -> str:
        what = "a line that matches --progress" if self._rules.has_pattern else "anything"
        option = "--start-timeout" if self._is_starting else "--hang-timeout"
        return f"no rank has written {what} for {self._limit_s:g} s ({option})"

    @property
    def _limit_s(self) -> float:
        return (self._rules.start_s if self._is_starting else self._rules.hang_s) or NEVER
