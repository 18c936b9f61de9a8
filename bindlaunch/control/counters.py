"""How far a program came, by the numbers that count up in its output: "step 15", "epoch 2", a bar's "150/900".

They are compared between attempts of one job, so it does not matter what they count.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from bindlaunch.control.attempt import Attempt
from bindlaunch.job.events import AttemptEnded, Counters, Reading

STEP_NAMES = ("step", "global_step", "iter", "iteration", "update")
NAMES = (*STEP_NAMES, "epoch", "batch")  # these count even if they are printed once
IDENTIFIERS = ("rank", "gpu", "cuda", "device", "node", "worker", "process", "pid", "line", "frame", "attempt")
MOST_COUNTERS, RISING_VALUES = 32, 10
# Colours, addresses, ports, dates, and fractions, times and percentages.
NOT_COUNTED = r"\x1b\[[0-9;]*.|\b0x\w+|\]:\d+|\b\d+[-/]\d+[-/]\d+|\b\d+(?:(?:[.:]\d+)+(?:,\d+|e[-+]?\d+)?|%)"
NUMBER = r"(?:\b([A-Za-z_]{1,20})[^\w\n]{1,3}|\b)(\d{1,12})(?: ?/ *(\d{1,12}))?\b"


def read_counters(output: str) -> dict[str, tuple[int, int]]:
    """A counter goes by the word before it, or else by its column. That of a bar ends in a slash and its total."""
    series: dict[str, list[int]] = {}
    for line in re.sub(NOT_COUNTED, "", output).lower().splitlines():
        for column, (word, value, total) in enumerate(re.findall(NUMBER, line)):
            # A bar shows 0 before it is moved to where the program resumes.
            if word not in IDENTIFIERS and (int(value) or not total):
                series.setdefault(f"{word}/{total}" if total else word or str(column), []).append(int(value))
    names = [name for name, values in series.items() if name in NAMES or "/" in name or _rises(values)]
    names.sort(key=lambda name: name.partition("/")[0] in NAMES)
    return {name: (series[name][0], series[name][-1]) for name in names[-MOST_COUNTERS:]}


def continued(earlier: Counters, later: Counters) -> dict[str, tuple[int, int]]:
    """Join the counters of two looks at one rank's output."""
    joined = {**earlier, **{name: (earlier.get(name, ends)[0], ends[1]) for name, ends in later.items()}}
    return dict(list(joined.items())[: 2 * MOST_COUNTERS])


def with_readings(ended: AttemptEnded, attempt: Attempt) -> AttemptEnded:
    """The culprit's own counters come first, since the other ranks may run on for a moment."""
    readings = [each for each in attempt.findings if isinstance(each, Reading)]
    _, culprit = attempt.endings.get(ended.cause.rank if ended.cause else "", (None, None))
    counters = _error_numbers(culprit.error.text) if culprit and culprit.error else {}
    for reading in readings:
        counters.update({name: max(ends, counters.get(name, ends)) for name, ends in reading.counters.items()})
    for reading in readings:
        counters.update(reading.counters if culprit and reading.rank == culprit.rank else {})
    warnings = {reading.warning for reading in readings}
    return ended._replace(
        counters=dict(list(counters.items())[: 4 * MOST_COUNTERS]),
        fatal=next((reading.fatal for reading in readings if reading.fatal), ""),
        warning="heeded" if "heeded" in warnings else "unheeded" if "unheeded" in warnings else None,
    )


def steps(attempt: AttemptEnded) -> tuple[int, int] | None:
    """Return the first and the last step, if the attempt has shown steps as it went."""
    first, last = attempt.pace.first_step, attempt.pace.last_step
    if first is not None and last is not None:
        return first, last
    named = (ends for name, ends in attempt.counters.items() if name.partition("/")[0] in STEP_NAMES)
    return next((ends for ends in named if ends[0] < ends[1]), None)


def ended_apart(earlier: AttemptEnded, later: AttemptEnded) -> bool:
    """Say whether anything shows that the two did not end in one place."""
    if earlier.pace.last_step != later.pace.last_step or _totals(earlier) != _totals(later):
        return True
    return any(ends[1] != later.counters.get(name, ends)[1] for name, ends in earlier.counters.items())


def began_again(earlier: AttemptEnded, later: AttemptEnded) -> bool:
    """Say whether the later began where the earlier had begun, and nothing hints that it has resumed."""
    before, after = steps(earlier), steps(later)
    if not (before and after) or before[1] - before[0] < 2 or _totals(earlier) - _totals(later):
        return False
    if earlier.pace.total_steps != later.pace.total_steps:
        return False
    pairs = [(before, after), *((ends, later.counters.get(name, ends)) for name, ends in earlier.counters.items())]
    return all(again <= first + abs(last - first) // 10 for (first, last), (again, _) in pairs)


def reached_total(attempt: AttemptEnded) -> bool:
    """Say whether all bars are full. Those of a program that counts epochs fill up many times."""
    bars = [(ends, int(name.partition("/")[2])) for name, ends in attempt.counters.items() if "/" in name]
    has_steps = any(name.partition("/")[0] in STEP_NAMES for name in _totals(attempt))
    has_steps |= attempt.pace.total_steps is not None and attempt.pace.last_step == attempt.pace.total_steps
    return has_steps and "epoch" not in attempt.counters and all(ends[1] >= total for ends, total in bars)


def _totals(attempt: AttemptEnded) -> set[str]:
    """A bar over what is left to do has another total after each resume."""
    return {name for name in attempt.counters if "/" in name}


def _rises(values: Sequence[int]) -> bool:
    latest = list(values[-RISING_VALUES:])
    return latest[0] < latest[-1] and latest == sorted(latest)


def _error_numbers(text: str) -> dict[str, tuple[int, int]]:
    """One error is in two places if it says "bad record 1500" and then "bad record 3000"."""
    numbers = re.findall(NUMBER, re.sub(NOT_COUNTED, "", text).lower())
    values = [int(value) for word, value, _ in numbers if word not in IDENTIFIERS]
    return {f"error {place}": (value, value) for place, value in enumerate(values[:RISING_VALUES])}
