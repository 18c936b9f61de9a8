"""`tune`."""

import sys
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from bindlaunch.cli.command import Command, require_target
from bindlaunch.cli.words import split
from bindlaunch.errors import InputError, excerpt
from bindlaunch.jobs.jobfile import split_command
from bindlaunch.jobs.tune import Tuner, tune_report
from bindlaunch.options.declaration import (
    FORMAT,
    Given,
    Option,
    TableOrJson,
    among,
    options_of,
    read,
)
from bindlaunch.options.jobs import TRIAL_OPTIONS, Method


class TuneOptions(NamedTuple):
    method: Method = Method()
    try_: Annotated[
        tuple[tuple[str, ...], ...],
        Option("OPTIONS", "compare these settings in place of the usual ones", split_command, repeats=True),
    ] = ()
    format: Annotated[TableOrJson, FORMAT] = "table"


def tune(given: Given, target: Sequence[str]) -> int:
    """Run TARGET under each placement that differs on this machine, unbound included,
    and say which is fastest, or that there is no measurable difference. The placement
    options of `bindlaunch run` are taken and kept. Ctrl-C shows what was measured."""
    require_target(target)
    options = read(TuneOptions, given)
    method = options.method
    if method.higher_is_better and not method.metric:
        raise InputError("a longer time is not better", remedy="add --metric, or leave --higher-is-better out")
    tuner = Tuner(among(given, TRIAL_OPTIONS), target, [_setting(words) for words in options.try_], method)
    status = None
    try:
        status = tuner.measure()
    finally:
        if status is not None or any(tuner.samples.values()):
            sys.stdout.write(tune_report(tuner.samples, method, options.format))
    return status


def _setting(words: Sequence[str]) -> Given:
    setting, rest = split(tune_command, words, "tune")
    if rest or setting.keys() - TRIAL_OPTIONS.keys():
        raise InputError(
            f"--try {excerpt(' '.join(words))} is not placement options", remedy="write --try='--cpu node'"
        )
    return setting


tune_command = Command(
    tune,
    "[OPTIONS] TARGET [ARGS...]",
    {"Options": options_of(TuneOptions)},
    "bindlaunch tune --nproc_per_node 8 train.py --steps 50\n"
    "bindlaunch tune --nproc_per_node 8 --metric '(\\S+) samples/s' --higher-is-better train.py\n"
    "bindlaunch tune --nproc_per_node 8 --try='--threads 1' --try='--threads 8' train.py",
    also=TRIAL_OPTIONS,
)
