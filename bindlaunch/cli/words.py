"""Split a command line into its options and its other words."""

from __future__ import annotations

from collections.abc import Sequence

from bindlaunch.cli.command import Command
from bindlaunch.options.declaration import Given


def split(command: Command, arguments: Sequence[str], name: str) -> tuple[Given, Sequence[str]]:
    if plain := split_if_plain(command, arguments):
        return plain
    from bindlaunch.cli.parser import split_with_click

    return split_with_click(command, arguments, name)


def split_if_plain(command: Command, arguments: Sequence[str]) -> tuple[Given, Sequence[str]] | None:
    """Read the usual line, long options and then a target, without click: its import is a quarter of a launch."""
    given: dict[str, str | bool] = {}
    options, words = command.options, list(arguments)
    while words and words[0].startswith("-") and words[0] != "--":
        flag, equals, value = words.pop(0).partition("=")
        option = options.get(flag[2:].replace("-", "_")) if flag.startswith("--") else None
        if option is None or option.repeats or (not (equals or words) if option.metavar else equals):
            return None
        given[option.name] = (value if equals else words.pop(0)) if option.metavar else True
    return (given, words[words[:1] == ["--"] :]) if command.runs_target else None
