"""Find programs as a shell does."""

from __future__ import annotations

import os
from collections.abc import Iterator

NOT_EXECUTABLE, NOT_FOUND = 126, 127


def candidates(name: str) -> Iterator[str]:
    """Yield the existing files that `name` may stand for."""
    paths = [name] if "/" in name else [os.path.join(folder or ".", name) for folder in os.get_exec_path()]
    return (path for path in paths if name and os.path.exists(path))


def is_program(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def find_program(name: str) -> str | None:
    return next(filter(is_program, candidates(name)), None)
