"""A command: its options, and the function that gets them as they were typed, with the words that follow."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Optional

from bindlaunch.errors import InputError
from bindlaunch.options.declaration import Given, Option, Options, options_of

Action = Callable[[Given, Sequence[str]], int]
HELP = Option(aliases=("-h",), name="help")
HELP_ALL = Option(name="help_all")
HELP_OPTIONS = {option.name: option for option in (HELP, HELP_ALL)}


class Command(NamedTuple):
    action: Action
    usage: str
    sections: Mapping[str, Options]
    examples: str
    also: Optional[Options] = None  # options that are taken and not shown
    leading: str = ""  # the flags that --help explains, if there are too many for all
    runs_target: bool = True  # then the first plain word ends the options

    @property
    def options(self) -> Options:
        shown = {name: option for options in self.sections.values() for name, option in options.items()}
        return {**(self.also or {}), **shown, **HELP_OPTIONS}


def documented(*records: type[NamedTuple]) -> Options:
    return {name: option for name, option in options_of(*records).items() if option.help}


def require_target(words: Sequence[str]) -> None:
    if not words:
        raise InputError("there is nothing to run", remedy="put script.py, -m module or a program after the options")


def exactly(count: int, words: Sequence[str], usage: str) -> None:
    if len(words) != count:
        raise InputError(
            f"{'too few' if len(words) < count else 'too many'} arguments", remedy=f"write `bindlaunch {usage}`"
        )
