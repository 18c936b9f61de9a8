"""Ask for the dumps of PyTorch's flight recorder, find them and read them. All of it can block."""

from __future__ import annotations

import contextlib
import gc
import glob
import io
import os
import pickle
import re
import reprlib
import stat
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NoReturn

from bindlaunch import userfile
from bindlaunch.control.collectives import Call, Dump, Progress
from bindlaunch.environment.recorder import DUMP_VARIABLES, PIPE_VARIABLES
from bindlaunch.errors import InputError
from bindlaunch.idlist import MAX_ID, format_ids

LIMIT_MIB = 64
CLOCK_SLACK_S = 1.0
ANSWER_S = 5.0  # a rank looks at its pipe once a second
CALLS_BEFORE, CALLS_AFTER = 4, 12
Entry = Mapping[str, Any]


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def request_dumps(env: Mapping[str, str], ranks: Sequence[int], wait_s: float = ANSWER_S) -> dict[int, Dump]:
    """Have this node's ranks dump now. `env` is theirs. They go on running, and one without a pipe is left out."""
    began, dumps = time.time(), dict[int, Dump]()
    prefixes = {env[name] for name in DUMP_VARIABLES if env.get(name)} or _usual_prefixes()
    before = {path: _stamp(path) for rank in ranks for path in (f"{prefix}{rank}" for prefix in prefixes)}
    pipes = {env[name] for name in PIPE_VARIABLES if env.get(name)}
    asked = {rank for rank in ranks for pipe in pipes if _write_to(f"{pipe}{rank}.pipe")}
    while asked - dumps.keys() and time.time() < began + wait_s:
        time.sleep(0.05)
        for rank in asked - dumps.keys():
            for path in (f"{prefix}{rank}" for prefix in prefixes):
                if _stamp(path) not in (before[path], None):
                    with contextlib.suppress(InputError, OSError):  # it may be half written
                        dumps[rank] = _read(path, moving_after=began - CLOCK_SLACK_S)
                        os.unlink(path)  # the job may go on, and a later failure must not be judged by it
    return dumps


def dumps_between(prefixes: Iterable[str], owner: int, began: float, ended: float) -> Iterator[str]:
    """Every job writes to the same places, so a dump counts only if this user wrote it during this attempt."""
    for prefix in [*prefixes] or [*filter(None, map(os.environ.get, DUMP_VARIABLES)), *_usual_prefixes()]:
        for path in filter(os.path.isfile, glob.glob(glob.escape(prefix) + "[0-9]*")):
            info = os.stat(path)
            if info.st_uid == owner and began - CLOCK_SLACK_S <= info.st_mtime <= ended + CLOCK_SLACK_S:
                yield path


def read_dumps(paths: Iterable[str], notes: list[str]) -> dict[int, Dump]:
    """Return the dumps by the ranks that end their names. One that cannot be read gets a note."""
    dumps, was_collecting = {}, gc.isenabled()
    gc.disable()  # a dump is many small objects and no cycle, and looking for one would double the time
    for path in paths:
        try:
            if number := re.search(r"([0-9]{1,9})(\.pkl|\.pickle)?$", path):
                dumps[int(number[1])] = _read_once(path, _stamp(path))
        except InputError as error:
            notes.append(str(error))
    if was_collecting:
        gc.enable()
    return dumps


def _usual_prefixes() -> list[str]:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    names = (f"{cache}/torch/comm_lib", f"{cache}/torch/nccl", "/tmp/nccl", "/tmp/hccl")
    return [f"{name}_trace_rank_" for name in names]


