"""Read the user's script and modules, without running them, for the libraries that they import and in what state."""

from __future__ import annotations

import ast
import contextlib
import os
import pathlib
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from importlib.machinery import ModuleSpec, PathFinder
from types import SimpleNamespace
from typing import NamedTuple, NoReturn

from .origins import Origins

LARGEST_MIB = 4

SETTING = re.compile(
    r"environ(\[.*\] \+?= |\.(setdefault|update|pop)\b| \|= )|del (os\.)?environ|putenv|load_dotenv|addsitedir"
    r"|sys\.path(\.(insert|append|extend)|(\[.*\])? \+?= )|sys\.modules\[.*\] = "
)
NAMED_SETTING = re.compile(r"environ(?:\['(\w+)'\] \+?= |\.(?:setdefault|pop)\('(\w+)')")
WARNING_FILTER = re.compile(r"warnings\.(filterwarnings|simplefilter)\(")
# A statement that uses no attribute but these changes nothing outside our stand-ins for `os` and `sys`.
HARMLESS = re.compile(
    r"environ|getenv|get|setdefault|update|pop|path|insert|append|extend|(abs|real|norm)path|(dir|base)name|join|sep|"
    r"pathsep|pardir|expanduser|Path|parents?|resolve|absolute|as_posix|cpu_count|filterwarnings|simplefilter"
)


class Obstacle(NamedTuple):
    """A place in the user's code whose effect on later imports we cannot tell."""

    place: str
    reason: str
    remedy: str = "import the libraries first"


