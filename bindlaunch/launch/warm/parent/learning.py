"""In one rank, note what it imports beyond the parent, for the next run."""

from __future__ import annotations

import atexit
import os
import sys
import time

from .cache import Cache
from .script import Script

INTERVAL_S = 0.25


class Learner:
    """Jobs often end by a signal, so it writes while imports go on, and not only at the exit."""

    def __init__(self, cache: Cache, script: Script) -> None:
        self._cache, self._script = cache, script
        self._pid, self._due = os.getpid(), time.monotonic() + INTERVAL_S
        self._known, self._env = set(sys.modules), dict(os.environ)
        self._has_variables: list[str] = []
        sys.meta_path.insert(0, self)
        atexit.register(self._save)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if time.monotonic() > self._due:
            self._due = float("inf")
            self._save()
            self._due = time.monotonic() + INTERVAL_S

    def _save(self) -> None:
        if os.getpid() != self._pid:
            return
        new = {name: module for name, module in sys.modules.copy().items() if name not in self._known}
        self._known.update(new)
        modules = [name for name, module in new.items() if self._script.is_library(name, module)]
        changes = (
            name
            for name, value in dict(os.environ).items() - self._env.items()
            if value != self._script.settings.get(name)
        )
        variables = sorted(changes)
        if modules or variables != self._has_variables:
            self._cache.add(modules, variables, {})
            self._has_variables = variables
