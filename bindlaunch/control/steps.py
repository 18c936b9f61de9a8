"""Which step of its training a rank has reached, read from its output. When in doubt, that is unknown."""

from __future__ import annotations

import re

# Lightning's and any other bar of tqdm, in a unit that may be a step. It has no rate before its first update.
TQDM = r"(\d{1,15})/(\d{1,15}|\?) \[[\d:]+<[^,]+, +(\?|[\d.]+) ?(?:(?:it|batch|step)\w*/s|s/(?:it|batch|step))"
RICH = r"Epoch (\d{1,9})/-?\d+ +[━╸╺ -]+(\d{1,15})/(\d{1,15}) [\d:]+ •"  # Lightning's other bar
MEGATRON = r"\biteration +(\d{1,15})/ *\d+ \|"
TRAINER_LOG = "{'loss': "
MARKS = (b"/s", b"s/", b"iteration ", TRAINER_LOG.encode())  # output with none of these has no step
EPOCH = r"(?i)epoch[ :=\[#]*(\d{1,9})\b(?!%)"
TRAINING = r"(?i)train|epoch|loss|\bstep|\biter"
OTHER_WORK = r"(?i)\bval|eval|test|predict|sanity|load|sampl|generat|token|process|prepar|cach|scan|warm|finding"
MOST_BARS, MOST_STEPS = 64, 10**15


class Count:
    """One count of steps: a bar's, or that of a kind of line."""

    def __init__(self, now: float, total: int | None = None) -> None:
        self.total, self.began = total, now
        self.first: tuple[int, float] | None = None  # the step, and when it was seen
        self.last = 0, now
        self.stride = 0  # the least rise so far
        self.has_restarted = False  # as with each epoch, so it does not tell how far the training has come

    def note(self, step: int, now: float) -> bool:
        """Return whether the step is a new one. Workers that share a stream may be a little out of order."""
        has_fallen = step < min(self.last[0] / 2, self.last[0] - 1)
        if step < MOST_STEPS and (self.first is None or step > self.last[0] or has_fallen):
            self.has_restarted |= has_fallen
            if self.first and not has_fallen:
                self.stride = min(self.stride or MOST_STEPS, step - self.last[0])
            self.first, self.last = self.first or (step, now), (step, now)
            return True
        return False


class Bar(Count):
    def __init__(self, now: float, total: int, is_nested: bool) -> None:
        super().__init__(now, total)
        self.is_nested, self.is_training, self.drawn = is_nested, False, now

    @property
    def is_full(self) -> bool:
        return self.last[0] == self.total


class StepReader:
    def __init__(self, now: float) -> None:
        self._lines, self._epochs = Count(now), Count(now)
        self._epoch_size = 0
        self._resumed: tuple[int, float] | None = None  # the first batch of a Lightning that resumed within an epoch
        self._bars: dict[int, Bar] = {}  # by their totals
        self._has_rich_bar = False

    def note(self, step: int, now: float) -> bool:
        """Take a step that was given outright."""
        return self._lines.note(step, now)

    def read(self, line: str, now: float) -> bool:
        """Take a line, or one state of a bar. Return whether it has a new step."""
        if bar := re.search(TQDM, line):
            name = re.split(r" *(?:\d+%)?\|", line[: bar.start()], maxsplit=1)[0]
            step = None if bar[3] == "?" else int(bar[1])
            if re.search(OTHER_WORK, re.sub(r"(?i)\w+[ =:]+\d\S*", "", name)) or "DataLoader" in name:
                return False
            if bar[2] != "?":
                return self._read_bar(name, step, int(bar[2]), "loss" in line[bar.end() :], now)
            if step and name == "Training:":
                self._resumed = self._resumed or (step, now)
        elif found := re.search(MEGATRON, line):
            return self.note(int(found[1]), now)
        elif found := re.search(RICH, line):
            # Into a pipe it draws only its last state, which says nothing of when.
            is_live, self._has_rich_bar = self._has_rich_bar, True
            return is_live and self._read_epoch(int(found[1]), int(found[2]), int(found[3]), now)
        elif TRAINER_LOG in line and (outer := [each for each in self._bars.values() if not each.is_nested]):
            outer[-1].is_training = True
        return False

    def count(self, now: float) -> Count | None:
        """Return the count that is the training's, if it is clear which that is."""
        bars = list(self._bars.values())
        known = [self._lines, self._epochs, *(bar for bar in bars if bar.is_training)]
        counts = [each for each in known if each.first][:1] or [bar for bar in bars if self._may_train(bar, now)]
        return counts[0] if len(counts) == 1 and counts[0].first and not counts[0].has_restarted else None

    def _may_train(self, bar: Bar, now: float) -> bool:
        """A bar with no name is not the training if the job has gone on without it for longer than it ran."""
        went_on = now if bar.is_full else max(each.drawn for each in self._bars.values())
        return not bar.is_nested and went_on - bar.last[1] <= bar.last[1] - bar.began

    def _read_bar(self, name: str, step: int | None, total: int, has_loss: bool, now: float) -> bool:
        if epoch := re.search(EPOCH, name):
            return self._read_epoch(int(epoch[1]), step or 0, total, now)
        if total not in self._bars and len(self._bars) < MOST_BARS:
            self._bars[total] = Bar(now, total, not all(each.is_full or each.is_nested for each in self._bars.values()))
        if not (bar := self._bars.get(total)):
            return False
        bar.drawn = now
        bar.is_training |= has_loss or bool(re.search(TRAINING, name))
        bar.has_restarted |= step is None and bar.first is not None
        return bool(step and bar.note(step, now))

    def _read_epoch(self, epoch: int, batch: int, size: int, now: float) -> bool:
        if not batch:
            return False
        if self._resumed and epoch and not self._epochs.first:
            self._epochs.note((epoch - 1) * size + self._resumed[0], self._resumed[1])
        self._epochs.has_restarted |= self._epoch_size not in (0, size)
        self._epoch_size = size
        return self._epochs.note(epoch * size + batch, now)
