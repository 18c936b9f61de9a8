"""Choose the command. Only the first word can name one; anything else is a launch."""

from __future__ import annotations

import codecs
import gc
import io
import os
import sys
from collections.abc import Mapping, Sequence

from bindlaunch import __version__
from bindlaunch.cli.command import HELP_ALL, HELP_OPTIONS, Command
from bindlaunch.cli.registry import COMMANDS, load
from bindlaunch.cli.words import split
from bindlaunch.errors import REFUSED, InputError, LaunchError, suggestion
from bindlaunch.messages import encoded
from bindlaunch.options.declaration import among

COMPLETION_VARIABLE = "_BINDLAUNCH_COMPLETE"
HELP_FLAGS = ("-h", "--help")


def dispatch(arguments: Sequence[str]) -> int:
    if instruction := os.environ.get(COMPLETION_VARIABLE):
        from bindlaunch.cli.completion import complete

        return complete(COMPLETION_VARIABLE, instruction)
    if not arguments:
        raise InputError(
            "nothing to launch", remedy="try `bindlaunch --nproc_per_node 2 train.py`, or `bindlaunch --help`"
        )
    first = arguments[0]
    if first in (*HELP_FLAGS, "--version"):
        from bindlaunch.cli.help import overview

        print(overview() if first in HELP_FLAGS else f"bindlaunch {__version__}")
        return 0
    name, rest = (first, arguments[1:]) if first in COMMANDS else ("run", arguments)
    if name not in ("run", "exec"):
        gc.enable()
        _keep_users_bytes()
    found = load(name)
    try:
        return _run(found, name, rest) if isinstance(found, Command) else _run_one_of(found, name, rest)
    except LaunchError as error:
        if error.status != REFUSED and first in ("help", "version"):
            raise LaunchError(error.message.text, error.status, remedy=f"write `bindlaunch --{first}`") from None
        if error.status != REFUSED and first not in COMMANDS and (hint := suggestion(first, list(COMMANDS))):
            remedy = ", or, ".join(filter(None, (error.message.remedy, f"for a command, {hint}")))
            raise LaunchError(error.message.text, error.status, remedy=remedy) from None
        raise


def _run(command: Command, name: str, arguments: Sequence[str]) -> int:
    given, words = split(command, arguments, name)
    if not among(given, HELP_OPTIONS):
        return command.action(given, words)
    from bindlaunch.cli.help import command_help

    print(command_help(name, command, in_full=HELP_ALL.name in given))
    return 0


def _run_one_of(commands: Mapping[str, Command], name: str, arguments: Sequence[str]) -> int:
    verb = arguments[0] if arguments else ""
    if verb in commands:
        return _run(commands[verb], f"{name} {verb}", arguments[1:])
    if verb not in HELP_FLAGS:
        hint = suggestion(verb, list(commands)) or f"see `bindlaunch {name} --help`"
        raise InputError(f"`{name}` must be followed by one of {', '.join(commands)}", remedy=hint)
    from bindlaunch.cli.help import command_help

    print("\n\n".join(command_help(f"{name} {verb}", command) for verb, command in commands.items()))
    return 0


def _keep_users_bytes() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        codecs.register_error("bindlaunch", _as_utf_8)
        sys.stdout.reconfigure(errors="bindlaunch")


def _as_utf_8(error: UnicodeError) -> tuple[bytes, int]:
    """Write what the locale cannot spell as the file or the command line had it."""
    if not isinstance(error, UnicodeEncodeError):
        raise error
    return encoded(error.object[error.start : error.end]), error.end
