"""The sweep's folder. Each trial has files of its own and none is appended to, as array tasks write over NFS."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bindlaunch import userfile
from bindlaunch.errors import InputError
from bindlaunch.jobs.foreign.hydra import CALLBACK
from bindlaunch.jobs.sweep.description import Trial
from bindlaunch.jobs.sweep.lock import Lock
from bindlaunch.jobs.sweep.words import Masks
from bindlaunch.masking import masked_variables, masked_words, secret_values
from bindlaunch.policies.document import plan_document
from bindlaunch.policies.plan import Plan, masked_plan

FORMAT = 1
NEWEST_FORMAT = 2  # of a manifest, and of a stopped trial's status, which readers of format 1 would misread
MAX_DOCUMENT_MIB = 256
COMMAND_FILE = "command.json"
PENDING, RUNNING, INTERRUPTED, FAILED, SUCCEEDED = "pending", "running", "interrupted", "failed", "succeeded"
STOPPED = "stopped"  # early, because others did better
Document = dict[str, Any]
KINDS = {
    **dict.fromkeys(("attempts", "ranks", "parts", "words", "secrets"), list),
    **dict.fromkeys(("parameters", "options", "settings", "files"), dict),
    "state": str,
}
PROBE_BYTES, SECTOR_BYTES = 1 << 16, 512
LOG_NOT_WRITTEN = 128 + signal.SIGPIPE
ATTEMPT_KEYS = {"started", "ended", "status", "log", "interrupted"}


def save(path: str, document: Mapping[str, Any], private: bool = False) -> None:
    with (
        userfile.os_errors(f"cannot write {path}"),
        userfile.draft_of(path) as draft,
        open(userfile.create(draft, private=private), "wb") as file,
    ):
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

    def describe(self, trial: Trial, masks: Masks) -> None:
        """Write trial.json, unless it is there. A trial may have removed its own folder."""
        if not os.path.exists(path := self.file("trial.json")):
            with userfile.os_errors(f"cannot create {self.path}"):
                os.makedirs(self.path, exist_ok=True)
            save(path, {"id": trial.id, "command": masks.command, "parameters": masks.trial(trial).parameters})

    def command(self) -> list[str]:
        """Return what the first rank of the last attempt ran, with the user's variables, as anyone may see it."""
        if not os.path.exists(path := self.file("plan.json")):
            return []
        rank, attempt = load(path, "ranks")["ranks"][0], self.status()["attempts"][-1]
        env, names = rank["env"], attempt.get("env", ())
        if not os.path.exists(self.file(COMMAND_FILE)):  # an earlier release wrote the plan, and masked nothing
            env, argv = masked_variables(env, names), masked_words(rank["argv"], secret_values(env, names))
            return _command(env, names, argv)
        return _command(env, names, rank["argv"])

    def private_command(self) -> tuple[list[str], Sequence[str]]:
        """Return the same unmasked, and the secrets in it. Another user gets no more than `command`."""
        if os.access(path := self.file(COMMAND_FILE), os.R_OK):
            document = load(path, "words", "secrets")
            return document["words"], document["secrets"]
        rank, names = load(self.file("plan.json"), "ranks")["ranks"][0], self.status()["attempts"][-1].get("env", ())
        return _command(rank["env"], names, rank["argv"]), secret_values(rank["env"], names, rank["argv"])

    def ask_again(self) -> None:
        """Make a finished trial due. Its results stand until it starts."""
        if (status := self.status())["state"] in (SUCCEEDED, STOPPED, FAILED):
            save(self.file("status.json"), {**status, "again": True})

    def give_up(self, status: Document) -> None:
        """Note that the retries which are left cannot help, so that the next run of the sweep does not use them."""
        status["attempts"][-1]["given_up"] = True
        save(self.file("status.json"), status)

    def begin(self, status: Document, plan: Plan, masks: Masks, version: str) -> str:
        """Note a new attempt in `status` and on disk, and return the path of its log."""
        number, env = len(status["attempts"]) + 1, masks.variables
        words = _command(plan.ranks[0].env, env, plan.ranks[0].argv)
        save(self.file(COMMAND_FILE), {"words": words, "secrets": masks.secrets}, private=True)
        save(self.file("plan.json"), plan_document(masked_plan(plan, os.environ)))
        for path, text in plan.files:
            userfile.replace(path, text, private=True)
        log = f"attempt-{number}.log"
        attempt = {"host": os.uname().nodename, "started": time.time(), "ended": None, "status": None, "log": log}
        attempt.update(interrupted=True, version=version, env=env)
        status.update(format=FORMAT, state=RUNNING, attempts=[*status["attempts"], attempt])
        status.pop("again", None)
        save(self.file("status.json"), status)
        if number > 1 and os.path.exists(metrics := plan.ranks[0].env["BINDLAUNCH_METRICS"]):
            with userfile.os_errors(f"cannot move {metrics}"):
                os.replace(metrics, self.file(f"attempt-{number - 1}.metrics.json"))
        return self.file(log)

    def ran_out_of_room(self, attempt: Document, exit_status: int) -> bool:
        """Say whether a full disk or quota may have cut the log of an attempt that has just ended, or made it fail."""
        if not os.path.isfile(log := self.file(attempt["log"])):
            return False
        size = os.path.getsize(log)
        if exit_status == LOG_NOT_WRITTEN and size % SECTOR_BYTES == 0:  # there may be room again by now
            return True
        probe = self.file(".probe")
        is_full = not _can_append(probe, PROBE_BYTES if exit_status else 1)
        with contextlib.suppress(OSError):
            os.unlink(probe)
        # A log that has room for one more byte has been refused none.
        return is_full and bool(exit_status or not _can_append(log, 1))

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


def _command(env: Mapping[str, str], names: Sequence[str], argv: Sequence[str]) -> list[str]:
    pairs = [f"{name}={env[name]}" for name in names if name in env]
    return [*(["env", *pairs] if pairs else []), *(word for word in argv if word != CALLBACK)]


def _can_append(path: str, count: int) -> bool:
    """The file is left as it was. NFS reports a full disk only when the file is closed."""
    size = os.path.getsize(path) if os.path.exists(path) else 0
    try:
        with open(path, "ab") as file:
            file.write(b"\n" * count)
    except OSError as error:
        return error.errno not in (errno.ENOSPC, errno.EDQUOT)
    finally:
        with contextlib.suppress(OSError):
            os.truncate(path, size)
    return True


def outcome(exit_status: int, interrupted: bool) -> str:
    return INTERRUPTED if interrupted else FAILED if exit_status else SUCCEEDED


def failures(status: Document) -> int:
    """Count the failures since the user last asked for failed trials to be run again. An interruption is none."""
    return sum(
        bool(attempt["status"]) and not attempt["interrupted"]
        for attempt in status["attempts"][status.get("forgiven", 0) :]
    )


def is_due(status: Document, retries: int, retry_failed: bool) -> bool:
    is_open = status["state"] not in (SUCCEEDED, STOPPED) and (retry_failed or has_retry(status, retries))
    return is_open or "again" in status


def has_retry(status: Document, retries: int) -> bool:
    return failures(status) <= retries and not any(each.get("given_up") for each in status["attempts"][-1:])


def stored_trials(sweep_folder: str) -> Iterator[Trial]:
    with userfile.os_errors(f"cannot read the sweep's folder {sweep_folder}"):
        names = sorted(os.listdir(sweep_folder))
    for name in names:
        if trial := load_if_there(f"{sweep_folder}/{name}/trial.json", "parameters"):
            yield Trial(name, restored(trial["parameters"]))
