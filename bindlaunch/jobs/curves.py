"""Distributions, as the value below which a given fraction of the draws lies."""

from __future__ import annotations

import math
from decimal import Decimal
from functools import cache
from typing import NamedTuple

BETA_DRAWS = 4096
LARGEST_EXPONENT = 700.0
EDGE = 1e-12


class Curve(NamedTuple):
    shape: str  # uniform (from a to b), normal (mean a, deviation b) or beta
    a: float
    b: float
    power: int = 0  # with 1 or -1, the value is e to the power of the draw, or of its negative
    multiple_of: str = ""

    def at(self, fraction: float) -> str:
        fraction = min(max(fraction, EDGE), 1 - EDGE)
        if self.shape == "uniform":
            value = self.a + (self.b - self.a) * fraction
        elif self.shape == "normal":
            from statistics import NormalDist  # it brings `random`, which each fork would seed anew

            value = NormalDist(self.a, self.b).inv_cdf(fraction)
        else:
            below, part = divmod(fraction * (BETA_DRAWS - 1), 1)
            low, high = _beta_draws(self.a, self.b)[int(below) : int(below) + 2]
            value = low + (high - low) * part
        if self.power:
            value = math.exp(min(self.power * value, LARGEST_EXPONENT))
        if not self.multiple_of:
            return repr(float(f"{value:.6g}"))
        product = round(min(value / float(self.multiple_of), 1e18)) * Decimal(self.multiple_of)
        return str(product) if self.multiple_of.isdigit() else repr(float(product))


@cache
def _beta_draws(a: float, b: float) -> list[float]:
    """The beta distribution has no formula for this."""
    import random

    draw = random.Random(0).betavariate
    return sorted(draw(a, b) for _ in range(BETA_DRAWS))
