"""From parameters to a program's arguments, and from arguments to a line of shell."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping

from bindlaunch.jobs.grid import Parameters
from bindlaunch.jobs.yamlfile import Value
from bindlaunch.options.jobs import Booleans, Style

NO_DEVICE, OTHER_DEVICES = "none", "other"


def device_case(cases: Mapping[str, Parameters], model: str | None, has_device: bool) -> Parameters:
    """Return the first case whose name is a word of the model's. So A10 is not an A100, and 910B is a 910B3."""
    if not has_device:
        return cases.get(NO_DEVICE, {})
    for name, parameters in cases.items():
        word = re.escape(name) + ("(?![0-9])" if name[-1:].isdigit() else "")
        start = "(?<![0-9])" if name[:1].isdigit() else "(?<![a-z])"
        if name not in (NO_DEVICE, OTHER_DEVICES) and re.search(start + word, model or "", re.IGNORECASE):
            return parameters
    return cases.get(OTHER_DEVICES, {})


def arguments(parameters: Parameters, style: Style, booleans: Booleans) -> list[str]:
    return [word for name, value in parameters.items() for word in _words(name, value, style, booleans)]


def _words(name: str, value: Value, style: Style, booleans: Booleans) -> Iterator[str]:
    if value is None and style == "hydra" and not name.startswith("-"):
        value = "null"
    if isinstance(value, bool) and (booleans == "value" or style == "hydra"):
        value = str(value).lower()
    flag = name if name.startswith("-") else f"--{name}"
    if value is None or value is False:
        return
    if value is True:
        yield flag
    elif style == "hydra":
        yield f"{name}=" + (f"[{','.join(map(_for_hydra, value))}]" if isinstance(value, tuple) else _for_hydra(value))
    elif isinstance(value, tuple):
        yield from (flag, *value)
    elif value == "{device_ids}" or not flag.startswith("--") or (style == "space" and not value.startswith("-")):
        yield from (flag, value)
    else:  # argparse takes -1e-3 after a space for another option
        yield f"{flag}={expand_home(value)}"


def _for_hydra(text: str) -> str:
    """Quote what Hydra would take for a sweep, a list or a syntax error."""
    text = expand_home(text)
    if text == "{device_ids}":
        return f"[{text}]"
    if re.fullmatch(r"([\w/:+.%*@?|$-]|\$?\{[\w.:]+\})+", text, re.ASCII):
        return text
    return "'" + re.sub(r"(\\*)('|\Z)", lambda found: found[1] * 2 + (found[2] and "\\'"), text) + "'"


def expand_home(word: str) -> str:
    """A leading ~/ is the only thing of a shell's that is expanded: `$VAR` and `*` stay text."""
    return os.path.expanduser(word) if word.startswith("~/") else word


def shell_line(words: Iterable[str]) -> str:
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    if word.startswith("~/"):
        return "~/" + (word[2:] and _quoted(word[2:]))
    if "\n" in word or "\r" in word:  # one command a line
        return "$'" + word.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n").replace("\r", "\\r") + "'"
    return shlex.quote(word)
