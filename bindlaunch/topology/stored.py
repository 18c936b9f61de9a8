"""Open what `--topology` names: a folder, a tar archive or hwloc XML."""

from __future__ import annotations

import io
import json
import os
import posixpath
import tarfile
from typing import IO, Any

from bindlaunch.errors import InputError, excerpt
from bindlaunch.topology.source import MAX_FILE_BYTES, FolderSource, MemorySource, Source
from bindlaunch.userfile import MIB, os_errors, read_text

FORMAT = 1
MANIFEST = "bindlaunch.json"
MAX_XML_MIB = 64
BEFORE_XML = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"  # blanks and byte-order marks, in any of our encodings
MAX_UNPACKED_MIB = 256
MAX_MEMBERS = 200_000
MAX_PATH_LENGTH = 1024
WAY_OUT = "--topology takes the output of `bindlaunch capture`, `hwloc-gather-topology` or `lstopo --of xml`"


def open_stored(path: str) -> Source:
    if os.path.isdir(path):
        source: Source = FolderSource(os.path.join(path, _top(FolderSource(path), path)))
    else:
        with os_errors(f"cannot read the topology {path}"), open(path, "rb") as file:
            start = file.read(512)
            if start.lstrip(BEFORE_XML).startswith(b"<"):
                from bindlaunch.topology.hwloc import source_from_xml

                return source_from_xml(read_text(path, "topology", MAX_XML_MIB), path)
            file.seek(0)
            source = _unpack(_decompressed(file, start), path)
    version = manifest(source).get("format", FORMAT)
    if version != FORMAT:
        raise InputError(
            f"{path} is a capture of format {excerpt(version)}, and this is format {FORMAT}",
            remedy="upgrade bindlaunch",
        )
    return source


def manifest(source: Source) -> dict[str, Any]:
    """Return what one of our own captures says about itself."""
    try:
        content = json.loads(source.read(MANIFEST) or "{}")
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def _top(source: Source, path: str) -> str:
    """Return the folder that holds sys/: the top, or one below it."""
    tops = [
        name for name in sorted(source.names("")) if source.link_at(name) is None and source.is_folder(f"{name}/sys")
    ]
    if source.is_folder("sys"):
        return ""
    if len(tops) != 1:
        raise InputError(f"{path} holds {'several machines' if tops else 'no sys/ folder'}", remedy=WAY_OUT)
    return tops[0]


def _decompressed(file: IO[bytes], start: bytes) -> IO[bytes] | io.BufferedIOBase:
    if start.startswith(b"\x1f\x8b"):
        import gzip

        return gzip.GzipFile(fileobj=file)
    if start.startswith(b"BZh"):
        import bz2

        return bz2.BZ2File(file)
    if start.startswith(b"\xfd7zXZ"):
        import lzma

        return lzma.LZMAFile(file)
    return file


class _Metered(io.RawIOBase):
    """Counts what is unpacked, because even a tar header can be made to swell without end."""

    def __init__(self, stream: IO[bytes] | io.BufferedIOBase, path: str) -> None:
        self._stream, self._path = stream, path
        self.total = self.since_member = 0

    def read(self, size: int = -1) -> bytes:
        data = self._stream.read(size)
        self.total += len(data)
        self.since_member += len(data)
        self.expect(0)
        return data

    def expect(self, size: int) -> None:
        if self.total + size > MAX_UNPACKED_MIB * MIB or self.since_member + size > 2 * MAX_FILE_BYTES:
            raise InputError(
                f"{self._path} unpacks to more than {MAX_UNPACKED_MIB} MiB, or has a file of more than "
                f"{2 * MAX_FILE_BYTES // MIB} MiB",
                remedy=WAY_OUT,
            )


def _unpack(stream: IO[bytes] | io.BufferedIOBase, path: str) -> Source:
    """Read the archive into memory; nothing of it reaches the disk."""
    files: dict[str, bytes] = {}
    links: dict[str, str] = {}
    folders: list[str] = []
    metered = _Metered(stream, path)
    try:
        with tarfile.open(fileobj=metered, mode="r|") as archive:
            for count, member in enumerate(archive):
                metered.since_member = 0
                metered.expect(member.size)
                if count >= MAX_MEMBERS:
                    raise InputError(f"{path} has more than {MAX_MEMBERS} files", remedy=WAY_OUT)
                name = _inside(member.name, path)
                if member.issym():
                    _inside(posixpath.join(posixpath.dirname(name), member.linkname), path, name)
                    links[name] = member.linkname
                elif member.islnk():
                    files[name] = files.get(_inside(member.linkname, path, name), b"")
                elif member.isdir():
                    folders.append(name)
                else:
                    content = archive.extractfile(member) if member.isfile() else None
                    files[name] = content.read() if content else b""
        while metered.read(65536):  # the checksum comes last
            pass
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each decompressor has exceptions of its own
        raise InputError(f"{path} is cut short, damaged or no topology at all ({error})", remedy=WAY_OUT) from error
    top = _top(MemorySource(files, links, folders), path)
    prefix = f"{top}/" if top else ""
    return MemorySource(
        {name[len(prefix) :]: data for name, data in files.items() if name.startswith(prefix)},
        {name[len(prefix) :]: target for name, target in links.items() if name.startswith(prefix)},
        [name[len(prefix) :] for name in folders if name.startswith(prefix)],
    )


def _inside(name: str, path: str, link: str | None = None) -> str:
    normal = posixpath.normpath(name)
    if normal.startswith(("/", "../")) or normal == ".." or len(name) > MAX_PATH_LENGTH:
        raise InputError(f"{path}: {excerpt(link or name)} points outside the archive", remedy=WAY_OUT)
    return "" if normal == "." else normal
