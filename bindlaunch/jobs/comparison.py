"""Is one set of measurements really better than another? A rank test says so without assuming a distribution."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import count
from math import comb
from statistics import median
from typing import NamedTuple

SIGNIFICANCE = 0.01  # the chance of naming a winner among equals, over all pairs together
SMALLEST_GAIN = 0.01


class Verdict(NamedTuple):
    best: str | None  # None if it beats nothing
    beaten: tuple[str, ...] = ()
    enough_runs: bool = True


def judge(samples: Mapping[str, Sequence[float]], higher_is_better: bool) -> Verdict:
    sign = -1 if higher_is_better else 1
    costs = {name: [sign * value for value in values] for name, values in samples.items() if values}
    if len(costs) < 2:
        return Verdict(None, enough_runs=False)
    threshold, best = SIGNIFICANCE / comb(len(samples), 2), min(costs, key=lambda name: median(costs[name]))
    beaten = tuple(
        name
        for name, theirs in costs.items()
        if chance_of(costs[best], theirs) <= threshold
        and median(theirs) - median(costs[best]) >= SMALLEST_GAIN * abs(median(theirs))
    )
    runs = min(map(len, costs.values()))
    return Verdict(best if beaten else None, beaten, bool(beaten) or 2 / comb(2 * runs, runs) <= threshold)


def runs_needed(settings: int) -> int:
    """Return how often to run each setting, so that a clear difference survives one pair out of order."""
    return next(runs for runs in count(1) if 4 / comb(2 * runs, runs) <= SIGNIFICANCE / max(1, comb(settings, 2)))


def chance_of(lower: Sequence[float], higher: Sequence[float]) -> float:
    """Return the exact two-sided p-value of the Mann-Whitney test. A tie counts against the difference."""
    out_of_order = sum(low >= high for low in lower for high in higher)
    ways = _orderings(len(lower), len(higher))
    return min(1.0, 2 * sum(ways[: out_of_order + 1]) / sum(ways))


@cache
def _orderings(first: int, second: int) -> list[int]:
    """Count the ways to interleave two samples, by how many pairs are out of order: a Gaussian binomial's terms."""
    ways = [1] + [0] * (first * second)
    for step in range(1, first + 1):
        for power in range(len(ways) - 1, second + step - 1, -1):
            ways[power] -= ways[power - second - step]
        for power in range(step, len(ways)):
            ways[power] += ways[power - step]
    return ways
