"""`tune`'s statistics, on made-up machines whose noise is seeded."""

import random
from itertools import combinations, product
from statistics import median

import pytest

from bindlaunch.jobs import comparison
from bindlaunch.jobs.comparison import compare, outliers_allowed, schedule


def machine(seed, jitter=0.03, drift=0.02, stalls=0.1):
    """Yield run times near 1. The speed wanders, and now and then a neighbour makes a run up to twice as long."""
    noise, level = random.Random(seed), 0
    while True:
        level = 0.95 * level + noise.gauss(0, drift)
        yield noise.lognormvariate(level, jitter) * (noise.uniform(1, 2) if noise.random() < stalls else 1)


def tuned(times, costs, repeat=None, has_time=lambda: True):
    samples = {name: [] for name in costs}
    for batch in schedule(samples, False, repeat, has_time):
        for name in batch:
            samples[name].append(costs[name] * next(times))
    return compare(samples, False, repeat), len(samples["a"])


def test_a_planted_gain_of_five_percent_is_found_and_lies_in_its_interval():
    found = [tuned(machine(seed), {"a": 1, "b": 0.95})[0] for seed in range(100)]
    gains = [each.gains["a"] for each in found if each.leader == "b" and each.beaten]
    assert len(gains) >= 95 and sum(gain.least <= 0.05 <= gain.most for gain in gains) >= 0.97 * len(gains)
    assert not any(each.leader == "a" and each.beaten for each in found)


@pytest.mark.parametrize(("names", "trials"), [("ab", 300), ("abcd", 50)])
def test_equal_settings_get_a_winner_about_once_in_a_hundred_times(names, trials):
    found = [tuned(machine(seed), dict.fromkeys(names, 1))[0] for seed in range(trials)]
    assert sum(bool(each.beaten) for each in found) <= 0.02 * trials


def test_a_quiet_machine_needs_one_batch_and_a_noisy_one_stops_when_time_is_up():
    quiet, rounds = tuned(machine(0, 0.003, 0, 0), {"a": 1, "b": 1})
    noisy, as_many = tuned(machine(0, 0.2), {"a": 1, "b": 1}, has_time=lambda: False)
    assert rounds == as_many == 7 and quiet.more_runs == 0 < noisy.more_runs


def test_drift_that_is_far_larger_than_the_gain_does_not_hide_it():
    found, _ = tuned((1 + run / 100 for run in range(1000)), {"a": 1, "b": 0.95}, repeat=30)
    assert (found.leader, found.beaten) == ("b", ["a"])


def test_the_runs_that_it_asks_for_are_enough_and_not_far_too_many():
    def found_with(repeat):
        return sum(bool(tuned(machine(seed), {"a": 1, "b": 0.95}, repeat)[0].beaten) for seed in range(100, 150))

    asked = 12 + int(median(tuned(machine(seed), {"a": 1, "b": 1}, 12)[0].more_runs for seed in range(25)))
    assert found_with(asked) >= 40 and found_with(asked // 4) <= 30


@pytest.mark.parametrize("values", [(0, 0), (-3, -3), (5, 5.01)])
def test_zero_negative_and_nearly_equal_metrics_have_no_winner(values):
    found = compare({name: [value] * 7 for name, value in zip("ab", values)}, False, None)
    assert (found.beaten, found.more_runs) == ([], 0)


@pytest.mark.parametrize("risk", [0.001, 0.005, 0.05])
def test_the_critical_values_are_those_of_all_orderings_and_all_signs(risk, monkeypatch):
    def critical(counts):
        return max(limit for limit in range(-1, 50) if sum(each <= limit for each in counts) <= risk * len(counts))

    orderings = [sum(places) - sum(range(6)) for places in combinations(range(12), 6)]
    signs = [sum(rank * sign for rank, sign in enumerate(each, 1)) for each in product((0, 1), repeat=10)]
    assert (outliers_allowed(6, risk, False), outliers_allowed(10, risk, True)) == (
        critical(orderings),
        critical(signs),
    )
    approximate = [outliers_allowed(31, risk, is_paired) for is_paired in (False, True)]
    monkeypatch.setattr(comparison, "EXACT_UP_TO", 31)
    exact = [outliers_allowed.__wrapped__(31, risk, is_paired) for is_paired in (False, True)]
    assert all(0 <= right - near <= 5 for right, near in zip(exact, approximate))
