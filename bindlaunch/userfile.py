"""Read files as editors save them, and write files so that nobody sees half of one."""

from __future__ import annotations

import codecs
import contextlib
import os
from collections.abc import Iterator

from bindlaunch.errors import InputError

MIB = 1 << 20
SMALL_FILE_BYTES = 1 << 14


def decode(data: bytes) -> str:
    """Return text with Unix line ends from UTF-8, UTF-16 or a Windows code page, with or without a byte-order mark."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    elif b"\0" in data[:2]:
        text = data.decode("utf-16-be" if data[0] == 0 else "utf-16-le", "replace")
    else:
        try:
            text = data.decode("utf-8")
        except UnicodeDecodeError:
            text = data.decode("cp1252", "replace")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str, what: str, limit_mib: int) -> str:
    with os_errors(f"cannot read the {what} {path}"), open(path, "rb") as file:
        data = file.read(SMALL_FILE_BYTES)  # a read allocates all that it asks for
        data += file.read(limit_mib * MIB) if len(data) == SMALL_FILE_BYTES else b""
    if len(data) > limit_mib * MIB:
        raise InputError(
            f"{path} is larger than {limit_mib} MiB, the limit for a {what}", remedy="is it the right file?"
        )
    return decode(data)


def replace(path: str, content: str | bytes) -> None:
    """Give `path` this content in one step. A device or a pipe, such as /dev/stdout, is simply written to."""
    data = content.encode("utf-8", "surrogateescape") if isinstance(content, str) else content
    in_place = os.path.islink(path) or (os.path.exists(path) and not os.path.isfile(path))
    draft = path if in_place else f"{path}.{os.getpid()}.tmp"
    with os_errors(f"cannot write {path}"):
        try:
            with open(draft, "wb") as file:
                file.write(data)
            if not in_place:
                os.replace(draft, path)
        except OSError:
            if not in_place:
                with contextlib.suppress(OSError):
                    os.unlink(draft)
            raise


def new_folder(stem: str) -> str:
    """Create `stem`, or `stem.2` and so on if that exists, so that no two callers get the same folder."""
    with os_errors(f"cannot create {stem}"):
        os.makedirs(os.path.dirname(stem) or ".", exist_ok=True)
        path, number = stem, 1
        while True:
            try:
                os.mkdir(path)
                return path
            except FileExistsError:
                number += 1
                path = f"{stem}.{number}"


@contextlib.contextmanager
def os_errors(attempt: str) -> Iterator[None]:
    """Turn the system's refusal of a path into our own error."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{attempt}: {error.strerror or error}", remedy="check the path, its permissions and the disk"
        ) from error
