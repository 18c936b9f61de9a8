"""A command: its options, and the function that gets them as they were typed, with the words that follow."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from bindlaunch.errors import InputError
from bindlaunch.options.launch import Given, Option

Action = Callable[[Given, Sequence[str]], int]
HELP = Option("help", aliases=("-h",))


class Command:
    def __init__(
        self,
        action: Action,
        usage: str,
        sections: Mapping[str, Sequence[Option]],
        examples: str,
        *,
        also: Mapping[str, Option] | None = None,
        runs_target: bool = True,
    ) -> None:
        """`also` has options that are taken and not shown. With `runs_target`, the first plain word ends them."""
        self.action, self.usage, self.sections, self.examples = action, usage, sections, examples
        self.runs_target = runs_target
        shown = {option.name: option for options in sections.values() for option in options}
        self.options = {**(also or {}), **shown, HELP.name: HELP}

    def run(self, name: str, arguments: Sequence[str]) -> int:
        given, words = self.split(arguments, name)
        if HELP.name not in given:
            return self.action(given, words)
        from bindlaunch.cli.help import command_help

        print(command_help(name, self))
        return 0

    def split(self, arguments: Sequence[str], name: str) -> tuple[Given, Sequence[str]]:
        """Return the options, and the other words."""
        if plain := self.split_if_plain(arguments):
            return plain
        from bindlaunch.cli.parser import split

        return split(self, arguments, name)

    def split_if_plain(self, arguments: Sequence[str]) -> tuple[Given, Sequence[str]] | None:
        """Read the usual line, long options and then a target, without click: its import is a quarter of a launch."""
        given: dict[str, str | bool] = {}
        words = list(arguments)
        while words and words[0].startswith("-") and words[0] != "--":
            flag, equals, value = words.pop(0).partition("=")
            option = self.options.get(flag[2:].replace("-", "_")) if flag.startswith("--") else None
            if option is None or option.repeats or (not (equals or words) if option.metavar else equals):
                return None
            given[option.name] = (value if equals else words.pop(0)) if option.metavar else True
        return (given, words[words[:1] == ["--"] :]) if self.runs_target else None


def require_target(words: Sequence[str]) -> None:
    if not words:
        raise InputError("there is nothing to run", remedy="put script.py, -m module or a program after the options")


def exactly(count: int, words: Sequence[str], usage: str) -> None:
    if len(words) != count:
        raise InputError(
            f"{'too few' if len(words) < count else 'too many'} arguments", remedy=f"write `bindlaunch {usage}`"
        )


def without(given: Given, options: Sequence[Option]) -> Given:
    """Return the options that are left when a command has taken its own."""
    names = {option.name for option in options}
    return {name: value for name, value in given.items() if name not in names}
