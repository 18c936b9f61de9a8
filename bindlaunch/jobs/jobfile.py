"""A job file: a command, its parameters, and options for the launch, the sweep and Slurm."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from yaml.nodes import Node, ScalarNode

from bindlaunch.errors import InputError, excerpt
from bindlaunch.jobs.axes import (
    AXIS_KEYS,
    CURLY_QUOTE,
    flat_pairs,
    read_axis,
    read_exclusions,
    read_name,
    read_value,
    warn_of_curly_quotes,
)
from bindlaunch.jobs.grid import Axes, Exclusion, Parameters, names_of
from bindlaunch.jobs.variables import Variables, as_text
from bindlaunch.jobs.yamlfile import INVISIBLE, YamlFile
from bindlaunch.notes import Message
from bindlaunch.options.declaration import Given
from bindlaunch.options.jobs import SLURM_OPTIONS, SWEEP_OPTIONS, TRIAL_OPTIONS
from bindlaunch.options.values import assignment, command

SECTIONS = (
    "variables", "command", "hyperparameters", "exclude", "default_parameters", "device_parameters", "env",
    "launch", "sweep", "slurm",
)  # fmt: skip
NONE: Mapping[str, Any] = {}


class Dialect(NamedTuple):
    """How parameters become arguments, as far as that comes with the kind of file."""

    origin: str = "bindlaunch"  # or wandb, or hydra
    fills_parameters: bool = False  # whether `{lr}` stands for a parameter
    nested: Mapping[str, tuple[str, ...]] = NONE  # the parts of those names that W&B passes within a dictionary
    env: Mapping[str, str] = NONE  # W&B's project and entity


class JobFile(NamedTuple):
    path: str
    command: tuple[str, ...] = ()
    axes: Axes = NONE
    defaults: Parameters = NONE
    by_device: Mapping[str, Parameters] = NONE  # by a part of the model's name, `other` or `none`
    launch: Given = NONE
    sweep: Given = NONE
    slurm: Given = NONE
    warnings: tuple[Message, ...] = ()
    exclusions: tuple[Exclusion, ...] = ()
    env: tuple[str, ...] = ()  # NAME=VALUE
    variables: Parameters = NONE
    dialect: Dialect = Dialect()


def read_job(file: YamlFile, changes: Mapping[str, str]) -> JobFile:
    """`changes` are those of --set."""
    sections = file.sections(SECTIONS)
    if not sections:
        raise InputError(f"{file.path} is empty", remedy="it needs hyperparameters, default_parameters or a command")
    keeps_braces = "format" in sections and file.scalar(sections["format"], "format") == "1"
    variables = Variables(file, sections.pop("variables", None), changes)
    # The command is split first, so that a value stays one word.
    line = sections.pop("command", None)
    words = cast(tuple[str, ...], variables.filled(_command(file, line), line)) if line else ()
    sections = {name: variables.fill(node, name == "slurm") for name, node in sections.items() if name[:2] != "x-"}
    axes, lines = _axes(file, sections.get("hyperparameters"))
    for name in lines.keys() & variables.values.keys():
        file.warnings.warn(
            f"{file.path}, line {lines[name]}: {{{name}}} stands for the variable, and not for this axis",
            remedy="rename the variable",
        )
    cases = file.pairs(sections.get("device_parameters"), "device_parameters")
    job = JobFile(
        file.path,
        words,
        axes,
        _fixed(file, sections.get("default_parameters"), "default_parameters", lines),
        {model: _fixed(file, node, f"the case {model}", lines) for model, (_, node) in cases.items()},
        file.options(sections.get("launch"), "launch", TRIAL_OPTIONS),
        file.options(sections.get("sweep"), "sweep", SWEEP_OPTIONS),
        file.options(sections.get("slurm"), "slurm", SLURM_OPTIONS),
        exclusions=tuple(read_exclusions(file, sections.get("exclude"), axes)),
        env=_env(file, sections.get("env")),
        variables=variables.values,
        dialect=Dialect(fills_parameters=not keeps_braces),
    )
    return job._replace(warnings=tuple(file.warnings))


def _axes(file: YamlFile, section: Node | None) -> tuple[Axes, dict[str, int]]:
    """Return the axes, and the line on which each parameter is swept."""
    entries = flat_pairs(file, section, "hyperparameters", AXIS_KEYS)
    axes = {read_name(file, name, key): read_axis(file, name, node) for name, (key, node) in entries.items()}
    lines: dict[str, int] = {}
    for entry, (key, _) in entries.items():
        for name in names_of(entry, axes[entry]):
            if name in lines:
                file.fail(key, f"{excerpt(name)} is swept on line {lines[name]} too", remedy="keep one")
            lines[name] = key.start_mark.line + 1
    return axes, lines


def _fixed(file: YamlFile, section: Node | None, what: str, swept_on: Mapping[str, int]) -> Parameters:
    pairs, lines = flat_pairs(file, section, what), {name.lstrip("-"): line for name, line in swept_on.items()}
    for name, (key, value) in pairs.items():
        if line := lines.get(name.lstrip("-")):
            file.fail(key, f"{excerpt(name)} is swept on line {line}, which this would cancel", remedy="keep one")
        if value.value == "" and file.scalar(value, name) is None:
            file.warn(key, f"{excerpt(name)} has no value and is left out", remedy="write null if that is meant")
    return {read_name(file, name, key): read_value(file, value, name) for name, (key, value) in pairs.items()}


def _env(file: YamlFile, node: Node | None) -> tuple[str, ...]:
    texts = []
    for name, (key, value) in file.pairs(node, "env").items():
        typed = file.value(value, name)
        texts.append(f"{name}={value.value if isinstance(typed, bool) else as_text(typed)}")
        try:
            assignment(texts[-1])
        except InputError as error:
            file.fail(key, error.message.text, remedy=error.message.remedy)
    return tuple(texts)


def split_command(text: str) -> tuple[str, ...]:
    return command(re.sub(r"(?s)\\.", lambda found: " " if found[0][1] == "\n" else found[0], text).strip())


def _command(file: YamlFile, node: Node) -> tuple[str, ...]:
    value = file.value(node, "command")
    if isinstance(value, tuple):
        for item in node.value:
            warn_of_curly_quotes(file, item)
        return value
    text = file.continued(node) if isinstance(node, ScalarNode) and value is not None else str(value or "")
    if re.search(rf"(?<![^\s=]){CURLY_QUOTE}", text):
        file.warn(node, "the command has curly quotes, which are passed on as text", remedy="write ' or \" to quote")
    if re.search(f"[{INVISIBLE}]", text):
        file.warn(node, "the command has a non-breaking or invisible space, which parts no words", remedy="retype it")
    try:
        return split_command(text)
    except InputError as error:
        file.fail(node, error.message.text, remedy=error.message.remedy)
