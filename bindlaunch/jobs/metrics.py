"""Numbers in a program's output."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from functools import cache

LONGEST_LINE = 1 << 20
BLOCK_BYTES = 1 << 16
RANK_LABEL = re.compile(r"^\[[0-9]+\] ")  # which a pattern may name, but need not


def last_match(pattern: re.Pattern[str], path: str) -> str | None:
    """Return the first group of the last match in a log, or the whole match if the pattern has no group."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as log:
        end, rest = log.seek(0, os.SEEK_END), b""
        while end:
            start = log.seek(max(0, end - BLOCK_BYTES))
            data, end = log.read(end - start) + rest, start
            cut = _end_of_first_line(data) if start else 0
            if found := _matches(pattern, data[cut:]):
                return found[-1]
            rest = data[:cut]
    return None


def _end_of_first_line(data: bytes) -> int:
    """A line that is too long to keep counts as ended where the data begin."""
    end = min((place for mark in b"\n\r" if (place := data.find(mark)) >= 0), default=len(data))
    return end if end < LONGEST_LINE else 0


class Series:
    """All matches in a log that may still grow."""

    def __init__(self, pattern: re.Pattern[str], path: str) -> None:
        self._pattern, self._path, self._offset, self._rest = pattern, path, 0, b""

    def new_numbers(self, is_complete: bool) -> Iterator[float]:
        for block in self._new_lines(is_complete):
            yield from (number for text in _matches(self._pattern, block) if (number := as_number(text)) is not None)

    def _new_lines(self, is_complete: bool) -> Iterator[bytes]:
        with contextlib.suppress(OSError), open(self._path, "rb", buffering=0) as log:
            size = os.fstat(log.fileno()).st_size  # a trial may write faster than we read
            log.seek(self._offset)
            while self._offset < size and (block := log.read(BLOCK_BYTES)):
                data, self._offset = self._rest + block, self._offset + len(block)
                cut = len(data) if len(data) > LONGEST_LINE else max(map(data.rfind, b"\n\r")) + 1
                self._rest = data[cut:]
                yield data[:cut]
        if is_complete:
            yield self._rest


def _matches(pattern: re.Pattern[str], data: bytes) -> list[str]:
    text = data.decode(errors="replace").replace("\r", "\n")
    if not _sieve(pattern).search(text):
        return []
    return [
        match[min(1, pattern.groups)] or ""
        for line in filter(None, text.split("\n"))
        for match in list(pattern.finditer(line)) or pattern.finditer(RANK_LABEL.sub("", line))
    ]


@cache
def _sieve(pattern: re.Pattern[str]) -> re.Pattern[str]:
    """Return a pattern that matches many lines at once if the given one matches any of them, which is much faster."""
    source = pattern.pattern.removeprefix("^")
    needs_single_lines = re.search(r"\\[AZ]|\(\?!|(?<!\[)\^", source)
    return re.compile("" if needs_single_lines else source, re.MULTILINE)


def as_number(text: str) -> float | None:
    try:
        return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else float(text)
    except ValueError:
        return None
