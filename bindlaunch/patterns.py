"""A limit on the user's regular expressions, one of which can take years on a short line."""

from __future__ import annotations

import contextlib
import re
import signal
from collections.abc import Iterator
from typing import NoReturn

from bindlaunch.errors import InputError

LIMIT_S = 0.25  # of CPU time


@contextlib.contextmanager
def cost_limit(pattern: re.Pattern[str], option: str, limit_s: float = LIMIT_S) -> Iterator[None]:
    """Raise InputError if the block takes too long. `re` runs signal handlers while it matches, in the main thread."""

    def give_up(*_: object) -> NoReturn:
        raise InputError(
            f"the pattern of {option} is too costly: it took over {limit_s:g} s on a few lines",
            remedy="avoid a repeat within a repeat, as in (a+)+",
        )

    earlier = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, limit_s)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier)
