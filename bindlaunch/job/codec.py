"""Records as JSON: the one form in which our processes talk, and in which journals are stored.

A record is an object with the fields that differ from their defaults. So a field can be added, with a default, and
what was stored before still opens; a field that the reader does not know is passed over.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

LARGEST_NUMBER = 1 << 63
Reader = Callable[[Any], Any]


def encode(record: tuple[Any, ...], **more: object) -> bytes:
    """Return one line, which names the record's type. `more` are further keys."""
    return json.dumps({"type": type(record).__name__, **more, **plain(record)}, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes, kind: Any) -> Any:
    """Return the record, whose type is `kind` or a member of that union. Raise ValueError if it is none."""
    return decode_with_keys(line, kind)[0]


def decode_with_keys(line: bytes, kind: Any) -> tuple[Any, Mapping[str, Any]]:
    try:
        document = json.loads(line)
        return typed(document, _by_name(kind)[document["type"]]), document
    except (TypeError, KeyError, RecursionError) as error:
        raise ValueError("it is not a record of this kind") from error


def plain(value: Any) -> Any:
    """Return the value in JSON's types."""
    if value is None or isinstance(value, (str, int, float)):
        return value
    if hasattr(value, "_fields"):
        defaults, fields = value._field_defaults, ((name, plain(each)) for name, each in zip(value._fields, value))
        return {name: each for name, each in fields if name not in defaults or each != plain(defaults[name])}
    if isinstance(value, Mapping):
        pairs = [(key, plain(each)) for key, each in value.items()]
        return dict(pairs) if all(isinstance(key, str) for key in value) else [[plain(a), b] for a, b in pairs]
    return value.pattern if isinstance(value, re.Pattern) else [plain(each) for each in value]


def typed(value: Any, kind: Any) -> Any:
    """Return JSON's value as one of this type, or raise ValueError."""
    try:
        return _reader(kind)(value)
    except (TypeError, RecursionError, re.error) as error:
        raise ValueError(str(error)) from error


@cache
def _by_name(kind: Any) -> dict[str, Any]:
    return {each.__name__: each for each in get_args(kind) or [kind]}


@cache
def _reader(kind: Any) -> Reader:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return lambda value: value
    if origin is Literal:
        return lambda value: arguments[arguments.index(value)]
    if origin is re.Pattern:
        return re.compile
    if origin is None and hasattr(kind, "_fields"):
        return partial(_record, kind, {name: _reader(hint) for name, hint in get_type_hints(kind).items()})
    if origin is None:
        return partial(_scalar, kind)
    readers = [_reader(each) for each in arguments if each is not ...]
    if origin is Union:
        return partial(_first_that_fits, readers)
    if origin in (Mapping, dict):
        return partial(_mapping, *readers)
    if origin is tuple and arguments[-1] is not ...:
        return partial(_fixed_tuple, readers)
    collection = tuple if origin is Sequence else origin
    return lambda value: collection(map(readers[0], _scalar(list, value)))


def _scalar(kind: type, value: Any) -> Any:
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise TypeError(f"{kind.__name__} is expected")
    if kind in (int, float) and not abs(value) < LARGEST_NUMBER:
        raise ValueError("a number is out of range")
    return value


def _record(kind: Any, readers: Mapping[str, Reader], value: Any) -> Any:
    return kind(**{name: readers[name](each) for name, each in _scalar(dict, value).items() if name in readers})


def _first_that_fits(readers: Sequence[Reader], value: Any) -> Any:
    for reader in readers:
        try:
            return reader(value)
        except (TypeError, ValueError):
            continue
    raise TypeError("a value is of the wrong type")


def _mapping(read_key: Reader, read_value: Reader, value: Any) -> dict[Any, Any]:
    pairs = value.items() if isinstance(value, dict) else _scalar(list, value)
    return {read_key(key): read_value(each) for key, each in pairs}


def _fixed_tuple(readers: Sequence[Reader], value: Any) -> tuple[Any, ...]:
    if len(_scalar(list, value)) != len(readers):
        raise ValueError(f"{len(readers)} values are expected")
    return tuple(reader(each) for reader, each in zip(readers, value))
