from __future__ import annotations

import pickle

import pytest

from bindlaunch.records import NamedTuple


class Span(NamedTuple):
    """From one number to another."""

    low: int
    high: int | None = None

    @property
    def is_open(self) -> bool:
        return self.high is None


def test_a_record_has_its_defaults_methods_and_docstring_and_is_frozen():
    assert (Span(1), Span(1).is_open, Span(1)._replace(high=2).is_open) == ((1, None), True, False)
    assert Span.__doc__ == "From one number to another."
    with pytest.raises(AttributeError):
        Span(1).low = 2


def test_a_record_can_be_pickled():
    assert repr(pickle.loads(pickle.dumps(Span(1, 2)))) == "Span(low=1, high=2)"