class Script:
    def __init__(self, program: str, origins: Origins, is_varying: Callable[[str], object]) -> None:
        # Each is a module or `module:attribute`, with the variables that the script has set before it: None if we
        # cannot know the value.
        self.imports: dict[str, dict[str, str | None]] = {}
        self.settings: dict[str, str | None] = {}
        self.set_later: set[str] = set()  # by functions, which may run at any time
        self.obstacle: Obstacle | None = None
        self.is_cut_short = False  # a library is imported after the obstacle
        self._origins = origins
        variables = _Variables(is_varying, self.settings)
        self._os = SimpleNamespace(**{**vars(os), "environ": variables, "getenv": variables.get})
        self._seen: set[str] = set()
        self._setters: dict[str, str] = {}  # the text of each function that changes variables or the path
        if sys.argv[0] == "-m":
            self._follow(f"{program}.__main__", "__main__")
        else:
            self._read(os.path.abspath(program), "__main__", "", program if sys.argv[0] == "-c" else None)
        self.identity = os.path.abspath(program), self.imports, sorted(self.set_later)

    def _follow(self, name: str, alias: str = "", attributes: Iterable[str] = ()) -> None:
        if not self._origins.is_own(name.partition(".")[0]):
            self.is_cut_short |= bool(self.obstacle) and name.partition(".")[0] not in sys.modules
            for step in [] if self.obstacle else [name, *(f"{name}:{each}" for each in attributes if each != "*")]:
                self.imports.setdefault(step, dict(self.settings))
            return
        for module in (name, *(f"{name}.{each}" for each in attributes)):
            for spec in self._specs(module):
                if spec.origin and spec.origin.endswith(".py") and spec.origin not in self._seen:
                    is_main = alias and spec.submodule_search_locations is None
                    self._read(spec.origin, alias if is_main else spec.name, spec.parent or "")

    def _specs(self, name: str) -> Iterator[ModuleSpec]:
        """Yield those of its packages, then its own. importlib.util would run the packages."""
        path, parts = self._origins.sys.path, name.split(".")
        for depth, part in enumerate(parts, 1):
            if not (spec := PathFinder.find_spec(part, path)):
                return
            path, spec.name = list(spec.submodule_search_locations or ()), ".".join(parts[:depth])
            yield spec

    def _read(self, path: str, name: str, package: str, text: str | None = None) -> None:
        self._seen.add(path)
        if text is None and (path.endswith((".pyc", ".pyz", ".zip")) or not os.path.isfile(path)):
            return  # what we took out of a pipe, for one, would be lost to the rank
        if text is None and os.path.getsize(path) > LARGEST_MIB << 20:
            self.obstacle = self.obstacle or Obstacle(path, f"that file is larger than {LARGEST_MIB} MiB")
            return
        try:
            source = pathlib.Path(path).read_bytes() if text is None else os.fsencode(text)
            with warnings.catch_warnings(record=True):
                tree = ast.parse(source)
            if re.search(b"environ|sys.path|dotenv", source):
                self._note_setters(tree)
            self._walk(tree.body, path, package, self._stand_ins(path, name))
        except (OSError, SyntaxError):
            return  # the rank will say what is wrong with it
        except (RecursionError, MemoryError, ValueError):
            self.obstacle = self.obstacle or Obstacle(path, "that file is too intricate to follow")

    def _note_setters(self, tree: ast.AST) -> None:
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and SETTING.search(body := ast.unparse(node)):
                self._setters[node.name] = body
                self.set_later.update(map("".join, NAMED_SETTING.findall(body)))

    def _stand_ins(self, path: str, name: str) -> dict[str, object]:
        """Return the globals with which a harmless statement is tried."""
        builtins = {"str": str, "int": int, **{each.__name__: each for each in Warning.__subclasses__()}}
        paths = {"osp": os.path, "pathlib": pathlib, "Path": pathlib.Path}
        modules = {"os": self._os, "sys": self._origins.sys, "warnings": warnings, **paths}
        return {**modules, "__builtins__": builtins, "__file__": path, "__name__": name}

    def _walk(self, statements: list[ast.stmt], path: str, package: str, names: dict[str, object]) -> None:
        for node in statements:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._follow(alias.name)
            elif isinstance(node, ast.ImportFrom):
                base = package.rsplit(".", node.level - 1)[0] if node.level else None
                if module := ".".join(filter(None, (base, node.module))):
                    self._follow(module, attributes=[alias.name for alias in node.names])
            elif isinstance(node, ast.Try):
                before = dict(self.settings)
                self._walk([*node.body, *node.orelse], path, package, names)
                for handler in node.handlers:  # only the rank will know how far the body came
                    self.settings.update({name: None for name, _ in self.settings.items() - before.items()})
                    self._doubt(handler, path, names)
                self._walk(node.finalbody, path, package, names)
            elif isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
                self._walk(node.body if names["__name__"] == "__main__" else node.orelse, path, package, names)
            elif not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
                self._consider(node, path, names)

    def _consider(self, node: ast.stmt, path: str, names: dict[str, object]) -> None:
        text = ast.unparse(node)
        quiets_imports = WARNING_FILTER.match(text) and all(
            step.partition(":")[0] in sys.modules for step in self.imports
        )
        if isinstance(node, ast.Assign) or SETTING.search(text) or quiets_imports:
            attributes = [each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute)]
            with contextlib.suppress(Exception):
                if all(map(HARMLESS.fullmatch, attributes)) and not re.search(r"\b(while|for)\b|\*", text):
                    return exec(text, names)
        return self._doubt(node, path, names)

    def _doubt(self, node: ast.stmt | ast.ExceptHandler, path: str, names: dict[str, object]) -> None:
        """We cannot try this, so whatever it may change is unknown from here on."""
        text = ast.unparse(node)
        for each in ast.walk(node):
            if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
                names.pop(each.id, None)
        text += "".join(f"\n{self._setters.get(called, '')}" for called in re.findall(r"(\w+)\(", text))
        named = list(map("".join, NAMED_SETTING.findall(text)))
        self.settings.update(dict.fromkeys(named))
        if len(SETTING.findall(text)) > len(named):
            self.obstacle = self.obstacle or Obstacle(
                f"line {node.lineno} of {path}",
                "that changes variables or sys.path",
                "set them with --env or --env-file instead",
            )


class _Variables(MutableMapping[str, str]):
    """Stands for os.environ. It notes what is set, and raises on what only a rank can know."""

    def __init__(self, is_varying: Callable[[str], object], settings: dict[str, str | None]) -> None:
        self._is_varying, self._settings = is_varying, settings

    def __getitem__(self, name: str) -> str:
        if (value := self._settings.get(name)) is None and (name in self._settings or self._is_varying(name)):
            raise ValueError(name)
        return os.environ[name] if value is None else value

    def __setitem__(self, name: str, value: str) -> None:
        self._settings[name] = os.fspath(value)

    def _refuse(self, *_: object) -> NoReturn:
        raise ValueError

    __delitem__ = __iter__ = __len__ = _refuse
