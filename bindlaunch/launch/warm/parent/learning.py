"""In one rank, note what it imports beyond the parent, for the next run."""

from __future__ import annotations

import atexit
import os
import sys
import time

from .cache import Cache, Learned
from .origins import Origins

INTERVAL_S = 0.25


class Learner:
    """Jobs often end by a signal, so it writes while imports go on, and not only at the exit."""

    def __init__(self, cache: Cache, origins: Origins, foreseen: dict[str, str | None]) -> None:
        """`foreseen` has the variables that the parent knows the script to set."""
        self._cache, self._origins, self._foreseen = cache, origins, foreseen
        self._pid, self._due = os.getpid(), time.monotonic() + INTERVAL_S
        self._known, self._env = set(sys.modules), dict(os.environ)
        self._saved_variables: list[str] = []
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
        modules = list(self._origins.libraries_since(self._known))
        changes = dict(os.environ).items() - self._env.items()
        variables = sorted(name for name, value in changes if value != self._foreseen.get(name))
        if modules or variables != self._saved_variables:
            self._cache.add(Learned(modules, variables, {}))
            self._saved_variables = variables
