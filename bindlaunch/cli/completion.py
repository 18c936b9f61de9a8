"""Shell completion, through click."""

from __future__ import annotations

from typing import Any

import click
from click.shell_completion import CompletionItem, shell_complete

from bindlaunch.cli.command import Command
from bindlaunch.cli.parser import complete_files, for_click
from bindlaunch.cli.registry import COMMANDS, load


def complete(variable: str, instruction: str) -> int:
    return shell_complete(_Root("bindlaunch"), {}, "bindlaunch", variable, instruction)


class _Root(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        found = load(cmd_name) if cmd_name in COMMANDS else {}
        if isinstance(found, Command):
            return for_click(found, cmd_name)
        return click.Group(cmd_name, [for_click(command, verb) for verb, command in found.items()])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args if not args or args[0] in COMMANDS else ["run", *args])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[Any]:
        if incomplete.startswith("-") and (run := self.get_command(ctx, "run")):
            return run.shell_complete(run.make_context("run", [], resilient_parsing=True), incomplete)
        names = [name for name in COMMANDS if name.startswith(incomplete)]
        return [CompletionItem(name, help=COMMANDS[name][1]) for name in names] or complete_files(ctx, None, incomplete)
