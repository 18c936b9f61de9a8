"""Every record comes back from its line as it was, and any other line raises ValueError."""

import contextlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bindlaunch.job import events
from bindlaunch.job.codec import LARGEST_NUMBER, decode, encode, plain
from bindlaunch.job.spec import JobSpec
from tests.support.damage import with_one_value_replaced

FEW = settings(max_examples=max(5, settings().max_examples // 20))
SCALARS = {
    str: st.text(max_size=8) | st.binary(max_size=8).map(os.fsdecode),  # as arguments and paths are
    int: st.integers(1 - LARGEST_NUMBER, LARGEST_NUMBER - 1),
    float: st.floats(-1e18, 1e18),
    bool: st.booleans(),
    type(None): st.none(),
    Any: st.dictionaries(st.text(max_size=3), st.integers(0, 9), max_size=2),
}


@cache
def values_of(kind):
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is None and kind not in SCALARS:
        return st.builds(kind, *map(values_of, get_type_hints(kind).values()))
    if origin is None:
        return SCALARS[kind]
    if origin is Literal:
        return st.sampled_from(arguments)
    if origin is re.Pattern:
        return st.sampled_from([r"step (?P<step>\d+)", "(?i)é\n"]).map(re.compile)
    members = [values_of(each) for each in arguments if each is not ...]
    if origin is Union:
        return st.one_of(members)
    if origin in (Mapping, dict):
        return st.dictionaries(*members, max_size=2)
    if origin is tuple and arguments[-1] is not ...:
        return st.tuples(*members)
    return st.lists(members[0], max_size=2).map(tuple if origin is Sequence else origin)


@pytest.mark.parametrize("kind", [*get_args(events.Record), JobSpec], ids=lambda kind: kind.__name__)
@FEW
@given(st.data())
def test_a_record_is_one_line_and_comes_back_as_it_was(kind, data):
    record = data.draw(values_of(kind))
    line = encode(record)
    assert line.isascii() and line.splitlines(keepends=True) == [line] and line.endswith(b"\n")
    read = decode(line, Union[events.Record, JobSpec])
    assert type(read) is kind and read == record


def test_no_two_records_have_one_name():
    assert len({kind.__name__ for kind in get_args(events.Record)}) == len(get_args(events.Record))


@FEW
@given(st.data(), st.sampled_from([events.AttemptEnded, events.JobStarted, events.Stacks]))
def test_a_damaged_record_raises_only_value_error(data, kind):
    line = encode(data.draw(values_of(kind)))
    for _ in range(20):
        changed = json.dumps(data.draw(with_one_value_replaced(json.loads(line)))).encode()
        with contextlib.suppress(ValueError):
            assert decode(encode(read := decode(changed, kind)), kind) == read
    with pytest.raises(ValueError):
        decode(line[: data.draw(st.integers(0, len(line) - 2))], kind)


@pytest.mark.parametrize(
    "line",
    [
        *(b"", b"\xff", b"null", b"[]", b'"type"', b"{}", b'{"type":[]}', b'{"type":"JobSpec"}', b"[" * 100_000),
        *(b'{"type":"Progress","idle_s":%s}' % number for number in (b"NaN", b"Infinity", b"1e999", b"9" * 5000)),
        *(b'{"type":"Signal","number":%s}' % number for number in (b"true", b"1.5", b'"1"', b"null")),
        *(b'{"type":"Signal"}', b'{"type":"Ask","what":"else"}', b'{"type":"Failed","endings":{}}'),
    ],
    ids=lambda line: repr(line[-24:]),
)
def test_rubbish_raises_value_error(line):
    with pytest.raises(ValueError):
        decode(line, events.Record)


def test_a_field_with_a_default_can_be_added():
    class Signal(NamedTuple):
        number: int
        sender: str = "nobody"

    assert decode(encode(Signal(10, "a")), events.Signal) == events.Signal(10)
    assert decode(encode(events.Signal(10)), Signal) == Signal(10) and plain(Signal(10)) == {"number": 10}
