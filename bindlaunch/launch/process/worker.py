"""The process of a rank, and what became of it."""

from __future__ import annotations

import time

from bindlaunch.launch.process.status import exit_status
from bindlaunch.policies.plan import RankPlan


class Worker:
    """The process of one rank in one attempt."""

    def __init__(self, rank: RankPlan, pid: int, error_file: str) -> None:
        self.rank, self.pid, self.error_file = rank, pid, error_file
        self.started = time.time()
        self.ended: float | None = None
        self.returncode: int | None = None  # negative for a signal
        self.peak_memory_bytes: int | None = None
        self.was_stopped = False  # by us, so however it ended is no failure

    @property
    def status(self) -> int | None:
        return None if self.returncode is None else exit_status(self.returncode)
