"""A job file: a command, its parameters, and options for the launch, the sweep and Slurm."""

from __future__ import annotations

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import NamedTuple

from yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from bindlaunch.errors import InputError, excerpt
from bindlaunch.jobs.grid import Axis, Parameters, Span
from bindlaunch.jobs.yamlfile import INVISIBLE, MAX_FILE_MIB, Value, YamlFile
from bindlaunch.notes import Message
from bindlaunch.options.declaration import Given
from bindlaunch.options.jobs import SLURM_OPTIONS, SWEEP_OPTIONS, TRIAL_OPTIONS
from bindlaunch.options.values import command
from bindlaunch.userfile import read_text

SECTIONS = ("command", "hyperparameters", "default_parameters", "device_parameters", "launch", "sweep", "slurm")
NUMBER = r"[+-]?([0-9]{1,18}\.?[0-9]{0,18}|\.[0-9]{1,18})([eE][+-]?[0-9]{1,2})?"
MAX_STEPS = 10**12
CURLY_QUOTE = r"[\u2018\u201a\u201c\u201e\u00ab\u300c]"
WIDE_PUNCTUATION = r"[\uff0c\u3001\uff1b]|^[\uff3b\u3010]"  # a Chinese keyboard's commas, semicolon and brackets
SEVERAL_NUMBERS = r"\(?[-.0-9][-+.0-9eE]*([,;]? +[-.0-9][-+.0-9eE]*)+\)?"


class JobFile(NamedTuple):
    path: str
    command: tuple[str, ...]
    axes: Mapping[str, Axis]
    defaults: Parameters
    by_device: Mapping[str, Parameters]  # by a part of the model's name, `other` or `none`
    launch: Given
    sweep: Given
    slurm: Given
    warnings: tuple[Message, ...]


def read_job_file(path: str) -> JobFile:
    return parse_job_file(read_text(path, "job file", MAX_FILE_MIB), path)


def parse_job_file(text: str, path: str) -> JobFile:
    file = YamlFile(text, path)
    sections = file.sections(SECTIONS)
    if not sections:
        raise InputError(f"{path} is empty", remedy="it needs hyperparameters, default_parameters or a command")
    axes = file.pairs(sections.get("hyperparameters"), "hyperparameters")
    cases = file.pairs(sections.get("device_parameters"), "device_parameters")

    def fixed(node: Node | None, what: str) -> Parameters:
        pairs = file.pairs(node, what)
        swept = {name.lstrip("-"): key.start_mark.line + 1 for name, (key, _) in axes.items()}
        for name, (key, value) in pairs.items():
            if line := swept.get(name.lstrip("-")):
                file.fail(key, f"{excerpt(name)} is swept on line {line}, which this would cancel", remedy="keep one")
            if value.value == "" and file.scalar(value, name) is None:
                file.warn(key, f"{excerpt(name)} has no value and is left out", remedy="write null if that is meant")
        return {_name(file, name, key): _value(file, value, name) for name, (key, value) in pairs.items()}

    return JobFile(
        path,
        _command(file, sections["command"]) if "command" in sections else (),
        {_name(file, name, key): _axis(file, name, node) for name, (key, node) in axes.items()},
        fixed(sections.get("default_parameters"), "default_parameters"),
        {model: fixed(node, f"the case {model}") for model, (_, node) in cases.items()},
        file.options(sections.get("launch"), "launch", TRIAL_OPTIONS),
        file.options(sections.get("sweep"), "sweep", SWEEP_OPTIONS),
        file.options(sections.get("slurm"), "slurm", SLURM_OPTIONS),
        tuple(file.warnings),
    )


def split_command(text: str) -> tuple[str, ...]:
    return command(re.sub(r"(?s)\\.", lambda found: " " if found[0][1] == "\n" else found[0], text).strip())


def _command(file: YamlFile, node: Node) -> tuple[str, ...]:
    value = file.value(node, "command")
    if isinstance(value, tuple):
        for item in node.value:
            _warn_of_curly_quotes(file, item)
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


