"""Strategies that damage an input, for tests of readers."""

import contextlib
import re

from hypothesis import strategies as st

from bindlaunch.errors import BindlaunchError

PIECES = [
    "",
    " ",
    "\n",
    "\t",
    "-1",
    "0",
    "9" * 5000,
    "99999999999",
    "1e999",
    "²",
    "٣",
    "\x00",
    "\udcff",
    "null",
    "true",
    *"[]{}(),:-\"'*&!<>=|x.",
]
WORDS = st.sampled_from(PIECES) | st.text(max_size=4)


@st.composite
def damaged(draw, *samples):
    """A good input with a few of its tokens replaced, dropped, doubled or cut off."""
    tokens = re.findall(r"\w+|\W", draw(st.sampled_from(samples)))
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(tokens)))
        tokens[at : at + draw(st.sampled_from([0, 1, 1, 1, 3, 9999]))] = [draw(WORDS | st.sampled_from(tokens or [""]))]
    return "".join(tokens)


@contextlib.contextmanager
def result_or_refusal():
    try:
        yield
    except BindlaunchError as error:
        assert 10 < len(str(error)) < 20_000


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=3,
)


@st.composite
def with_one_value_replaced(draw, value):
    if not (isinstance(value, (dict, list)) and value) or not draw(st.integers(0, 5)):
        return draw(JSON)
    copy = value.copy()
    key = draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
    copy[key] = draw(with_one_value_replaced(copy[key]))
    return copy
