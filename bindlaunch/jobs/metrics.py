"""Numbers in a program's output: those that a pattern picks out, and those that follow a metric's name."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import groupby, islice
from typing import NamedTuple

from bindlaunch.errors import excerpt
from bindlaunch.patterns import cost_limit

LONGEST_LINE = 1 << 20
BLOCK_BYTES = 1 << 16
PATTERN_LIMIT_S = 5.0  # for a block
MOST_MENTIONS = 10_000  # how far back to look for other metrics of the same name
RANK_LABEL = re.compile(r"^\[[0-9]+\] ")  # which a pattern may name, but need not
COLOUR = r"\x1b\[[0-9;?]*[A-Za-z]"
NOT_FINITE = r"(?i:nan|inf(?:inity)?)\b"
# Quotes, brackets, and what NumPy, PyTorch, JAX, TensorFlow and MindSpore print before a scalar.
OPENING = (
    r"""(?:["'(]|\[ *|(?:(?:np|numpy|tf)\.\w+|\w{0,8}(?i:tensor|array)|Decimal)\("""
    r"|shape=\[1?\], dtype=\w+, value= ?|<tf\.Tensor: shape=\(1?,?\), dtype=\w+, numpy=){0,6}"
)
DIGITS = r"(?:(?:[1-9][0-9]{0,2}(?:[,_][0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]*)?|\.[0-9]+)(?:[eED][-+]?[0-9]+)?"
PRINTED_NUMBER = re.compile(rf"({OPENING})([-+\u2212]?(?:{DIGITS}|{NOT_FINITE}))")
AS_IN_PYTHON = str.maketrans("D\u2212", "e-", ",_")
DIGITS_ALIKE = str.maketrans("123456789", "0" * 9)  # so that most lines of a log begin the same
# After these, the digits so far are not the value: 0,5  1.2.3  45/50  1:30  1.2k  0x1f  1.#INF  2e-  0.9 -> 0.1
MORE_OF_A_VALUE = re.compile(r"[.,:/][0-9]|[kKMGB]\b|x[0-9a-f]|#|[eE][-+]?(?!\w)| *(?:-+>|\u2192)")
# Words that make another metric of a name, as in `val loss`, `Val: loss` and `[val] loss`.
SPLIT = r"(train(?:ing)?|val(?:id(?:ation)?)?|eval(?:uation)?|test|dev|best|min|max)"
QUALIFIER = re.compile(rf"(?i)\b{SPLIT} $|(?:^|[^\w ] *){SPLIT} ?[]:|-] *$")
# A pattern up to its first group, if that takes nothing but digits and their signs.
NUMERIC_GROUP = r"((?:\\.|\[(?:\\.|[^]\\])*\]|\(\?[:=!<]|[^(\[\\])*\()((?:[-+?*.\[\]0-9eE{},]|\\[d.+-])+\))"


class Reading(NamedTuple):
    """One value of a metric."""

    number: float | None  # None if it cannot be read
    text: str
    rank: str = ""  # the label of its line
    qualifier: str = ""


class AmbiguousError(Exception):
    """A log has several metrics that a name could mean."""


def last_match(pattern: re.Pattern[str], path: str) -> str | None:
    """Return the first group of the last match in a log, or the whole match if the pattern has no group."""
    return next((found[-1][1] for text in _backwards(path) if (found := _matches(pattern, text))), None)


class ByPattern:
    """The values that a user's pattern picks out."""

    def __init__(self, pattern: re.Pattern[str]) -> None:
        self._typed, self._pattern = pattern, _for_all_numbers(pattern)

    def readings(self, text: str) -> Iterator[Reading]:
        return (Reading(_whole_number(found), found, _rank_of(line)) for line, found in self._matches(text))

    def last(self, path: str) -> Reading | None:
        text = next((found[-1][1] for block in _backwards(path) if (found := self._matches(block))), None)
        return None if text is None else Reading(_whole_number(text), text)

    def _matches(self, text: str) -> list[tuple[str, str]]:
        with cost_limit(self._typed, "--metric", PATTERN_LIMIT_S):
            return _matches(self._pattern, text)


class ByName:
    """The values in `loss 0.5`, `loss: 0.5`, `loss=0.5` and `"loss": 0.5`, but not those of `val_loss`."""

    def __init__(self, name: str) -> None:
        self._name, literal = name, re.escape(name)  # a literal start is found fastest
        self._pattern = re.compile(rf"""{literal}(?<![\w/.-]{literal})["']?(?:[ \t]*([:=\uff1a])|[ \t])[ \t\u2502]*""")

    def readings(self, text: str) -> Iterator[Reading]:
        text = _without_colours(text)
        for start, found in groupby(self._pattern.finditer(text), lambda each: text.rfind("\n", 0, each.start()) + 1):
            in_line = [pair for each in found if (pair := _after_name(text, start, each))]
            if len({word for word, _ in in_line}) > 1:  # as in `gen loss 0.9, disc loss 0.1`
                yield from (each._replace(qualifier=each.qualifier or word) for word, each in in_line)
            else:
                yield from (each for _, each in in_line)

    def last(self, path: str) -> Reading | None:
        """`val loss` stands in for `loss` only in a log that has no other."""
        latest: dict[str, Reading] = {}
        with_numbers: dict[str, None] = {}
        readings = (each for text in _backwards(path) for each in reversed(list(self.readings(text))))
        for each in islice(readings, MOST_MENTIONS):
            if not each.qualifier and (each.number is not None or not latest):
                return latest.get("", each)
            latest.setdefault(each.qualifier, each)
            if each.number is not None:
                with_numbers[each.qualifier] = None
        if len(with_numbers) > 1:
            raise AmbiguousError(" and ".join(excerpt(f"{word} {self._name}") for word in reversed(with_numbers)))
        return next((latest[word] for word in (*with_numbers, *latest)), None)


def _after_name(text: str, line_start: int, name: re.Match[str]) -> tuple[str, Reading] | None:
    """Return the word before a name and the value after it, or nothing if the name is only part of a sentence."""
    word, qualifier = _words_before(text[max(line_start, name.start() - 20) : name.start()].translate(DIGITS_ALIKE))
    rest = text[name.end() : name.end() + 200].partition("\n")[0].rstrip()
    value = PRINTED_NUMBER.match(rest)
    if not value and name[1]:
        if name[0].endswith(" = ") and re.match(r"\w+[.(\[]|\w+ [-+*/] ", rest):  # source code, as a warning quotes it
            return None
    elif not value and not (re.match(r"(?i)(none|null|n/a)\b", rest) or (not word and re.fullmatch("[!-~]+", rest))):
        return None
    return word, Reading(value and _number_of(value), rest, _rank_of(text[line_start : line_start + 12]), qualifier)


@lru_cache(maxsize=1024)
def _words_before(text: str) -> tuple[str, str]:
    """Return the last word of a text, and the qualifier with which it ends."""
    word, split = re.search(r"\b([A-Za-z]+) $", text), QUALIFIER.search(text)
    return word[1].lower() if word else "", (split[1] or split[2]).lower() if split else ""


def _number_of(found: re.Match[str]) -> float | None:
    rest = found.string[found.end() :]
    is_one_of_several = "[" in found[1].rpartition("value=")[2] and ("," in found[2] or rest.lstrip()[:1] != "]")
    if is_one_of_several or MORE_OF_A_VALUE.match(rest):
        return None
    return as_number(found[2].translate(AS_IN_PYTHON))


def _whole_number(text: str) -> float | None:
    """Read what a pattern such as `(\\S+)` takes: a number, with the punctuation around it."""
    found = PRINTED_NUMBER.match(text := text.strip())
    return _number_of(found) if found and re.fullmatch(r"""[]"')}%;,.]*(, .*\))?""", text[found.end() :]) else None


@cache
def _for_all_numbers(pattern: re.Pattern[str]) -> re.Pattern[str]:
    """`loss ([0-9.]+)` would skip `loss nan` for an earlier value, and read `loss 1e-05` as 1."""
    found = re.match(NUMERIC_GROUP, pattern.pattern)
    if not (found and re.search(r"\\d|0-9", found[2])):
        return pattern
    others = rf"(?<![\w.-])(?:-?{NOT_FINITE}|-?[0-9.]+[eE][-+]?[0-9]+|-?[1-9][0-9]*(?:,[0-9]{{3}})+\.[0-9]+|-[0-9.]+)"
    return re.compile(f"{found[1]}{others}|{pattern.pattern[found.end(1) :]}")


def _rank_of(line: str) -> str:
    return label[0] if (label := RANK_LABEL.match(line)) else ""


def _without_colours(text: str) -> str:
    return re.sub(COLOUR, "", text) if "\x1b" in text else text


def _matches(pattern: re.Pattern[str], text: str) -> list[tuple[str, str]]:
    """Return each match's line and first group. A pattern may name a line's label and colours, but need not."""
    if not any(map(_sieve(pattern).search, {text, _without_colours(text)} if "\x1b" in text else [text])):
        return []

    def in_line(line: str) -> list[re.Match[str]]:
        plain = _without_colours(line)
        forms = dict.fromkeys((plain, RANK_LABEL.sub("", plain), line))
        return next(filter(None, (list(pattern.finditer(form)) for form in forms)), [])

    group = min(1, pattern.groups)
    return [(line, match[group] or "") for line in filter(None, text.split("\n")) for match in in_line(line)]


@cache
def _sieve(pattern: re.Pattern[str]) -> re.Pattern[str]:
    """Return a pattern that matches many lines at once if the given one matches any of them, which is much faster."""
    source = pattern.pattern.removeprefix("^")
    needs_single_lines = re.search(r"\\[AZ]|\(\?!|(?<!\[)\^", source)
    return re.compile("" if needs_single_lines else source, re.MULTILINE)


def _backwards(path: str) -> Iterator[str]:
    """Yield a log in blocks of whole lines, the last block first."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as log:
        end, rest = log.seek(0, os.SEEK_END), b""
        while end:
            start = log.seek(max(0, end - BLOCK_BYTES))
            data, end = log.read(end - start) + rest, start
            cut = _end_of_first_line(data) if start else 0
            yield _text(data[cut:])
            rest = data[:cut]


def _end_of_first_line(data: bytes) -> int:
    """A line that is too long to keep counts as ended where the data begin."""
    end = min((place for mark in b"\n\r" if (place := data.find(mark)) >= 0), default=len(data))
    return end if end < LONGEST_LINE else 0


class GrowingLog:
    def __init__(self, path: str) -> None:
        self._path, self._offset, self._rest = path, 0, b""

    def new_text(self, is_complete: bool) -> Iterator[str]:
        """Yield what has been added since the last call, in blocks of whole lines."""
        with contextlib.suppress(OSError), open(self._path, "rb", buffering=0) as log:
            size = os.fstat(log.fileno()).st_size  # a trial may write faster than we read
            log.seek(self._offset)
            while self._offset < size and (block := log.read(BLOCK_BYTES)):
                data, self._offset = self._rest + block, self._offset + len(block)
                cut = len(data) if len(data) > LONGEST_LINE else max(map(data.rfind, b"\n\r")) + 1
                self._rest = data[cut:]
                yield _text(data[:cut])
        if is_complete:
            yield _text(self._rest)


def _text(data: bytes) -> str:
    return data.decode(errors="replace").replace("\r", "\n")


def as_number(text: str) -> float | None:
    try:
        return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else float(text)
    except ValueError:
        return None