def _value(file: YamlFile, node: Node, what: str, is_whole_axis: bool = False) -> Value:
    """Warn of what is valid YAML and was hardly meant so. Quotes say that it was."""
    value = file.value(node, what)
    for item in node.value if isinstance(node, SequenceNode) else [node]:
        _warn_of_curly_quotes(file, item)
        text = _unquoted(item)
        if re.search(WIDE_PUNCTUATION, text) or re.fullmatch(SEVERAL_NUMBERS, text) or (is_whole_axis and "," in text):
            parts = re.findall(r"[^\s,;()\[\]\uff0c\u3001\uff1b\uff3b\uff3d\u3010\u3011]+", text[:200])
            remedy = f"write [{', '.join(parts)}] for several, or put it in quotes"
            file.warn(item, f"{excerpt(text)} is one value", remedy=remedy)
    return value


def _warn_of_curly_quotes(file: YamlFile, node: Node) -> None:
    if re.match(CURLY_QUOTE, text := _unquoted(node)):
        file.warn(
            node, f"{excerpt(text)} has curly quotes, which are passed on as text", remedy="write ' or \" to quote"
        )


def _unquoted(node: Node) -> str:
    return str(node.value) if isinstance(node, ScalarNode) and not node.style else ""


def _name(file: YamlFile, name: str, key: Node) -> str:
    if not name.strip("-") or "\n" in name:
        file.fail(key, f"{excerpt(name)} is no name for a parameter")
    _warn_of_curly_quotes(file, key)
    return name


def _axis(file: YamlFile, name: str, node: Node) -> Axis:
    if isinstance(node, MappingNode):
        form = {key: value for key, (_, value) in file.pairs(node, name).items()}
        if form.keys() == {"value"}:
            return (_value(file, form["value"], name),)
        if form.keys() != {"values"}:
            return _span(file, name, node, form)
        node = form["values"]
    items = node.value if isinstance(node, SequenceNode) else [node]
    values: dict[Value, None] = {}
    for item in items:
        value = _value(file, item, f"a value of {name}", is_whole_axis=item is node)
        if value in values:
            file.fail(
                item,
                f"{excerpt(name)} has the value {excerpt(value)} twice, which would be one trial",
                remedy="keep one",
            )
        values[value] = None
    if not values or (node.value == "" and None in values):
        file.fail(
            node, f"{excerpt(name)} has no values, so there would be no trial", remedy="give it some, or remove it"
        )
    return tuple(values)


def _span(file: YamlFile, name: str, node: Node, form: Mapping[str, Node]) -> Span:
    if not {"min", "max"} <= form.keys() <= {"min", "max", "step", "log"}:
        unknown = ", ".join(sorted(form.keys() - {"min", "max", "step", "log"}) or form)
        file.fail(
            node,
            f"{excerpt(name)}: {excerpt(unknown)} is not supported",
            remedy="write a list, or min and max with step or log",
        )
    numbers = {}
    for key in form.keys() - {"log"}:
        text = str(file.scalar(form[key], key))
        if not re.fullmatch(NUMBER, text):
            file.fail(form[key], f"{key} of {excerpt(name)} must be a number, not {excerpt(text)}")
        numbers[key] = Decimal(text)
    log = file.scalar(form["log"], "log") if "log" in form else False
    whole = all(re.fullmatch(r"[+-]?[0-9]+", form[key].value) for key in numbers)
    low, high, step = numbers["min"], numbers["max"], numbers.get("step")
    if low > high or (step is not None and not (step > 0 and (high - low) / step < MAX_STEPS)):
        file.fail(
            node, f"{excerpt(name)} needs min <= max, and a step above 0 that gives fewer than {MAX_STEPS} values"
        )
    if not isinstance(log, bool) or (log and (step is not None or low <= 0)):
        file.fail(node, f"{excerpt(name)}: `log: true` needs a min above 0, and no step")
    return Span(low, high, step, log, whole, f"{file.path}, line {node.start_mark.line + 1}")
