"""Where a job's time went, across its attempts and rounds, and which causes and nodes cost most."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Optional

from bindlaunch.job.events import AttemptEnded, Pace

TROUBLES = {
    "hang": "a hang",
    "lost": "a lost node",
    "slurm": "a stop by Slurm",
    "signal": "a signal",
    "timeout": "--timeout",
    "growth": "a new node",
    "refusal": "a start that failed",
}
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
    kind: str  # a field of Shares; "work" is useful or redone, and "unknown" may be starting too
    began: float
    ended: float
    owed_to: int = -1  # the attempt whose end has cost this time


def goodput(
    attempts: Sequence[AttemptEnded], job: Span, stalls: Sequence[Span] = (), matches: Sequence[float] = ()
) -> Goodput:
    """In `stalls` the job stood still and was left running. At the times in `matches`, --progress saw a line."""
    spent, lost = dict.fromkeys((*Shares._fields, "work", "unknown"), 0.0), [0.0] * len(attempts)
    spent["total_s"], kinds = max(0.0, job[1] - job[0]), set()
    for part in _parts(attempts, job, stalls, matches):
        still_s = _overlap_s((part.began, part.ended), stalls)
        spent[part.kind] += part.ended - part.began - still_s
        spent["hung_s"] += still_s
        kinds.add(part.kind)
        if part.owed_to >= 0:
            lost[part.owed_to] += part.ended - part.began
    if not attempts[1:]:  # nothing can have been done twice
        spent["useful_s"] += spent["work"]
        unknown = {"useful_s", "starting_s"} if "unknown" in kinds else set()
    else:
        unknown = {"useful_s", "redone_s"} if kinds & {"work", "unknown"} else set()
        unknown |= {"starting_s"} if "unknown" in kinds else set()
    shares = Shares(*(None if name in unknown else round(spent[name], 3) for name in Shares._fields))
    causes = _costs([_cause_name(each) for each in attempts], lost)
    return Goodput(shares, causes, _costs([each.node for each in attempts], lost))


def _parts(
    attempts: Sequence[AttemptEnded], job: Span, stalls: Sequence[Span], matches: Sequence[float]
) -> Iterator[_Part]:
    """Cut the job's time into parts that follow each other, even if the clocks of its rounds' hosts differ."""
    at, has_steps = job[0], any(each.pace.first_step is not None for each in attempts)
    reached: Optional[int] = None
    for number, attempt in enumerate(attempts):
        pace, before = attempt.pace, number - 1
        halted, noticed = _ending(attempt)
        marks = [("waiting_s", attempt.started, before)]
        if steps := _steps(pace, stalls):
            first, last, began, step_s = steps
            later = next((each.pace.first_step for each in attempts[number + 1 :] if _steps(each.pace, ())), None)
            repeated = 0 if reached is None else max(0, min(reached, last) - first + 1)
            marks += [("starting_s", began, before), ("redone_s", began + repeated * step_s, before)]
            marks += [("useful_s", pace.last_step_at or 0, -1)]
            marks += [("redone_s", halted, number) if later is not None and later <= last else ("useful_s", halted, -1)]
            reached = max(last, reached or 0)
        elif pace.first_step_at:  # the count went back, as one for each epoch does
            marks += [("starting_s", pace.first_step_at, before), ("work", halted, -1)]
        elif has_steps or matches:
            match = next((each for each in matches if attempt.started <= each <= halted), None)
            marks += [("starting_s", match or halted, before), *[("work", halted, -1)] * bool(match and not has_steps)]
        else:
            marks += [("unknown", halted, -1)]
        for kind, until, owed_to in (*marks, ("hung_s", noticed, number), ("waiting_s", attempt.ended, number)):
            yield _Part(kind, at, at := max(at, min(until, attempt.ended, job[1])), owed_to)
    yield _Part("waiting_s", at, max(at, job[1]))


def _steps(pace: Pace, stalls: Sequence[Span]) -> Optional[tuple[int, int, float, float]]:
    """Return the first and the last step that were done, when the first began, and how long one takes."""
    first, last, first_at, last_at = pace.first_step, pace.last_step, pace.first_step_at, pace.last_step_at
    if first is None or last is None or first_at is None or last_at is None or last < first:
        return None
    step_s = (last_at - first_at - _overlap_s((first_at, last_at), stalls)) / max(1, last - first)
    return first, last, first_at - step_s, step_s


def _ending(attempt: AttemptEnded) -> Span:
    """Return when the work stopped, and when that was noticed. A victim may have waited long for its peer."""
    first, still = attempt.first_failed, attempt.pace.last_progress or attempt.started
    if attempt.trouble in ("hang", "lost"):
        return still, attempt.ended
    failed = first.ended if first and first.ended else attempt.ended
    return still if first and first.error and first.error.role == "victim" else failed, failed


def _overlap_s(span: Span, others: Sequence[Span]) -> float:
    return sum(max(0.0, min(span[1], ended) - max(span[0], began)) for began, ended in others)


def _cause_name(attempt: AttemptEnded) -> Optional[str]:
    cause = attempt.cause if attempt.trouble == "failure" else None
    return cause.failure or cause.text if cause else TROUBLES.get(attempt.trouble or "")


def _costs(names: Sequence[Optional[str]], lost: Sequence[float]) -> list[Cost]:
    counts = Counter(filter(None, names))
    sums = {name: sum(lost_s for each, lost_s in zip(names, lost) if each == name) for name in counts}
    return sorted((Cost(name, round(sums[name], 3), counts[name]) for name in counts), key=lambda each: -each.lost_s)
