"""`--env-file`: lines of NAME=VALUE, as dotenv and DeepSpeed have them. Variables are expanded; nothing is run."""

from __future__ import annotations

import io
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence

from dotenv.parser import parse_stream

from bindlaunch.errors import InputError
from bindlaunch.notes import Notes
from bindlaunch.options.values import MAX_VARIABLE_LENGTH, assignment
from bindlaunch.userfile import UNREADABLE, not_unicode, read_text

MAX_FILE_MIB = 1
# dotenv's own expansion knows neither $NAME nor ${NAME:+TEXT}, and reaches into single quotes.
REFERENCE = re.compile(
    r"\\\$|\$\$+|\$(?P<bare>[A-Za-z_]\w*)"
    r"|\$\{(?:(?P<name>[A-Za-z_]\w*)(?::(?P<operator>[-+])(?P<other>(?:[^{}]|\{\w*\})*))?\})?",
    re.ASCII,
)
KEEPS_TEXT = "single quotes around a value keep it as text"


def read_env_files(paths: Sequence[str], inherited: Mapping[str, str], notes: Notes) -> dict[str, str]:
    """A line sees the inherited variables, and those of earlier lines and files."""
    values: dict[str, str] = {}
    for path in paths:
        text = read_text(path, "file of variables", MAX_FILE_MIB)
        values.update(parse_env_file(text, path, {**inherited, **values}, notes))
    return values


def parse_env_file(text: str, path: str, inherited: Mapping[str, str], notes: Notes) -> dict[str, str]:
    """No message quotes a line, as it may hold a secret."""
    values: dict[str, str] = {}
    known = ChainMap(values, dict(inherited))
    for entry in parse_stream(io.StringIO(text)):
        line = entry.original.string
        blank_lines = line.removesuffix(line.lstrip()).count("\n")
        where = f"{path}, line {entry.original.line + blank_lines}"
        if entry.error or (entry.key and entry.value is None):
            raise InputError(f"{where}: this is not NAME=VALUE", remedy="correct it, or put # before it")
        if not entry.key or entry.value is None:
            continue
        if UNREADABLE in entry.key + entry.value:
            raise not_unicode(where)
        unset: set[str] = set()
        is_text = line.partition("=")[2].lstrip().startswith("'")
        try:
            value = entry.value if is_text else _expanded(entry.value, known, unset)
            values.update([assignment(f"{entry.key}={value}")])
        except InputError as error:
            raise error.about(where) from None
        if unset - {entry.key}:  # PATH=$PATH:more is usual, even where there is none yet
            notes.warn(f"{where}: a variable after $ is not set, and counts as empty", remedy=KEEPS_TEXT)
    return values


def _expanded(value: str, known: Mapping[str, str], unset: set[str]) -> str:
    expanded = ""
    for piece in _pieces(value, known, unset):
        expanded += piece
        if len(expanded) > MAX_VARIABLE_LENGTH:  # it is refused anyway, and could fill the memory
            break
    return expanded


def _pieces(value: str, known: Mapping[str, str], unset: set[str]) -> Iterator[str]:
    end = 0
    for found in REFERENCE.finditer(value):
        yield value[end : found.start()]
        end, name = found.end(), found["bare"] or found["name"]
        if found[0] == "${":
            raise InputError("only ${NAME}, ${NAME:-TEXT} and ${NAME:+TEXT} are expanded", remedy=KEEPS_TEXT)
        if not name or (name == "local_rank" and found["name"]):  # the second is torchrun's placeholder
            yield found[0].removeprefix("\\")
        elif found["operator"] == ("+" if known.get(name) else "-"):
            yield from _pieces(found["other"], known, unset)
        else:
            unset.update([] if name in known or found["operator"] else [name])
            yield known.get(name, "")
    yield value[end:]
