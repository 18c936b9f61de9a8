"""Take a command line of Python apart. This is pure."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Optional

OPTION = r"(?s)-(?=.)([bBdEiIOPqRsSuv]*)(?:([WXcm])(.+)?)?"  # flags, then perhaps a letter that takes a value


class PythonLine(NamedTuple):
    python: tuple[str, ...]  # the interpreter and its options
    program: tuple[str, ...]  # a script, or -m or -c with its value
    arguments: tuple[str, ...]


def python_line(words: Sequence[str]) -> Optional[PythonLine]:
    """Return None unless these words have Python run a script, a module or the text after -c."""
    python, rest = list(words[:1]), list(words[1:])
    if not (rest and re.fullmatch(r"python[0-9.]*t?", python[0].rpartition("/")[2])):
        return None
    while rest and (option := re.fullmatch(OPTION, rest[0])):
        flags, letter, attached = option.groups()
        count = 2 if letter and not attached else 1
        taken, rest = rest[:count], rest[count:]
        if letter in ("c", "m") and len(taken) == count:
            python += [f"-{flags}"] if flags else []
            return PythonLine(tuple(python), (f"-{letter}", attached or taken[1]), tuple(rest))
        python += taken
    return PythonLine(tuple(python), (rest[0],), tuple(rest[1:])) if rest and not rest[0].startswith("-") else None
