"""Tell libraries, which the parent may load, from the user's own modules, which it never does."""

from __future__ import annotations

import os
import re
import sys
from importlib.machinery import PathFinder
from types import SimpleNamespace

LIBRARY_FOLDER = re.compile(rf"{re.escape(os.path.dirname(os.__file__))}(/lib-dynload)?|.*/(site|dist)-packages")


class Origins:
    def __init__(self, program: str) -> None:
        """`program` is the script, or what follows -m or -c."""
        self._libraries = list(filter(LIBRARY_FOLDER.fullmatch, sys.path))
        home = os.getcwd() if sys.argv[0] in ("-m", "-c") else os.path.dirname(os.path.realpath(program))
        # It stands for `sys`, with the path that the script will have.
        self.sys = SimpleNamespace(path=sys.path[:] if getattr(sys.flags, "safe_path", False) else [home, *sys.path])
        self._own_package = program.partition(".")[0] if sys.argv[0] == "-m" else None

    def is_own(self, name: str) -> bool:
        """Say whether a package or module comes from anywhere but the standard library and the installed ones."""
        spec = None if name in sys.builtin_module_names else PathFinder.find_spec(name, self.sys.path)
        if spec is None:  # an editable installation has a finder of its own
            others = (each for each in sys.meta_path if each is not PathFinder and not hasattr(each, "is_ours"))
            specs = (each.find_spec(name, None) for each in others if hasattr(each, "find_spec"))
            spec = next(filter(None, specs), None)
        places = (spec.submodule_search_locations or [str(spec.origin)] * spec.has_location) if spec else []
        return name == self._own_package or not all(map(self._is_installed, places))

    def libraries_since(self, known: set[str]) -> dict[str, str]:
        """Return the file of each library that is loaded, but for the `known` ones, to which all are then added."""
        files = {}
        for name, module in sys.modules.copy().items():
            # sys.modules also holds aliases, proxies, and lazy modules, which a plain look would wake.
            if name not in known and type(sys) in type(module).__mro__:
                spec = object.__getattribute__(module, "__dict__").get("__spec__")
                if spec and spec.name == name and spec.has_location and self._is_installed(spec.origin):
                    files[name] = spec.origin
            known.add(name)
        return files

    def _is_installed(self, path: object) -> bool:
        return any(str(path).startswith(f"{folder}/") for folder in self._libraries)
