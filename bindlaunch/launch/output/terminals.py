"""Pseudo-terminals, which stand in for ours so that a rank draws its bars and colours."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
import termios


def open_terminal(ours: int, label: bytes) -> tuple[int, int]:
    """Return the ends to read and to write, as `os.pipe` does."""
    source, end = os.openpty()
    modes = termios.tcgetattr(end)
    modes[1] &= ~termios.OPOST  # or each line would end in CR LF, in the logs too
    termios.tcsetattr(end, termios.TCSANOW, modes)
    copy_size(ours, label, source)
    return source, end


def copy_size(ours: int, label: bytes, source: int) -> None:
    """Give the pseudo-terminal the room that the label leaves on ours."""
    with contextlib.suppress(OSError):  # ours may have hung up
        columns, rows = os.get_terminal_size(ours)
        columns = max(columns - len(label), columns // 2)
        fcntl.ioctl(source, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


def is_at_a_prompt() -> bool:
    """Say whether a rank is in the debugger, which holds a lock on the terminal that we read."""
    try:
        terminal = os.open(os.ttyname(0), os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)
        try:
            fcntl.flock(terminal, fcntl.LOCK_SH | fcntl.LOCK_NB)
        finally:
            os.close(terminal)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
