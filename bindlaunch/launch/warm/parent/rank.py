"""Make a fork of the parent what a rank that was started cold would be."""

from __future__ import annotations

import ctypes
import io
import os
import re
import signal
import struct
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from .protocol import INHERITED, Document, as_bytes

PR_SET_PDEATHSIG, PR_SET_MM, PR_SET_MM_MAP = 1, 35, 14
PROT_NONE, MAP_PRIVATE = 0, 2
NEEDED_BY_PYTHON = re.compile(
    r"/lib-dynload/|/gconv/|/lib(ssl|crypto|z|zstd|bz2|lzma|ffi|expat|sqlite3|uuid|mpdec|readline|tinfow?|nss_\w+)\.so"
)
libc = ctypes.CDLL(None, use_errno=True)


def call(function: ctypes._NamedFuncPointer, *arguments: object) -> None:
    if function(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def read_own(name: str) -> bytes:
    with open(f"/proc/self/{name}", "rb", buffering=0) as file:
        return file.readall()


def shown_variables() -> dict[bytes, bytes]:
    return dict(entry.split(b"=", 1) for entry in read_own("environ").split(b"\0")[:-1])


def machine_code() -> set[str]:
    """Return the shared libraries that are loaded, but for Python's own modules and what they need of the system."""
    files = re.findall(rb"(?m) r-xp .*? (/.*\.so(?:\.\d+)*)$", read_own("maps"))
    return {file for file in map(os.fsdecode, files) if not NEEDED_BY_PYTHON.search(file)}


def show_as(words: Sequence[bytes], env: dict[bytes, bytes]) -> None:
    """Set what /proc gives as our command line and variables, by which `ps`, `check` and `why` know a rank."""
    command = b"".join(word + b"\0" for word in words)
    text = command + b"".join(b"%s=%s\0" % entry for entry in env.items())
    buffer = ctypes.create_string_buffer(text)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(buffer))
    stat = [b""] * 3 + read_own("stat").rpartition(b") ")[2].split()  # numbered as in proc(5)
    code_and_data, stack = [int(stat[field]) for field in (26, 27, 45, 46, 47)], int(stat[28])
    start, middle, end = (ctypes.addressof(buffer) + size for size in (0, len(command), len(text)))
    libc.sbrk.restype = ctypes.c_ulong
    places = *code_and_data, libc.sbrk(ctypes.c_long(0)), stack, start, middle, middle, end
    layout = struct.pack("12QIi", *places, 0, 0, -1)
    call(libc.prctl, PR_SET_MM, PR_SET_MM_MAP, layout, len(layout), 0)


def mark_as_warm() -> None:
    """Name an empty mapping for what the ranks inherit. That stays on the parent's NUMA node, as `check` must know."""
    size_kib = int(read_own("status").partition(b"RssAnon:")[2].split()[0])
    descriptor = libc.memfd_create(f"{INHERITED}{size_kib * 1024}".encode(), 0)
    call(libc.mmap, None, 1, PROT_NONE, MAP_PRIVATE, descriptor, 0)
    os.close(descriptor)


def become(request: Document, streams: Sequence[int], words: list[bytes], env: dict[bytes, bytes]) -> None:
    """`words` and `env` are those that the parent was started with. They become the rank's."""
    os.sched_setaffinity(0, request["cpus"])
    if request["memory"]:
        number, mode, bits, *mask = request["memory"]
        call(libc.syscall, number, mode, struct.pack(f"{len(mask)}L", *mask), bits)
    if request["folder"]:
        os.chdir(as_bytes(request["folder"]))
    take_streams(streams)
    arguments = list(map(as_bytes, request["arguments"]))
    for known in (sys.argv, getattr(sys, "orig_argv", [])):
        known.extend(map(os.fsdecode, arguments))
    words += arguments
    for name, value in request["changes"].items():
        for each in (env, os.environb):
            each.pop(as_bytes(name), None)
            each.update({} if value is None else {as_bytes(name): as_bytes(value)})
    show_as(words, env)


def die_with(supervisor: int) -> None:
    call(libc.prctl, PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != supervisor:
        os._exit(1)


def take_streams(descriptors: Sequence[int]) -> None:
    """Python has asked what kind of file each is. Log handlers hold these very objects, so they are set up anew."""
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    streams: list[Any] = [sys.__stdin__, sys.__stdout__, sys.__stderr__]
    for number, text in enumerate(streams):
        buffer, name = text.buffer, text.name
        raw = getattr(buffer, "raw", buffer)
        raw.__init__(number, raw.mode, closefd=False)
        raw.name, raw.seekable = name, io.FileIO(number, raw.mode, closefd=False).seekable  # it keeps its first answer
        if buffer is not raw:
            buffer.__init__(raw)
        by_line = not text.write_through and (number == 2 or os.isatty(number))
        text.__init__(buffer, text.encoding, text.errors, "\n", by_line, text.write_through)


def renew(modules: Mapping[str, Any]) -> None:
    """Replace what each process has of its own, and a fork copies. Python's `random` sees to itself."""
    if threading := modules.get("threading"):
        threading.main_thread()._native_id = os.getpid()
    if logging := modules.get("logging"):
        logging._startTime = time.time_ns() if isinstance(logging._startTime, int) else time.time()
    if numpy := modules.get("numpy.random"):
        numpy.seed()
    if torch := modules.get("torch"):
        torch.default_generator.seed()
    if processes := modules.get("multiprocessing.process"):
        processes.current_process().authkey = os.urandom(32)
        processes.ORIGINAL_DIR = os.getcwd()
