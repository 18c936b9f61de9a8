"""Choose the command. Only the first word can name one; anything else is a launch."""

from __future__ import annotations

import gc
import io
import os
import sys
from importlib import import_module

import click

from bindlaunch import __version__
from bindlaunch.errors import REFUSED, InputError, LaunchError, suggestion

COMPLETION_VARIABLE = "_BINDLAUNCH_COMPLETE"
# name: (module, summary)
COMMANDS = {
    "run": ("run", "start and supervise this node's ranks (the default)"),
    "exec": ("run", "bind one task of srun, mpirun or torchrun, and become it"),
    "plan": ("plan", "show what `run` would do"),
    "topo": ("machine", "show the machine"),
    "capture": ("machine", "save the machine for --topology and for bug reports"),
    "check": ("check", "audit running ranks"),
    "survey": ("survey", "compare the nodes of a job"),
    "tune": ("tune", "time a command under the placements that differ here"),
    "ranktable": ("ranktable", "make, merge and check Ascend rank tables"),
    "sweep": ("sweep", "print or run the trials of a YAML grid"),
    "submit": ("submit", "submit a launch or a sweep to Slurm"),
}
EXAMPLES = """\
bindlaunch --nproc_per_node 8 train.py --lr 0.1
srun --ntasks-per-node 8 bindlaunch exec --ib single -- python train.py
bindlaunch --rank-table hccl.json --rank-dir 'LOG{rank}' train.py
bindlaunch plan --nproc_per_node 8
bindlaunch run --help    # the options of a launch"""


def load(name: str) -> click.Command:
    command: click.Command = getattr(import_module(f"bindlaunch.cli.{COMMANDS[name][0]}"), f"{name}_command")
    return command


class Root(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return load(cmd_name) if cmd_name in COMMANDS else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args if not args or args[0] in COMMANDS else ["run", *args])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[click.shell_completion.CompletionItem]:
        from click.shell_completion import CompletionItem

        if incomplete.startswith("-"):
            return load("run").shell_complete(ctx, incomplete)
        commands = [
            CompletionItem(name, help=summary) for name, (_, summary) in COMMANDS.items() if name.startswith(incomplete)
        ]
        return commands or [CompletionItem(incomplete, type="file")]


def overview() -> str:
    commands = "".join(f"  {name:10} {summary}\n" for name, (_, summary) in COMMANDS.items())
    examples = "".join(f"  {line}\n" for line in EXAMPLES.splitlines())
    return (
        "Usage: bindlaunch [OPTIONS] TARGET [ARGS...]\n       bindlaunch COMMAND [OPTIONS] ...\n\n"
        "Start ranks, each on the cores, memory and network adapter next to its\naccelerator, and supervise them. "
        "TARGET is script.py, -m module, or a program.\n\n"
        f"Commands:\n{commands}\nExamples:\n{examples}"
    )


def dispatch(arguments: list[str]) -> int:
    if os.environ.get(COMPLETION_VARIABLE):
        from click.shell_completion import shell_complete

        return shell_complete(
            Root("bindlaunch"), {}, "bindlaunch", COMPLETION_VARIABLE, os.environ[COMPLETION_VARIABLE]
        )
    if not arguments:
        raise InputError("nothing to launch; try `bindlaunch --nproc_per_node 2 train.py`, or `bindlaunch --help`")
    first = arguments[0]
    if first in ("-h", "--help", "--version"):
        print(f"bindlaunch {__version__}" if first == "--version" else overview().rstrip())
        return 0
    name, rest = (first, arguments[1:]) if first in COMMANDS else ("run", arguments)
    if name not in ("run", "exec"):
        gc.enable()
        if isinstance(sys.stdout, io.TextIOWrapper):  # users' bytes stay as they are, in any locale
            is_ascii = sys.stdout.encoding.lower() in ("ascii", "ansi_x3.4-1968")
            sys.stdout.reconfigure(encoding="utf-8" if is_ascii else sys.stdout.encoding, errors="surrogateescape")
    command = load(name)
    try:
        with command.make_context(f"bindlaunch {name}", rest) as context:
            return int(command.invoke(context) or 0)
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.ClickException as error:
        raise InputError(f"{error.format_message().rstrip('.')}; see `bindlaunch {name} --help`") from None
    except LaunchError as error:
        if error.status != REFUSED and first not in COMMANDS and (hint := suggestion(first, list(COMMANDS))):
            raise LaunchError(f"{first} is neither a command nor a program{hint}", error.status) from None
        raise
