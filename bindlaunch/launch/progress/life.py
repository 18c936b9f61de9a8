"""In a fork of the supervisor: see whether silent ranks move on through their code, or write a save.

Each sign is a text that stays the same while its process stands still, so a look compares two readings.
"""

from __future__ import annotations

import ast
import contextlib
import os
import re
import stat
import threading
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from bindlaunch import processes
from bindlaunch.errors import InputError
from bindlaunch.launch.progress.signs import Look, io_count, is_python, programs
from bindlaunch.launch.stacks.spy import find_spy, read_frames

ROUNDS, BETWEEN_ROUNDS_S, ALL_ROUNDS_S = 6, 0.05, 2.0
SAVE_BYTES_A_SECOND = 1 << 20
PROBE_BYTES = 1 << 16
LOG_NAME = r"(?i)(\b|_)logs?(\b|_)|tfevents|\.(wandb|txt|out|err|jsonl|csv|lock|db|sqlite3?)(-\w+)?$"
SAVE_NAME = r"(?i)ckpt|checkpoint|\.(pth?|safetensors|distcp|npz|h5)\b"
COUNTER = r"(?i)step|iter|epoch|batch|idx|^[in]$"
POLL = r"sleep|time$|monotonic|perf_counter|wait|poll|^is_?|exists|query|done|ready|empty|^(len|any|all)$"
WAITS_FOR_CHILDREN = r"/(subprocess\.py|multiprocessing/|concurrent/futures/|dataloader\.py|elastic/|launcher/)"
Frame = Mapping[str, Any]


def look(before: Look, pids: Sequence[int], watch: Watch | None) -> Look:
    """`pids` are all the job's processes. Without `watch`, look only for a save."""
    saves = dict(save for pid in pids for save in _open_saves(pid))
    written, now = sum(io_count(pid, "io", "write_bytes") for pid in pids), time.monotonic()
    in_bulk = written - before.written > SAVE_BYTES_A_SECOND * max(now - before.at, 1)
    is_saving = bool(before.at) and (in_bulk or not saves.items() <= before.saves.items())
    moves = bool(watch and not is_saving and watch.moves(before.signs))
    return Look(now, saves, written, watch.signs if watch else {}, is_saving, moves)


# Saves


def _open_saves(pid: int) -> Iterator[tuple[str, str]]:
    """Yield the path and the state of each file that is open for writing, and is no log."""
    folder = f"/proc/{pid}/fd"
    with contextlib.suppress(OSError):
        for number in os.listdir(folder):
            path = processes.link(pid, f"fd/{number}")
            name = os.path.basename(path)
            if not path.startswith("/") or path.endswith(" (deleted)") or re.search(LOG_NAME, name):
                continue
            with contextlib.suppress(OSError, IndexError):
                flags = int(processes.read(pid, f"fdinfo/{number}").split()[3], 8)
                if not (flags & os.O_ACCMODE and stat.S_ISREG((status := os.stat(f"{folder}/{number}")).st_mode)):
                    continue
                if re.search(SAVE_NAME, name) or not (flags & os.O_APPEND or _is_text(f"{folder}/{number}")):
                    yield path, f"{status.st_size} {status.st_mtime_ns}"


def _is_text(path: str) -> bool:
    with open(path, "rb") as file:
        start = file.read(4096)
    return not start or (bool(re.search(rb"[\n\r]", start)) and not re.search(rb"[\0-\6]", start))


# Main threads


