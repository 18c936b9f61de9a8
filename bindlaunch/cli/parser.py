"""Our commands as click's, for parsing and for shell completion."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import click
from click.shell_completion import CompletionItem, shell_complete

from bindlaunch.cli.command import Command
from bindlaunch.cli.registry import COMMANDS, load
from bindlaunch.errors import InputError, suggestion
from bindlaunch.options.launch import Given, Option

PATH_METAVARS = ("FILE", "DIR", "PATH", "GLOB")


def split(command: Command, arguments: Sequence[str], name: str) -> tuple[Given, Sequence[str]]:
    see_help = f"see `bindlaunch {name} --help`"
    try:
        values = _for_click(command, name).make_context(name, list(arguments)).params
    except click.NoSuchOption as error:
        flags = [option.flag for option in command.options.values()]
        longer = [flag for flag in flags if flag.startswith(error.option_name)]
        hint = f"did you mean {longer[0]}?" if len(longer) == 1 else suggestion(error.option_name, flags)
        raise InputError(f"there is no option {error.option_name}", remedy=hint or see_help) from None
    except click.ClickException as error:
        raise InputError(error.format_message().rstrip("."), remedy=see_help) from None
    words = values.pop("words")
    return {option: value for option, value in values.items() if value not in (None, False, ())}, words


def complete(variable: str, instruction: str) -> int:
    return shell_complete(_Root("bindlaunch"), {}, "bindlaunch", variable, instruction)


def _for_click(command: Command, name: str) -> click.Command:
    parameters: list[click.Parameter] = [
        click.Option(
            [option.name, option.flag, *option.aliases],
            is_flag=None if option.metavar else True,
            multiple=option.repeats,
            help=option.help,
            shell_complete=partial(_values, option),
        )
        for option in command.options.values()
    ]
    parameters.append(click.Argument(["words"], nargs=-1, type=click.UNPROCESSED, shell_complete=_files))
    settings = {
        "token_normalize_func": lambda word: word.replace("_", "-"),
        "allow_interspersed_args": not command.runs_target,
    }
    return click.Command(name, settings, params=parameters, add_help_option=False)


class _Root(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        found = load(cmd_name) if cmd_name in COMMANDS else {}
        if isinstance(found, Command):
            return _for_click(found, cmd_name)
        return click.Group(cmd_name, [_for_click(command, verb) for verb, command in found.items()])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args if not args or args[0] in COMMANDS else ["run", *args])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[Any]:
        if incomplete.startswith("-") and (run := self.get_command(ctx, "run")):
            return run.shell_complete(run.make_context("run", [], resilient_parsing=True), incomplete)
        names = [name for name in COMMANDS if name.startswith(incomplete)]
        return [CompletionItem(name, help=COMMANDS[name][1]) for name in names] or _files(ctx, None, incomplete)


def _files(ctx: click.Context, parameter: click.Parameter | None, incomplete: str) -> list[Any]:
    return [CompletionItem(incomplete, type="file")]


def _values(option: Option, ctx: click.Context, parameter: click.Parameter, incomplete: str) -> list[Any]:
    if option.metavar in PATH_METAVARS:
        return _files(ctx, parameter, incomplete)

    def accepts(text: str) -> bool:
        try:
            option.parse(text)
        except InputError:
            return False
        return True

    # The help names the values, and the option's parser knows which of its words they are.
    words = dict.fromkeys(re.findall(r"[a-z][a-z0-9-]+", f"{option.metavar} {option.help}"))
    return [word for word in words if word.startswith(incomplete) and accepts(word) and not accepts(word + "x")]
