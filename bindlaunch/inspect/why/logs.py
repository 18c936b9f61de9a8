"""The account of a job that has no journal here: from its log, or from a folder of flight recorder dumps."""

from __future__ import annotations

import codecs
import io
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from bindlaunch import userfile
from bindlaunch.control.collectives import recorded_culprits
from bindlaunch.control.mixed_output import is_our_log, worker_endings
from bindlaunch.control.verdict import culprits
from bindlaunch.errors import InputError, counted
from bindlaunch.inspect.why.account import Account, Period
from bindlaunch.job.cause import Cause, Ending
from bindlaunch.launch.flight import read_dumps

RECORD = "run.json"
LIMIT_GIB = 64
PIECE_BYTES = 1 << 16
NEW_PIECES, LAST_PIECES = 48, 96
# Every error that the verdict knows has one of these, or is soon followed by one.
MARKS = (b"rror", b"Traceback", b"NCCL WARN", b"[E", b"exit", b"GPU node-", b"ERROR")
ERROR = re.compile(rb"Error\b.{0,40}")
DIGITS = b"0123456789"


def is_record(path: str) -> bool:
    """A record is one JSON object. A log of JSON lines, or one that begins with a configuration, names no format."""
    if os.path.basename(path) == RECORD:
        return True
    with userfile.os_errors(f"cannot read {path}"), open(path, "rb") as file:
        return bool(re.match(rb'\s*\{\s*"format": \d', file.read(100)))


def read_log(path: str) -> Account:
    text = "".join(_telling_pieces(path))
    endings = worker_endings(text, host="")
    found = [cause._replace(host=cause.host or None) for cause in culprits(endings)]
    if not found and is_our_log(text):
        raise InputError(
            f"{path} is the log of a job that bindlaunch ran, and no rank has failed in its last attempt",
            remedy="find the job with `bindlaunch history`, and `why ID` tells of all its attempts",
        )
    if not found:
        raise InputError(
            f"{path} is no run record, and as a log it shows no failure",
            remedy="name the log that holds the job's standard error, or the --log-dir of a job",
        )
    failed = [each for each in endings if each.status and not each.stopped]
    status = min(failed, key=lambda each: each.rank != found[0].rank).status
    # `stopped` says that bindlaunch has stopped a rank.
    shown = [
        each._replace(stopped=False, last_lines=[each.error.text] if each.error and each.error.text else None)
        for each in endings
        if each.status
    ]
    return Account(path, "", [], "failed", status, [Period("failed", status, found)], shown, [], [])


def dumps_in(folder: str) -> list[str]:
    """A dump is a pickle, and its name ends in its rank."""
    with userfile.os_errors(f"cannot read {folder}"):
        paths = [entry.path for entry in os.scandir(folder) if entry.is_file()]
        return sorted(path for path in paths if re.search(r"\d(\.pkl|\.pickle)?$", path) and _is_pickle(path))


def read_dump_folder(folder: str, paths: Sequence[str]) -> Account:
    notes: list[str] = []
    dumps = read_dumps(paths, notes)
    if not dumps:
        raise InputError(notes[0], remedy="copy the dumps again once the job has written them whole")
    if len(dumps) + len(notes) < len(paths):
        raise InputError(f"{folder} holds several dumps of one rank", remedy="give each job's dumps a folder")
    found = recorded_culprits(dumps, {})
    notes += [] if found else [f"no rank stands out in {counted(len(dumps), 'dump')}"]
    is_waiting = any(dump.oldest is not None for dump in dumps.values())
    state = "hung" if found or is_waiting else "stopped"
    return Account(folder, "", [], state, None, [Period(state, None, found)], [], [], notes)


def recorded_causes(paths: Iterable[str], endings: Sequence[Ending], notes: list[str]) -> list[Cause]:
    """Return the flight recorder's verdict on a job whose ranks are known."""
    hosts = {ending.rank: ending.host for ending in endings if isinstance(ending.rank, int)}
    return recorded_culprits(read_dumps(paths, notes), hosts)


def _is_pickle(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(1) == b"\x80"


def _telling_pieces(path: str) -> Iterator[str]:
    """Yield the parts of a log in which an error first appears, and the last ones that hold any, with their neighbours.

    So a log of any length is read once, at the speed of a search for a few words.
    """
    new: dict[int, bytes] = {}
    last: deque[tuple[int, bytes]] = deque(maxlen=LAST_PIECES)
    seen: set[bytes] = set()
    number, previous, was_new, was_marked = 0, b"", False, False
    for number, piece in enumerate(_pieces(path)):
        is_marked, is_new = any(mark in piece for mark in MARKS), False
        if is_marked and len(new) < NEW_PIECES:
            errors = set(b"\n".join(ERROR.findall(piece)).translate(None, DIGITS).split(b"\n")) - {b""}
            is_new = not errors <= seen
            seen |= errors
        if is_new or was_new:
            new.update({number - 1: previous, number: piece})
        if is_marked or was_marked:
            last.extend([(number, piece)] if was_marked else [(number - 1, previous), (number, piece)])
        previous, was_new, was_marked = piece, is_new, is_marked
    for _, piece in sorted({**new, **dict(last), number: previous}.items()):
        yield piece.decode(errors="replace")


def _pieces(path: str) -> Iterator[bytes]:
    """Yield whole lines, unless one is longer than a piece."""
    with userfile.os_errors(f"cannot read {path}"), open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > LIMIT_GIB << 30:
            raise InputError(f"{path} is larger than {LIMIT_GIB} GiB, the limit for a log", remedy="give its end")
        if file.peek(2)[:2] == b"\x1f\x8b":
            raise InputError(f"{path} is compressed", remedy="unpack it with gunzip")
        if file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):  # as PowerShell's > writes it
            text = io.TextIOWrapper(file, "utf-16", "replace", newline="")
            yield from iter(lambda: (text.read(PIECE_BYTES) + text.readline(PIECE_BYTES)).encode(), b"")
        else:
            pieces = iter(lambda: file.read(PIECE_BYTES) + file.readline(PIECE_BYTES), b"")
            yield from (piece.removeprefix(codecs.BOM_UTF8) for piece in pieces)
