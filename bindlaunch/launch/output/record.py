"""The folder of a run that keeps logs, and its run.json: plan, times, statuses and peak memory."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

from bindlaunch import userfile
from bindlaunch.errors import InputError
from bindlaunch.launch.obstacles import absolute
from bindlaunch.launch.output.writer import Output
from bindlaunch.launch.process.status import signal_name
from bindlaunch.launch.process.worker import Worker
from bindlaunch.notes import Message
from bindlaunch.policies.document import plan_document
from bindlaunch.policies.plan import Plan

FORMAT = 1


class Record:
    def __init__(self, plan: Plan, log_dir: str | None) -> None:
        host, self._cwd = os.uname().nodename, absolute(os.curdir)
        if log_dir:
            self.folder = userfile.new_folder(os.path.join(log_dir, f"{time.strftime('%Y%m%d-%H%M%S')}-{host}"))
        else:
            import tempfile

            with userfile.os_errors("cannot create a folder for the logs in TMPDIR"):
                self.folder = tempfile.mkdtemp(prefix="bindlaunch-logs-")
        self._workers: list[Worker] = []
        self._attempts: list[dict[str, Any]] = []
        self._warned = False
        self._document: dict[str, Any] = {
            "format": FORMAT,
            "host": host,
            "folder": self._cwd,
            "started": time.time(),
            "ended": None,
            "status": None,
            "attempts": self._attempts,
            "plan": plan_document(plan),
        }
        self._write()

    def begin_attempt(self, workers: list[Worker], output: Output) -> None:
        self._workers = workers
        self._attempts.append({"attempt": len(self._attempts), "status": None, "failed_rank": None})
        self._update(output)

    def end_attempt(self, status: int, failed: Worker | None, output: Output) -> None:
        self._attempts[-1].update(status=status, failed_rank=failed and (failed.rank.helper or failed.rank.rank))
        self._update(output)

    def finish(self, status: int, say: Callable[[Message], None]) -> None:
        self._document.update(ended=time.time(), status=status)
        self._try_to_write(say)

    def _update(self, output: Output) -> None:
        self._attempts[-1]["ranks"] = [
            {
                "rank": worker.rank.helper or worker.rank.rank,
                "pid": worker.pid,
                "started": worker.started,
                "ended": worker.ended,
                "status": worker.status,
                "signal": signal_name(-worker.returncode) if worker.returncode and worker.returncode < 0 else None,
                "stopped": worker.was_stopped,
                "peak_memory_bytes": worker.peak_memory_bytes,
                "logs": [self._relative(path) for path in output.log_paths(worker.rank)],
            }
            for worker in self._workers
        ]
        self._try_to_write(output.say)

    def _relative(self, path: str) -> str:
        """The working folder may have been deleted by now, so the system is not asked for it."""
        return os.path.relpath(os.path.join(self._cwd, path), os.path.join(self._cwd, self.folder))

    def _try_to_write(self, say: Callable[[Message], None]) -> None:
        try:
            self._write()
        except InputError as error:
            if not self._warned:
                self._warned = True
                say(error.message)

    def _write(self) -> None:
        import json

        userfile.replace(os.path.join(self.folder, "run.json"), json.dumps(self._document, indent=1) + "\n")
