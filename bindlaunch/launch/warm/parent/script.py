"""Find the libraries that a script imports first, without running it.

Nothing here works out what a statement does. It is enough to know whether a rank could run it twice, unnoticed.
"""

from __future__ import annotations

import ast
import os
import re
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from typing import NamedTuple

LARGEST_MIB = 4
STANDARD = os.path.dirname(os.__file__)
# These calls have no effect outside the process.
REPEATABLE = re.compile(
    r"(os\.)?(environ|getenv|path)(\.\w+)?|osp\.\w+|sys\.path\.\w+|warnings\.(filterwarnings|simplefilter)"
    r"|(logging\.)?getLogger|(pathlib\.)?Path(\(.*\)\.(resolve|absolute))?|str|int|len|(dataclasses\.)?dataclass"
)
IMPORTED, POSSIBLE, STATEMENT, EFFECT = "imported", "possible", "statement", "effect"


class Step(NamedTuple):
    """A library that is IMPORTED or POSSIBLE, a repeatable STATEMENT, or a place that may have an EFFECT."""

    kind: str
    name: str = ""
    attributes: tuple[str, ...] = ()  # of `from name import ...`


class Beginning(NamedTuple):
    first: list[Step]  # the imports that come before all else
    listed: list[str]  # torch if it is sure to be imported before any effect, or else numpy if it comes next
    obstacle: str  # what comes before an import of torch, if that is why it is not listed


def search_path(program: str) -> list[str]:
    """Return what sys.path will be. `program` is the script, or what follows -m or -c."""
    home = os.getcwd() if sys.argv[0] in ("-m", "-c") else os.path.dirname(os.path.realpath(program))
    return sys.path[:] if getattr(sys.flags, "safe_path", False) else [home, *sys.path]


def origin(name: str, path: list[str]) -> str:
    """Return where a top-level module would be imported from: nothing if it is absent, built in or frozen."""
    spec = None if name in sys.builtin_module_names else PathFinder.find_spec(name, path)
    if not spec:  # an editable installation has a finder of its own
        others = (each for each in sys.meta_path if each is not PathFinder and not hasattr(each, "is_ours"))
        spec = next(filter(None, (each.find_spec(name, None) for each in others if hasattr(each, "find_spec"))), None)
    places = ([spec.origin] if spec.has_location else spec.submodule_search_locations) if spec else None
    return next(iter(places or ()), None) or ""


def is_installed(file: str) -> bool:
    return bool(re.search("/(site|dist)-packages/", file))


def is_own(file: str) -> bool:
    return bool(file) and not is_installed(file) and not file.startswith(f"{STANDARD}/")


def beginning(program: str, path: list[str]) -> Beginning:
    first: list[Step] = []
    listed: list[str] = []
    is_first, obstacle = True, ""
    for step in _Reader(program, path).steps():
        package = step.name.partition(".")[0]
        if step.kind == EFFECT:
            obstacle = obstacle or f"{step.name} may have an effect before it is imported"
        elif package == "torch" and (obstacle or step.kind == IMPORTED):
            return Beginning(first, listed if obstacle else [package], obstacle)
        elif package == "numpy" and step.kind == IMPORTED and is_first:
            listed = [package]
        is_first = is_first and step.kind == IMPORTED and not listed
        first += [step] if is_first else []
    return Beginning(first, listed, "")


class _Reader:
    """Goes through the script and the user's own modules, in the order in which they run."""

    def __init__(self, program: str, path: list[str]) -> None:
        self._program, self._path = program, path
        self._seen: set[str] = set()

    def steps(self) -> Iterator[Step]:
        if sys.argv[0] == "-m":
            return self._own(f"{self._program}.__main__", IMPORTED)
        return self._file(self._program, "", IMPORTED, is_text=sys.argv[0] == "-c")

    def _file(self, file: str, package: str, kind: str, is_text: bool = False) -> Iterator[Step]:
        try:
            # What we took out of a pipe would be lost to the rank.
            if not (is_text or (os.path.isfile(file) and os.path.getsize(file) <= LARGEST_MIB << 20)):
                raise ValueError
            with warnings.catch_warnings(record=True), open(os.devnull if is_text else file, "rb") as source:
                tree = ast.parse(source.read() or (file if is_text else ""))
            for node in tree.body:
                yield from self._node(node, "the script" if is_text else file, package, kind)
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
            yield Step(EFFECT, file)

    def _node(self, node: ast.AST, file: str, package: str, kind: str) -> Iterator[Step]:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from self._import(Step(kind, alias.name))
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else None
            name = ".".join(filter(None, (base, node.module)))
            yield from self._import(Step(kind, name, tuple(alias.name for alias in node.names)))
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            called = [node.func] if isinstance(node, ast.Call) else getattr(node, "decorator_list", [])
            names = (ast.unparse(each.func if isinstance(each, ast.Call) else each) for each in called)
            is_patch = isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)
            if is_patch or not all(map(REPEATABLE.fullmatch, names)):
                yield Step(EFFECT, f"line {getattr(node, 'lineno', 1)} of {file}")
            yield Step(STATEMENT)
            for child in ast.iter_child_nodes(node):
                if not (isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)) and isinstance(child, ast.stmt)):
                    yield from self._node(child, file, package, POSSIBLE)

    def _import(self, step: Step) -> Iterator[Step]:
        package = step.name.partition(".")[0]
        is_the_program = sys.argv[0] == "-m" and package == self._program.partition(".")[0]
        if is_the_program or is_own(origin(package, self._path)):
            for name in (step.name, *(f"{step.name}.{each}" for each in step.attributes)):
                yield from self._own(name, step.kind)
        else:
            yield step

    def _own(self, name: str, kind: str) -> Iterator[Step]:
        for spec in self._specs(name):
            if spec.origin and spec.origin not in self._seen:
                self._seen.add(spec.origin)
                yield from self._file(spec.origin, spec.parent or "", kind)

    def _specs(self, name: str) -> Iterator[ModuleSpec]:
        """Yield those of its packages, then its own. importlib.util would run the packages."""
        parts = name.split(".")
        place = origin(parts[0], self._path)
        path = [os.path.dirname(place.removesuffix("/__init__.py"))] if place else []
        for depth, part in enumerate(parts, 1):
            if not (spec := PathFinder.find_spec(part, path)):
                if depth == 1:  # some finder of the user's knows where it is
                    yield ModuleSpec(name, None, origin=place or name)
                return
            path, spec.name = list(spec.submodule_search_locations or ()), ".".join(parts[:depth])
            yield spec
