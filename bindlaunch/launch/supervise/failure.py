"""The few lines that say which rank failed first, and why."""

from __future__ import annotations

import os
import signal

from bindlaunch.errors import counted
from bindlaunch.launch.output.writer import Output
from bindlaunch.launch.process.status import signal_name
from bindlaunch.launch.process.worker import Worker
from bindlaunch.notes import Message, warning

LAST_LINES = 5
LINE_WIDTH = 300
MAX_ERROR_FILE_BYTES = 1 << 20


def failure_report(failed: Worker, workers: list[Worker], output: Output, out_of_memory: bool) -> Message:
    rank, returncode = failed.rank, failed.returncode or 0
    place = [f"host {os.uname().nodename}", f"pid {failed.pid}"]
    place += [
        f"{device.vendor} device {device.index}" + (f" at {device.location.pci}" if device.location.pci else "")
        for device in rank.devices
    ]
    ending = f"was killed by {signal_name(-returncode)}" if returncode < 0 else f"exited with status {returncode}"
    stopped = sum(worker.was_stopped for worker in workers)
    lines = [
        f"{rank.name} {ending} ({', '.join(place)})" + (f"; stopped {counted(stopped, 'other')}" if stopped else "")
    ]
    if out_of_memory:
        strict = "; --mem node confines a rank to its own nodes" if rank.memory.policy == "node" else ""
        lines.append(f"out of memory: the kernel killed a process of this cgroup during the run{strict}")
    elif returncode == -signal.SIGKILL:
        lines.append("not by bindlaunch; possible senders are a user, the scheduler, and a host that is short of RAM")
    if exception := _recorded_exception(failed.error_file):
        kept = f" ({failed.error_file})" if output.keeps_logs else ""
        lines.append(f"error file{kept}: {exception}")
    lines += [f"log: {path}" for path in output.log_paths(rank)]
    tail = [
        line.rpartition("\r")[2]
        for line in output.last_words(rank).decode(errors="replace").replace("\r\n", "\n").split("\n")
    ]
    lines += [f"| {line[:LINE_WIDTH]}" for line in [line for line in tail if line.strip()][-LAST_LINES:]]
    return warning("\n  ".join(lines))


def _recorded_exception(path: str) -> str | None:
    if not os.path.isfile(path):
        return None
    import json

    try:
        with open(path, "rb") as file:
            message = json.loads(file.read(MAX_ERROR_FILE_BYTES))["message"]
        text = str(message["message"] if isinstance(message, dict) else message)
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return "it cannot be read"
    return text.strip().partition("\n")[0][:LINE_WIDTH]
