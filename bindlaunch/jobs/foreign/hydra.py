"""Hydra's multirun overrides. A value reaches the program as it was written, so Hydra reads it as it would have."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from decimal import Decimal

from bindlaunch.errors import InputError, excerpt
from bindlaunch.jobs.grid import Axis, Parameters, Span
from bindlaunch.jobs.jobfile import Dialect, JobFile
from bindlaunch.jobs.yamlfile import MAX_MERGE_DEPTH, Value, YamlFile
from bindlaunch.options.jobs import MAX_TRIALS, NUMBER

MULTIRUN = ("-m", "--multirun")
OVERRIDE = re.compile(r"(\+{0,2}[\w$][\w$./@-]*|~[\w$][\w$./@-]*(?==|\Z))(?:=(.*))?", re.DOTALL)
TOKEN = re.compile(r"""\\.|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|.""", re.DOTALL)
SWEEPING = ("glob", "sort", "shuffle", "tag", "extend_list")


def own_options(command: Sequence[str]) -> list[int]:
    """Return the places of the program's -m or --multirun. The -m of `python -m` is not one."""
    script = next((n for n, word in enumerate(command) if not re.fullmatch(r"(.*/)?python[0-9.]*|-.*", word)), 0)
    return [place for place, word in enumerate(command) if word in MULTIRUN and place > script]


def read_overrides(command: Sequence[str], config: YamlFile | None = None) -> JobFile:
    """`config` has `hydra.sweeper.params`, over which the command's overrides win."""
    params, defaults = _from_config(config) if config else ({}, {})
    words, dropped, listed = [], own_options(command), 0
    axes: dict[str, Axis] = {}
    script = max((place for place, word in enumerate(command) if word.endswith(".py") and "=" not in word), default=0)
    for place, word in enumerate(command):
        found = OVERRIDE.fullmatch(word)
        if found and place > script and (found[2] is not None or word[0] == "~"):
            params[found[1]] = (found[2], excerpt(word))
        elif place not in dropped:
            words.append(word)
    for key, (text, origin) in params.items():
        if re.match(r"\+*hydra[./](launcher|sweeper|sweep|mode)\b", key):
            raise InputError(f"{origin}: {key} is not supported, as bindlaunch runs the sweep", remedy="remove it")
        axis = (True,) if text is None else _axis(text, origin)
        if type(axis) is tuple and len(axis) == 1:
            defaults[key] = axis[0]
        else:
            axes[key] = axis
        listed += len(axis) if type(axis) is tuple else 0
        if listed > MAX_TRIALS:
            raise InputError(f"{origin}: the overrides list more than {MAX_TRIALS} values", remedy="use interval()")
    name = next((word for word in reversed(words) if word.endswith(".py")), "multirun")
    return JobFile(config.path if config else name, tuple(words), axes, defaults, dialect=Dialect("hydra"))


def words(parameters: Parameters) -> list[str]:
    return [name if value is True else f"{name}={value}" for name, value in parameters.items()]


def _from_config(file: YamlFile) -> tuple[dict[str, tuple[str | None, str]], dict[str, Value]]:
    hydra = file.pairs(file.pairs(file.root, "the file")["hydra"][1], "hydra")
    sweeper = file.pairs(hydra["sweeper"][1], "hydra.sweeper") if "sweeper" in hydra else {}
    if "params" not in sweeper:
        raise InputError(
            f"{file.path} has no hydra.sweeper.params", remedy="use --multirun, with the overrides after TARGET"
        )
    for name in sweeper.keys() - {"params"}:
        file.warn(sweeper[name][0], f"hydra.sweeper.{name} is not supported", remedy="see `bindlaunch sweep --help`")
    params: dict[str, tuple[str | None, str]] = {}
    for key, (_, node) in file.pairs(sweeper["params"][1], "hydra.sweeper.params").items():
        if file.scalar(node, key) is None and not node.value:
            file.fail(node, f"{excerpt(key)} has no values", remedy="give it some, or remove it")
        params[key] = (node.value, f"{file.path}, line {node.start_mark.line + 1}: {key} in hydra.sweeper.params")
    return params, {"hydra.mode": "RUN"} if "mode" in hydra else {}


def _axis(text: str, origin: str) -> Axis:
    items, call = _items(text, origin), re.fullmatch(r"\s*(\w+)\((.*)\)\s*", text, re.DOTALL)
    if len(items) > 1 or not call:
        return _choices(items, origin) if len(items) > 1 else (text,)
    name, inner = call[1], _items(call[2], origin)
    if name == "choice":
        return _choices(inner, origin)
    if name == "range":
        return _range(_numbers(inner, ("start", "stop", "step") if len(inner) > 1 else ("stop",), origin), origin)
    if name == "interval":
        ends = _numbers(inner, ("start", "end"), origin)
        if len(ends) != 2 or ends["start"] > ends["end"]:
            raise InputError(f"{origin}: an interval needs a start and a higher end")
        return Span(ends["start"], ends["end"], None, False, False, origin)
    is_log = name == "tag" and inner[:-1] == ["log"]
    if (is_log or (name == "int" and len(inner) == 1)) and isinstance(span := _axis(inner[-1], origin), Span):
        if is_log and span.low <= 0:
            raise InputError(f"{origin}: a logarithmic interval must start above 0")
        return span._replace(log=True) if is_log else span._replace(whole=True)
    if name in SWEEPING or len(inner) > 1 or re.search(r"\b(range|choice|interval)\(", call[2]):
        raise InputError(f"{origin}: {name}() is not supported here", remedy="list the values, or use range()")
    return (text,)


def _items(text: str, origin: str) -> list[str]:
    """Split at the commas outside of quotes and brackets."""
    items: list[list[str]] = [[]]
    depth = 0
    unpaired = InputError(f"{origin}: a quote or bracket is not closed", remedy="close it, or put \\ before it")
    for token in TOKEN.findall(text):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if not 0 <= depth <= MAX_MERGE_DEPTH or token in ("'", '"'):
            raise unpaired
        if token == "," and not depth:
            items.append([])
        else:
            items[-1].append(token)
    if depth:
        raise unpaired
    return ["".join(item).strip() for item in items]


def _choices(items: Sequence[str], origin: str) -> tuple[str, ...]:
    if not all(items):
        raise InputError(
            f"{origin}: a value is missing", remedy="put no space after a comma, or write '' for an empty text"
        )
    return tuple(dict.fromkeys(items))


def _numbers(items: Sequence[str], names: Sequence[str], origin: str) -> dict[str, Decimal]:
    numbers = {}
    for place, item in enumerate(items):
        name, _, text = (part.strip() for part in item.replace("_", "").rpartition("="))
        if place >= len(names) or (name or names[place]) not in names or not re.fullmatch(NUMBER, text):
            raise InputError(f"{origin}: {excerpt(item)} is not a number for {', '.join(names)}")
        numbers[name or names[place]] = Decimal(text) if text.lstrip("+-").isdigit() else Decimal(repr(float(text)))
    return numbers


def _range(numbers: dict[str, Decimal], origin: str) -> tuple[str, ...]:
    start, stop, step = {"start": Decimal(0), "stop": Decimal(0), "step": Decimal(1), **numbers}.values()
    count = math.ceil((stop - start) / step) if step else 0
    if not 0 < count <= MAX_TRIALS:
        raise InputError(f"{origin}: the range must have 1 to {MAX_TRIALS} values", remedy="it leaves its stop out")
    kind = int if all(str(number).lstrip("-").isdigit() for number in numbers.values()) else float
    return tuple(repr(kind(start + place * step)) for place in range(count))
