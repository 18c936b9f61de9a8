"""Is one setting really faster than another, and if that is still open, how many more runs would tell?

The settings are run in rounds, so the n-th samples of all are neighbours in time. Two rank tests, which assume no
distribution, each give an interval for the gain, and it has to lie in both. Wilcoxon's compares within rounds, which
cancels a machine's drift. Mann and Whitney's compares all runs, and can decide after fewer rounds.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate, combinations_with_replacement, count
from math import ceil, comb, inf, sqrt
from statistics import NormalDist, median
from typing import NamedTuple

# For each test, over all pairs and looks. The bounds are loose: equal settings get a winner once in a hundred times.
SIGNIFICANCE = 0.01
SMALLEST_GAIN = 0.01
SOUGHT_GAIN = 0.05  # no gain of this size is to be missed
POWER = 0.9
LOOKS = 5
EXACT_UP_TO = 30  # rounds; beyond, the normal approximation is close, and errs on the safe side


class Gain(NamedTuple):
    """As shares of the other setting's median."""

    likely: float
    least: float
    most: float

    @property
    def is_real(self) -> bool:
        return self.least > 0 and self.likely >= SMALLEST_GAIN

    @property
    def is_open(self) -> bool:
        return not self.is_real and max(-self.least, self.most) >= SOUGHT_GAIN


class Comparison(NamedTuple):
    leader: str
    gains: Mapping[str, Gain]  # the leader's, over each of the others
    more_runs: int  # of each setting, to settle what is open

    @property
    def beaten(self) -> list[str]:
        return [name for name, gain in self.gains.items() if gain.is_real]


def schedule(
    samples: Mapping[str, Sequence[float]], higher_is_better: bool, repeat: int | None, has_time: Callable[[], bool]
) -> Iterator[list[str]]:
    """Yield batches of settings to run, whose results the caller adds to `samples`, until nothing is open.

    Each batch doubles the rounds. To compare after every round would, sooner or later, find a false winner.
    """
    names, shuffler, risk = list(samples), random.Random(0), _risk(len(samples), LOOKS)
    first = repeat or next(rounds for rounds in count(1) if outliers_allowed(rounds, risk, False) >= 0)
    for look in range(1 if repeat else LOOKS):
        rounds = (first << look) - len(samples[names[0]])
        yield [name for _ in range(rounds) for name in shuffler.sample(names, len(names))]
        comparison = compare(samples, higher_is_better, repeat)
        if not (comparison and comparison.more_runs and has_time()):
            return


def compare(samples: Mapping[str, Sequence[float]], higher_is_better: bool, repeat: int | None) -> Comparison | None:
    """`repeat` is as it was for `schedule`. Return None until two settings have any."""
    sign = -1 if higher_is_better else 1
    costs = {name: [sign * value for value in values] for name, values in samples.items() if values}
    if len(costs) < 2:
        return None
    rounds, risk = min(map(len, costs.values())), _risk(len(samples), 1 if repeat else LOOKS)
    usual = [median(of_round) for of_round in zip(*costs.values())]
    leader = max(costs, key=lambda name: median(_averages(costs[name], usual)))
    gains = {name: _gain(costs[leader], theirs, risk) for name, theirs in costs.items() if name != leader}
    needed = [_rounds_needed(gain, rounds, risk) for gain in gains.values() if gain.is_open]
    return Comparison(leader, gains, max(needed, default=rounds) - rounds)


def _risk(settings: int, look_count: int) -> float:
    """Return the chance that each end of one interval may have of being wrong."""
    return SIGNIFICANCE / 2 / max(1, comb(settings, 2)) / look_count


def _averages(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """Return the means of every two rounds' differences. Their median is the Hodges-Lehmann estimate."""
    differences = [their - our for our, their in zip(ours, theirs)]
    return sorted((one + other) / 2 for one, other in combinations_with_replacement(differences, 2))


def _gain(ours: Sequence[float], theirs: Sequence[float], risk: float) -> Gain:
    rounds = min(len(ours), len(theirs))
    paired = _averages(ours, theirs)
    crossed = sorted(their - our for our in ours[:rounds] for their in theirs[:rounds])
    least, most = -inf, inf
    for values, is_paired in ((paired, True), (crossed, False)):
        if (cut := outliers_allowed(rounds, risk, is_paired)) >= 0:
            least, most = max(least, values[cut]), min(most, values[-1 - cut])
    scale = abs(median(theirs[:rounds])) or abs(median(ours[:rounds])) or 1
    return Gain(median(paired) / scale, least / scale, most / scale)


def _rounds_needed(gain: Gain, rounds: int, risk: float) -> int:
    """An interval narrows with the root of the rounds. Without one, the answer is the fewest that give one."""
    if gain.most == inf:
        return next(more for more in count(rounds + 1) if outliers_allowed(more, risk, False) >= 0)
    normal, reach = NormalDist(), (gain.most - gain.least) / 2
    reach *= 1 + normal.inv_cdf(POWER) / normal.inv_cdf(1 - risk)
    return ceil(rounds * max(1.25, (reach / SOUGHT_GAIN) ** 2))


@cache
def outliers_allowed(rounds: int, risk: float, is_paired: bool) -> int:
    """Return the test's critical value: how many of its values may be against a gain that counts. -1 if too few."""
    if rounds > EXACT_UP_TO:
        values = rounds * (rounds + 1) / 2 if is_paired else rounds**2
        deviation = sqrt(values * (2 * rounds + 1) / 12)
        return int(values / 2 + NormalDist().inv_cdf(risk) * deviation - 0.5)
    ways = _signings(rounds) if is_paired else _orderings(rounds)
    rare = risk * sum(ways)
    return sum(so_far <= rare for so_far in accumulate(ways)) - 1


def _signings(size: int) -> list[int]:
    """Count the subsets of the ranks 1 to `size`, by their sum."""
    ways = [1] + [0] * (size * (size + 1) // 2)
    for rank in range(1, size + 1):
        for total in range(len(ways) - 1, rank - 1, -1):
            ways[total] += ways[total - rank]
    return ways


def _orderings(size: int) -> list[int]:
    """Count the ways to interleave two samples, by how many pairs are out of order: a Gaussian binomial's terms."""
    ways = [1] + [0] * size**2
    for step in range(1, size + 1):
        for power in range(len(ways) - 1, size + step - 1, -1):
            ways[power] -= ways[power - size - step]
        for power in range(step, len(ways)):
            ways[power] += ways[power - step]
    return ways
