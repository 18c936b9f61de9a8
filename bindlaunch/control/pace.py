"""When a job counts as hung, and how far it has come: one clock for all its nodes, which progress on any resets.

Output is the cheap sign of progress. While there is none, the clock has the nodes look for other signs of life.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import takewhile

from bindlaunch.job.events import NEVER, AttemptEnded, Pace, Progress, Rules
from bindlaunch.options.supervision import UNLEARNED_S

STALL_S = 600.0
RAREST_SAMPLE_S = 5.0
LOOK_LIMIT_S = 20.0
# --hang-timeout auto: so many times the longest pause, once there have been enough beats to tell.
PAUSES, FEWEST_BEATS, SHORTEST_S = 5, 10, 60.0


def sample_every_s(rules: Rules) -> float:
    """Return how often a node reports its ranks' progress."""
    return min([RAREST_SAMPLE_S, *(limit / 10 for limit in (rules.hang_s, rules.start_s) if limit)])


class HangClock:
    def __init__(self, rules: Rules, history: Sequence[AttemptEnded]) -> None:
        self._rules, self._history = rules, history
        self._reports: dict[str, tuple[Progress, float]] = {}  # each node's latest, and when it came
        self._started = self._last = self._lived = NEVER
        self._is_starting = rules.start_s is not None
        self._has_stalled = False
        self._asked = -NEVER
        self._awaited: set[str] = set()
        self._busiest = 0, 0.0  # the beats and the longest pause of the node that has had most
        self._earlier_pauses_s = [each.pace.longest_pause_s for each in history if each.pace.longest_pause_s]
        # A limit that has stopped the job at one step may be too short for its evaluation.
        hangs = takewhile(lambda each: each.trouble == "hang", history[:-9:-1])
        self._room = 1 << sum(each.pace.last_step == history[-1].pace.last_step for each in hangs)

    def start(self, now: float) -> None:
        """All ranks have been started."""
        self._started = self._last = self._lived = now

    def hear(self, node: str, progress: Progress, now: float) -> None:
        if progress.looks > self._reports.get(node, (Progress(),))[0].looks:
            self._awaited.discard(node)
        self._reports[node] = progress, now
        lived = now - min(progress.idle_s, NEVER if progress.still_s is None else progress.still_s)
        self._has_stalled &= lived < self._asked
        self._last, self._lived = max(self._last, now - progress.idle_s), max(self._lived, lived)
        self._is_starting &= not progress.has_begun
        self._busiest = max(self._busiest, (progress.beats, progress.longest_pause_s))

    @property
    def look_deadline(self) -> float:
        """When to have the nodes look for life: after half of the limit, three quarters, and all of it."""
        since, limit_s = self._silence
        if self._has_stalled or self._asked >= since + limit_s:
            return NEVER
        due = min(max(since + limit_s / 2, self._asked + limit_s / 4), since + limit_s)
        return max(due, self._answered)

    def look(self, nodes: Collection[str], now: float) -> None:
        self._asked, self._awaited = now, set(nodes)

    @property
    def deadline(self) -> float:
        """When the job has hung."""
        return self._end if self._limit_s else NEVER

    @property
    def stall_deadline(self) -> float:
        """When to name a suspect, and leave the job running."""
        return NEVER if self._limit_s or self._has_stalled else self._end

    def stalled(self, now: float) -> str:
        """The stall deadline has passed. Return what to say."""
        self._has_stalled = True
        return f"the job has stood still for {(now - self._lived) / 60:.0f} minutes; it is left running"

    @property
    def pace(self) -> Pace:
        """It depends only on each node's latest report, as a journal has no more."""
        reports = self._reports.values()
        last = max([self._started, *(now - each.idle_s for each, now in reports)])
        pace = Pace(last if last < NEVER else None, longest_pause_s=self._pause_s)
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
        since, limit_s = self._silence
        is_pattern = self._rules.has_pattern and since == self._last
        what = "written a line that matches --progress" if is_pattern else "made progress"
        option = "--start-timeout" if self._is_starting else "--hang-timeout" + " auto" * self._rules.learns_limit
        return f"no rank has {what} for {limit_s:g} s ({option})"

    @property
    def _answered(self) -> float:
        return self._asked + LOOK_LIMIT_S * bool(self._awaited)

    @property
    def _end(self) -> float:
        return self._answered if self._asked >= sum(self._silence) else NEVER

    @property
    def _silence(self) -> tuple[float, float]:
        """Return when the silence began that will be too long first, and its limit."""
        if not (limit_s := self._limit_s):
            return self._lived, STALL_S
        if self._is_starting or not self._rules.learns_limit:
            return self._last, limit_s
        # An evaluation matches no pattern, so a job that is otherwise alive has longer.
        return min((self._lived, limit_s), (self._last, max(limit_s, UNLEARNED_S)), key=sum)

    @property
    def _limit_s(self) -> float | None:
        if self._is_starting or not self._rules.learns_limit:
            return self._rules.start_s if self._is_starting else self._rules.hang_s
        learned_s = PAUSES * max([self._busiest[1], *self._earlier_pauses_s])
        is_learned = self._pause_s is not None
        return float(round(max(learned_s, SHORTEST_S) * self._room if is_learned else max(learned_s, UNLEARNED_S)))

    @property
    def _pause_s(self) -> float | None:
        """Each attempt learns anew, since its start has waits that its steps have not."""
        return self._busiest[1] if self._busiest[0] >= FEWEST_BEATS else None
