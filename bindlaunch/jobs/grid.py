"""The points of a grid or of a random search, made one at a time."""

from __future__ import annotations

import hashlib
import math
from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import accumulate, count
from typing import NamedTuple, Union

from bindlaunch.errors import InputError, excerpt
from bindlaunch.jobs.curves import Curve
from bindlaunch.jobs.metrics import as_number
from bindlaunch.jobs.yamlfile import Value

Parameters = Mapping[str, Value]
DRAW_BITS = 64


class Span(NamedTuple):
    """Numbers from `low` to `high`, both included."""

    low: Decimal
    high: Decimal
    step: Decimal | None
    log: bool
    whole: bool
    origin: str


class Linked(NamedTuple):
    """Parameters that change together."""

    names: tuple[str, ...]
    rows: tuple[tuple[Value, ...], ...]
    weights: tuple[float, ...] = ()  # how often a random search draws each row, if not equally


Axis = Union[tuple[Value, ...], Span, Linked, Curve]
Axes = Mapping[str, Axis]
Exclusion = Mapping[str, tuple[Value, ...]]  # a point is left out if each name has one of its values


def names_of(name: str, axis: Axis) -> tuple[str, ...]:
    return axis.names if isinstance(axis, Linked) else (name,)


def is_same(one: Value, other: Value) -> bool:
    """A range spells its numbers in its own way."""
    number = as_number(one) if isinstance(one, str) else None
    return one == other or (number is not None and isinstance(other, str) and number == as_number(other))


def is_excluded(point: Parameters, exclusions: Sequence[Exclusion]) -> bool:
    return any(
        all(
            point[name] == values or any(is_same(point[name], each) for each in values) for name, values in rule.items()
        )
        for rule in exclusions
    )


def grid_size(axes: Axes) -> int:
    return math.prod(length(name, axis) for name, axis in axes.items())


def grid_points(axes: Axes, exclusions: Sequence[Exclusion]) -> Iterator[Parameters]:
    """Yield every combination, the last axis varying fastest."""
    lengths = [length(name, axis) for name, axis in axes.items()]
    for number in range(math.prod(lengths)):
        places = []
        for each in reversed(lengths):
            number, place = divmod(number, each)
            places.append(place)
        point: dict[str, Value] = {}
        for (name, axis), place in zip(axes.items(), reversed(places)):
            point.update(values_at(name, axis, place))
        if not is_excluded(point, exclusions):
            yield point


def random_points(axes: Axes, exclusions: Sequence[Exclusion], trials: int, seed: int) -> Iterator[Parameters]:
    """Yield different points until there are enough or no more. Asking for more keeps the earlier ones."""
    seen: set[tuple[Value, ...]] = set()
    repeats = 0
    for draw in count():
        if len(seen) == trials or repeats > 1000 + 40 * len(seen):
            return
        point: dict[str, Value] = {}
        for name, axis in axes.items():
            point.update(_drawn(name, axis, f"{seed}/{draw}/{name}"))
        key = tuple(point.values())
        repeats = repeats + 1 if key in seen or is_excluded(point, exclusions) else 0
        if not repeats:
            seen.add(key)
            yield point


def length(name: str, axis: Axis) -> int:
    if isinstance(axis, Curve):
        raise InputError(f"{excerpt(name)} is a distribution, and no grid", remedy="use --search-type random")
    if not isinstance(axis, Span):
        return len(axis.rows if isinstance(axis, Linked) else axis)
    if axis.step is None:
        raise InputError(
            f"{axis.origin}: {excerpt(name)} is a range without a step", remedy="add one, or use --search-type random"
        )
    return int((axis.high - axis.low) / axis.step) + 1


def values_at(name: str, axis: Axis, place: int) -> Parameters:
    if isinstance(axis, Linked):
        return dict(zip(axis.names, axis.rows[place]))
    if isinstance(axis, Span):
        # Normalised, so that a value, and with it a trial's id, is the same whatever step led to it.
        return {name: f"{(axis.low + place * (axis.step or 1)).normalize() + 0:f}"}
    return {name: axis[place]}  # type: ignore[dict-item]


def _drawn(name: str, axis: Axis, key: str) -> Parameters:
    """Draw by hashing, which, unlike `random`, gives the same on every version of Python."""
    bits = int.from_bytes(hashlib.sha256(key.encode()).digest()[: DRAW_BITS // 8], "big")
    fraction = bits / 2**DRAW_BITS
    if isinstance(axis, Curve):
        return {name: axis.at(fraction)}
    if isinstance(axis, Linked) and axis.weights:
        return values_at(name, axis, bisect(list(accumulate(axis.weights[:-1])), fraction * sum(axis.weights)))
    if not isinstance(axis, Span) or axis.step is not None:
        return values_at(name, axis, bits % length(name, axis))
    if axis.whole and not axis.log:
        return {name: str(int(axis.low) + bits % (int(axis.high - axis.low) + 1))}
    low, high = float(axis.low), float(axis.high)
    value = low * (high / low) ** fraction if axis.log else low + (high - low) * fraction
    return {name: str(round(value)) if axis.whole else f"{value:.6g}"}
