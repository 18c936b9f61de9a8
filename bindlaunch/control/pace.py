"""When a job counts as hung, and how far it has come: one clock for all its nodes, which progress on any resets.

Output is the cheap sign of progress. While there is none, the clock has the nodes look for other signs of life.
"""

from __future__ import annotations

from collections.abc import Sequence

from bindlaunch.job.events import NEVER, AttemptEnded, Pace, Progress, Rules

STALL_S = 600.0
SAMPLE_S, SAMPLE_WITHOUT_LIMIT_S = 2.0, 5.0
LOOKS = 4  # within a limit; the last is at its end
LOOK_LIMIT_S = 20.0
# --hang-timeout auto
UNLEARNED_S, SHORTEST_S, FEWEST_BEATS, PAUSES = 1800.0, 60.0, 10, 5


def sample_every_s(rules: Rules) -> float:
    """Return how often a node reports its ranks' progress."""
    limits = filter(None, (rules.hang_s, rules.start_s))
    return min((min(limit / 10, SAMPLE_S) for limit in limits), default=SAMPLE_WITHOUT_LIMIT_S)


class HangClock:
    def __init__(self, rules: Rules, history: Sequence[AttemptEnded]) -> None:
        self._rules, self._history = rules, history
        self._reports: dict[str, tuple[Progress, float]] = {}  # each node's latest, and when it came
        self._started = self._last = NEVER
        self._is_starting = rules.start_s is not None
        self.stall_deadline = NEVER  # when to name a suspect, and leave the job running

    def start(self, now: float) -> None:
        """All ranks have been started."""
        self._started = self._last = now

    def hear(self, node: str, progress: Progress, now: float) -> None:
        self._reports[node] = progress, now
        self._last = max(self._last, now - progress.idle_s)
        self._is_starting &= not progress.has_begun

    @property
    def deadline(self) -> float:
        """Progress is reported up to one sample late."""
        return self._last + self._limit_s + sample_every_s(self._rules)

    def stalled(self, now: float) -> str:
        """The stall deadline has passed. Return what to say."""
        self.stall_deadline = NEVER
        return f"the job has stood still for {now - self._last:.0f} s"

    @property
    def pace(self) -> Pace:
        """It depends only on each node's latest report, as a journal has no more."""
        reports = self._reports.values()
        last = max([self._started, *(now - each.idle_s for each, now in reports)])
        pace = Pace(last if last < NEVER else None)
        progress, now = max(reports, key=lambda each: (each[0].step or 0, each[1]), default=(Progress(), 0.0))
        if progress.first_step is None or progress.step is None or (skipped := self._skipped(progress)) is None:
            return pace
        return pace._replace(
            first_step=progress.first_step + skipped,
            first_step_at=now - progress.first_step_s,
            last_step=progress.step + skipped,
            last_step_at=now - progress.step_s,
            total_steps=progress.total_steps and progress.total_steps + skipped,
            stride=progress.stride,
        )

    def _skipped(self, progress: Progress) -> int | None:
        """Return the steps that a resumed bar leaves out, as in tqdm(range(start, end)). None if it is another bar."""
        earlier = [each.pace for each in self._history if each.pace.total_steps]
        if not (earlier and progress.total_steps):
            return 0
        skipped = (earlier[-1].total_steps or 0) - progress.total_steps
        return skipped if skipped >= 0 else None

    @property
    def text(self) -> str:
        what = "a line that matches --progress" if self._rules.has_pattern else "anything"
        option = "--start-timeout" if self._is_starting else "--hang-timeout"
        return f"no rank has written {what} for {self._limit_s:g} s ({option})"

    @property
    def _limit_s(self) -> float:
        return (self._rules.start_s if self._is_starting else self._rules.hang_s) or NEVER
