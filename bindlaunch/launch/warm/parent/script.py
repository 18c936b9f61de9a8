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
from typing import NoReturn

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
LIBRARY_FOLDER = re.compile(rf"{re.escape(os.path.dirname(os.__file__))}(/lib-dynload)?|.*/(site|dist)-packages")


class Script:
    def __init__(self, program: str, is_varying: Callable[[str], object]) -> None:
        # Each is a module or `module:attribute`, with the variables that the script has set before it: None if we
        # cannot know the value.
        self.imports: dict[str, dict[str, str | None]] = {}
        self.settings: dict[str, str | None] = {}
        self.set_later: set[str] = set()  # by functions, which may run at any time
        self.obstacle = ""  # a line whose effect on later imports we cannot tell
        self.is_cut_short = False
        variables = _Variables(is_varying, self.settings)
        self._os = SimpleNamespace(**{**vars(os), "environ": variables, "getenv": variables.get})
        self._seen: set[str] = set()
        self._setters: dict[str, str] = {}  # the text of each function that changes variables or the path
        self._libraries = list(filter(LIBRARY_FOLDER.fullmatch, sys.path))
        is_file = sys.argv[0] not in ("-m", "-c")
        home = os.path.dirname(os.path.realpath(program)) if is_file else os.getcwd()
        self._sys = SimpleNamespace(path=sys.path[:] if getattr(sys.flags, "safe_path", False) else [home, *sys.path])
        self._own_package = program.partition(".")[0] if sys.argv[0] == "-m" else None
        if self._own_package:
            self._follow(f"{program}.__main__", "__main__")
        else:
            self._read(os.path.abspath(program), "__main__", "", None if is_file else program)
        self.identity = os.path.abspath(program), self.imports, sorted(self.set_later)

    def is_library(self, name: str, module: object) -> bool:
        """sys.modules also holds aliases, proxies, and lazy modules, which a plain look would wake."""
        spec = (
            object.__getattribute__(module, "__dict__").get("__spec__") if type(sys) in type(module).__mro__ else None
        )
        return bool(spec and spec.name == name and spec.has_location and self._is_installed(spec.origin))

    def _is_installed(self, path: object) -> bool:
        return any(str(path).startswith(f"{folder}/") for folder in self._libraries)

    def is_own(self, name: str) -> bool:
        """Say whether a package or module comes from anywhere but the standard library and the installed ones."""
        spec = None if name in sys.builtin_module_names else PathFinder.find_spec(name, self._sys.path)
        if spec is None:  # an editable installation has a finder of its own
            others = (each for each in sys.meta_path if each is not PathFinder and not hasattr(each, "is_ours"))
            spec = next(
                filter(None, (each.find_spec(name, None) for each in others if hasattr(each, "find_spec"))), None
            )
        places = (spec.submodule_search_locations or [str(spec.origin)] * spec.has_location) if spec else []
        return name == self._own_package or not all(map(self._is_installed, places))

    def _follow(self, name: str, alias: str = "", attributes: Iterable[str] = ()) -> None:
        if not self.is_own(name.partition(".")[0]):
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
        path, parts = self._sys.path, name.split(".")
        for depth, part in enumerate(parts, 1):
            if not (spec := PathFinder.find_spec(part, path)):
                return
            path, spec.name = list(spec.submodule_search_locations or ()), ".".join(parts[:depth])
            yield spec

    def _read(self, path: str, name: str, package: str, text: str | None = None) -> None:
        self._seen.add(path)
        try:
            with warnings.catch_warnings(record=True):
                source = text or pathlib.Path(path).read_bytes()
                tree = ast.parse(source)
        except (OSError, SyntaxError, ValueError, RecursionError):
            return  # it is compiled, or the rank will say what is wrong with it
        for node in ast.walk(tree) if re.search("environ|sys.path|dotenv", str(source)) else ():
            if isinstance(node, ast.FunctionDef) and SETTING.search(body := ast.unparse(node)):
                self._setters[node.name] = body
                self.set_later.update(map("".join, NAMED_SETTING.findall(body)))
        builtins = {"str": str, "int": int, **{each.__name__: each for each in Warning.__subclasses__()}}
        modules = {"os": self._os, "sys": self._sys, "osp": os.path, "pathlib": pathlib, "Path": pathlib.Path}
        names = {**modules, "warnings": warnings, "__builtins__": builtins, "__file__": path, "__name__": name}
        self._walk(tree.body, path, package, names)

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
                self._walk([*node.body, *node.orelse, *node.finalbody], path, package, names)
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
        for each in ast.walk(node):
            if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
                names.pop(each.id, None)
        text += "".join(f"\n{self._setters.get(called, '')}" for called in re.findall(r"(\w+)\(", text))
        named = list(map("".join, NAMED_SETTING.findall(text)))
        self.settings.update(dict.fromkeys(named))
        if len(SETTING.findall(text)) > len(named):
            self.obstacle = self.obstacle or f"line {node.lineno} of {path}"
        return None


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
