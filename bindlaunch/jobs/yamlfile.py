"""YAML read as a tree of nodes, so that values keep their spelling and every error has a line."""

from __future__ import annotations

import os
import re
from bisect import bisect
from collections.abc import Collection, Mapping
from itertools import accumulate
from typing import NoReturn, Union

import yaml
from yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from bindlaunch.errors import BindlaunchError, InputError, excerpt, suggestion
from bindlaunch.notes import Notes
from bindlaunch.options.declaration import Given, Option, as_given, value_of
from bindlaunch.options.jobs import NUMBER
from bindlaunch.userfile import UNREADABLE, decode, not_unicode, read_bytes

FORMATS = ("1", "2")  # in the first, a parameter's name in braces is text
MAX_FILE_MIB = 1
MAX_VALUES = 200_000  # counted with every alias spelled out
MAX_MERGE_DEPTH = 16
MAX_NESTING = 64
MAX_BLANKS = 64  # in a row, so that no line takes quadratic time
BOOLEANS = {"true": True, "True": True, "TRUE": True, "false": False, "False": False, "FALSE": False}
NULLS = ("", "~", "null", "Null", "NULL")
INVISIBLE = "\u00a0\u2007\u202f\u3000\u200b\ufeff"

Scalar = Union[str, bool, None]
Value = Union[Scalar, tuple[str, ...]]


