"""The sweep's folder. Each trial has files of its own and none is appended to, as array tasks write over NFS."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bindlaunch import userfile
from bindlaunch.errors import InputError
from bindlaunch.jobs.sweep.description import Trial
from bindlaunch.jobs.sweep.lock import Lock
from bindlaunch.policies.document import plan_document
from bindlaunch.policies.plan import Plan

FORMAT = 1
NEWEST_FORMAT = 2  # of a manifest, and of a stopped trial's status, which readers of format 1 would misread
MAX_DOCUMENT_MIB = 256
PENDING, RUNNING, INTERRUPTED, FAILED, SUCCEEDED = "pending", "running", "interrupted", "failed", "succeeded"
STOPPED = "stopped"  # early, because others did better
Document = dict[str, Any]
KINDS = {"state": str, "attempts": list, "parameters": dict, "options": dict, "ranks": list, "parts": list}
ATTEMPT_KEYS = {"started", "ended", "status", "log", "interrupted"}


def save(path: str, document: Mapping[str, Any]) -> None:
    with userfile.os_errors(f"cannot write {path}"), userfile.draft_of(path) as draft, open(draft, "xb") as file:
        file.write(json.dumps({"format": FORMAT, **document}).encode() + b"\n")


def contents(path: str, what: str, limit_mib: int) -> bytes | None:
    """Return nothing if there is no such file. Results read three for each trial, so a small one takes few calls."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            if len(data := os.read(descriptor, userfile.SMALL_FILE_BYTES)) < userfile.SMALL_FILE_BYTES:
                return data
        finally:
            os.close(descriptor)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    except OSError:
        pass  # it fails again below, with its message
    return userfile.read_bytes(path, what, limit_mib)


def load(path: str, *keys: str) -> Document:
    """Read one of our files, which must have these keys."""
    return _parsed(userfile.read_bytes(path, "file", MAX_DOCUMENT_MIB), path, keys)


def load_if_there(path: str, *keys: str) -> Document | None:
    data = contents(path, "file", MAX_DOCUMENT_MIB)
    return None if data is None else _parsed(data, path, keys)


def _parsed(data: bytes, path: str, keys: Sequence[str]) -> Document:
    try:
        document = json.loads(data.decode())
    except (ValueError, RecursionError):
        document = None
    if isinstance(document, dict) and document.get("format", FORMAT) not in (FORMAT, NEWEST_FORMAT):
        raise InputError(
            f"{path} has format {document['format']}, and this bindlaunch reads {NEWEST_FORMAT}", remedy="upgrade it"
        )
    if not isinstance(document, dict):
        raise _damaged(path)
    for key in keys:
        if key not in document or not isinstance(document[key], KINDS.get(key, object)):
            raise _damaged(path)
    return document


def _damaged(path: str) -> InputError:
    return InputError(f"{path} is damaged", remedy="remove it, and what it describes is done again")


def restored(value: Any) -> Any:
    """JSON has lists where we have tuples."""
    if isinstance(value, dict):
        return {name: each if isinstance(each, str) else restored(each) for name, each in value.items()}
    return tuple(map(restored, value)) if isinstance(value, list) else value


