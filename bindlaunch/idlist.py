"""Sets of CPU, node or device numbers in the kernel's two notations: `0-3,8` and `00000000,0000010f`."""

from __future__ import annotations

from collections.abc import Iterable

from bindlaunch.errors import InputError, excerpt

MAX_ID = 65535
MAX_RANGES = 65536


def whole_number(text: str | None) -> int | None:
    """Return the value of plain ASCII digits. `int` also takes signs, blanks, `_` and other scripts' digits."""
    return int(text) if text and text.isascii() and text.isdigit() and len(text) <= 20 else None


def parse_ranges(text: str) -> list[range]:
    """Read `0-3,8,16-31:2`, keeping the order."""
    parts = text.replace(",", " ").split()
    if len(parts) > MAX_RANGES:
        raise InputError(f"{excerpt(text)} has more than {MAX_RANGES} entries", remedy="use ranges such as 0-7")
    ranges = []
    for part in parts:
        span, colon, stride = part.partition(":")
        low, dash, high = span.partition("-")
        first, last, step = (
            whole_number(low),
            whole_number(high if dash else low),
            whole_number(stride if colon else "1"),
        )
        if first is None or last is None or not step or last < first:
            raise InputError(f"{excerpt(part)} is not a number or a rising range", remedy="write a list such as 0-3,8")
        if last > MAX_ID:
            raise InputError(f"{excerpt(part)} goes beyond {MAX_ID}, the highest number that a list may hold")
        ranges.append(range(first, last + 1, step))
    if sum(map(len, ranges)) > 4 * MAX_ID:
        raise InputError(f"{excerpt(text)} repeats too many numbers", remedy="name each once")
    return ranges


def parse_ids(text: str) -> frozenset[int]:
    if len(text) < 5 and text.isascii() and text.isdigit():
        return frozenset((int(text),))
    return frozenset().union(*parse_ranges(text))


def parse_mask(text: str) -> frozenset[int]:
    """Read a hexadecimal mask: one long number, or 32-bit words with commas, where an empty word is zero."""
    words = [word.strip().lower().removeprefix("0x") for word in text.split(",")]
    digits = "".join(word.zfill(8) for word in words).lstrip("0")
    if len(digits) * 4 > MAX_ID + 1 or digits.strip("0123456789abcdef"):
        raise InputError(f"{excerpt(text)} is not a hexadecimal mask of at most {MAX_ID + 1} bits")
    return frozenset(bit for bit, digit in enumerate(reversed(f"{int(digits or '0', 16):b}")) if digit == "1")


def format_ids(ids: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(set(ids)):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def numbered(names: Iterable[str], prefix: str = "") -> list[int]:
    """Return, in order, each N for which `<prefix>N` is among the names."""
    found = (whole_number(name[len(prefix) :]) for name in names if name.startswith(prefix))
    return sorted(number for number in found if number is not None and number <= MAX_ID)
