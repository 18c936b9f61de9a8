"""What the ranks' output says of their progress: lines that match --progress, and steps."""

from __future__ import annotations

import re
from collections.abc import Callable

from bindlaunch.control.steps import MARKS, Count, StepReader
from bindlaunch.errors import InputError
from bindlaunch.idlist import whole_number
from bindlaunch.launch.output.text import plain_states
from bindlaunch.notes import Message, warning
from bindlaunch.patterns import cost_limit

LONGEST_LINE_BYTES = 1 << 12  # of an unfinished line, which is read again with its rest
MOST_READ_BYTES = 1 << 14  # from the end of a piece of output, for steps that no pattern names
SAME_BEAT_S = 0.02  # as when all ranks print a step
MOST_SHAPES = 64


class OutputReader:
    """Reads one attempt's output."""

    def __init__(self, pattern: re.Pattern[str] | None, say: Callable[[Message], None], learns: bool = False) -> None:
        """With `learns`, lines that differ from an earlier one only in their numbers are beats, as steps are."""
        self.pattern, self._say, self._learns = pattern, say, learns
        self._readers: dict[str, StepReader] = {}  # by rank
        self._unread: list[tuple[str, int, bytes, float]] = []
        self._unread_bytes = 0
        self._unfinished: dict[tuple[str, int], bytes] = {}
        self.last_output = self.last_step = 0.0  # when. A line that matches the pattern counts as a step
        self.beats, self.longest_pause_s, self._last_beat = 0, 0.0, 0.0
        self._shapes: set[tuple[str, bytes]] = set()

    def add(self, rank: str, stream: int, data: bytes, now: float) -> None:
        """Keep a piece for `catch_up`. Reading each as it comes, with cold caches, costs several times as much."""
        self._unread.append((rank, stream, data, now))
        self._unread_bytes += len(data)
        if self._unread_bytes > MOST_READ_BYTES:
            self.catch_up()

    def catch_up(self) -> None:
        pieces, self._unread, self._unread_bytes = self._unread, [], 0
        for piece in pieces:
            self.read(*piece)

    def read(self, rank: str, stream: int, data: bytes, now: float) -> None:
        self.last_output = now
        data = self._unfinished.pop((rank, stream), b"") + data
        if not data.endswith(b"\n"):
            end = data[-LONGEST_LINE_BYTES:]
            self._unfinished[rank, stream] = end[max(end.rfind(b"\n"), end.rfind(b"\r"), 0) :].lstrip(b"\n")
        reader = self._readers.get(rank) or self._readers.setdefault(rank, StepReader(now))
        if self.pattern:
            self._match(self.pattern, reader, data, now)
        if not (self.pattern and "step" in self.pattern.groupindex):
            end = data[-MOST_READ_BYTES:]
            lines = plain_states(end)[end != data :] if any(mark in end for mark in MARKS) else ()
            if sum(reader.read(line, now) for line in lines) and not self.pattern:
                self.last_step = now
        if self._learns and (self.last_step == now or (not self.last_step and self._recurs(rank, data))):
            self._beat(now)

    def beat_in_silence(self, now: float) -> None:
        """A main thread has written elsewhere, which is all the pace that a job with no output has."""
        if not (self.pattern or self.last_step):
            self._beat(now)

    def _beat(self, now: float) -> None:
        if self.beats and now - self._last_beat < SAME_BEAT_S:
            return
        self.longest_pause_s = max(self.longest_pause_s, now - self._last_beat if self.beats else 0)
        self.beats, self._last_beat = self.beats + 1, now

    def _recurs(self, rank: str, data: bytes) -> bool:
        shape = rank, data[-200:].translate(None, b"0123456789.+- \r\n")
        is_known = shape in self._shapes
        self._shapes = {shape} if len(self._shapes) >= MOST_SHAPES else self._shapes | {shape}
        return is_known and bool(shape[1])

    def count(self, now: float) -> Count | None:
        """Return the steps of the rank that has come farthest."""
        counts = filter(None, (reader.count(now) for reader in self._readers.values()))
        return max(counts, key=lambda count: count.last[0], default=None)

    def _match(self, pattern: re.Pattern[str], reader: StepReader, data: bytes, now: float) -> None:
        lines = plain_states(data)
        try:
            with cost_limit(pattern, "--progress"):
                matches = list(filter(None, map(pattern.search, lines)))
        except InputError as error:
            self.pattern, (_, text, remedy) = None, error.message
            return self._say(warning(f"{text}, so the job goes on without it", remedy=remedy))
        if matches:
            self.last_step = now
        if "step" not in pattern.groupindex:
            return None
        # A full buffer may cut a line within its number.
        is_cut = data[-1:].isdigit() and b"\r" not in data.rpartition(b"\n")[2]
        for match in matches:
            if not (is_cut and match.string is lines[-1] and match.end("step") == len(lines[-1])):
                step = whole_number(re.sub("[,_ ]", "", match["step"] or ""))
                if step is not None:
                    reader.note(step, now)
        return None
