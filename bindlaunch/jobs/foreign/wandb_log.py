"""The values that a run gave to `wandb.log()`, from the file that wandb keeps with or without a server.

That file is a LevelDB log of protobuf records. The few fields are read here, as wandb may be in another environment.
"""

from __future__ import annotations

import contextlib
import glob
import os
import struct
from collections.abc import Iterator

from bindlaunch.jobs.metrics import as_number

FILE_HEADER_BYTES, BLOCK_BYTES = 7, 1 << 15
CHUNK = struct.Struct("<IHB")  # checksum, length, and which part of a record follows
WHOLE, LAST = 1, 4
HISTORY, ITEM, KEY, NESTED_KEY, VALUE = 2, 1, 1, 2, 16  # the numbers of the fields


def find_log(folder: str, since: float) -> str | None:
    paths = glob.glob(os.path.join(glob.escape(folder), "wandb", "*run-*", "run-*.wandb"))
    return min((path for path in paths if os.path.getmtime(path) >= since), default=None)


class Logged:
    def __init__(self, name: str, path: str) -> None:
        self._name, self._path, self._offset, self._record = name.encode(), path, FILE_HEADER_BYTES, b""

    def new_numbers(self, is_complete: bool) -> Iterator[float]:
        for record in self._new_records():
            items = (item for history in _fields(record, HISTORY) for item in _fields(history, ITEM))
            for item in items:
                if b".".join([*_fields(item, KEY), *_fields(item, NESTED_KEY)]) == self._name:
                    texts = (text.decode(errors="replace").strip('"') for text in _fields(item, VALUE))
                    yield from (number for text in texts if (number := as_number(text)) is not None)

    def _new_records(self) -> Iterator[bytes]:
        with contextlib.suppress(OSError, struct.error), open(self._path, "rb") as log:
            while True:
                left = -self._offset % BLOCK_BYTES
                log.seek(self._offset + (left if left < CHUNK.size else 0))
                _, length, part = CHUNK.unpack(log.read(CHUNK.size))
                if len(data := log.read(length)) < length:
                    return
                self._offset, self._record = log.tell(), self._record + data
                if part in (WHOLE, LAST):
                    record, self._record = self._record, b""
                    yield record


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
