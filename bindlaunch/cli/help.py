"""What --help prints."""

from __future__ import annotations

from collections.abc import Collection
from inspect import cleandoc
from textwrap import fill, indent

from bindlaunch.cli.command import Command
from bindlaunch.cli.registry import COMMANDS
from bindlaunch.options.declaration import Option

HELP_COLUMN = 27
WIDTH = 88
OVERVIEW = """\
Usage: bindlaunch [OPTIONS] TARGET [ARGS...]
       bindlaunch COMMAND [OPTIONS] ...

Start ranks, each on the cores, memory and network adapter next to its
accelerator, and supervise them. TARGET is script.py, -m module, or a program.

Commands:
%s

Examples:
  bindlaunch --nproc_per_node 8 train.py --lr 0.1
  srun --ntasks-per-node 8 bindlaunch exec --ib single -- python train.py
  bindlaunch --rank-table hccl.json --rank-dir 'LOG{rank}' train.py
  bindlaunch plan --nproc_per_node 8
  bindlaunch run --help    # the options of a launch"""


def overview() -> str:
    return OVERVIEW % "\n".join(f"  {name:10} {summary}" for name, (_, summary) in COMMANDS.items())


def command_help(name: str, command: Command, in_full: bool = False) -> str:
    parts = [f"Usage: bindlaunch {name} {command.usage}", cleandoc(command.action.__doc__ or "")]
    if in_full or not command.leading:
        parts += [_section(title, options.values()) for title, options in command.sections.items()]
    else:
        by_flag = {option.flag: option for option in command.options.values()}
        leading = [by_flag[flag] for flag in command.leading.split()]
        parts += [_section("Most used", leading), f"`bindlaunch {name} --help-all` explains the others:"]
        for title, options in command.sections.items():
            parts[-1] += "\n" + _flags(f"{title}: ", [option for option in options.values() if option not in leading])
    return "\n\n".join([*parts, "Examples:\n" + indent(command.examples, "  ")])


def _section(title: str, options: Collection[Option]) -> str:
    lines = [f"{title}:"]
    for option in (option for option in options if option.help):
        spellings = ", ".join([*(alias for alias in option.aliases if len(alias) == 2), option.flag])
        lines.append(f"  {f'{spellings} {option.metavar}':{HELP_COLUMN - 1}} {option.help}")
    bare = [option for option in options if not option.help]
    return "\n".join([*lines, *([_flags("", bare)] if bare else [])])


def _flags(lead: str, options: Collection[Option]) -> str:
    text = lead + " ".join(option.flag for option in options)
    return fill(text, WIDTH, initial_indent="  ", subsequent_indent="    " if lead else "  ", break_on_hyphens=False)