class YamlFile:
    def __init__(self, text: str, path: str) -> None:
        self.path, self.warnings, self._visited = path, Notes(), 0
        try:
            self._source = self._tidied(text)
            documents = [node for node in yaml.compose_all(self._source, _Loader) if node and node.value != ""]
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            start = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
            line = mark.line + 1 if mark else 1
            source = "".join(text.split("\n")[line - 1 : line])
            if UNREADABLE in source.partition("#")[0]:  # the second byte of a character may look like \ or ]
                raise not_unicode(f"{path}, line {line}") from None
            has_braces = re.search(r"\{[\w.-]+\}", source)
            remedy = "put quotes around a value with a {placeholder}" if has_braces else "correct the YAML"
            raise InputError(f"{path}, line {line}: {error.problem}{start}", remedy=remedy) from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise InputError(
                f"{path}, line {line}: it holds a control character", remedy="is this a YAML file?"
            ) from None
        except (ValueError, OverflowError) as error:  # from escapes such as "\UFFFFFFFF"
            raise InputError(f"{path}: {error}", remedy="correct the YAML") from None
        if len(documents) > 1:
            self.fail(documents[1], "a second document begins here", remedy="keep one to a file")
        self.root = documents[0] if documents else None

    def _tidied(self, text: str) -> str:
        """Undo what copying from a web page or an editor's tab key does, which YAML would take for content."""
        lines = text.split("\n")
        trimmed, spaced = list(lines), list(lines)
        tab_width = min(map(len, re.findall(r"^ +(?=[^\s#])", text, re.MULTILINE)), default=2)
        block_margin = None  # within a `|` or `>` block, whatever is indented further is content
        for number, line in enumerate(lines):
            if block_margin is not None and (not line.strip() or line.startswith(" " * (block_margin + 1))):
                continue
            trimmed[number] = _with_plain_margins(line, tab_width)
            tidy = spaced[number] = _with_plain_spaces(trimmed[number])
            block_margin = len(tidy) - len(tidy.lstrip()) if re.search(r"[:-] +[|>][-+0-9]*( +#.*)?$", tidy) else None
        text = _with_quoted_values_of("\n".join(trimmed), "\n".join(spaced))
        pasted = [
            str(number)
            for number, (old, new) in enumerate(zip(lines, text.split("\n")), 1)
            if sum(map(old.count, INVISIBLE)) > sum(map(new.count, INVISIBLE))
        ]
        if pasted:
            self.warnings.warn(
                f"{self.path}, line {', '.join(pasted[:20])}: ignoring a non-breaking or invisible space"
            )
        return text

    def sections(self, known: Collection[str]) -> dict[str, Node]:
        """Return the top level. Keys that start with `x-` are the user's own, as a place for anchors."""
        found = self.pairs(self.root, "the file")
        for name, (key, _) in found.items():
            if name not in (*known, "format") and not name.startswith("x-"):
                others = [other for other in found if other not in (*known, "format", name)]
                also = f" (nor are {', '.join(others[:12])})" if others else ""
                hint = suggestion(name, list(known)) or f"the keys are {', '.join(known)}"
                self.fail(key, f"the key {excerpt(name)} is not supported{also}", remedy=hint)
        if "format" in found and self.scalar(found["format"][1], "format") not in FORMATS:
            self.fail(found["format"][1], f"this bindlaunch reads formats up to {FORMATS[-1]}", remedy="upgrade it")
        return {name: node for name, (_, node) in found.items()}

    def pairs(self, node: Node | None, what: str, depth: int = 0) -> dict[str, tuple[Node, Node]]:
        """Return the key and value of each entry, by the key's text. An empty section has none."""
        if node is None or (isinstance(node, ScalarNode) and self.scalar(node, what) is None):
            return {}
        if not isinstance(node, MappingNode) or depth > MAX_MERGE_DEPTH:
            self.fail(node, f"{what} must be lines of the form `name: value`, with a space after the colon")
        found: dict[str, tuple[Node, Node]] = {}
        own: dict[str, Node] = {}
        for key, value in node.value:
            name = self._text(key, "a key")
            if name == "<<":
                for parent in value.value if isinstance(value, SequenceNode) else [value]:
                    self._visit(parent)
                    found = {**self.pairs(parent, "what << merges", depth + 1), **found}
                continue
            if name in own:
                self.fail(key, f"{excerpt(name)} stands on line {own[name].start_mark.line + 1} too", remedy="keep one")
            own[name], found[name] = key, (key, value)
        return found

    def scalar(self, node: Node, what: str) -> Scalar:
        text = self._text(node, what)
        if getattr(node, "style", None) or node.tag == _Loader.FORCED_TEXT:
            return text
        return None if text in NULLS else BOOLEANS.get(text, text)

    def number(self, node: Node, what: str) -> str:
        if not re.fullmatch(NUMBER, text := self._text(node, what)):
            self.fail(node, f"{what} must be a number, not {excerpt(text)}")
        return text

    def value(self, node: Node, what: str) -> Value:
        if isinstance(node, SequenceNode):
            return tuple(self._text(item, f"each item of {what}") for item in node.value)
        return self.scalar(node, what)

    def continued(self, node: Node) -> str:
        """Return a text, with the line ends after its backslashes, which YAML may have folded into spaces."""
        source = self._source[node.start_mark.index : node.end_mark.index]
        if getattr(node, "style", None) == '"':  # only a doubled backslash is one
            source = re.sub(r"(?s)\\(.)", lambda found: "\\" if found[1] == "\\" else "_", source)
        # Paired from the end, since a comment may stand before the text.
        line_ends = re.findall(r"\\+[ \t]*(\n?)", source)
        pieces = re.split(r"(\\+[ \t]*\n?)", node.value)
        for place, line_end in zip(range(len(pieces) - 2, 0, -2), reversed(line_ends)):
            if line_end and pieces[place].count("\\") % 2 and pieces[place + 1]:
                pieces[place] = pieces[place].rstrip() + "\n"
        return "".join(pieces)

    def options(self, node: Node | None, what: str, options: Mapping[str, Option]) -> Given:
        """Read a section whose keys are options of the command line."""
        given: dict[str, str | bool | tuple[str, ...]] = {}
        for name, (key, value) in self.pairs(node, what).items():
            typed = self.value(value, name)
            typed = os.path.expanduser(typed) if isinstance(typed, str) and typed.startswith("~/") else typed
            try:
                entry = as_given({name: typed}, options)
                for option, text in entry.items():
                    value_of(options[option], text)
            except BindlaunchError as error:
                self.fail(key, f"{what}: {error.message.text}", remedy=error.message.remedy)
            given.update(entry)
        return given

    def warn(self, node: Node, problem: str, *, remedy: str = "") -> None:
        self.warnings.warn(f"{self.path}, line {node.start_mark.line + 1}: {problem}", remedy=remedy)

    def fail(self, node: Node, problem: str, *, remedy: str = "") -> NoReturn:
        raise InputError(f"{self.path}, line {node.start_mark.line + 1}: {problem}", remedy=remedy)

    def _text(self, node: Node, what: str) -> str:
        self._visit(node)
        if lone_placeholder(node):
            return f"{{{self._word(node.value[0][0], what)}}}"
        return self._word(node, what)

    def _word(self, node: Node, what: str) -> str:
        if not isinstance(node, ScalarNode):
            self.fail(node, f"{what} must be a single value", remedy="quote it if it is text")
        if node.tag != _Loader.UNTAGGED and not node.tag.endswith((":str", ":int", ":float", ":bool", ":null")):
            self.fail(node, f"the tag {excerpt(node.tag)} is not supported", remedy="quote the value if it is text")
        if "\0" in node.value or re.search("[\ud800-\udfff]", node.value):
            self.fail(node, "a program's arguments cannot hold this character", remedy="remove it")
        if UNREADABLE in node.value:
            raise not_unicode(f"{self.path}, line {node.start_mark.line + 1}")
        self._visited += len(node.value) // 100
        return str(node.value)

    def _visit(self, node: Node) -> None:
        self._visited += 1
        if self._visited > MAX_VALUES:
            self.fail(
                node, f"with its aliases spelled out, the file has more than {MAX_VALUES} values", remedy="use ranges"
            )


