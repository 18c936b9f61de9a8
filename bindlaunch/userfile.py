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

from bindlaunch.errors import InputError, LaunchError

MIB = 1 << 20
SMALL_FILE_BYTES = 1 << 14
PRIVATE, SHARED = 0o600, 0o666
UNREADABLE = "\ufffd"  # stands for bytes that are not Unicode


def decode(data: bytes, path: str) -> str:
    """Return the text of a file in UTF-8 or UTF-16, with Unix line ends.

    Nothing can tell a short file's code page, so other bytes become UNREADABLE. That does no harm in a comment, and a
    reader refuses it in a value, with `not_unicode`.
    """
    from json import detect_encoding  # a plain launch reads no file

    text = data.decode(detect_encoding(data), "replace").lstrip("\ufeff").rstrip("\x1a\0")
    if "\0" in text:
        raise InputError(f"{path} is not text in UTF-8 or UTF-16", remedy="is it the right file?")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def not_unicode(where: str) -> InputError:
    return InputError(
        f"{where}: this is neither UTF-8 nor UTF-16, and its code page cannot be told",
        remedy="save the file as UTF-8, or convert it: iconv -f WINDOWS-1252 -t UTF-8 (or -f GBK, BIG5, CP1251)",
    )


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
