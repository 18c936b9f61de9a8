"""A W&B sweep file, read as a job file."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from yaml.nodes import MappingNode, Node, SequenceNode

from bindlaunch.errors import excerpt, suggestion
from bindlaunch.jobs.curves import Curve
from bindlaunch.jobs.foreign.wandb_agent import MACROS, as_parameter
from bindlaunch.jobs.grid import Axis, Linked, Span
from bindlaunch.jobs.jobfile import Dialect, JobFile
from bindlaunch.jobs.yamlfile import MAX_MERGE_DEPTH, YamlFile
from bindlaunch.options.declaration import as_given
from bindlaunch.options.jobs import MAX_TRIALS, NUMBER, SWEEP_OPTIONS

KEYS = ("program", "command", "method", "metric", "parameters", "early_terminate", "run_cap", "project", "entity")
SERVERS_KEYS = ("name", "description", "controller")  # which mean nothing without one
PARAMETER_KEYS = ("value", "values", "probabilities", "distribution", "min", "max", "mu", "sigma", "a", "b", "q")
SHAPES = r"(q_)?(inv_log_|log_)?(uniform|normal|beta)(_values)?"
UNCAPPED_TRIALS = 100
Form = Mapping[str, Node]


def read_sweep(file: YamlFile, env: Mapping[str, str]) -> JobFile:
    top = _form(file, file.root, "the file", (*KEYS, *SERVERS_KEYS))
    method = file.scalar(top["method"], "method") if "method" in top else None
    if not method:
        remedy = "add one, or write `hyperparameters` if this is no file of W&B's"
        file.fail(top["parameters"], "a W&B sweep needs a `method`: grid, random or bayes", remedy=remedy)
    if method not in ("grid", "random", "bayes"):
        file.fail(top["method"], f"the method {excerpt(method)} is not supported", remedy="use grid, random or bayes")
    options: dict[str, object] = {"search_type": method}
    if "run_cap" in top:
        options["trials"] = _whole(file, top, "run_cap")
    elif method != "grid":
        options["trials"] = UNCAPPED_TRIALS
        file.warn(
            top["method"], f"with no run_cap, it ends after {UNCAPPED_TRIALS} trials unless --trials says otherwise"
        )
    if metric := _form(file, top.get("metric"), "metric", ("name", "goal", "target")):
        goal = file.scalar(metric["goal"], "goal") if "goal" in metric else "minimize"
        if "name" not in metric or goal not in ("minimize", "maximize"):
            file.fail(top["metric"], "a metric needs a name, and minimize or maximize as its goal")
        options["goal"] = f"{file.scalar(metric['name'], 'name')}={goal[:3]}"
        options["target"] = _number(file, metric, "target") if "target" in metric else None
    if "early_terminate" in top:
        options.update(_early_stop(file, top["early_terminate"]))
    axes, defaults, listed = {}, {}, 0
    nested: dict[str, tuple[str, ...]] = {}
    for path, node in _parameters(file, top["parameters"], ()):
        axis = _axis(file, name := ".".join(path), node, method == "grid")
        if nested.setdefault(name, path) != path:
            file.fail(node, f"{excerpt(name)} is both a nested and a dotted name", remedy="keep one")
        listed += len(axis) if type(axis) is tuple else 0
        if listed > MAX_TRIALS:
            file.fail(node, f"the parameters list more than {MAX_TRIALS} values", remedy="use `method: random`")
        if type(axis) is tuple and len(axis) == 1:
            defaults[name] = axis[0]
        else:
            axes[name] = axis
    command, given = _command(file, top, env), as_given(options, SWEEP_OPTIONS)
    names = {f"WANDB_{key.upper()}": file.scalar(top[key], key) for key in ("project", "entity") if key in top}
    dialect = Dialect("wandb", nested=nested, env={name: str(value) for name, value in names.items() if value})
    return JobFile(file.path, command, axes, defaults, sweep=given, warnings=tuple(file.warnings), dialect=dialect)


def _form(file: YamlFile, node: Node | None, what: str, known: Sequence[str]) -> Form:
    pairs = file.pairs(node, what)
    for name, (key, _) in pairs.items():
        if name not in known:
            remedy = suggestion(name, list(known)) or "it is left out"
            file.warn(key, f"{excerpt(name)} in {what} is not supported", remedy=remedy)
    return {name: value for name, (_, value) in pairs.items() if name in known}


def _command(file: YamlFile, top: Form, env: Mapping[str, str]) -> tuple[str, ...]:
    program = file.scalar(top["program"], "program") if "program" in top else None
    if "command" not in top:
        return ("python", str(program), "${args}") if program else ()
    node, found = top["command"], []
    if not isinstance(node, SequenceNode):
        file.fail(node, "the command must be a list", remedy="write one word to a line, each after a dash")
    for item, word in zip(node.value, file.value(node, "command") or ()):  # type: ignore[arg-type]
        word = re.sub(r"\$\{envvar:(\w+)\}", lambda name: env.get(name[1], name[1]), word)
        macro = word[2:-1] if re.fullmatch(r"\$\{\w+\}", word) else None
        if macro not in (None, "env", "interpreter", "program", *MACROS):
            file.fail(item, f"the macro {word} is not supported", remedy=suggestion(macro or "", list(MACROS)))
        if macro == "program" and not program:
            file.fail(item, "there is no `program`", remedy="add it")
        found.append({"env": "env", "interpreter": "python", "program": str(program)}.get(macro or "", word))
    return tuple(found)


def _early_stop(file: YamlFile, node: Node) -> dict[str, object]:
    form = _form(file, node, "early_terminate", ("type", "min_iter", "max_iter", "s", "eta", "strict"))
    if "type" not in form or file.scalar(form["type"], "type") != "hyperband":
        file.fail(node, "only `type: hyperband` is supported")
    eta = _whole(file, form, "eta", lowest=2, highest=1000) if "eta" in form else 3
    if form.keys() >= {"max_iter", "s"}:
        most = _whole(file, form, "max_iter")
        bands = [most // eta**power for power in range(1, min(_whole(file, form, "s"), 32) + 1) if most >= eta**power]
        bands += bands[-1:]  # one number alone would stand for a series without end
    else:
        bands = [_whole(file, form, "min_iter")] if "min_iter" in form else []
    if not bands:
        file.fail(node, "hyperband needs min_iter, or else s and a max_iter of at least eta")
    is_strict = "strict" in form and file.scalar(form["strict"], "strict") is True
    return {"early_stop": bands, "early_stop_factor": eta, "early_stop_strict": is_strict}


def _parameters(file: YamlFile, node: Node, above: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Node]]:
    for name, (_, value) in file.pairs(node, "parameters").items():
        if not isinstance(value, MappingNode):
            file.fail(value, f"{excerpt(name)} is not in W&B's form", remedy="write {value: a} or {values: [a, b]}")
        if (inner := file.pairs(value, name).get("parameters")) and len(above) < MAX_MERGE_DEPTH:
            yield from _parameters(file, inner[1], (*above, name))
        else:
            yield (*above, name), value


def _axis(file: YamlFile, name: str, node: Node, is_grid: bool) -> Axis:
    form = _form(file, node, name, PARAMETER_KEYS)
    if "value" in form:
        return (as_parameter(_plain(file, form["value"])),)
    if "values" in form:
        values = [as_parameter(each) for each in _list(file, form["values"])]
        if "probabilities" not in form:
            return tuple(dict.fromkeys(values))
        weights = _list(file, form["probabilities"])
        are_chances = all(isinstance(each, (int, float)) and each >= 0 for each in weights) and any(weights)
        if len(weights) != len(values) or not are_chances:
            file.fail(form["probabilities"], f"{excerpt(name)} needs a probability for each value")
        return Linked((name,), tuple((value,) for value in values), tuple(weights))
    is_whole = all(key in form and isinstance(_plain(file, form[key]), int) for key in ("min", "max"))
    kind = (
        file.scalar(form["distribution"], name) if "distribution" in form else "int_uniform" if is_whole else "uniform"
    )
    curve = _curve(file, name, node, form, "uniform" if kind == "int_uniform" else str(kind))
    if kind == "int_uniform":
        low, high = (Decimal(_whole(file, form, key, -(10**12), 10**12)) for key in ("min", "max"))
        return Span(low, high, Decimal(1), False, True, file.path)
    if not is_grid:
        return curve
    steps = (curve.b - curve.a) / float(curve.multiple_of or "nan")
    if kind != "q_uniform" or steps > MAX_TRIALS:
        file.fail(
            node, f"a grid cannot go through all values of {excerpt(name)}", remedy="list some, or use `method: random`"
        )
    if not steps:
        file.fail(node, f"{excerpt(name)} has no values, as a grid leaves out its max", remedy="raise the max")
    q, start = Decimal(curve.multiple_of), Decimal(repr(curve.a))
    number = int if curve.multiple_of.isdigit() and start == int(start) else float
    return tuple(repr(number(start + place * q)) for place in range(math.ceil(steps)))  # as numpy.arange counts


def _curve(file: YamlFile, name: str, node: Node, form: Form, kind: str) -> Curve:
    parts = re.fullmatch(SHAPES, kind)
    if not parts or (parts[4] and not (parts[2] and parts[3] == "uniform")):
        file.fail(
            node,
            f"{excerpt(name)}: the distribution {excerpt(kind)} is not supported",
            remedy="use one such as uniform, log_uniform_values or normal",
        )
    shape, power = parts[3], {None: 0, "log_": 1, "inv_log_": -1}[parts[2]]
    if shape == "uniform" and not form.keys() >= {"min", "max"}:
        file.fail(node, f"{excerpt(name)} needs a value, values, or min and max")
    keys = {"uniform": {"min": 0, "max": 1}, "normal": {"mu": 0, "sigma": 1}, "beta": {"a": 1, "b": 1}}[shape]
    a, b = (_number(file, form, key) if key in form else usual for key, usual in keys.items())
    q = _number(file, form, "q") if "q" in form else 1
    is_possible = a <= b and (a > 0 or not parts[4]) if shape == "uniform" else b > 0 and (a > 0 or shape == "normal")
    if not is_possible or q <= 0:
        file.fail(
            node, f"{excerpt(name)}: these numbers give no {kind} distribution", remedy="check their order and signs"
        )
    if parts[4]:  # the ends are values; otherwise they are logarithms already
        a, b = sorted((power * math.log(a), power * math.log(b)))
    return Curve(shape, a, b, power, repr(q) if parts[1] else "")


def _number(file: YamlFile, form: Form, key: str) -> float:
    text = file.number(form[key], key)
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def _whole(file: YamlFile, form: Form, key: str, lowest: int = 1, highest: int = MAX_TRIALS) -> int:
    number = _number(file, form, key)
    if number != int(number) or not lowest <= number <= highest:
        file.fail(form[key], f"{key} must be a whole number from {lowest} to {highest}")
    return int(number)


def _list(file: YamlFile, node: Node) -> list[Any]:
    if not isinstance(node, SequenceNode) or not node.value:
        file.fail(node, "this must be a list that is not empty", remedy="write [a, b]")
    return [_plain(file, item) for item in node.value]


def _plain(file: YamlFile, node: Node, depth: int = 0) -> object:
    """Return a value as W&B's YAML reader does, for which 1e-3 is a number and `no` is false."""
    if depth > MAX_MERGE_DEPTH:
        file.fail(node, f"a value nests more than {MAX_MERGE_DEPTH} deep")
    if isinstance(node, SequenceNode):
        return [_plain(file, item, depth + 1) for item in node.value]
    if isinstance(node, MappingNode):
        return {key: _plain(file, value, depth + 1) for key, (_, value) in file.pairs(node, "a value").items()}
    text = file.scalar(node, "a value")
    if not isinstance(text, str) or getattr(node, "style", None):
        return text
    if re.fullmatch(NUMBER, digits := text.replace("_", "")) and text[0] != "_":
        return int(digits) if digits.lstrip("+-").isdigit() else float(digits)
    return {"yes": True, "on": True, "no": False, "off": False}.get(text.lower(), text)
