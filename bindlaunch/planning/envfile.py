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
    return parse_env_file(read_text(path, "file of variables", MAX_FILE_MIB), path)


def parse_env_file(text: str, path: str) -> Iterator[tuple[str, str]]:
    for entry in parse_stream(io.StringIO(text)):
        blank_lines = entry.original.string.removesuffix(entry.original.string.lstrip()).count("\n")
        where = f"{path}, line {entry.original.line + blank_lines}"
        if entry.error or (entry.key and entry.value is None):  # the line is not quoted, as it may hold a secret
            raise InputError(f"{where}: this is not NAME=VALUE", remedy="correct it, or put # before it")
        try:
            yield from [assignment(f"{entry.key}={entry.value}")] if entry.key else []
        except InputError as error:
            raise error.about(where) from None
