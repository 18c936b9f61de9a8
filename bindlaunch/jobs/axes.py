"""The values, axes and exclusions of a job file."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from decimal import Decimal

from yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from bindlaunch.errors import excerpt, suggestion
from bindlaunch.jobs.curves import Curve
from bindlaunch.jobs.grid import Axis, Exclusion, Linked, Span, is_same, names_of
from bindlaunch.jobs.yamlfile import MAX_MERGE_DEPTH, Value, YamlFile, lone_placeholder

MAX_STEPS = 10**12
CURLY_QUOTE = r"[\u2018\u201a\u201c\u201e\u00ab\u300c]"
WIDE_PUNCTUATION = r"[\uff0c\u3001\uff1b]|^[\uff3b\u3010]"  # a Chinese keyboard's commas, semicolon and brackets
SEVERAL_NUMBERS = r"\(?[-.0-9][-+.0-9eE]*([,;]? +[-.0-9][-+.0-9eE]*)+\)?"
AXIS_KEYS = ("value", "values", "min", "max", "low", "high", "distribution")  # any other mapping holds nested names


def flat_pairs(
    file: YamlFile, node: Node | None, what: str, leaves: Collection[str] = (), depth: int = 0
) -> dict[str, tuple[Node, Node]]:
    """As `pairs`, with nested names joined by dots. A mapping that has one of `leaves` is a value."""
    found: dict[str, tuple[Node, Node]] = {}
    for name, (key, value) in file.pairs(node, what).items():
        entries = {name: (key, value)}
        nests = isinstance(value, MappingNode) and value.value and not lone_placeholder(value)
        if nests and depth < MAX_MERGE_DEPTH and not file.pairs(value, name).keys() & leaves:
            inner = flat_pairs(file, value, name, leaves, depth + 1)
            entries = {f"{name}.{rest}": entry for rest, entry in inner.items()}
        for twice in entries.keys() & found.keys():
            file.fail(
                key, f"{excerpt(twice)} stands on line {found[twice][0].start_mark.line + 1} too", remedy="keep one"
            )
        found.update(entries)
    return found


def read_exclusions(file: YamlFile, node: Node | None, axes: Mapping[str, Axis]) -> Iterator[Exclusion]:
    if node is None or node.value == "":
        return
    if not isinstance(node, SequenceNode):
        file.fail(node, "exclude must be a list", remedy="begin each entry with a dash, as in `- {model: l}`")
    swept = {name: axis for key, axis in axes.items() for name in names_of(key, axis)}
    for entry in node.value:
        exclusion = {}
        for name, (key, value) in flat_pairs(file, entry, "an entry of exclude").items():
            if (axis := swept.get(name)) is None:
                file.fail(key, f"{excerpt(name)} is not an axis", remedy=suggestion(name, list(swept)) or "remove it")
            items = value.value if isinstance(value, SequenceNode) else [value]
            exclusion[name] = tuple(file.value(item, name) for item in items)
            if not isinstance(axis, (Span, Curve)):
                known = [row[axis.names.index(name)] for row in axis.rows] if isinstance(axis, Linked) else axis
                for each in () if exclusion[name] in known else exclusion[name]:
                    if not any(is_same(each, other) for other in known):
                        file.warn(value, f"{name} never is {excerpt(each)}, so that excludes nothing")
        if not exclusion:
            file.fail(entry, "an empty entry would exclude every trial", remedy="remove it")
        yield exclusion


def _linked(file: YamlFile, names: tuple[str, ...], node: Node) -> Linked:
    rows: dict[tuple[Value, ...], None] = {}
    for row in node.value if isinstance(node, SequenceNode) and node.value else [node]:
        if not isinstance(row, SequenceNode) or len(row.value) != len(names) or not all(names):
            example = f"[{', '.join(name.upper() for name in names)}]"
            file.fail(row, f"linked axes need {len(names)} values a row", remedy=f"write [{example}, {example}]")
        values = tuple(read_value(file, item, name) for name, item in zip(names, row.value))
        if values in rows:
            file.fail(row, "this row stands twice, which would be one trial", remedy="keep one")
        rows[values] = None
    return Linked(names, tuple(rows))


def read_value(file: YamlFile, node: Node, what: str, is_whole_axis: bool = False) -> Value:
    """Warn of what is valid YAML and was hardly meant so. Quotes say that it was."""
    value = file.value(node, what)
    for item in node.value if isinstance(node, SequenceNode) else [node]:
        warn_of_curly_quotes(file, item)
        text = _unquoted(item)
        if re.search(WIDE_PUNCTUATION, text) or re.fullmatch(SEVERAL_NUMBERS, text) or (is_whole_axis and "," in text):
            parts = re.findall(r"[^\s,;()\[\]\uff0c\u3001\uff1b\uff3b\uff3d\u3010\u3011]+", text[:200])
            remedy = f"write [{', '.join(parts)}] for several, or put it in quotes"
            file.warn(item, f"{excerpt(text)} is one value", remedy=remedy)
    return value


def warn_of_curly_quotes(file: YamlFile, node: Node) -> None:
    if re.match(CURLY_QUOTE, text := _unquoted(node)):
        file.warn(
            node, f"{excerpt(text)} has curly quotes, which are passed on as text", remedy="write ' or \" to quote"
        )


def _unquoted(node: Node) -> str:
    return str(node.value) if isinstance(node, ScalarNode) and not node.style else ""


def read_name(file: YamlFile, name: str, key: Node) -> str:
    if not name.strip("-") or "\n" in name:
        file.fail(key, f"{excerpt(name)} is no name for a parameter")
    warn_of_curly_quotes(file, key)
    return name


def read_axis(file: YamlFile, name: str, node: Node) -> Axis:
    if "," in name:
        return _linked(file, tuple(map(str.strip, name.split(","))), node)
    if isinstance(node, MappingNode) and not lone_placeholder(node):
        form = {key: value for key, (_, value) in file.pairs(node, name).items()}
        if form.keys() == {"value"}:
            return (read_value(file, form["value"], name),)
        if form.keys() != {"values"}:
            return _span(file, name, node, form)
        node = form["values"]
    items = node.value if isinstance(node, SequenceNode) else [node]
    values: dict[Value, None] = {}
    for item in items:
        value = read_value(file, item, f"a value of {name}", is_whole_axis=item is node)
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
    numbers = {key: Decimal(file.number(form[key], f"{key} of {excerpt(name)}")) for key in form if key != "log"}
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
