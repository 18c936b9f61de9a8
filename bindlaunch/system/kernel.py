"""The system calls that Python's standard library lacks. Each raises OSError."""

from __future__ import annotations

import ctypes
import errno
import os
import signal
import sys
from collections.abc import Callable, Collection, Iterable

MODES = {"off": 0, "preferred": 1, "node": 2, "interleave": 3, "local": 4}
PREFERRED_MANY = 5  # since Linux 5.15
_GENERIC = {"set_mempolicy": 237, "get_mempolicy": 236, "migrate_pages": 238}
SYSTEM_CALLS = {
    "x86_64": {"set_mempolicy": 238, "get_mempolicy": 239, "migrate_pages": 256},
    "ppc64le": {"set_mempolicy": 261, "get_mempolicy": 260, "migrate_pages": 258},
    "aarch64": _GENERIC,
    "loongarch64": _GENERIC,
    "riscv64": _GENERIC,
}
MAX_NODES = 1024
WORD_BITS = 8 * ctypes.sizeof(ctypes.c_ulong)
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
F_SETFL, F_SETOWN, F_SETSIG = 4, 8, 10
SIGNAL_INFO_BYTES = 128

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def _bit_mask(bits: Iterable[int]) -> ctypes.Array[ctypes.c_ulong]:
    mask = (ctypes.c_ulong * (MAX_NODES // WORD_BITS))()
    for bit in bits:
        mask[bit // WORD_BITS] |= 1 << bit % WORD_BITS
    return mask


def _system_call(name: str, *arguments: object) -> Callable[[], int]:
    """Return the call, ready to be made."""
    numbers = SYSTEM_CALLS.get(os.uname().machine) if WORD_BITS == 64 else None
    if numbers is None:
        raise OSError(errno.ENOSYS, "this processor's system calls are unknown to bindlaunch")
    values = [ctypes.c_long(value) if isinstance(value, int) else value for value in (numbers[name], *arguments)]
    return _ready(_libc.syscall, *values)


def _ready(function: Callable[..., int], *arguments: object) -> Callable[[], int]:
    """A forked child pays for each page that it touches, so a call's arguments are built before the fork."""
    return lambda: _checked(function(*arguments))


def memory_policy_setter(policy: str, nodes: Collection[int]) -> Callable[[], int]:
    """Return what sets the policy of the calling thread, which its children and the program that it execs inherit."""
    return _system_call("set_mempolicy", *_policy_arguments(policy, nodes))


def memory_policy_words(policy: str, nodes: Collection[int]) -> list[int]:
    """Return the same call as numbers, for another process to make: its own, the mode, the bits, and the mask."""
    mode, mask, bits = _policy_arguments(policy, nodes)
    return [SYSTEM_CALLS[os.uname().machine]["set_mempolicy"], mode, bits, *mask]


def _policy_arguments(policy: str, nodes: Collection[int]) -> tuple[int, ctypes.Array[ctypes.c_ulong], int]:
    mode = PREFERRED_MANY if policy == "preferred" and len(nodes) > 1 else MODES[policy]
    return mode, _bit_mask(() if policy == "local" else nodes), MAX_NODES + 1  # the kernel reads one bit fewer


def try_memory_policy(policy: str, nodes: Collection[int]) -> None:
    """Raise what setting the policy would, and leave it as it is."""
    mode, mask = ctypes.c_int(0), _bit_mask(())
    try:
        _system_call("get_mempolicy", ctypes.byref(mode), mask, MAX_NODES + 1, 0, 0)()
    except OSError:
        mode = ctypes.c_int(0)
    memory_policy_setter(policy, nodes)()
    _system_call("set_mempolicy", mode.value, mask, MAX_NODES + 1)()


def move_pages(sources: Iterable[int], targets: Iterable[int]) -> None:
    _system_call("migrate_pages", 0, MAX_NODES + 1, _bit_mask(sources), _bit_mask(targets))()


def _prctl(option: int, value: int) -> Callable[[], int]:
    return _ready(_libc.prctl, option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


adopt_orphans = _prctl(PR_SET_CHILD_SUBREAPER, 1)  # become the parent of every descendant whose own parent ends
die_with_parent = _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
stop_with_parent = _prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
unblock_signals = _ready(_libc.sigprocmask, int(signal.SIG_SETMASK), _bit_mask(()), None)


def kill_group_on_close(group: int) -> tuple[int, int]:
    """Return descriptors whose closing, as by our death, makes the kernel kill this process group.

    When one end of a pipe is closed, the owner of the other gets a signal. Either end may be closed first.
    """
    ends = os.pipe()
    for end in ends:
        for command, value in ((F_SETOWN, -group), (F_SETSIG, int(signal.SIGKILL)), (F_SETFL, os.O_ASYNC)):
            _libc.fcntl(end, command, value)  # where a sandbox refuses, closing does nothing
    return ends


def open_signals(signal_numbers: Iterable[int]) -> int:
    """Return a descriptor from which these signals, which must be blocked, can be read."""
    return _checked(
        _libc.signalfd(-1, _bit_mask(number - 1 for number in signal_numbers), os.O_NONBLOCK | os.O_CLOEXEC)
    )


def read_signals(descriptor: int) -> list[tuple[int, int]]:
    """Return the pending signals, each with the pid of its sender."""
    try:
        data = os.read(descriptor, 32 * SIGNAL_INFO_BYTES)
    except BlockingIOError:
        return []
    return [
        (int.from_bytes(data[at : at + 4], sys.byteorder), int.from_bytes(data[at + 12 : at + 16], sys.byteorder))
        for at in range(0, len(data), SIGNAL_INFO_BYTES)
    ]
