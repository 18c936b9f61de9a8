"""Slurm's compressed lists: hosts such as `rack[0-1]_n[01-04,07],login`, and counts such as `2(x3),1`."""

from __future__ import annotations

import re
from collections.abc import Iterator

from bindlaunch.context.model import MAX_NODES
from bindlaunch.errors import InputError, excerpt
from bindlaunch.idlist import whole_number

MAX_GROUPS = 8

Span = tuple[range, int]  # numbers, and the width that they are padded to


def hosts(text: str) -> Iterator[str]:
    """Check the whole list, then return its names one by one."""
    patterns, total = [], 0
    if re.search(r"[\[\]]", re.sub(r"\[[^\[\]]*\]", "", text)):
        raise _bad_list(f"the host list {excerpt(text)} has an unmatched bracket")
    for pattern in re.findall(r"(?:[^,\s\[]|\[[^\]]*\])+", text):
        pieces = re.split(r"[\[\]]", pattern)
        groups = [[_span(part, text) for part in group.split(",")] for group in pieces[1::2]]
        names = 1
        for group in groups[:MAX_GROUPS]:
            names *= sum(numbers.stop - numbers.start for numbers, _ in group)
        total += names
        if total > MAX_NODES or len(groups) > MAX_GROUPS:
            raise _bad_list(
                f"the host list {excerpt(text)} has more than {MAX_NODES} names or {MAX_GROUPS} brackets in one"
            )
        patterns.append((pieces[::2], groups))
    return (name for words, groups in patterns for name in _names(words, groups))


def _span(part: str, text: str) -> Span:
    low, dash, high = part.strip().partition("-")
    first, last = whole_number(low), whole_number(high if dash else low)
    if first is None or last is None or last < first:
        raise _bad_list(f"the host list {excerpt(text)} has {excerpt(part)} where a range such as 01-04 belongs")
    return range(first, last + 1), len(low)


def _names(words: list[str], groups: list[list[Span]]) -> Iterator[str]:
    if not groups:
        yield words[0]
        return
    for numbers, width in groups[0]:
        for number in numbers:
            for rest in _names(words[1:], groups[1:]):
                yield f"{words[0]}{number:0{width}}{rest}"


def count_at(text: str, position: int) -> int:
    """Return one node's entry in a list of counts."""
    return count_before(text, position + 1) - count_before(text, position)


def count_before(text: str, position: int) -> int:
    """Return the sum of the entries before one node's."""
    left, total = position, 0
    for part in text.split(","):
        number, cross, times = part.strip().removesuffix(")").partition("(x")
        count, repeats = whole_number(number), whole_number(times if cross else "1")
        if count is None or repeats is None:
            raise _bad_list(f"{excerpt(text)} is not a list of counts such as 2(x3),1")
        if left <= repeats:
            return total + left * count
        left, total = left - repeats, total + repeats * count
    raise _bad_list(f"the list of counts {excerpt(text)} has no entry for node {position - 1}")


def _bad_list(text: str) -> InputError:
    return InputError(text, remedy="unset the SLURM_ variables that srun has not set")