def read_yaml(path: str, what: str) -> YamlFile:
    data = read_bytes(path, what, MAX_FILE_MIB)
    text = decode(data, path)
    if not (UNREADABLE in text and re.search(rb"(?m)^format: *[\"']?1\b", data)):
        return YamlFile(text, path)
    # Format 1 was released with this meaning, on which the ids of stored trials depend.
    file = YamlFile(decode(data.decode("cp1252", "replace").encode(), path), path)
    file.warnings.warn(f"{path} is not Unicode, which in format 1 means Windows-1252", remedy="save it as UTF-8")
    return file


def lone_placeholder(node: Node) -> str | None:
    """YAML takes an unquoted placeholder for a mapping."""
    is_one = isinstance(node, MappingNode) and len(node.value) == 1 and node.flow_style and node.value[0][1].value == ""
    return f"{{{node.value[0][0].value}}}" if is_one else None


def _with_plain_margins(line: str, tab_width: int) -> str:
    body = line.strip(f" \t{INVISIBLE}")
    if not body or line.startswith("```"):
        return ""
    return " " * len(line[: line.index(body)].replace("\ufeff", "").expandtabs(tab_width)) + body


def _with_plain_spaces(line: str) -> str:
    # Outside quotes, a tab or an odd space that follows YAML's punctuation, or comes before a comment, is a space.
    odd, blanks = rf"[\t{INVISIBLE}]", rf"[ \t{INVISIBLE}]{{0,{MAX_BLANKS}}}"
    pattern = rf"""("[^"]*"|'[^']*')|(?<=[:,\[-]) {{0,{MAX_BLANKS}}}{odd}{blanks}|{odd}{blanks}(?=[\],#])"""
    return re.sub(pattern, lambda found: found[1] or " ", line)


def _with_quoted_values_of(original: str, text: str) -> str:
    """Only YAML knows which quote marks enclose a value. Both texts have the same ones, so their pieces pair up."""
    if text == original:
        return text
    old, new = re.split("(?=[\"'])", original), re.split("(?=[\"'])", text)
    ends = list(accumulate(map(len, new)))
    for token in yaml.scan(text, _Loader):
        if getattr(token, "style", None) in ("'", '"'):
            inside = slice(bisect(ends, token.start_mark.index), bisect(ends, token.end_mark.index - 1))
            new[inside] = old[inside]
    return "".join(new)


class _Loader(yaml.SafeLoader):
    """Guesses no types, and refuses nesting before it can exhaust the stack."""

    UNTAGGED, FORCED_TEXT = "?", "tag:yaml.org,2002:str"

    def resolve(self, kind: object, value: object, implicit: object) -> str:
        return self.UNTAGGED

    def fetch_more_tokens(self) -> None:
        if self.flow_level + len(self.indents) > MAX_NESTING:
            raise yaml.MarkedYAMLError(problem=f"it nests more than {MAX_NESTING} deep", problem_mark=self.get_mark())
        super().fetch_more_tokens()
