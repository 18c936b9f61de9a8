"""A run's history and summary, from the file that wandb keeps with or without a server.

That file is a LevelDB log of protobuf records. The few fields are read here, as wandb may be in another environment.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import struct
import zlib
from collections.abc import Iterator

from bindlaunch.jobs.metrics import Reading, as_number

FILE_HEADER_BYTES, BLOCK_BYTES = 7, 1 << 15
CHUNK = struct.Struct("<IHB")  # checksum, length, and which part of a record follows
WHOLE, LAST = 1, 4
HISTORY, SUMMARY, ITEM, KEY, NESTED_KEY, VALUE, SWEEP_ID = 2, 3, 1, 1, 2, 16, 12  # the numbers of the fields


def find_logs(folder: str, since: float = 0) -> list[str]:
    """Return the files of a trial's runs, the first run first."""
    paths = glob.glob(os.path.join(glob.escape(folder), "wandb", "*run-*", "run-*.wandb"))
    return sorted((path for path in paths if os.path.getmtime(path) >= since), key=os.path.dirname)


class Logged:
    def __init__(self, name: str, path: str) -> None:
        self._name, self._path, self._offset, self._record = name, path, FILE_HEADER_BYTES, b""

    def new_numbers(self) -> Iterator[float]:
        """Yield what the run has given to `wandb.log()` since the last call."""
        for record in self._new_records():
            yield from (each for value in self._values(record, HISTORY) if (each := _reading(value).number) is not None)

    def summary(self) -> Reading | None:
        """Return what W&B ranks the run by: the value that was last logged or set, or that `define_metric` chose."""
        last, is_defined = None, False
        for record in self._new_records():
            for value in self._values(record, SUMMARY):
                is_defined = isinstance(value, dict) and len(value) == 1  # such as {"max": 0.9}
                last = _reading(next(iter(value.values())) if isinstance(value, dict) and is_defined else value)
            for value in () if is_defined else self._values(record, HISTORY):
                last = _reading(value)
        return last

    def _values(self, record: bytes, kind: int) -> Iterator[object]:
        """A dotted name may also lead into a dictionary."""
        for item in (item for message in _fields(record, kind) for item in _fields(message, ITEM)):
            key = b".".join([*_fields(item, KEY), *_fields(item, NESTED_KEY)]).decode(errors="replace")
            if f"{self._name}.".startswith(f"{key}."):
                with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
                    value = json.loads(b"".join(_fields(item, VALUE)))
                    for part in self._name[len(key) :].split(".")[1:]:
                        value = value[part]
                    yield value

    def _new_records(self) -> Iterator[bytes]:
        for start, part, data in _chunks(self._path, self._offset):
            self._offset, self._record = start + CHUNK.size + len(data), self._record + data
            if part in (WHOLE, LAST):
                record, self._record = self._record, b""
                yield record


def leave_sweep(path: str, sweep_id: str) -> None:
    """Blank a run's sweep id, for `wandb sync` is refused if the server does not know the sweep.

    The id's field becomes several empty ones of the same total length, so that nothing in the file moves.
    """
    tag = SWEEP_ID << 3 | 2
    field = bytes([tag, len(sweep_id)]) + sweep_id.encode()
    for start, part, data in _chunks(path, FILE_HEADER_BYTES):
        if field in data:
            data = data.replace(field, bytes([tag, 0]) * (len(field) // 2))
            with contextlib.suppress(OSError), open(path, "r+b") as log:
                log.seek(start)
                log.write(CHUNK.pack(zlib.crc32(bytes([part]) + data), len(data), part) + data)


def _reading(value: object) -> Reading:
    text = value if isinstance(value, str) else json.dumps(value)  # older releases of wandb write "NaN" as text
    return Reading(as_number(text), text)


def _chunks(path: str, offset: int) -> Iterator[tuple[int, int, bytes]]:
    """Yield where each whole chunk starts, which part of a record it is, and its data."""
    with contextlib.suppress(OSError, struct.error), open(path, "rb") as log:
        while True:
            left = -offset % BLOCK_BYTES
            start = log.seek(offset + (left if left < CHUNK.size else 0))
            _, length, part = CHUNK.unpack(log.read(CHUNK.size))
            if len(data := log.read(length)) < length:
                return
            offset = log.tell()
            yield start, part, data


def _fields(message: bytes, number: int) -> Iterator[bytes]:
    """Yield the contents of a protobuf message's texts or inner messages that have this number."""
    place = 0
    while place < len(message):
        tag, place = _varint(message, place)
        if tag & 7 in (0, 2):
            size, place = _varint(message, place)
            if tag == number << 3 | 2:
                yield message[place : place + size]
            place += size if tag & 7 else 0
        else:
            place += 8 if tag & 7 == 1 else 4


def _varint(data: bytes, start: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    return 0, len(data)
