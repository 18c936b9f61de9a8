"""What earlier runs of a program have taught. Nothing that goes wrong here may cost more than time."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys

FORMAT = 1
LARGEST_BYTES = 4 << 20


class Cache:
    def __init__(self, *identity: object) -> None:
        home = os.environ.get("XDG_CACHE_HOME", "")
        folder = os.path.join(home if os.path.isabs(home) else os.path.expanduser("~/.cache"), "bindlaunch", "warm")
        key = hashlib.sha256(ascii((sys.executable, sys.version, _installed(), identity)).encode()).hexdigest()
        self._path = os.path.join(folder, f"{key[:32]}.json")

    def read(self) -> tuple[list[str], list[str], dict[str, str]]:
        """Return the modules that ranks imported, the variables that they set, and why some modules are unsafe."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            with open(self._path, "rb") as file:
                stored = json.loads(file.read(LARGEST_BYTES))
            if stored["format"] == FORMAT:
                unsafe = {name: str(reason) for name, reason in stored["unsafe"].items()}
                return list(map(str, stored["modules"])), list(map(str, stored["variables"])), unsafe
        return [], [], {}

    def add(self, modules: list[str], variables: list[str], unsafe: dict[str, str]) -> None:
        old = self.read()
        new = list(dict.fromkeys(old[0] + modules)), sorted({*old[1], *variables}), {**old[2], **unsafe}
        draft = f"{self._path}.{os.urandom(6).hex()}"
        with contextlib.suppress(OSError):
            if new != old:
                os.makedirs(os.path.dirname(draft), 0o700, exist_ok=True)
                with open(draft, "x", encoding="ascii") as file:
                    json.dump({"format": FORMAT, **dict(zip(("modules", "variables", "unsafe"), new))}, file)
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
