"""`tune`."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from bindlaunch.cli.command import Command, require_target, without
from bindlaunch.errors import InputError, excerpt
from bindlaunch.jobs.jobfile import split_command
from bindlaunch.jobs.tune import Method, Tuner, tune_report
from bindlaunch.options import values
from bindlaunch.options.jobs import TRIAL_OPTIONS, pattern
from bindlaunch.options.launch import Given, Option, format_option, parse_own

OWN = (
    Option("repeat", "N", values.integer(1, 100), "runs of each setting (as many as a verdict needs)"),
    Option("warmup", "N", values.integer(0, 100), "runs that are not counted (1)"),
    Option("metric", "PATTERN", pattern, "compare the last number that matches, not the wall time"),
    Option("higher_is_better", help="as for a throughput"),
    Option("try", "OPTIONS", split_command, "compare these settings in place of the usual ones", repeats=True),
    format_option("table", "json"),
)


def tune(given: Given, target: Sequence[str]) -> int:
    """Run TARGET under each placement that differs on this machine, unbound included,
    and say which is fastest, or that there is no measurable difference. The placement
    options of `bindlaunch run` are taken and kept. Ctrl-C shows what was measured."""
    require_target(target)
    options = parse_own(given, OWN)
    method = Method(**{name: options[name] for name in options.keys() & set(Method._fields)})
    if method.higher_is_better and not method.metric:
        raise InputError("a longer time is not better", remedy="add --metric, or leave --higher-is-better out")
    tuner = Tuner(without(given, OWN), target, [_setting(words) for words in options.get("try", ())], method)
    status = None
    try:
        status = tuner.measure()
    finally:
        if status is not None or any(tuner.samples.values()):
            sys.stdout.write(tune_report(tuner.samples, method, options.get("format", "table")))
    return status


def _setting(words: Sequence[str]) -> Given:
    setting, rest = tune_command.split(words, "tune")
    if rest or setting.keys() - TRIAL_OPTIONS.keys():
        raise InputError(
            f"--try {excerpt(' '.join(words))} is not placement options", remedy="write --try='--cpu node'"
        )
    return setting


tune_command = Command(
    tune,
    "[OPTIONS] TARGET [ARGS...]",
    {"Options": OWN},
    "bindlaunch tune --nproc_per_node 8 train.py --steps 50\n"
    "bindlaunch tune --nproc_per_node 8 --metric '(\\S+) samples/s' --higher-is-better train.py\n"
    "bindlaunch tune --nproc_per_node 8 --try='--threads 1' --try='--threads 8' train.py",
    also=TRIAL_OPTIONS,
)
