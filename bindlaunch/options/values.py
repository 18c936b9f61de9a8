"""Read the values of options. Each function takes text and raises InputError; the caller adds the option's name."""

import re
import signal
from collections.abc import Callable
from typing import NamedTuple, Optional, Union

from bindlaunch.errors import InputError, excerpt, suggestion
from bindlaunch.idlist import parse_ids, parse_ranges, whole_number

MAX_VARIABLE_LENGTH = 100_000  # Linux takes 128 KiB
MAX_DURATION_S = 10 * 365 * 86400
DECIMAL = r"[0-9]{0,12}\.?[0-9]{1,12}"
UNIT_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
LIMITS = ("as", "core", "cpu", "data", "fsize", "memlock", "nofile", "nproc", "rtprio", "stack")


class NodeRange(NamedTuple):
    fewest: int
    most: int


class Endpoint(NamedTuple):
    host: str
    port: Optional[int]


def unless_empty(parse: Callable[[str], object]) -> Callable[[str], object]:
    """Other launchers' scripts pass an empty value for "not set"."""
    return lambda text: parse(text) if text else None


def one_of(*words: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in words:
            raise InputError(f"{excerpt(text)} is not one of {', '.join(words)}", remedy=suggestion(text, list(words)))
        return text

    return parse


def integer(lowest: int, highest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        number = whole_number(text.strip())
        if number is None or not lowest <= number <= highest:
            raise InputError(f"{excerpt(text)} is not a whole number from {lowest} to {highest}")
        return number

    return parse


def integer_or(highest: int, *words: str) -> Callable[[str], Union[int, str]]:
    def parse(text: str) -> Union[int, str]:
        try:
            return text if text in words else integer(1, highest)(text)
        except InputError as error:
            raise InputError(f"{error}, or one of {', '.join(words)}") from None

    return parse


def nonempty(text: str) -> str:
    if not text:
        raise InputError("the value is empty", remedy="is a variable in your script unset?")
    return text


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(nonempty(text))
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(f"{excerpt(text)} is not a regular expression: {error}") from None


def seconds(text: str) -> float:
    if clock := re.fullmatch(r"(?:([0-9]{1,4})-)?([0-9]{1,6}):([0-5][0-9]):([0-5][0-9])", text.strip()):
        days, hours, minutes, rest = (int(part or 0) for part in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + rest
    total = -1.0
    if re.fullmatch(rf"(?:{DECIMAL} ?(?:ms|s|min|m|h|d) ?){{1,4}}|{DECIMAL}", text.strip()):
        total = sum(float(number) * UNIT_SECONDS[unit] for number, unit in re.findall(r"([0-9.]+) ?([a-z]*)", text))
    if not 0 <= total <= MAX_DURATION_S:
        raise InputError(f"{excerpt(text)} is not a time such as 30 (seconds), 90s, 5m, 1h30m or 1:30:00")
    return total


def positive_seconds(text: str) -> float:
    if (value := seconds(text)) < 1:
        raise InputError(f"{excerpt(text)} is less than a second", remedy="give a longer time")
    return value


def time_limit(text: str) -> Optional[float]:
    """As with timeout(1), zero is no limit."""
    return seconds(text) or None


def ids(text: str) -> frozenset[int]:
    return parse_ids(nonempty(text.strip(", ")))


def ordered_ids(text: str) -> tuple[int, ...]:
    numbers = [number for span in parse_ranges(nonempty(text.strip(", "))) for number in span]
    if len(set(numbers)) < len(numbers):
        raise InputError(f"{excerpt(text)} names a device twice", remedy="more ranks than devices share them anyway")
    return tuple(numbers)


def names(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(nonempty(text.strip(", ")).replace(",", " ").split()))


def modules(text: str) -> tuple[str, ...]:
    for name in (found := names(text)):
        if not all(part.isidentifier() for part in name.split(".")):
            raise InputError(f"{excerpt(name)} is not the name of a module", remedy="write it as `import` does")
    return found


def node_range(text: str) -> NodeRange:
    fewest, colon, most = text.partition(":")
    count = integer(1, 1_000_000)
    nodes = NodeRange(count(fewest), count(most if colon else fewest))
    if nodes.fewest > nodes.most:
        raise InputError(f"{excerpt(text)} is not MIN:MAX", remedy="put the smaller number first")
    return nodes


def endpoint(text: str) -> Optional[Endpoint]:
    """Read HOST, HOST:PORT or [IPv6]:PORT."""
    found = re.fullmatch(r"(?:\[([^\]]+)\]|([^:\s]+))(?::([0-9]+))?", text.strip())
    if text and not found:
        raise InputError(f"{excerpt(text)} is not HOST or HOST:PORT")
    return found and Endpoint(found[1] or found[2], None if found[3] is None else integer(0, 65535)(found[3]))


def streams(text: str) -> Optional[dict[Optional[int], int]]:
    """Read torchrun's `3`, or `0:1,1:2` for each local rank."""
    if re.fullmatch(r"[0-3]", text):
        return {None: int(text)} if int(text) else None
    if not re.fullmatch(r"[0-9]{1,4}:[0-3](,[0-9]{1,4}:[0-3])*", text):
        raise InputError(
            f"{excerpt(text)} is not 0 (none), 1 (output), 2 (errors), 3 (both), or a list such as 0:1,1:2"
        )
    return {int(pair[:-2]): int(pair[-1]) for pair in text.split(",") if int(pair[-1])} or None


def filters(text: str) -> tuple[str, ...]:
    """Split at commas; two stand for a comma itself."""
    return tuple(word.replace("\0", ",") for word in text.replace(",,", "\0").split(",") if word)


def signals(text: str) -> tuple[int, ...]:
    allowed = one_of("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM")
    return tuple(signal.Signals[allowed("SIG" + name.upper().removeprefix("SIG"))] for name in names(text))


def limit(text: str) -> tuple[str, Optional[int]]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"{excerpt(text)} is not NAME=VALUE, such as nproc=unlimited")
    return one_of(*LIMITS)(name), None if value in ("unlimited", "-1") else integer(0, 2**62)(value)


def local_rank_option(text: str) -> str:
    spellings = {"dash": "--local-rank", "underscore": "--local_rank"}
    if f"--{text.lstrip('-')}" in spellings.values():
        return f"--{text.lstrip('-')}"
    return spellings[one_of(*spellings)(text)]


def assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not re.fullmatch(r"[^\s\0]+", name) or "\0" in value:
        raise InputError(f"{excerpt(name)} is not NAME=VALUE", remedy="write it as NCCL_DEBUG=INFO")
    if len(text) > MAX_VARIABLE_LENGTH:
        raise InputError(f"{name} is longer than {MAX_VARIABLE_LENGTH} characters", remedy="pass it in a file")
    return name, value


def command(text: str) -> tuple[str, ...]:
    """Split a command into words as a shell would, and refuse what only a shell could do."""
    import shlex  # a plain launch splits nothing

    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"the command cannot be split into words: {error}") from None
    unquoted = re.sub(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", "_", text)
    if found := re.search(r"[|;<>&]|(?<!\S)#|\n", unquoted):
        way_out = "end the line with \\ if it goes on" if found[0] == "\n" else "quote it"
        raise InputError(f"the command has {found[0]!r}, but no shell runs it", remedy=f"{way_out}, or use a script")
    if re.match(r"\w+=", unquoted):
        raise InputError("the command begins with a variable, but no shell runs it", remedy="write `env` before it")
    return tuple(words)
