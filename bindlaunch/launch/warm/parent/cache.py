"""What earlier runs of a program have taught. Nothing that goes wrong here may cost more than time."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys
from typing import NamedTuple

FORMAT = 1
LARGEST_BYTES = 4 << 20


class Learned(NamedTuple):
    modules: list[str]  # that ranks imported
    variables: list[str]  # that they set
    unsafe: dict[str, str]  # modules, each with the reason


class Cache:
    def __init__(self, *identity: object) -> None:
        homes = os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")
        home = next(filter(os.path.isabs, homes), os.devnull)  # a container's user may have no home
        key = hashlib.sha256(ascii((sys.executable, sys.version, _installed(), identity)).encode()).hexdigest()
        self._path = os.path.join(home, "bindlaunch", "warm", f"{key[:32]}.json")

    def read(self) -> Learned:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            with open(self._path, "rb") as file:
                stored = json.loads(file.read(LARGEST_BYTES))
            if stored["format"] == FORMAT:
                unsafe = {name: str(reason) for name, reason in stored["unsafe"].items()}
                return Learned(list(map(str, stored["modules"])), list(map(str, stored["variables"])), unsafe)
        return Learned([], [], {})

    def add(self, more: Learned) -> None:
        old = self.read()
        modules, variables = dict.fromkeys(old.modules + more.modules), {*old.variables, *more.variables}
        new = Learned(list(modules), sorted(variables), {**old.unsafe, **more.unsafe})
        draft = f"{self._path}.{os.urandom(6).hex()}"
        with contextlib.suppress(OSError):
            if new != old:
                os.makedirs(os.path.dirname(draft), 0o700, exist_ok=True)
                with open(draft, "x", encoding="ascii") as file:
                    json.dump({"format": FORMAT, **new._asdict()}, file)
                os.replace(draft, self._path)
        with contextlib.suppress(OSError):
            os.unlink(draft)


def _installed() -> list[str]:
    """The name of a distribution's folder holds its version."""
    names: list[str] = []
    for folder in sys.path:
        with contextlib.suppress(OSError):
            names += sorted(name for name in os.listdir(folder) if name.endswith((".dist-info", ".egg-info")))
    return names
