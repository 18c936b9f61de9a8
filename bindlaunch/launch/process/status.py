"""How a process ended, in a shell's terms."""

from __future__ import annotations

from signal import Signals


def exit_status(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode


def signal_name(number: int) -> str:
    try:
        return Signals(number).name
    except ValueError:
        return f"signal {number}"