class TrialFolder:
    def __init__(self, sweep_folder: str, trial_id: str) -> None:
        self.path = os.path.join(sweep_folder, trial_id)

    def file(self, name: str) -> str:
        return name if name.startswith("/") else f"{self.path}/{name}"

    def status(self) -> Document:
        if not (status := load_if_there(path := self.file("status.json"), "state", "attempts")):
            return {"state": PENDING, "attempts": []}
        for attempt in status["attempts"] or [None]:
            if not (isinstance(attempt, dict) and attempt.keys() >= ATTEMPT_KEYS):
                raise _damaged(path)
        return status

    def observed_status(self) -> Document:
        """As `status`, but a trial that says it is running, and whose lock nobody holds, was interrupted."""
        status = self.status()
        if status["state"] == RUNNING and os.access(self.file("lock"), os.W_OK):
            lock = Lock(self.file("lock"))
            if lock.take(shared=True) and (status := self.status())["state"] == RUNNING:
                status["state"] = INTERRUPTED
            lock.release()
        return status

    def describe(self, trial: Trial, command: tuple[str, ...]) -> None:
        """Write trial.json, unless it is there. A trial may have removed its own folder."""
        if not os.path.exists(path := self.file("trial.json")):
            with userfile.os_errors(f"cannot create {self.path}"):
                os.makedirs(self.path, exist_ok=True)
            save(path, {"id": trial.id, "command": command, "parameters": trial.parameters})

    def command(self) -> list[str]:
        """Return what the first rank of the last attempt ran, with the variables that the user gave it."""
        if not os.path.exists(path := self.file("plan.json")):
            return []
        rank = load(path, "ranks")["ranks"][0]
        names = self.status()["attempts"][-1].get("env", ())
        env = [f"{name}={rank['env'][name]}" for name in names if name in rank["env"]]
        return [*(["env", *env] if env else []), *rank["argv"]]

    def ask_again(self) -> None:
        """Make a finished trial due. Its results stand until it starts."""
        if (status := self.status())["state"] in (SUCCEEDED, STOPPED, FAILED):
            save(self.file("status.json"), {**status, "again": True})

    def begin(self, status: Document, plan: Plan, script_digest: str | None, env: Sequence[str]) -> str:
        """Note a new attempt in `status` and on disk, and return the path of its log."""
        number = len(status["attempts"]) + 1
        save(self.file("plan.json"), plan_document(plan))
        for path, text in plan.files:
            userfile.replace(path, text)
        log = f"attempt-{number}.log"
        attempt = {"host": os.uname().nodename, "started": time.time(), "ended": None, "status": None, "log": log}
        attempt.update(interrupted=True, script=script_digest, env=env)
        status.update(format=FORMAT, state=RUNNING, attempts=[*status["attempts"], attempt])
        status.pop("again", None)
        save(self.file("status.json"), status)
        if number > 1 and os.path.exists(metrics := plan.ranks[0].env["BINDLAUNCH_METRICS"]):
            with userfile.os_errors(f"cannot move {metrics}"):
                os.replace(metrics, self.file(f"attempt-{number - 1}.metrics.json"))
        return self.file(log)

    def end(self, status: Document, exit_status: int, state: str) -> None:
        status["attempts"][-1].update(
            ended=time.time(), status=exit_status, interrupted=state in (INTERRUPTED, STOPPED)
        )
        status.update(format=NEWEST_FORMAT if state == STOPPED else FORMAT, state=state)
        path = self.file("status.json")
        try:
            save(path, status)
        except InputError:  # a full disk has no room for a second file, but the block of this one has
            with userfile.os_errors(f"cannot write {path}"), open(path, "r+") as file:
                file.write(json.dumps(status) + "\n")
                file.truncate()


def outcome(exit_status: int, interrupted: bool) -> str:
    return INTERRUPTED if interrupted else FAILED if exit_status else SUCCEEDED


def failures(status: Document) -> int:
    """Count the failures since the user last asked for failed trials to be run again. An interruption is none."""
    return sum(
        bool(attempt["status"]) and not attempt["interrupted"]
        for attempt in status["attempts"][status.get("forgiven", 0) :]
    )


def is_due(status: Document, retries: int, retry_failed: bool) -> bool:
    is_open = status["state"] not in (SUCCEEDED, STOPPED) and (retry_failed or failures(status) <= retries)
    return is_open or "again" in status


def stored_trials(sweep_folder: str) -> Iterator[Trial]:
    with userfile.os_errors(f"cannot read the sweep's folder {sweep_folder}"):
        names = sorted(os.listdir(sweep_folder))
    for name in names:
        if trial := load_if_there(f"{sweep_folder}/{name}/trial.json", "parameters"):
            yield Trial(name, restored(trial["parameters"]))
