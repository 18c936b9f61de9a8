"""Numbers in a program's output."""

from __future__ import annotations

import re
from functools import partial

LONGEST_LINE = 1 << 20
RANK_LABEL = re.compile(r"^\[[0-9]+\] ")  # which a pattern may name, but need not


def last_match(pattern: re.Pattern[str], path: str) -> str | None:
    """Return the first group of the last match in a log, or the whole match if the pattern has no group."""
    found = None
    try:
        with open(path, encoding="utf-8", errors="replace") as log:
            for line in iter(partial(log.readline, LONGEST_LINE), ""):
                text = line.rstrip("\n")
                for match in list(pattern.finditer(text)) or pattern.finditer(RANK_LABEL.sub("", text)):
                    found = match[min(1, pattern.groups)]
    except OSError:
        return None
    return found


def as_number(text: str) -> float | None:
    try:
        return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else float(text)
    except ValueError:
        return None
