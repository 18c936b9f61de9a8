"""A job's journal: a private file with one timed record on each line. A crash at any byte costs only the last line."""

import contextlib
import errno
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Optional

from bindlaunch import userfile
from bindlaunch.job.codec import decode_with_keys, encode, typed
from bindlaunch.job.events import AttemptEnded, JobEnded, Record

SUFFIX, LINK_SUFFIX = ".journal", ".link"  # a link leads to a journal that is kept elsewhere, as a trial's is
ID = r"[0-9]{8}-[0-9]{6}-[0-9a-f]{6}"
# Past the first size only the attempts' ends are added, and past the second only the job's.
DETAIL_BYTES, MOST_BYTES = 16 * userfile.MIB, 20 * userfile.MIB
MOST_JOURNALS, MOST_BYTES_IN_ALL = 1000, 256 * userfile.MIB
SMALL_BYTES = 1 << 15  # journals up to this size do not call for a look at the size of all


class Entry(NamedTuple):
    time: float
    node: str  # that sent it; empty for the coordinator's own records
    record: Record


def history_folder(env: Mapping[str, str]) -> Optional[str]:
    """Return where the user's journals are kept, if they are."""
    if chosen := env.get("BINDLAUNCH_HISTORY"):
        return None if chosen.lower() == "off" else os.path.expanduser(chosen)
    state = env.get("XDG_STATE_HOME", "")
    folder = os.path.join(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "bindlaunch")
    return folder if os.path.isabs(folder) else None


def append(path: str, offset: int, entries: Sequence[tuple[float, str, Record]]) -> int:
    """Write at `offset`, where the last call that succeeded has ended, and return the new end. This may block.

    The first entry is the job's start. It is written only to an empty file, as one is that was pruned meanwhile.
    """
    with open(userfile.create(path, os.O_WRONLY, private=True), "wb") as file:
        end = file.seek(min(offset, os.fstat(file.fileno()).st_size))
        for time, node, record in entries[bool(end) :]:
            line = encode(record, time=time, **({"from": node} if node else {}))
            limit = MOST_BYTES if isinstance(record, AttemptEnded) else DETAIL_BYTES
            if isinstance(record, JobEnded) or end + len(line) <= limit:
                end += file.write(line)
        return file.truncate()


def append_in_history(name: str, offset: int, entries: Sequence[tuple[float, str, Record]]) -> int:
    folder = _made_folder()
    end = append(os.path.join(folder, name + SUFFIX), offset, entries)
    if end > SMALL_BYTES or (not offset and _is_crowded(folder, SUFFIX)):
        prune(folder, SUFFIX)
    return end


def link_in_history(name: str, path: str) -> None:
    """Links are pruned by themselves, so that a sweep's trials push no other job out."""
    with contextlib.suppress(OSError):  # the journal is whole without it
        os.symlink(path, os.path.join(folder := _made_folder(), name + LINK_SUFFIX))
        if _is_crowded(folder, LINK_SUFFIX):
            prune(folder, LINK_SUFFIX)


def _made_folder() -> str:
    if not (folder := history_folder(os.environ)):
        raise OSError(errno.ENOENT, "there is no home folder", "~")
    os.makedirs(folder, 0o700, exist_ok=True)
    return folder


def _is_crowded(folder: str, suffix: str) -> bool:
    return sum(name.endswith(suffix) for name in os.listdir(folder)) > MOST_JOURNALS


def paths(folder: str, suffixes: Sequence[str] = (SUFFIX, LINK_SUFFIX)) -> list[str]:
    """The folder may be one in which the user keeps other files too."""
    ours = re.compile(f"{ID}({'|'.join(map(re.escape, suffixes))})")
    return [f"{folder}/{name}" for name in os.listdir(folder) if ours.fullmatch(name)]


def prune(folder: str, suffix: str) -> None:
    """Delete those that were written longest ago. A tenth more goes than must, so that few jobs have this to do."""
    found = []
    for path in paths(folder, [suffix]):
        with contextlib.suppress(OSError):  # another job may be pruning too
            status = os.lstat(path)
            found.append((status.st_mtime, status.st_size, path))
    most, total = MOST_JOURNALS * 9 // 10 if len(found) > MOST_JOURNALS else MOST_JOURNALS, 0
    for count, (_, size, path) in enumerate(sorted(found, reverse=True), 1):
        total += size
        if count > most or total > MOST_BYTES_IN_ALL - MOST_JOURNALS * SMALL_BYTES:
            with contextlib.suppress(OSError):
                os.unlink(path)


def entries_in(lines: Iterable[bytes]) -> Iterator[Entry]:
    """Pass over a line that is cut, or whose type a later release has added."""
    for line in lines:
        with contextlib.suppress(ValueError):
            record, keys = decode_with_keys(line, Record)
            yield Entry(typed(keys.get("time"), float), typed(keys.get("from", ""), str), record)


def lines(path: str) -> list[bytes]:
    return userfile.read_bytes(path, "journal", 2 * MOST_BYTES // userfile.MIB).splitlines()


def read(path: str) -> list[Entry]:
    return list(entries_in(lines(path)))
