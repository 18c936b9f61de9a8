"""A click command made from our tables of options."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from bindlaunch.errors import InputError, suggestion
from bindlaunch.prepare.options import Given, Option

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

Action = Callable[[Given, Sequence[str]], int]
HELP_COLUMN = 27


def _dashed(word: str) -> str:
    return word.replace("_", "-")


class Command(click.Command):
    """Calls `action` with the options as they were typed, and with the words that follow them."""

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
        """`also` holds options that are taken and not shown. With `runs_target`, parsing stops at the first plain word."""
        settings = {
            "token_normalize_func": _dashed,
            "help_option_names": ["-h", "--help"],
            "allow_interspersed_args": not runs_target,
        }
        super().__init__(action.__name__, context_settings=settings)
        self._action, self._usage, self._sections, self._examples = action, usage, sections, examples
        self.options = {**(also or {}), **{option.name: option for options in sections.values() for option in options}}

    def _declare(self, words: Sequence[str] | None = None) -> None:
        """Tell click of the options among these words, or of all: it spends 5 ms on eighty that nobody gave."""
        typed = {_dashed(word.partition("=")[0]) if word.startswith("--") else word[:2] for word in words or ()}
        self.params = [
            click.Option(
                [option.name, option.flag, *option.aliases],
                is_flag=None if option.metavar else True,
                multiple=option.repeats,
                help=option.help,
                shell_complete=_complete_value(option),
            )
            for option in self.options.values()
            if words is None or not typed.isdisjoint((option.flag, *option.aliases))
        ]
        self.params.append(click.Argument(["words"], nargs=-1, type=click.UNPROCESSED, shell_complete=_complete_file))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        self._declare(None if ctx.resilient_parsing else args)
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            flags = [option.flag for option in self.options.values()]
            longer = [flag for flag in flags if flag.startswith(error.option_name)]
            hint = f"; did you mean {longer[0]}?" if len(longer) == 1 else suggestion(error.option_name, flags)
            raise InputError(
                f"there is no option {error.option_name}{hint or f'; see `{ctx.command_path} --help`'}"
            ) from None

    def invoke(self, ctx: click.Context) -> int:
        return self._action(*_parsed(ctx))

    def split(self, words: Sequence[str]) -> tuple[Given, Sequence[str]]:
        """Parse a further piece of command line."""
        return _parsed(self.make_context(f"bindlaunch {self.name}", list(words)))

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        from click.shell_completion import CompletionItem

        options = (option for option in self.options.values() if option.flag.startswith(_dashed(incomplete)))
        return [CompletionItem(option.flag, help=option.help) for option in options]

    def get_help(self, ctx: click.Context) -> str:
        from inspect import cleandoc
        from textwrap import fill, indent

        parts = [f"Usage: {ctx.command_path} {self._usage}", cleandoc(self._action.__doc__ or "")]
        for title, options in self._sections.items():
            lines = [f"{title}:"]
            for option in options:
                spelled = " ".join(
                    filter(
                        None, (", ".join([*(a for a in option.aliases if len(a) == 2), option.flag]), option.metavar)
                    )
                )
                lines += [f"  {spelled:{HELP_COLUMN}}{option.help}"] if option.help else []
            if bare := " ".join(option.flag for option in options if not option.help):
                lines.append(fill(bare, 88, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False))
            parts.append("\n".join(lines))
        return "\n\n".join([*parts, "Examples:\n" + indent(self._examples, "  ")])


def _parsed(ctx: click.Context) -> tuple[Given, Sequence[str]]:
    given = {name: value for name, value in ctx.params.items() if name != "words" and value not in (None, False, ())}
    return given, ctx.params["words"]


def _complete_file(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[Any]:
    from click.shell_completion import CompletionItem

    return [CompletionItem(incomplete, type="file")]


def _complete_value(option: Option) -> Callable[[click.Context, click.Parameter, str], list[Any]]:
    def complete(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[Any]:
        if option.metavar in ("FILE", "DIR", "PATH", "GLOB"):
            return _complete_file(ctx, param, incomplete)
        # The help names the values, and the parser knows which of its words they are.
        words = dict.fromkeys(re.findall(r"[a-z][a-z0-9-]+", f"{option.metavar} {option.help}"))
        return [word for word in words if word.startswith(incomplete) and _is_keyword(option, word)]

    return complete


def _is_keyword(option: Option, word: str) -> bool:
    def accepts(text: str) -> bool:
        try:
            option.parse(text)
        except InputError:
            return False
        return True

    return accepts(word) and not accepts(word + "x")


def require_target(words: Sequence[str]) -> None:
    if not words:
        raise InputError("there is nothing to run; put script.py, -m module or a program after the options")


def exactly(count: int, words: Sequence[str], usage: str) -> None:
    if len(words) != count:
        raise InputError(f"{'too few' if len(words) < count else 'too many'} arguments; write `bindlaunch {usage}`")


def without(given: Given, options: Sequence[Option]) -> Given:
    """Return the options that are left when a command has taken its own."""
    names = {option.name for option in options}
    return {name: value for name, value in given.items() if name not in names}
