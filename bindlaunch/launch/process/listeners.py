"""Which process of a rank a signal is for: its program, below shells and wrappers and above its helpers."""

from __future__ import annotations

import os
from signal import SIGINT, SIGTERM, SIGUSR1, SIGUSR2

from bindlaunch import processes
from bindlaunch.processes import Process

SHELLS = ("sh", "ash", "bash", "busybox", "csh", "dash", "fish", "ksh", "mksh", "tcsh", "zsh")
BROADCASTERS = ("timeout",)  # they pass a signal on to their whole process group, helpers included


def programs(top: Process) -> tuple[list[Process], list[Process]]:
    """Return the wrappers from `top` down, and the programs that they run."""
    wrappers, found, waiting = [], [], [top]
    for process in waiting:
        children = [child for child in processes.children(process.pid) if child.state != "Z"]
        if children and _is_wrapper(process):
            wrappers.append(process)
            waiting += children
        else:
            found.append(process)
    return wrappers, found


def first_to_stop(top: Process, number: int) -> dict[Process, int]:
    """Return who is to hear that the job stops on this signal, and by which one."""
    wrappers, found = programs(top)
    # A `tee` behind the trainer, or a server that its shell put in the background, is a helper too.
    found = [each for each in found if not _is_filter(each, top)] or found
    saving = [each for each in found if catches(each, SIGTERM) and not ignores(each, SIGINT)]
    # A wrapper ends too, or it would run its next command. On INT, Python's would kill its child.
    for_wrappers = SIGTERM if number == SIGINT else number
    return {
        **{each: _stop_signal(each, for_wrappers) for each in wrappers if each.name not in BROADCASTERS},
        **{each: _stop_signal(each, for_wrappers if _is_shell(each) else number) for each in saving or found},
    }


def ready_for(top: Process, number: int) -> list[Process]:
    """Return who would handle this signal, and not die of it."""
    if processes.read(top.pid, "cmdline") == processes.read(os.getpid(), "cmdline"):
        return []  # forked, and not yet a rank
    wrappers, found = programs(top)
    return [each for each in wrappers if catches(each, number)][:1] or [each for each in found if catches(each, number)]


def catches(process: Process, number: int) -> bool:
    """A signal that is blocked, or awaited with sigwait, is handled as well."""
    is_blocked = _in_mask(process, "SigBlk", number) and not _is_shell(process)  # a shell blocks all around a fork
    return _in_mask(process, "SigCgt", number) or is_blocked or "sigtimedwait" in processes.read(process.pid, "wchan")


def ignores(process: Process, number: int) -> bool:
    return _in_mask(process, "SigIgn", number)


def _in_mask(process: Process, name: str, number: int) -> bool:
    mask = processes.read(process.pid, "status").partition(f"\n{name}:")[2].split(maxsplit=1)
    return bool(mask and int(mask[0], 16) >> (number - 1) & 1)


def _stop_signal(process: Process, number: int) -> int:
    prefers_it = number in (SIGUSR1, SIGUSR2) or not catches(process, SIGTERM)
    return number if prefers_it and catches(process, number) else SIGTERM


def _is_shell(process: Process) -> bool:
    return os.path.basename(_link(process, "exe")) in SHELLS  # a script's process has the script's name


def _is_wrapper(process: Process) -> bool:
    """Any other wrapper is known by doing nothing but wait for a child, with no plan of its own for TERM."""
    if _is_shell(process) or process.name in BROADCASTERS:
        return True
    return processes.read(process.pid, "wchan") in ("do_wait", "kernel_wait4") and not catches(process, SIGTERM)


def _is_filter(process: Process, top: Process) -> bool:
    source = _link(process, "fd/0")
    is_piped = source.startswith("pipe:") and source != _link(top, "fd/0")
    return is_piped and not (catches(process, SIGTERM) or catches(process, SIGINT))


def _link(process: Process, name: str) -> str:
    try:
        return os.readlink(f"/proc/{process.pid}/{name}")
    except OSError:
        return ""