class Watch:
    def __init__(self, ranks: Sequence[int], memories: Mapping[int, int], has_output: bool, has_devices: bool) -> None:
        """`has_output`: the ranks have written something, but not from their main threads."""
        self._ranks, self._memories, self._has_output, self._has_devices = ranks, memories, has_output, has_devices
        self._spy = find_spy()
        self._frames: dict[tuple[int, str], Sequence[Sequence[Frame]]] = {}
        self.signs: dict[str, str] = {}

    def moves(self, earlier: Mapping[str, str]) -> bool:
        """Read the signs until one has changed, or every main thread is found asleep."""
        self.signs, end, readings = dict(earlier), time.monotonic() + ALL_ROUNDS_S, -1
        for _ in range(ROUNDS):
            for name, sign in self._signs_below(self._ranks):
                if self.signs.setdefault(name, sign) != sign:
                    self.signs = {name: sign}  # the others may be out of date
                    return True
            if readings == (readings := len(self._frames)) or time.monotonic() > end:
                break
            time.sleep(BETWEEN_ROUNDS_S)
        return False

    def _signs_below(self, roots: Sequence[int], parent: int = 0) -> Iterator[tuple[str, str]]:
        found = programs(roots)
        yield f"{parent} programs", str(found)
        for pid in found:
            # Only reading in bulk counts, since a poll reads too.
            read, written = (io_count(pid, f"task/{pid}/io", name) for name in ("rchar", "wchar"))
            yield f"{pid} io", f"{read >> 24} {written}"
            if is_python(pid):
                yield from self._python_signs(pid)
            else:
                # One that spins or sleeps in a wait changes nothing. One that works does, if only printf's buffer.
                yield f"{pid} memory", self._probe(pid, "" if len(processes.threads(pid)) == 1 else "[stack]")

    def _python_signs(self, pid: int) -> Iterator[tuple[str, str]]:
        main, *others = self._threads(pid) or [()]
        place, is_waiting = _place(pid, main)
        if main:
            yield f"{pid} place", place
        elif self._has_output:  # it cannot be read, so any of its threads may be doing its work
            yield f"{pid} output", str(time.monotonic())
        files = " ".join(frame["filename"] for frame in main)
        if "concurrent/futures" in files or any(_is_join(frame) for frame in main[:3]):
            yield f"{pid} threads", str([io_count(pid, "io", "wchar"), *(_place(pid, each)[0] for each in others)])
        if main and not is_waiting and not re.search(r"/lib\w*/python|-packages/", main[0]["filename"]):
            # The user's own loop may spend nearly all its time on one line.
            if "sleep(" in _line(pid, main[0]):
                yield f"{pid} sleeps", _turns(pid).split()[0]
            elif not self._has_devices and "\nState:\tR" in processes.read(pid, "status"):
                yield f"{pid} stack", self._probe(pid, "[stack]")
        is_parent = re.search(WAITS_FOR_CHILDREN, files) or "do_wait" in processes.read(pid, "wchan")
        if is_parent or is_waiting or self._has_output or not main:
            yield from self._signs_below([child.pid for child in processes.children(pid)], pid)

    def _threads(self, pid: int) -> Sequence[Sequence[Frame]]:
        """A Python whose main thread has not run since it was read stands where it stood."""
        key = pid, _turns(pid)

        def read() -> None:
            with contextlib.suppress(InputError, OSError):
                self._frames[key] = read_frames(self._spy, pid, self._memories.get(pid), "--locals")

        if key not in self._frames:
            self._frames[key] = ()
            (reader := threading.Thread(target=read)).start()
            reader.join()
        return self._frames[key]

    def _probe(self, pid: int, kind: str) -> str:
        """Return a checksum of both ends of each piece of private memory, or of those of one kind."""
        total = 0
        for line in processes.read(pid, "maps").splitlines() if pid in self._memories else ():
            if " rw-p " in line and line.endswith(kind):
                low, high = (int(each, 16) for each in line.split()[0].split("-"))
                size = min(PROBE_BYTES, high - low)
                for start in (low, high - size):
                    with contextlib.suppress(OSError, OverflowError):
                        total = zlib.crc32(os.pread(self._memories[pid], size, start), total)
        return str(total)


def _turns(pid: int) -> str:
    """Return how often the main thread has gone to sleep, and for how long it has run."""
    sleeps = processes.read(pid, "status").partition("\nvoluntary_ctxt_switches:")[2].split()[:1] or ["0"]
    return " ".join(sleeps + processes.read(pid, f"task/{pid}/stat").rpartition(") ")[2].split()[11:13])


def _is_join(frame: Frame) -> bool:
    return bool(frame["name"].endswith("join") and frame["filename"].endswith("/threading.py"))


def _place(pid: int, frames: Sequence[Frame]) -> tuple[str, bool]:
    """Return a thread's lines and step counters down to any loop that only waits, and whether there is one."""
    place: list[object] = []
    for frame in reversed(frames):
        loops = (each for each in _waiting_loops(pid, frame["filename"]) if each[0] <= frame["line"] <= each[1])
        if loop := next(loops, None):
            return str([*place, loop]), True
        numbers = (each for each in frame["locals"] or () if (each["repr"] or "").isdigit())
        place += [frame["name"], frame["line"], *(each["repr"] for each in numbers if re.search(COUNTER, each["name"]))]
    return str(place), False


def _line(pid: int, frame: Frame) -> str:
    return "".join(_source(pid, frame["filename"]).splitlines()[frame["line"] - 1 : frame["line"]])


@cache
def _source(pid: int, path: str) -> str:
    if path == "<string>":
        return processes.read(pid, "cmdline").partition("\0-c\0")[2].partition("\0")[0]
    path = os.path.join(f"/proc/{pid}/cwd", path)
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                return file.read()
    return ""


def _waiting_loops(pid: int, path: str) -> Sequence[tuple[int, int]]:
    return waiting_loops(_source(pid, path))


@cache
def waiting_loops(source: str) -> Sequence[tuple[int, int]]:
    """Return the first and last line of each loop that does nothing but test, sleep and spin."""
    try:
        nodes = ast.walk(ast.parse(source)) if "while " in source or "sleep(" in source else ()
        loops = [node for node in nodes if isinstance(node, (ast.While, ast.For))]
    except (SyntaxError, ValueError, RecursionError):
        return ()
    return [(loop.lineno, loop.end_lineno or loop.lineno) for loop in loops if _only_waits(loop)]


def _only_waits(loop: ast.While | ast.For) -> bool:
    nodes = list(ast.walk(loop))
    kinds = set(map(type, nodes))
    if isinstance(loop, ast.For) and not kinds & {ast.Break, ast.Return}:
        return False
    if kinds & {ast.Yield, ast.YieldFrom, ast.Await} or (ast.AugAssign in kinds and kinds & {ast.Lt, ast.LtE}):
        return False
    calls = {node: ast.unparse(node.func).rpartition(".")[2] for node in nodes if isinstance(node, ast.Call)}
    if "sleep" in calls.values():  # between sleeps, whatever a condition calls is a poll
        tests = [node.test for node in nodes if isinstance(node, (ast.While, ast.If))]
        calls = {call: name for call, name in calls.items() if not any(call in ast.walk(test) for test in tests)}
    elif isinstance(loop, ast.For):
        return False
    return all(name == "range" or re.search(POLL, name) for name in calls.values())
