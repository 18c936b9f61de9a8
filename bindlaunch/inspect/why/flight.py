"""PyTorch's flight recorder: each rank dumps its last collectives as a pickle of plain data."""

from __future__ import annotations

import glob
import io
import os
import pickle
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from bindlaunch import userfile
from bindlaunch.errors import InputError, counted
from bindlaunch.job.cause import Cause, Ending
from bindlaunch.launch.output.record import DUMP_VARIABLES

LIMIT_MIB = 64
CLOCK_SLACK_S = 1.0


class Collective(NamedTuple):
    name: str
    is_complete: bool


History = dict[str, dict[int, Collective]]  # by the process group, then by the collective's number in it


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def dumps_between(prefixes: Iterable[str], owner: int, began: float, ended: float) -> Iterator[str]:
    """Every job writes to the same places, so a dump counts only if this user wrote it during this attempt."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    usual = [f"{cache}/torch/comm_lib_trace_rank_", f"{cache}/torch/nccl_trace_rank_", "/tmp/nccl_trace_rank_"]
    for prefix in [*prefixes] or [*filter(None, map(os.environ.get, DUMP_VARIABLES)), *usual]:
        for path in filter(os.path.isfile, glob.glob(glob.escape(prefix) + "[0-9]*")):
            info = os.stat(path)
            if info.st_uid == owner and began - CLOCK_SLACK_S <= info.st_mtime <= ended + CLOCK_SLACK_S:
                yield path


def recorded_cause(paths: Iterable[str], endings: Sequence[Ending], notes: list[str]) -> Cause | None:
    histories: dict[int, History] = {}
    for path in paths:
        try:
            if number := re.search(r"[0-9]{1,9}$", path):
                histories[int(number[0])] = _read(path, os.stat(path).st_mtime_ns)
        except InputError as error:
            notes.append(str(error))
    found = _other_collective(histories) or _lacking_collective(histories) or _lacking_dump(histories, endings)
    if found is None:
        return None
    rank, kind, text = found
    host = next((ending.host for ending in endings if ending.rank == rank), "another node")
    return Cause(rank, host, kind, f"{text}, by the flight recorder", False)


@lru_cache(maxsize=4096)
def _read(path: str, modified_ns: int) -> History:
    """In a shared folder, every node's record leads to the dumps of all ranks."""
    data, history = userfile.read_bytes(path, "flight recorder dump", LIMIT_MIB), History()
    try:
        for entry in _PlainData(io.BytesIO(data)).load()["entries"]:
            if not entry.get("is_p2p"):
                number = int(entry["collective_seq_id"] if "collective_seq_id" in entry else entry["seq_id"])
                history.setdefault(_group(entry), {})[number] = Collective(_name(entry), entry["state"] == "completed")
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{path} is no whole flight recorder dump, and is left out ({error!s:.100})") from error
    return history


def _group(entry: Mapping[str, Any]) -> str:
    group = entry["process_group"]
    name = group[0] if isinstance(group, (tuple, list)) else group
    return name if isinstance(name, str) else str(int(name))


def _name(entry: Mapping[str, Any]) -> str:
    """Only in an all-reduce must all ranks' sizes agree."""
    name: str = entry["profiling_name"].rpartition(":")[2]
    sizes = entry.get("input_sizes")
    return f"{name} of {reprlib.repr(sizes)}" if name == "all_reduce" and sizes else name


def _groups(histories: Mapping[int, History]) -> Iterator[tuple[str, dict[int, dict[int, Collective]]]]:
    """Every rank is in group 0. Who is in another shows only by its entries."""
    for group in sorted({group for history in histories.values() for group in history}):
        members = [rank for rank in sorted(histories) if group in histories[rank] or group == "0"]
        yield group, {rank: histories[rank].get(group, {}) for rank in members}


def _other_collective(histories: Mapping[int, History]) -> tuple[int, str, str] | None:
    for group, members in _groups(histories):
        for number in sorted({number for calls in members.values() for number in calls}):
            names = {rank: calls[number].name for rank, calls in members.items() if number in calls}
            (usual, count), *rarer = Counter(names.values()).most_common()
            if rarer:
                rank = next(rank for rank, name in names.items() if name != usual)
                where = f"collective {number} of group {group}"
                return rank, "mismatch", f"called {names[rank]} as {where}, and {counted(count, 'other')} {usual}"
    return None


def _lacking_collective(histories: Mapping[int, History]) -> tuple[int, str, str] | None:
    """A rank that waits in one group falls behind in others, so one that waits in none comes first."""
    behind: dict[int, str] = {}
    waiting = set()
    for group, members in _groups(histories):
        last = {rank: max(calls, default=0) for rank, calls in members.items()}
        lacked = min(last.values()) + 1
        ahead = [rank for rank, calls in members.items() if lacked in calls and not calls[lacked].is_complete]
        waiting.update(ahead)
        for rank in (rank for rank in members if ahead and last[rank] < lacked):
            what = f"collective {lacked} of group {group} ({members[ahead[0]][lacked].name})"
            behind[rank] = f"never began {what}, as {counted(len(ahead), 'other')} did"
    return min(
        ((rank, "missing-collective", text) for rank, text in behind.items()),
        key=lambda each: each[0] in waiting,
        default=None,
    )


def _lacking_dump(histories: Mapping[int, History], endings: Sequence[Ending]) -> tuple[int, str, str] | None:
    silent = [each.rank for each in endings if isinstance(each.rank, int) and each.rank not in histories]
    return (silent[0], "unresponsive", "alone wrote no dump") if histories and len(silent) == 1 else None
