"""Read files as editors save them, and write files so that nobody sees half of one, or another's secret.

The rule for secrets: a file that holds a user's variables or arguments is either written with `private=True`, or has
them masked (`masking`). A value from --env, --env-file or a job file's `env` goes only into a private file, whatever
its name. All other files and folders follow the umask, so that a team can share logs and results.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from functools import cache

from bindlaunch.errors import InputError, LaunchError
from bindlaunch.messages import say
from bindlaunch.notes import warning

MIB = 1 << 20
SMALL_FILE_BYTES = 1 << 14
PRIVATE, SHARED = 0o600, 0o666
# Of several readings, the lowest wins. The library's own favourite for UTF-8 with an emoji can be Windows-1252.
ENCODINGS = {"utf_16": 0, "utf_8": 1, "cp1252": 2, "utf_16_le": 3, "utf_16_be": 3}
MOST_CHAOS = 1.5  # above any text, however odd, and below UTF-16 that is read byte by byte
_say_once = cache(say)


def decode(data: bytes, path: str) -> str:
    """Return the text, with Unix line ends."""
    from charset_normalizer import from_bytes

    readings = from_bytes(data, cp_isolation=list(ENCODINGS), threshold=MOST_CHAOS, preemptive_behaviour=False)
    if not readings:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252", remedy="save it as UTF-8")
    reading = min(readings, key=lambda each: ENCODINGS[each.encoding])
    if reading.encoding == "cp1252":
        _say_once(warning(f"{path} is not Unicode, and is read as Windows-1252", remedy="save it as UTF-8"))
    return str(reading).lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str, what: str, limit_mib: int) -> str:
    return decode(read_bytes(path, what, limit_mib), path)


def read_bytes(path: str, what: str, limit_mib: int) -> bytes:
    limit, data = limit_mib * MIB, bytearray()
    with os_errors(f"cannot read the {what} {path}"), open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size  # 0 for a pipe or a device, which may never end
        while max(size, len(data)) <= limit and (chunk := file.read(SMALL_FILE_BYTES)):
            data += chunk
    if max(size, len(data)) > limit:
        raise InputError(
            f"{path} is larger than {limit_mib} MiB, the limit for a {what}", remedy="is it the right file?"
        )
    return bytes(data)


def create(path: str, flags: int = os.O_WRONLY | os.O_EXCL, *, private: bool = False) -> int:
    """Open `path`, creating it if need be, and return the descriptor. A private file is never readable by others."""
    descriptor = os.open(path, flags | os.O_CREAT, PRIVATE if private else SHARED)
    if private and not flags & os.O_EXCL:  # it may have been there, with another mode
        with contextlib.suppress(OSError):  # some file systems have no modes
            os.fchmod(descriptor, PRIVATE)
    return descriptor


def replace(path: str, content: str | bytes, *, private: bool = False) -> None:
    """Give `path` this content in one step, keeping links to it, its owner and, unless it is private, its mode.

    A stream is written to.
    """
    data = content.encode("utf-8", "surrogateescape") if isinstance(content, str) else content
    with os_errors(f"cannot write {path}"):
        if _is_stream(path):
            with open(path, "ab") as stream:
                stream.write(data)
            return
        with draft_of(os.path.realpath(path)) as draft, open(create(draft, private=private), "wb") as file:
            with contextlib.suppress(OSError):  # there may be no old file, and some file systems have no owners
                old = os.stat(path)
                os.fchmod(file.fileno(), PRIVATE if private else stat.S_IMODE(old.st_mode))
                os.fchown(file.fileno(), old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
            file.write(data)


def holds_data(path: str) -> bool:
    """Say whether `replace` would destroy anything."""
    return os.path.isfile(path) and os.path.getsize(path) > 0 and not _is_stream(path)


def _is_stream(path: str) -> bool:
    """A device, a pipe, or an open descriptor such as /dev/stdout, even if the shell has pointed that at a file."""
    folder = os.path.realpath(os.path.dirname(path))
    return folder == "/dev" or folder.startswith("/proc/") or (os.path.exists(path) and not os.path.isfile(path))


@contextlib.contextmanager
def draft_of(path: str) -> Iterator[str]:
    """Yield the name of a file to write, which takes the place of `path` only if the block ends well."""
    draft = os.path.join(os.path.dirname(path), f".bindlaunch-{os.urandom(6).hex()}.tmp")
    try:
        yield draft
        os.replace(draft, path)
    except BaseException:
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


def absolute(path: str) -> str:
    try:
        return os.path.abspath(path)
    except FileNotFoundError as error:
        raise LaunchError("the working folder has been deleted", remedy="change to one that exists") from error
