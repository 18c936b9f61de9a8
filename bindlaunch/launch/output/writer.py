"""Everything that the supervisor writes. Unless output is relayed, ranks write straight to our streams at no cost."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping

from bindlaunch.launch.loop import Loop
from bindlaunch.launch.output.console import Console
from bindlaunch.launch.output.text import last_lines
from bindlaunch.messages import message
from bindlaunch.notes import Message
from bindlaunch.options.supervision import Supervision
from bindlaunch.policies.plan import Plan, RankPlan

SHORTEST_FLUSH_S = 2.0
HURRIED_FLUSH_S = 1.0


class Output:
    def __init__(self, loop: Loop, plan: Plan, supervision: Supervision, run_folder: str | None) -> None:
        self._loop, self._grace_s = loop, supervision.grace_s
        self._console: Console | None = None
        self._relay = None
        self._suspended = False
        self.keeps_logs = run_folder is not None
        self.restore_limits: Callable[[], None] | None = None
        if supervision.relays or any(rank.folder for rank in plan.ranks):
            from bindlaunch.launch.output.relay import Relay  # a plain launch needs none of it

            self._relay = Relay(loop, self._opened_console(), plan, supervision, run_folder)
            self.restore_limits = self._relay.restore_limits

    def say(self, text: Message | str) -> None:
        self._opened_console().stderr.put(self, message(text))

    def rank_folder(self, rank: RankPlan, attempt: int) -> str | None:
        return self._relay.routes.log_folder(rank, attempt) if self._relay else None

    @contextlib.contextmanager
    def streams(self, rank: RankPlan, attempt: int, env: Mapping[str, str]) -> Iterator[Mapping[int, int]]:
        """Lend the descriptors that become the rank's standard output and error, if they are not ours."""
        if self._relay is None:
            yield {}
        else:
            with self._relay.pipes(rank, attempt, env) as pipes:
                yield pipes

    def silent_for_s(self) -> float:
        return 0.0 if self._relay is None or self._suspended else self._relay.silent_for_s()

    def is_starting(self) -> bool:
        return self._relay is not None and self._relay.is_starting()

    def suspended(self, is_suspended: bool) -> None:
        self._suspended = is_suspended
        if self._relay:
            self._relay.last_heard = time.monotonic()
        self.resize()  # a stopped job is not told of a new size

    def show_errors(self, rank: RankPlan) -> None:
        if self._relay:
            self._relay.show_errors(rank)

    def last_errors(self, rank: RankPlan) -> list[str] | None:
        """Return the last lines of the rank's standard error, or None if that does not pass through us."""
        if self._relay is None:
            return None
        streams = self._relay.streams_of(rank)
        return last_lines(streams[-1].tail) if streams else []

    def last_line(self, rank: RankPlan) -> str | None:
        """Return the line that the rank wrote last, to either stream."""
        streams = sorted(self._relay.streams_of(rank) if self._relay else [], key=lambda stream: stream.last_heard)
        lines = [line for stream in streams for line in last_lines(stream.tail)]
        return lines[-1] if lines else None

    def last_heard(self, rank: RankPlan) -> float | None:
        """Return when the rank last wrote, or else started, on the monotonic clock; None if that is not known."""
        streams = self._relay.streams_of(rank) if self._relay else []
        return max((stream.last_heard for stream in streams), default=None)

    def resize(self) -> None:
        """Give the ranks' terminals the size that ours has now."""
        if self._relay:
            self._relay.resize()

    def log_paths(self, rank: RankPlan) -> list[str]:
        return self._relay.log_paths(rank) if self._relay else []

    def end_attempt(self) -> None:
        if self._relay:
            self._relay.end_attempt()

    def flush(self, hurried: Callable[[], bool]) -> bool:
        """Wait while the reader makes progress: up to the grace period between bytes, or a moment if told to stop.

        Return False if output was lost and not even that could be said.
        """
        console = self._console
        if console is None:
            return True
        while (before := console.backlog_bytes) and not hurried():
            patience_s = max(self._grace_s, SHORTEST_FLUSH_S)
            if not self._loop.until(lambda: console.backlog_bytes < before or hurried(), patience_s):
                break
        if not self._loop.until(lambda: not console.backlog_bytes, HURRIED_FLUSH_S if hurried() else 0):
            self.say(f"dropped the last {console.backlog_bytes} bytes of output, which nobody was reading")
        return not console.stderr.backlog_bytes

    def _opened_console(self) -> Console:
        if self._console is None:
            self._console = Console(self._loop, self.say)
        return self._console
