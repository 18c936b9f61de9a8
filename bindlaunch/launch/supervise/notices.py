"""USR1 and USR2 are notices for the ranks. Each is held until a rank has a handler, since it would kill the rank."""

from __future__ import annotations

import time
from collections.abc import Callable

from bindlaunch.errors import abridged
from bindlaunch.launch.loop import Loop
from bindlaunch.launch.process.status import signal_name
from bindlaunch.launch.process.tree import ProcessTree
from bindlaunch.notes import Message, remark, warning

RETRY_S = 0.2  # the kernel does not say when a process sets a handler
HOLD_S = 600.0


def post(number: int, ranks: list[str], tree: ProcessTree, loop: Loop, say: Callable[[Message], None]) -> None:
    give_up_at = time.monotonic() + HOLD_S

    def deliver() -> None:
        ranks[:] = [rank for rank in ranks if not tree.notify(rank, number)]
        if ranks and time.monotonic() < give_up_at:
            loop.call_soon(deliver, RETRY_S)
        elif ranks:
            say(warning(f"dropped {signal_name(number)}: {abridged(ranks)} set no handler in {HOLD_S:g} s"))

    deliver()
    if ranks:
        say(remark(f"holding {signal_name(number)} until there is a handler for it in {abridged(ranks)}"))
