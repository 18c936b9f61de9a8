"""Our commands as click's."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import click
from click.shell_completion import CompletionItem

from bindlaunch.cli.command import Command
from bindlaunch.errors import InputError, suggestion
from bindlaunch.options.declaration import Given, Option

PATH_METAVARS = ("FILE", "DIR", "PATH", "GLOB")
# What other launchers call our options. click reports -np as -n.
OTHER_SPELLINGS = {
    **dict.fromkeys(("-n", "--np", "--nproc", "--nprocs", "--ntasks-per-node"), "--nproc-per-node"),
    **dict.fromkeys(("--num-gpus", "--num-processes", "--gpus", "--worker-num"), "--nproc-per-node"),
    **dict.fromkeys(("--nnode", "--nodes", "-N", "--num-nodes", "--num-machines"), "--nnodes"),
    **dict.fromkeys(("--gpu-ids", "--include"), "--devices"),
    "--machine-rank": "--node-rank",
    "--main-process-ip": "--master-addr",
    "--main-process-port": "--master-port",
    **dict.fromkeys(("-H", "--host"), "--hosts"),
    "-x": "--env",
}
NOT_FOR_SWEEPS = {
    **dict.fromkeys(
        ("hosts", "ssh", "nnodes", "node-rank", "master-addr", "join", "rank-table"),
        "its trials run on this node; `bindlaunch submit` spreads a sweep over a cluster",
    ),
    **dict.fromkeys(("rank-dir", "log-dir"), "each trial has a folder with its log, which BINDLAUNCH_TRIAL_DIR names"),
    "max-restarts": "--retries starts a failed trial again",
    "on-event": "to hear of its end, put your command after the sweep's, whose status is 1 if a trial has failed",
}


def _as_typed(error: click.NoSuchOption, arguments: Sequence[str]) -> str:
    return "-np" if error.option_name == "-n" and "-np" in arguments else error.option_name


def split_with_click(command: Command, arguments: Sequence[str], name: str) -> tuple[Given, Sequence[str]]:
    see_help = f"see `bindlaunch {name} --help`"
    try:
        values = for_click(command, name).make_context(name, list(arguments)).params
    except click.NoSuchOption as error:
        flags = [option.flag for option in command.options.values()]
        if (ours := OTHER_SPELLINGS.get(error.option_name.replace("_", "-"))) in flags:
            raise InputError(
                f"there is no option {_as_typed(error, arguments)}", remedy=f"did you mean {ours}?"
            ) from None
        if name == "sweep" and (way_out := NOT_FOR_SWEEPS.get(error.option_name[2:].replace("_", "-"))):
            raise InputError(f"{error.option_name} is an option of `run`, not of a sweep", remedy=way_out) from None
        longer = [flag for flag in flags if flag.startswith(error.option_name)]
        hint = f"did you mean {longer[0]}?" if len(longer) == 1 else suggestion(error.option_name, flags)
        raise InputError(f"there is no option {error.option_name}", remedy=hint or see_help) from None
    except click.ClickException as error:
        raise InputError(error.format_message().rstrip("."), remedy=see_help) from None
    words = values.pop("words")
    return {option: value for option, value in values.items() if value not in (None, False, ())}, words


def for_click(command: Command, name: str) -> click.Command:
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
    parameters.append(click.Argument(["words"], nargs=-1, type=click.UNPROCESSED, shell_complete=complete_files))
    settings = {
        "token_normalize_func": lambda word: word.replace("_", "-"),
        "allow_interspersed_args": not command.runs_target,
    }
    return click.Command(name, settings, params=parameters, add_help_option=False)


def complete_files(ctx: click.Context, parameter: click.Parameter | None, incomplete: str) -> list[Any]:
    return [CompletionItem(incomplete, type="file")]


def _values(option: Option, ctx: click.Context, parameter: click.Parameter, incomplete: str) -> list[Any]:
    if option.metavar in PATH_METAVARS:
        return complete_files(ctx, parameter, incomplete)

    def accepts(text: str) -> bool:
        try:
            option.parse(text)
        except InputError:
            return False
        return True

    # The help names the values, and the option's parser knows which of its words they are.
    words = dict.fromkeys(re.findall(r"[a-z][a-z0-9-]+", f"{option.metavar} {option.help}"))
    return [word for word in words if word.startswith(incomplete) and accepts(word) and not accepts(word + "x")]
