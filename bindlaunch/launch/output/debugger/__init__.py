"""`breakpoint()` on any rank. This folder goes on the ranks' PYTHONPATH, so it holds nothing but the hook."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from functools import cache

HOOK = "bindlaunch_breakpoint.set_trace"


def with_debugger(env: Mapping[str, str]) -> Mapping[str, str]:
    """Add the variables that lead a rank's Python to the hook, where there is a terminal and the user has no other."""
    if not _keyboard() or (env.get("PYTHONBREAKPOINT") or HOOK) != HOOK:
        return env
    folder, path = os.path.dirname(__file__), env.get("PYTHONPATH", "")
    if folder not in path.split(os.pathsep):
        path = f"{path}{os.pathsep}{folder}" if path else folder
    return {**env, "PYTHONBREAKPOINT": HOOK, "PYTHONPATH": path, "BINDLAUNCH_TERMINAL": _keyboard()}


@cache
def _keyboard() -> str:
    with contextlib.suppress(OSError):
        return os.ttyname(0)
    return ""
