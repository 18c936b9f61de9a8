"""What --help prints."""

from __future__ import annotations

from inspect import cleandoc
from textwrap import fill, indent

from bindlaunch.cli.command import Command
from bindlaunch.cli.registry import COMMANDS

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


def command_help(name: str, command: Command) -> str:
    parts = [f"Usage: bindlaunch {name} {command.usage}", cleandoc(command.action.__doc__ or "")]
    for title, options in command.sections.items():
        lines = [f"{title}:"]
        for option in (option for option in options.values() if option.help):
            spellings = ", ".join([*(alias for alias in option.aliases if len(alias) == 2), option.flag])
            lines.append(f"  {f'{spellings} {option.metavar}':{HELP_COLUMN}}{option.help}")
        if bare := " ".join(option.flag for option in options.values() if not option.help):
            lines.append(fill(bare, WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False))
        parts.append("\n".join(lines))
    return "\n\n".join([*parts, "Examples:\n" + indent(command.examples, "  ")])
