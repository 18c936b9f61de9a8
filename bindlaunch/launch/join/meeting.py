"""What a launcher brings to the other nodes of its job, and how long it waits for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from bindlaunch.errors import REFUSED
from bindlaunch.launch.join.letters import Note, Ready, Start, Verdict
from bindlaunch.policies.plan import Plan

FIRST_REMINDER_S, REMINDER_S = 10.0, 60.0  # of who is missing


class Patience(NamedTuple):
    join_s: float = 600.0  # for enough nodes to be there
    node_s: float = 30.0  # for a sign of life
    last_call_s: float = 10.0  # for further nodes, once there are enough

    @property
    def beat_s(self) -> float:
        return min(self.node_s / 5, 2.0)


class JoinWait:
    """One wait for missing nodes, with its reminders and its end."""

    def __init__(self, limit_s: float, now: float) -> None:
        self._limit_s, self._end, self._next_reminder = limit_s, now + limit_s, now + FIRST_REMINDER_S

    def news(self, missing: str, now: float) -> Verdict | Note | None:
        if now >= self._end:
            way_out = "check that each node runs its launcher and reaches the store, or wait longer"
            return Verdict(REFUSED, f"waited {self._limit_s:g} s (--join-timeout) in vain for {missing}; {way_out}")
        if now < self._next_reminder:
            return None
        self._next_reminder = now + REMINDER_S
        return Note(f"waiting up to {self._end - now:.0f} s more for {missing}")


class Meeting(NamedTuple):
    python: str  # the ranks', which has torch
    address: str  # of the store
    port: int
    job: str  # a digest that tells this job from another
    offer: Ready
    launchers: int | None  # how many a scheduler has started, so that no other will come
    patience: Patience
    free_port: Callable[[], int]
    plan_for: Callable[[Start], Plan]

    @property
    def endpoint(self) -> str:
        return f"[{self.address}]:{self.port}" if ":" in self.address else f"{self.address}:{self.port}"
