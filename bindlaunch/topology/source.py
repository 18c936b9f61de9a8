"""Where the probe reads from: the live machine, a folder, or files in memory. Paths have no leading slash."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping, Sequence

from bindlaunch.errors import InputError
from bindlaunch.idlist import parse_ids, parse_mask
from bindlaunch.topology.tools import ToolError, run_tool

NOTES = "notes"  # a capture's own remarks, one a line
MAX_FILE_BYTES = 4 << 20
MAX_LINKS = 40
TOOL_TIMEOUT_S = 20.0


class Source:
    """A captured machine. Links are followed here and not by the kernel, so that none leads outside the capture."""

    def __init__(self) -> None:
        self._resolved: dict[str, str | None] = {"": ""}

    def link_at(self, path: str) -> str | None:
        raise NotImplementedError

    def bytes_at(self, path: str) -> bytes | None:
        raise NotImplementedError

    def names_at(self, path: str) -> list[str] | None:
        raise NotImplementedError

    def resolve(self, path: str, depth: int = 0) -> str | None:
        """Return the path with no links in it, or None if they go round in a circle."""
        if path not in self._resolved:
            self._resolved[path] = None
            folder, _, name = path.rpartition("/")
            parent = self.resolve(folder, depth)
            if parent is not None and depth <= MAX_LINKS:
                self._resolved[path] = self._step(parent, name, depth)
        return self._resolved[path]

    def _step(self, parent: str, name: str, depth: int) -> str | None:
        if name in ("", "."):
            return parent
        if name == "..":
            return parent.rpartition("/")[0]
        path = f"{parent}/{name}" if parent else name
        target = self.link_at(path)
        if target is None:
            return path
        reached: str | None = "" if target.startswith("/") else parent
        for part in target.split("/"):
            if reached is not None:
                reached = self.resolve(f"{reached}/{part}" if reached else part, depth + 1)
        return reached

    def read(self, path: str) -> str | None:
        real = self.resolve(path)
        return _text(None if real is None else self.bytes_at(real))

    def names(self, path: str) -> list[str]:
        real = self.resolve(path)
        return [] if real is None else self.names_at(real) or []

    def is_folder(self, path: str) -> bool:
        real = self.resolve(path)
        return real is not None and self.names_at(real) is not None

    def opens(self, device_file: str) -> bool:
        """Say whether this job may use a file below /dev. A capture without that folder allows all."""
        folder, _, name = device_file.rpartition("/")
        return name in self.names(folder) or not self.is_folder("dev")

    def output(self, name: Sequence[str], argv: Sequence[str] | None = None) -> str:
        """Return what a vendor's tool prints. `argv` is how to run it, where that differs from its name."""
        recorded = self.read(command_path(name))
        if recorded is None:
            raise ToolError("is not recorded in the capture")
        return recorded

    def capacity(self, folder: str) -> int | None:
        """Return the size in bytes of the file system there."""
        return self.integer(capacity_path(folder))

    def integer(self, path: str, base: int = 10) -> int | None:
        try:
            return int((self.read(path) or "")[:32], base)
        except ValueError:
            return None

    def ids(self, list_path: str, mask_path: str | None = None) -> frozenset[int] | None:
        """Read a set of numbers from a list file or, as on old kernels, from a mask file."""
        for path, parse in ((list_path, parse_ids), (mask_path, parse_mask)):
            if path and (text := self.read(path)) is not None:
                try:
                    return parse(text)
                except InputError:
                    continue
        return None


def command_path(name: Sequence[str]) -> str:
    return "commands/" + "_".join(name)


def capacity_path(folder: str) -> str:
    return command_path(["size", *folder.split("/")])


def _text(data: bytes | None) -> str | None:
    return None if data is None else data.decode("utf-8", "replace").strip("\0\ufeff \t\r\n")


def _read_file(path: str, flags: int = 0) -> bytes:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | flags)
    try:
        data = chunk = os.read(descriptor, 8192)
        # Files in /proc come a page at a time, so only a read well short of a page is surely the last.
        while len(chunk) >= 2048 and len(data) < MAX_FILE_BYTES:
            chunk = os.read(descriptor, 65536)
            data += chunk
        return data
    finally:
        os.close(descriptor)


class FolderSource(Source):
    def __init__(self, root: str) -> None:
        super().__init__()
        self._root = root.rstrip("/") + "/"

    def link_at(self, path: str) -> str | None:
        try:
            return os.readlink(self._root + path)
        except (OSError, ValueError):
            return None

    def bytes_at(self, path: str) -> bytes | None:
        try:
            return _read_file(self._root + path)
        except (OSError, ValueError):
            return None

    def names_at(self, path: str) -> list[str] | None:
        try:
            return os.listdir(self._root + path)
        except (OSError, ValueError):
            return None

    def read(self, path: str) -> str | None:
        # Files are seldom links: trying the open first halves the number of system calls.
        folder, _, name = path.rpartition("/")
        parent = self.resolve(folder)
        if parent is None:
            return None
        try:
            return _text(_read_file(f"{self._root}{parent}/{name}", os.O_NOFOLLOW))
        except OSError as error:
            return super().read(path) if error.errno == errno.ELOOP else None
        except ValueError:
            return None


class LiveSource(FolderSource):
    def __init__(self) -> None:
        super().__init__("/")

    def read(self, path: str) -> str | None:
        return _text(self.bytes_at(path))

    def names(self, path: str) -> list[str]:
        return self.names_at(path) or []

    def opens(self, device_file: str) -> bool:
        # access(2) asks the device cgroup as open(2) does, but does not wake a sleeping GPU, which takes seconds.
        return os.access("/" + device_file, os.R_OK | os.W_OK)

    def output(self, name: Sequence[str], argv: Sequence[str] | None = None) -> str:
        return run_tool(argv or name, TOOL_TIMEOUT_S)

    def capacity(self, folder: str) -> int | None:
        try:
            size = os.statvfs("/" + folder)
        except OSError:
            return None
        return size.f_blocks * size.f_frsize or None  # a tmpfs without a limit says 0


class MemorySource(Source):
    def __init__(self, files: Mapping[str, bytes], links: Mapping[str, str], folders: Sequence[str] = ()) -> None:
        super().__init__()
        self._files, self._links = files, links
        self._folders: dict[str, set[str]] = {folder: set() for folder in folders}
        for path in (*files, *links, *folders):
            while path:
                path, _, name = path.rpartition("/")
                siblings = self._folders.setdefault(path, set())
                if name in siblings:
                    break
                siblings.add(name)

    def link_at(self, path: str) -> str | None:
        return self._links.get(path)

    def bytes_at(self, path: str) -> bytes | None:
        return self._files.get(path)

    def names_at(self, path: str) -> list[str] | None:
        return list(self._folders[path]) if path in self._folders else None
