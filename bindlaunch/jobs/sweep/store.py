"""The sweep's folder. Each trial has files of its own and none is appended to, as array tasks write over NFS."""

from __future__ import annotations

import errno
import fcntl
import json
import os
import time
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from bindlaunch import userfile
from bindlaunch.errors import InputError
from bindlaunch.jobs.grid import Parameters
from bindlaunch.jobs.sweep.description import Trial
from bindlaunch.messages import say
from bindlaunch.policies.document import plan_document
from bindlaunch.policies.plan import Plan

FORMAT = 1
MAX_DOCUMENT_MIB = 256
PENDING, RUNNING, INTERRUPTED, FAILED, SUCCEEDED = "pending", "running", "interrupted", "failed", "succeeded"
Document = dict[str, Any]


def save(path: str, document: Mapping[str, Any]) -> None:
    userfile.replace(path, json.dumps({"format": FORMAT, **document}) + "\n")


def load(path: str, *keys: str) -> Document:
    """Read one of our files, which must have these keys."""
    try:
        document = json.loads(userfile.read_bytes(path, "file", MAX_DOCUMENT_MIB))
    except (ValueError, RecursionError):
        document = None
    if isinstance(document, dict) and document.get("format", FORMAT) != FORMAT:
        raise InputError(
            f"{path} has format {document['format']}, and this bindlaunch reads {FORMAT}", remedy="upgrade it"
        )
    if not isinstance(document, dict) or not document.keys() >= set(keys):
        raise InputError(f"{path} is damaged", remedy="remove it, and what it describes is done again")
    return document


def restored(parameters: Mapping[str, Any]) -> Parameters:
    """JSON has lists where we have tuples."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in parameters.items()}


class Lock:
    """The kernel drops it when its holders end, however they do, so it is never stale."""

    def __init__(self, path: str) -> None:
        with userfile.os_errors(f"cannot create {path}"):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)

    def take(self, shared: bool = False, patience_s: float = 0.0) -> bool:
        deadline = time.monotonic() + patience_s
        while True:
            try:
                fcntl.flock(self._descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                return True
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    _warn_of_no_locks()
                    return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.02)

    def release(self) -> None:
        """Unlock first: the supervisors of other trials have forked with copies of the descriptor."""
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        except OSError:
            _warn_of_no_locks()
        os.close(self._descriptor)


@cache
def _warn_of_no_locks() -> None:
    say("this file system has no locks, so nothing keeps two sweeps from running the same trial")


class TrialFolder:
    def __init__(self, sweep_folder: str, trial_id: str) -> None:
        self.path = os.path.join(sweep_folder, trial_id)

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def status(self) -> Document:
        path = self.file("status.json")
        return load(path, "state", "attempts") if os.path.exists(path) else {"state": PENDING, "attempts": []}

    def observed_status(self) -> Document:
        """As `status`, but a trial that says it is running, and whose lock nobody holds, was interrupted."""
        status = self.status()
        if status["state"] == RUNNING and os.access(self.file("lock"), os.W_OK):
            lock = Lock(self.file("lock"))
            if lock.take(shared=True) and (status := self.status())["state"] == RUNNING:
                status["state"] = INTERRUPTED
            lock.release()
        return status

    def begin(self, status: Document, trial: Trial, command: tuple[str, ...], plan: Plan) -> str:
        """Note a new attempt in `status` and on disk, and return the path of its log."""
        number = len(status["attempts"]) + 1
        if number == 1:
            save(self.file("trial.json"), {"id": trial.id, "command": command, "parameters": trial.parameters})
        elif os.path.exists(metrics := plan.ranks[0].env["BINDLAUNCH_METRICS"]):
            os.replace(metrics, self.file(f"attempt-{number - 1}.metrics.json"))
        save(self.file("plan.json"), plan_document(plan))
        log = f"attempt-{number}.log"
        attempt = {"host": os.uname().nodename, "started": time.time(), "ended": None, "status": None, "log": log}
        status.update(state=RUNNING, attempts=[*status["attempts"], {**attempt, "interrupted": True}])
        save(self.file("status.json"), status)
        return self.file(log)

    def end(self, status: Document, exit_status: int, interrupted: bool) -> None:
        status["attempts"][-1].update(ended=time.time(), status=exit_status, interrupted=interrupted)
        status["state"] = INTERRUPTED if interrupted else FAILED if exit_status else SUCCEEDED
        save(self.file("status.json"), status)


def failures(status: Document) -> int:
    """Count the failures since the user last asked for failed trials to be run again. An interruption is none."""
    return sum(
        bool(attempt["status"]) and not attempt["interrupted"]
        for attempt in status["attempts"][status.get("forgiven", 0) :]
    )


def is_due(status: Document, retries: int, retry_failed: bool) -> bool:
    return status["state"] != SUCCEEDED and (retry_failed or failures(status) <= retries)


def stored_trials(sweep_folder: str) -> Iterator[Trial]:
    with userfile.os_errors(f"cannot read the sweep's folder {sweep_folder}"):
        names = sorted(os.listdir(sweep_folder))
    for name in names:
        if os.path.isfile(path := os.path.join(sweep_folder, name, "trial.json")):
            yield Trial(name, restored(load(path, "parameters")["parameters"]))
