"""The signs of life that cost next to nothing: which processes do a rank's work, and which of their threads write."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bindlaunch import processes

LOGGERS = ("wandb", "nvidia-smi", "tensorboard")  # how their processes' names begin


class Look(NamedTuple):
    """What a closer look has found, and what the next one compares with."""

    at: float = 0.0
    saves: Mapping[str, str] = {}
    written: int = 0  # bytes, to storage
    signs: Mapping[str, str] = {}
    is_saving: bool = False
    moves: bool = False


class Writers:
    def __init__(self) -> None:
        self._counts: dict[int, tuple[int, int]] = {}
        self._pythons: set[int] = set()  # the ranks that have no wrapper to look below

    def since_last_time(self, ranks: Sequence[int]) -> tuple[bool, bool]:
        """Say whether a main thread has written anything, and whether another thread of a Python has."""
        self._pythons = {pid for pid in ranks if pid in self._pythons or is_python(pid)}
        wrapped = programs([pid for pid in ranks if pid not in self._pythons])
        found = {**{pid: is_python(pid) for pid in wrapped}, **dict.fromkeys(self._pythons, True)}
        before, self._counts = self._counts, {pid: _bytes_written(pid, each) for pid, each in found.items()}
        pairs = [(counts, before.get(pid, (0, 0))) for pid, counts in self._counts.items()]
        return any(new[0] > old[0] for new, old in pairs), any(new[1] > old[1] for new, old in pairs)


def programs(roots: Sequence[int]) -> list[int]:
    """Return the topmost Pythons among these processes and their descendants, or with none, all of them."""
    pythons, others, waiting = [], [], list(roots)
    for pid in waiting:
        if processes.read(pid, "comm").startswith(LOGGERS):
            continue
        if is_python(pid):
            pythons.append(pid)
        else:
            others.append(pid)
            waiting += [child.pid for child in processes.children(pid)]
    return pythons or others


def is_python(pid: int) -> bool:
    return os.path.basename(processes.link(pid, "exe")).startswith("python")


def io_count(pid: int, file: str, name: str) -> int:
    return int(processes.read(pid, file).partition(f"{name}: ")[2].partition("\n")[0] or 0)


def _bytes_written(pid: int, counts_others: bool) -> tuple[int, int]:
    main = io_count(pid, f"task/{pid}/io", "wchar")
    return main, io_count(pid, "io", "wchar") - main if counts_others else 0
