"""Read one Python's stacks with py-spy, which neither stops nor signals it."""

from __future__ import annotations

import contextlib
import json
import linecache
import os
import re
import select
import site
import subprocess
import sysconfig
import time
from typing import Any

from bindlaunch.errors import InputError
from bindlaunch.job.stacks import Stack
from bindlaunch.launch.stacks import proxy
from bindlaunch.system.programs import find_program

LIMIT_S = 12.0  # it reads all of libpython, which may lie on a slow file system
DEVICE_CALL = re.compile(r"\.(item|tolist|cpu|cuda|npu|to|nonzero)\(")
FORK_FRAME = "_bootstrap (multiprocessing/process.py:"  # what lies beyond it is the parent's past


def find_spy() -> str | None:
    """pip puts it beside our own command, which need not be on the PATH."""
    folders = ("", sysconfig.get_path("scripts"), os.path.join(site.getuserbase(), "bin"))
    return next(filter(None, (find_program(os.path.join(folder, "py-spy")) for folder in folders)), None)


def read_threads(spy: str | None, pid: int, memory: int | None) -> list[Stack]:
    return list(map(_stack, read_frames(spy, pid, memory)))


def read_frames(spy: str | None, pid: int, memory: int | None, *options: str) -> list[list[dict[str, Any]]]:
    """Return the stacks, the main thread's first. `memory` is the process's, as an ancestor of it has opened it.

    Each call needs a thread of its own, which it may leave with a seccomp filter.
    """
    if spy is None:
        raise InputError("py-spy is not installed", remedy="`cargo install py-spy` builds it where pip has none")
    with contextlib.ExitStack() as opened:
        lent = None
        if _is_closed_to_us(pid):
            if memory is None or (listener := proxy.intercept_reads()) is None:
                raise InputError("attaching is forbidden", remedy=_way_in(is_lent=memory is not None))
            opened.callback(os.close, listener)
            lent = listener, memory
        for _ in range(3):  # a running Python can change its frames under the reader
            printed = _run([spy, "dump", "--nonblocking", "--json", *options, "--pid", str(pid)], lent)
            with contextlib.suppress(ValueError, LookupError, TypeError):
                return [thread["frames"] for thread in reversed(json.loads(printed))]
    raise InputError("py-spy failed: " + printed.strip().partition("\n")[0][:200])


def _is_closed_to_us(pid: int) -> bool:
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _way_in(is_lent: bool) -> str:
    scope = ""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/yama/ptrace_scope") as setting:
        scope = setting.read().strip()
    if scope in ("2", "3"):
        return f"kernel.yama.ptrace_scope is {scope}: ask for 1, or let --hang-timeout abort the ranks for their stacks"
    if scope == "1" and not is_lent:
        return "kernel.yama.ptrace_scope is 1: start the job with `bindlaunch run`, or set that to 0"
    return "give a container --cap-add SYS_PTRACE, or ask for the sysctl kernel.yama.ptrace_scope=0"


def _run(command: list[str], lent: tuple[int, int] | None) -> str:
    deadline, printed, poll = time.monotonic() + LIMIT_S, b"", select.poll()
    env = {name: value for name, value in os.environ.items() if name != "RUST_LOG"}  # its log would spoil the JSON
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env
    ) as spy:
        for source in filter(None, [spy.stdout and spy.stdout.fileno(), lent[0] if lent else None]):
            poll.register(source, select.POLLIN)
        while (left_s := deadline - time.monotonic()) > 0:
            for descriptor, _ in poll.poll(left_s * 1000):
                if lent and descriptor == lent[0]:
                    proxy.answer_read(*lent)
                elif chunk := os.read(descriptor, 1 << 16):
                    printed += chunk
                else:
                    return printed.decode(errors="replace")
        spy.kill()
    raise InputError(f"py-spy did not finish within {LIMIT_S:g} s")


def _stack(frames: list[dict[str, object]]) -> Stack:
    lines = [f"{frame['name']} ({frame['short_filename'] or frame['filename']}:{frame['line']})" for frame in frames]
    if frames and (call := DEVICE_CALL.search(_source_line(frames[0]))):
        lines[0] += f" at .{call[1]}()"
    return lines[: next((number for number, line in enumerate(lines) if FORK_FRAME in line), None)]


def _source_line(frame: dict[str, object]) -> str:
    """py-spy shows no frame for a method that is written in C, so only the source tells that a rank is in one."""
    path, number = str(frame["filename"]), frame["line"]
    with contextlib.suppress(OSError, ValueError, SyntaxError):
        if isinstance(number, int) and os.path.isabs(path) and os.path.isfile(path):
            return linecache.getline(path, number).partition("#")[0]
    return ""
