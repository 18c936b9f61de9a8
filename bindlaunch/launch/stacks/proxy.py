"""Let py-spy read a process that only our parent may attach to.

Under Yama's ptrace_scope=1, the default on Ubuntu, only a process's ancestors may open its memory. The supervisor is
one, but a py-spy that it starts is not, and PR_SET_PTRACER in a rank would not pass to the rank's children. So the
supervisor opens /proc/PID/mem, and seccomp hands us py-spy's reads, which we answer from that one descriptor.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import struct

SYSTEM_CALLS = {"x86_64": (317, 310), "aarch64": (277, 270)}  # seccomp, process_vm_readv
PR_SET_NO_NEW_PRIVS, SET_MODE_FILTER, NEW_LISTENER = 38, 1, 8
LOAD, JUMP_IF_EQUAL, RETURN, NOTIFY, ALLOW = 0x20, 0x15, 0x06, 0x7FC00000, 0x7FFF0000
RECEIVE, SEND = 0xC0502100, 0xC0182101
REQUEST, RESPONSE, IOVEC = struct.Struct("QI20x6Q"), struct.Struct("QqiI"), struct.Struct("QQ")


def intercept_reads() -> int | None:
    """Return a descriptor that gets the reads of whatever this thread starts from now on. It needs Linux 5.0."""
    if (numbers := SYSTEM_CALLS.get(os.uname().machine)) is None:
        return None
    steps = [(LOAD, 0, 0, 0), (JUMP_IF_EQUAL, 0, 1, numbers[1]), (RETURN, 0, 0, NOTIFY), (RETURN, 0, 0, ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc, program = ctypes.CDLL(None), struct.pack("HP", len(steps), ctypes.addressof(code))
    libc.prctl(*map(ctypes.c_ulong, (PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
    listener: int = libc.syscall(*map(ctypes.c_long, (numbers[0], SET_MODE_FILTER, NEW_LISTENER)), program)
    return listener if listener >= 0 else None


def answer_read(listener: int, memory: int) -> None:
    """Do one waiting process_vm_readv, from `memory`. py-spy reads one piece a call."""
    with contextlib.suppress(OSError):  # the reader has died meanwhile
        ticket, reader, _, local, _, remote, _, _ = REQUEST.unpack(fcntl.ioctl(listener, RECEIVE, bytes(REQUEST.size)))
        try:
            with open(f"/proc/{reader}/mem", "r+b", buffering=0) as own:
                (target, room), (source, size) = (
                    IOVEC.unpack(os.pread(own.fileno(), IOVEC.size, vector)) for vector in (local, remote)
                )
                result = os.pwrite(own.fileno(), os.pread(memory, min(room, size), source), target), 0
        except (OSError, OverflowError, struct.error):  # as when it follows a pointer that is being changed
            result = 0, -errno.EFAULT
        fcntl.ioctl(listener, SEND, RESPONSE.pack(ticket, *result, 0))
