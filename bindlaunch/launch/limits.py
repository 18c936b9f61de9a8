"""`--ulimit`: set this process's resource limits, which the ranks inherit."""

from __future__ import annotations

import contextlib
import resource


def set_limit(name: str, value: int | None) -> str | None:
    """Set a limit, None being unlimited, as far as we may. Return a note if that is less than was asked."""
    kind = getattr(resource, f"RLIMIT_{name.upper()}")
    hard = resource.getrlimit(kind)[1]
    wanted = resource.RLIM_INFINITY if value is None else value
    within_hard = hard == resource.RLIM_INFINITY or (value is not None and value <= hard)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(kind, (wanted, hard if within_hard else wanted))
        return None
    resource.setrlimit(kind, (hard, hard))
    return f"--ulimit {name}: raised to {hard}, the most that is allowed here"
