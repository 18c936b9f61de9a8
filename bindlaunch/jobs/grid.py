"""The points of a grid or of a random search, made one at a time."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import count
from typing import NamedTuple, Union

from bindlaunch.errors import InputError, excerpt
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


Axis = Union[tuple[Value, ...], Span]


def grid_size(axes: Mapping[str, Axis]) -> int:
    return math.prod(_length(name, axis) for name, axis in axes.items())


def grid_points(axes: Mapping[str, Axis]) -> Iterator[Parameters]:
    """Yield every combination, the last axis varying fastest."""
    lengths = [_length(name, axis) for name, axis in axes.items()]
    for number in range(math.prod(lengths)):
        places = []
        for length in reversed(lengths):
            number, place = divmod(number, length)
            places.append(place)
        yield {name: _value_at(axis, place) for (name, axis), place in zip(axes.items(), reversed(places))}


def random_points(axes: Mapping[str, Axis], trials: int, seed: int) -> Iterator[Parameters]:
    """Yield different points until there are enough or no more. Asking for more keeps the earlier ones."""
    seen: set[tuple[Value, ...]] = set()
    repeats = 0
    for draw in count():
        if len(seen) == trials or repeats > 1000 + 40 * len(seen):
            return
        point = {name: _drawn(name, axis, f"{seed}/{draw}/{name}") for name, axis in axes.items()}
        key = tuple(point.values())
        repeats = repeats + 1 if key in seen else 0
        if not repeats:
            seen.add(key)
            yield point


def _length(name: str, axis: Axis) -> int:
    if not isinstance(axis, Span):
        return len(axis)
    if axis.step is None:
        raise InputError(
            f"{axis.origin}: {excerpt(name)} is a range without a step", remedy="add one, or use --search-type random"
        )
    return int((axis.high - axis.low) / axis.step) + 1


def _value_at(axis: Axis, place: int) -> Value:
    if not isinstance(axis, Span):
        return axis[place]
    # Normalised, so that a value, and with it a trial's id, is the same whatever step led to it.
    return f"{(axis.low + place * (axis.step or 1)).normalize() + 0:f}"


def _drawn(name: str, axis: Axis, key: str) -> Value:
    """Draw by hashing, which, unlike `random`, gives the same on every version of Python."""
    bits = int.from_bytes(hashlib.sha256(key.encode()).digest()[: DRAW_BITS // 8], "big")
    if not isinstance(axis, Span) or axis.step is not None:
        return _value_at(axis, bits % _length(name, axis))
    if axis.whole and not axis.log:
        return str(int(axis.low) + bits % (int(axis.high - axis.low) + 1))
    low, high, fraction = float(axis.low), float(axis.high), bits / 2**DRAW_BITS
    value = low * (high / low) ** fraction if axis.log else low + (high - low) * fraction
    return str(round(value)) if axis.whole else f"{value:.6g}"
