"""`python seccomp.py CALL ERRNO COMMAND...` runs the command with that system call failing, as in a container.

CALL may be `set_mempolicy:5`, which fails only with that first argument.
"""

import ctypes
import errno
import os
import struct
import sys

X86_CALLS = {"set_mempolicy": 238, "sched_setaffinity": 203, "pidfd_open": 434}
LOAD, JUMP_IF_EQUAL, RETURN, ALLOW, FAIL = 0x20, 0x15, 0x06, 0x7FFF0000, 0x00050000

call, _, argument = sys.argv[1].partition(":")
only_with = [(LOAD, 0, 0, 16), (JUMP_IF_EQUAL, 0, 1, int(argument))] if argument else []
program = [(LOAD, 0, 0, 0), (JUMP_IF_EQUAL, 0, 1 + len(only_with), X86_CALLS[call]), *only_with]
program += [(RETURN, 0, 0, FAIL | getattr(errno, sys.argv[2])), (RETURN, 0, 0, ALLOW)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
header = struct.pack("HP", len(program), ctypes.addressof(code))
prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_ulong(0)
if prctl(38, ctypes.c_ulong(1), zero, zero, zero) or prctl(22, ctypes.c_ulong(2), header, zero, zero):
    sys.exit("cannot install the filter")
os.execvp(sys.argv[3], sys.argv[3:])
