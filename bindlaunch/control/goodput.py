"""Where a job's time went, across its attempts and rounds, and which causes and nodes cost most."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Optional

from bindlaunch.job.events import AttemptEnded

TROUBLES = {
    "hang": "a hang",
    "lost": "a lost node",
    "slurm": "a stop by Slurm",
    "signal": "a signal",
    "timeout": "--timeout",
    "growth": "a new node",
    "refusal": "a start that failed",
}
DEATHS = ("exception", "error", "oom", "signal", "exit")  # kinds of cause that the other ranks notice at once
SLOWEST_START = 5  # times the others'. An attempt that shows no step for longer may have done some unseen
SLOWEST_EXIT_S = 10.0  # from a rank's error to its end, in which time it does no work
Span = tuple[float, float]


class Shares(NamedTuple):
    """Where all are known, the others add up to the total."""

    total_s: Optional[float] = None
    useful_s: Optional[float] = None
    starting_s: Optional[float] = None
    hung_s: Optional[float] = None
    redone_s: Optional[float] = None
    waiting_s: Optional[float] = None


class Cost(NamedTuple):
    name: str
    lost_s: float  # as far as it is known
    attempts: int


class Goodput(NamedTuple):
    shares: Shares = Shares()
    causes: Sequence[Cost] = ()  # the dearest first, as are the nodes
    nodes: Sequence[Cost] = ()


class _Part(NamedTuple):
    kind: str  # a field of Shares, or all that it may be, joined by |
    began: float
    ended: float
    owed_to: int = -1  # the attempt whose end has cost this time


class _Steps(NamedTuple):
    resumed: int  # the last that an earlier attempt has saved
    first: int  # that was printed
    first_at: float
    last: int
    last_at: float
    step_s: float

    def done_at(self, step: int) -> float:
        return self.first_at + (step - self.first) * self.step_s


def goodput(
    attempts: Sequence[AttemptEnded], job: Span, stalls: Sequence[Span] = (), matches: Sequence[float] = ()
) -> Goodput:
    """In `stalls` the job stood still and was left running. At the times in `matches`, --progress saw a line."""
    spent, lost = defaultdict[str, float](float, total_s=max(0.0, job[1] - job[0])), [0.0] * len(attempts)
    for part in _parts(attempts, job, stalls, matches):
        still_s = _overlap_s((part.began, part.ended), stalls)
        spent[part.kind] += part.ended - part.began - still_s
        spent["hung_s"] += still_s
        if part.owed_to >= 0:
            lost[part.owed_to] += part.ended - part.began
    unknown = {name for kind in spent for name in kind.split("|") if name != kind}
    shares = Shares(*(None if name in unknown else round(spent[name], 3) for name in Shares._fields))
    causes = _costs([_cause_name(each) for each in attempts], lost)
    return Goodput(shares, causes, _costs([each.node for each in attempts], lost))


def _parts(
    attempts: Sequence[AttemptEnded], job: Span, stalls: Sequence[Span], matches: Sequence[float]
) -> Iterator[_Part]:
    """Cut the job's time into parts that follow each other, even if the clocks of its rounds' hosts differ."""
    at, counted, reached = job[0], list(_counted(attempts, stalls)), -1
    starts = [steps.first_at - attempt.started for attempt, steps in zip(attempts, counted) if steps]
    longest_start_s = SLOWEST_START * max(starts, default=0.0)
    work = "useful_s|redone_s" if attempts[1:] else "useful_s"
    for number, attempt in enumerate(attempts):
        before, (halted, noticed) = number - 1, _ending(attempt)
        marks = [("waiting_s", attempt.started, before)]
        if steps := counted[number]:
            if attempt.trouble == "failure" and halted - steps.last_at < SLOWEST_EXIT_S:
                halted = min(halted, steps.done_at(steps.last + attempt.pace.stride))
                noticed = halted if noticed - halted < SLOWEST_EXIT_S else noticed
            marks += [("starting_s", steps.done_at(steps.resumed), before)]
            marks += [("redone_s", steps.done_at(min(reached, steps.last)), before), ("useful_s", steps.last_at, -1)]
            later = next(filter(None, counted[number + 1 :]), None)
            is_lost = later and later.resumed < steps.last
            marks += [("redone_s", halted, number) if is_lost else ("useful_s", halted, -1)]
            reached = max(reached, steps.last)
        elif halted - attempt.started < longest_start_s:
            marks += [("starting_s", halted, before)]
        elif match := next((each for each in matches if attempt.started <= each <= halted), None):
            marks += [("starting_s", match, before), (work, halted, -1)]
        elif matches:
            marks += [("starting_s", halted, before)]
        else:
            marks += [(f"starting_s|{work}", halted, -1)]
        for kind, until, owed_to in (*marks, ("hung_s", noticed, number), ("waiting_s", attempt.ended, number)):
            yield _Part(kind, at, at := max(at, min(until, attempt.ended, job[1])), owed_to)
    yield _Part("waiting_s", at, max(at, job[1]))


def _counted(attempts: Sequence[AttemptEnded], stalls: Sequence[Span]) -> Iterator[Optional[_Steps]]:
    """A resumed bar such as tqdm(range(start, end)) counts from 0, and its total has fallen by what it leaves out."""
    total, paces = 0, [each.pace for each in attempts]
    has_rate = any(each.first_step != each.last_step for each in paces)  # some bars show only at the exit
    for pace in paces:
        first, last, first_at, last_at = pace.first_step, pace.last_step, pace.first_step_at, pace.last_step_at
        if first is None or last is None or first_at is None or last_at is None or last < first or not has_rate:
            yield None
            continue
        total = max(total, pace.total_steps or 0)
        skipped = total - (pace.total_steps or total)
        step_s = (last_at - first_at - _overlap_s((first_at, last_at), stalls)) / max(1, last - first)
        resumed = max(first - pace.stride, min(first - 1, 0))  # counts begin at 0 or 1
        yield _Steps(resumed + skipped, first + skipped, first_at, last + skipped, last_at, step_s)


def _ending(attempt: AttemptEnded) -> Span:
    """Return when the work stopped, and when that was noticed."""
    first, cause, still = attempt.first_failed, attempt.cause, attempt.pace.last_progress or attempt.started
    if attempt.trouble in ("hang", "lost"):
        return still, attempt.ended
    failed = first.ended if first and first.ended else attempt.ended
    has_timed_out = first and first.error and first.error.role == "victim" and not (cause and cause.kind in DEATHS)
    return still if has_timed_out else failed, failed


def _overlap_s(span: Span, others: Sequence[Span]) -> float:
    return sum(max(0.0, min(span[1], ended) - max(span[0], began)) for began, ended in others)


def _cause_name(attempt: AttemptEnded) -> Optional[str]:
    cause = attempt.cause if attempt.trouble == "failure" else None
    return cause.failure or cause.text if cause else TROUBLES.get(attempt.trouble or "")


def _costs(names: Sequence[Optional[str]], lost: Sequence[float]) -> list[Cost]:
    counts = Counter(filter(None, names))
    sums = {name: sum(lost_s for each, lost_s in zip(names, lost) if each == name) for name in counts}
    return sorted((Cost(name, round(sums[name], 3), counts[name]) for name in counts), key=lambda each: -each.lost_s)
