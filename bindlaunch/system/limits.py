"""`--ulimit`. A limit is raised in the launcher, for the ranks to inherit, and lowered in the ranks alone."""

from __future__ import annotations

import resource
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from bindlaunch.messages import say

Limits = Iterable[tuple[str, "int | None"]]  # None is unlimited


def raise_limits(limits: Limits) -> None:
    """Go as far as we may, and say if that is less than was asked."""
    for name, kind, wanted, soft, hard in _with_current(limits):
        if _above(wanted, soft):
            try:
                resource.setrlimit(kind, (wanted, wanted if _above(wanted, hard) else hard))
            except (OSError, ValueError):
                resource.setrlimit(kind, (hard, hard))
                say(f"--ulimit {name}: raised to {hard}, the most that is allowed here")


def lowering_calls(limits: Limits) -> list[Callable[[], None]]:
    return [
        partial(resource.setrlimit, kind, (wanted, hard))
        for _, kind, wanted, soft, hard in _with_current(limits)
        if _above(soft, wanted)
    ]


def _with_current(limits: Limits) -> Iterator[tuple[str, int, int, int, int]]:
    for name, value in limits:
        kind = getattr(resource, f"RLIMIT_{name.upper()}")
        yield name, kind, resource.RLIM_INFINITY if value is None else value, *resource.getrlimit(kind)


def _above(one: int, other: int) -> bool:
    return other != resource.RLIM_INFINITY and (one == resource.RLIM_INFINITY or one > other)
