"""`--env-file`: lines of NAME=VALUE, as dotenv, Docker and DeepSpeed have them. Nothing in them is expanded or run."""

from __future__ import annotations

import io
from collections.abc import Iterator

from dotenv.parser import parse_stream

from bindlaunch.errors import InputError
from bindlaunch.options.values import assignment
from bindlaunch.userfile import read_text

MAX_FILE_MIB = 1


def read_env_file(path: str) -> Iterator[tuple[str, str]]:
    for entry in parse_stream(io.StringIO(read_text(path, "file of variables", MAX_FILE_MIB))):
        text = entry.original.string
        where = f"{path}, line {entry.original.line + text[: -len(text.lstrip())].count(chr(10))}"
        if entry.error or (entry.key and entry.value is None):  # the line is not quoted, as it may hold a secret
            raise InputError(f"{where}: this is not NAME=VALUE", remedy="correct it, or put # before it")
        try:
            yield from [assignment(f"{entry.key}={entry.value}")] if entry.key else []
        except InputError as error:
            raise error.about(where) from None
