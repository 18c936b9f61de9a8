"""A job file's `variables`. They are filled into its YAML before that is read, so errors keep their lines."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping

from yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from bindlaunch.environment.placeholders import RANK_PLACEHOLDERS
from bindlaunch.errors import InputError, excerpt, suggestion
from bindlaunch.jobs.yamlfile import BOOLEANS, MAX_NESTING, Value, YamlFile, lone_placeholder

# `${name}` is a shell's or Hydra's, and `{{name}}` a template's.
PLACEHOLDER = re.compile(r"(?<![${])\{([\w.-]+)\}")
OWN_PLACEHOLDERS = ("{trial_id}", "{trial_dir}", *RANK_PLACEHOLDERS)
MAX_LENGTH = 1 << 17  # what Linux allows one argument
MAX_TOTAL_LENGTH = 1 << 24
Names = Mapping[str, Value]


def as_text(value: Value) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return ",".join(value) if isinstance(value, tuple) else value or ""


def fill_text(text: str, names: Names) -> str:
    return PLACEHOLDER.sub(lambda found: as_text(names[found[1]]) if found[1] in names else found[0], text)


def fill_value(value: Value, names: Names) -> Value:
    """A text that is nothing but a placeholder becomes its value, which may be a list, a flag or nothing."""
    if isinstance(value, tuple):
        return fill_list(value, names)
    if not isinstance(value, str) or "{" not in value:
        return value
    whole = PLACEHOLDER.fullmatch(value)
    return names[whole[1]] if whole and whole[1] in names else fill_text(value, names)


def fill_list(words: Iterable[str], names: Names) -> tuple[str, ...]:
    filled = (value for word in words if (value := fill_value(word, names)) is not None)
    return tuple(word for value in filled for word in (value if isinstance(value, tuple) else [as_text(value)]))


def added_length(value: Value, names: Names) -> int:
    """Placeholders that use each other can double a value's length with every line."""
    return sum(len(as_text(names.get(name))) + 1 for name in PLACEHOLDER.findall(as_text(value)) if name in names)


def no_such_variable(name: str, known: Iterable[str]) -> InputError:
    names = list(known)
    remedy = suggestion(name, names) or (f"it has {', '.join(names[:40])}" if names else "declare it under `variables`")
    return InputError(f"--set: the job file has no variable {excerpt(name)}", remedy=remedy)


class Variables:
    def __init__(self, file: YamlFile, section: Node | None, changes: Mapping[str, str]) -> None:
        self._file, self._changes, self._entries = file, changes, file.pairs(section, "variables")
        self._filled: set[int] = set()  # an alias is the same node again
        self._added = 0
        self.values: dict[str, Value] = {}
        for name in changes.keys() - self._entries.keys():
            raise no_such_variable(name, self._entries)
        for name, (key, _) in self._entries.items():
            if not PLACEHOLDER.fullmatch(f"{{{name}}}") or f"{{{name}}}" in OWN_PLACEHOLDERS:
                file.fail(key, f"{excerpt(name)} cannot name a variable", remedy="choose another word")
            self._resolve(name, ())

    def fill(self, node: Node, is_shell: bool = False, depth: int = 0) -> Node:
        """Return the node with the variables filled in. Lists and mappings are changed in place."""
        if not self.values or id(node) in self._filled or depth > MAX_NESTING:
            return node
        text = lone_placeholder(node) or node.value
        if isinstance(text, str):
            value = self.filled(text, node)
            value = self._for_shell(text, node) if is_shell else value
            node = node if value == text else _node_of(value, node)
            self._filled.add(id(node))
            return node
        self._filled.add(id(node))
        if isinstance(node, SequenceNode):
            node.value = [self.fill(item, is_shell, depth + 1) for item in node.value]
        else:
            node.value = [
                (key, self.fill(value, is_shell and key.value in ("setup", "<<"), depth + 1))
                for key, value in node.value
            ]
        return node

    def filled(self, value: Value, node: Node) -> Value:
        self._added += (added := added_length(value, self.values))
        if added > MAX_LENGTH or self._added > MAX_TOTAL_LENGTH:
            self._file.fail(node, "its variables make this value, or the file, too long", remedy="pass it in a file")
        return fill_value(value, self.values)

    def _for_shell(self, line: str, node: Node) -> str:
        def quoted(found: re.Match[str]) -> str:
            if found[1] not in self.values:
                return found[0]
            value = self.values[found[1]]
            word = shlex.join(value) if isinstance(value, tuple) else as_text(value) and shlex.quote(as_text(value))
            if "'" in word and re.search("[\"'`]", line[: found.start()]):
                remedy = "take the quotes from the line: values are quoted for you"
                self._file.fail(node, f"{found[0]} is {excerpt(value)}, which a shell could misread", remedy=remedy)
            return word

        return PLACEHOLDER.sub(quoted, line)

    def _resolve(self, name: str, users: tuple[str, ...]) -> Value:
        if name not in self.values:
            key, node = self._entries[name]
            if name in users or len(users) > MAX_NESTING:
                chain = " -> ".join((*users, name))
                self._file.fail(key, f"the variables do not come to an end: {chain}", remedy="give one a plain value")
            value = self._definition(name, node, (*users, name))
            for used in PLACEHOLDER.findall(as_text(value)):
                if used in self._entries:
                    self._resolve(used, (*users, name))
            self.values[name] = self.filled(value, key)
        return self.values[name]

    def _definition(self, name: str, node: Node, users: tuple[str, ...]) -> Value:
        file = self._file
        if (text := self._changes.get(name)) is not None:
            if isinstance(node, SequenceNode):
                return _words(name, text)
            return None if text in ("", "null") else BOOLEANS.get(text, text)
        if not isinstance(node, MappingNode) or lone_placeholder(node):
            return file.value(node, name)
        cases = {case: value for case, (_, value) in file.pairs(node, name).items()}
        by = file.scalar(cases.pop("by"), "by") if "by" in cases else None
        if not isinstance(by, str) or by not in self._entries:
            file.fail(node, f"the cases of {excerpt(name)} need `by:` and the name of another variable")
        choice = as_text(self._resolve(by, users))
        if (case := cases.get(choice) or cases.get("other")) is None:
            file.fail(node, f"{name} has no case for {by} = {excerpt(choice)}", remedy=f"use one of {', '.join(cases)}")
        return file.value(case, name)


def _words(name: str, text: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise InputError(
            f"--set: {name} is a list, and {excerpt(text)} cannot be split into words: {error}",
            remedy="quote them as for a shell",
        ) from None


def _node_of(value: Value, old: Node) -> Node:
    if isinstance(value, tuple):
        return SequenceNode("?", [_node_of(item, old) for item in value], old.start_mark, old.end_mark)
    text, style = ("null" if value is None else as_text(value)), '"' if isinstance(value, str) else None
    return ScalarNode("?", text, old.start_mark, old.end_mark, style)
