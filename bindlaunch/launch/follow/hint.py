"""A Lightning script with several devices fails as one rank, because it wants to start its own."""

from __future__ import annotations

import contextlib
import re

from bindlaunch.job.cause import Ending
from bindlaunch.policies.plan import RankPlan

LIGHTNINGS_WORDS = "does not match the world size (1)"
WANTS_DEVICES = rb"(?s)lightning.*\bdevices\s*=\s*(?!1\b)"
MOST_BYTES = 1 << 20


def follow_hint(rank: RankPlan, ending: Ending) -> list[str]:
    if rank.env.get("WORLD_SIZE") != "1" or ending.status != 1:
        return []
    if ending.last_lines is not None:
        applies = any(LIGHTNINGS_WORDS in line.lower() for line in ending.last_lines)
    else:  # we did not see its words
        applies = any(_wants_devices(word) for word in rank.argv[:3] if word.endswith(".py"))
    return ["a Lightning script with several devices starts its own workers, so it needs --follow"] if applies else []


def _wants_devices(script: str) -> bool:
    with contextlib.suppress(OSError), open(script, "rb") as file:
        return bool(re.search(WANTS_DEVICES, file.read(MOST_BYTES)))
    return False