def _stamp(path: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        info = os.stat(path)
        return info.st_mtime_ns, info.st_size
    return None


def _write_to(pipe: str) -> bool:
    """Opening fails at once if no rank reads the pipe."""
    with contextlib.suppress(OSError), open(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb", 0) as file:
        return stat.S_ISFIFO(os.fstat(file.fileno()).st_mode) and bool(file.write(b"1"))
    return False


@lru_cache(maxsize=4096)
def _read_once(path: str, stamp: object) -> Dump:
    """In a shared folder, every node's record leads to the dumps of all ranks."""
    return _read(path)


def _read(path: str, moving_after: float = float("inf")) -> Dump:
    data = userfile.read_bytes(path, "flight recorder dump", LIMIT_MIB)
    try:
        return _reduced(_PlainData(io.BytesIO(data)).load(), moving_after)
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{path} is no whole flight recorder dump, and is left out ({error!s:.100})") from error


def _reduced(document: Mapping[str, Any], moving_after: float) -> Dump:
    entries = document["entries"]
    listed = {_word(name): _ranks(str(each["ranks"])) for name, each in document.get("pg_config", {}).items() if name}
    by_group: dict[str | int, list[Entry]] = {}
    for entry in entries:
        group = entry["process_group"]
        by_group.setdefault(group[0] if isinstance(group, (tuple, list)) else group, []).append(entry)
    own = {_word(group): each for group, each in by_group.items()}
    counts = _counts(document.get("pg_status", {}), listed, own)
    groups, unfinished, peers = [], list[Entry](), set[int]()
    for group in {**listed, **own}:
        members, ids = listed.get(group, ((), ""))
        collectives = {_number(entry): entry for entry in own.get(group, ()) if not entry.get("is_p2p")}
        groups.append(
            _progress(group, ids, collectives) if collectives else Progress(group, ids, *counts.get(group, ()))
        )
        unfinished += [entry for number, entry in collectives.items() if number > groups[-1].completed][:1]
        for entry in _unfinished_transfers(own.get(group, ())):
            unfinished.append(entry)
            if (ends := re.search(r"(?:<-|->)(\d+)$", entry["profiling_name"])) and (members or group == "0"):
                peers.add(members[int(ends[1])] if members else int(ends[1]))
    first = min(unfinished, key=lambda entry: int(entry.get("record_id", 0)), default=None)
    oldest = next((group for group, each in own.items() if any(entry is first for entry in each)), None)
    is_moving = bool(entries) and int(entries[-1].get("time_created_ns", 0)) / 1e9 > moving_after
    return Dump(groups, sorted(peers), oldest, is_moving)


def _progress(group: str, members: str, collectives: Mapping[int, Entry]) -> Progress:
    """A dump may hold only the unfinished calls. Parts of a coalesced call never show as completed."""
    numbers = sorted(collectives)
    done = max((number for number in numbers if collectives[number]["state"] == "completed"), default=numbers[0] - 1)
    place = sum(number <= done for number in numbers)
    near = numbers[max(0, place - CALLS_BEFORE) : place + CALLS_AFTER]
    calls = [Call(number, _name(collectives[number]), _word(collectives[number]["state"])) for number in near]
    return Progress(group, members, numbers[-1], done, calls)


def _unfinished_transfers(entries: Sequence[Entry]) -> list[Entry]:
    """The sends and receives of a batch share its number, and only the batch's own entry shows its end."""
    transfers = [entry for entry in entries if entry.get("is_p2p")]
    done = {entry.get("p2p_seq_id") for entry in transfers if entry["state"] == "completed"}
    unfinished = (entry for entry in transfers if entry["state"] != "completed" and not entry.get("retired"))
    return [entry for entry in unfinished if entry.get("p2p_seq_id", -1) not in done]


def _counts(
    statuses: Mapping[Any, Entry], groups: Iterable[str], entries: Mapping[str, Sequence[Entry]]
) -> dict[str, tuple[int, int]]:
    """Return the last calls enqueued and completed, for the groups whose entries have dropped out of the ring.

    A status goes by the group's number within the process. Those rise with the groups' names, which count too.
    """
    names = sorted((name for name in groups if name.isdigit()), key=int)
    by_name = dict(zip(names, sorted(statuses, key=int)))
    known = ((by_name.get(name), each[0].get("pg_id")) for name, each in entries.items())
    if len(names) != len(statuses) or any(str(guess) != str(real) for guess, real in known):
        return {}
    keys = ("last_enqueued_collective", "last_completed_collective")
    numbers = {name: [max(0, int(statuses[key][each])) for each in keys] for name, key in by_name.items()}
    return {name: (enqueued, completed) for name, (enqueued, completed) in numbers.items()}


@lru_cache(maxsize=4096)
def _ranks(listed: str) -> tuple[Sequence[int], str]:
    """Every member of a group repeats the list."""
    ranks = [int(number) for number in re.findall(r"\d+", listed)]
    if max(ranks, default=0) > MAX_ID:
        raise ValueError(f"it names a rank beyond {MAX_ID}, the limit")
    return ranks, format_ids(ranks)


def _word(value: str | int) -> str:
    return value[:100] if isinstance(value, str) else str(int(value))


def _number(entry: Entry) -> int:
    return int(entry["collective_seq_id"] if "collective_seq_id" in entry else entry["seq_id"])


def _name(entry: Entry) -> str:
    """Only in an all-reduce must all ranks' sizes agree."""
    name = _word(entry["profiling_name"]).rpartition(":")[2]
    sizes = entry.get("input_sizes")
    return f"{name} of {reprlib.repr(sizes)}" if name == "all_reduce" and sizes else name
