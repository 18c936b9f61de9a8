"""Read a run's record. Release 0.1.0 kept less in it, and the rest is taken from the logs beside it."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import time
from collections.abc import Mapping
from typing import Any

from bindlaunch import processes, userfile
from bindlaunch.errors import InputError
from bindlaunch.inspect.why import live
from bindlaunch.inspect.why.account import MALFORMED, Account, Attempt, weigh
from bindlaunch.inspect.why.flight import dumps_between, recorded_cause
from bindlaunch.job.cause import Cause, Ending
from bindlaunch.job.codec import plain, typed
from bindlaunch.job.stacks import from_json
from bindlaunch.launch.output.text import TAIL_BYTES, last_lines, recorded_exception
from bindlaunch.launch.record import FORMAT
from bindlaunch.options.supervision import TIMED_OUT

RECORD, LIMIT_MIB = "run.json", 256
Document = Mapping[str, Any]


def newest_record(job: str) -> str:
    """Take a record, a run's folder, or the --log-dir, in which the runs' names start with their time."""
    if os.path.isfile(job):
        return job
    with userfile.os_errors(f"cannot read {job}"):
        names = os.listdir(job)
    if RECORD in names:
        return os.path.join(job, RECORD)
    for name in sorted(names, key=lambda name: (name[:8].isdigit(), name[:15], len(name), name), reverse=True):
        with (
            userfile.os_errors(f"cannot read {os.path.join(job, name)}"),
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
        ):
            os.stat(path := os.path.join(job, name, RECORD))
            return path
    raise InputError(f"{job} holds no {RECORD}, nor does a folder in it", remedy="name the --log-dir of a job")


def load(path: str) -> Document:
    document: Document = json.loads(userfile.read_bytes(path, "run record", LIMIT_MIB))
    return document


def read_run(path: str, span_s: float) -> Account:
    """Return the run's account: from its supervisor, if that still runs here."""
    try:
        document = load(path)
        if document["format"] > FORMAT:
            raise InputError(f"{path} is of a later release", remedy="upgrade bindlaunch")
        if document["status"] is None and document["host"] == os.uname().nodename:
            if account := _still_running(document, path, span_s):
                return account._replace(job=os.path.dirname(path) or ".")
            document = load(path)  # it may have just ended
        account = _account(document, path)
        typed(plain(account), Account)  # a value of the wrong type could not be shown
    except MALFORMED as error:
        if os.path.basename(path) != RECORD:
            raise InputError(f"{path} is no run record", remedy="name the --log-dir of a job") from error
        raise InputError(
            f"{path} is half written, or no run record", remedy="the ranks' logs are in the folders beside it"
        ) from error
    return account


def _still_running(document: Document, path: str, span_s: float) -> Account | None:
    if not (supervisor := document.get("supervisor")):
        ranks = [rank["pid"] for attempt in document["attempts"][-1:] for rank in attempt["ranks"]]
        port = document["plan"]["ranks"][0]["env"].get("MASTER_PORT")
        alive = [pid for pid in ranks if processes.environment(pid).get("MASTER_PORT", "") == port]
        return next(iter(live.look_from_outside(alive, span_s)), None) if alive else None
    process = processes.describe(supervisor["pid"])
    if not process or process.start_ticks != supervisor["start_ticks"] or process.state == "Z":
        return None
    live.require_owner(os.stat(f"/proc/{process.pid}").st_uid, f"the job of {path}")
    return live.ask(process.pid, span_s) or next(iter(live.look_from_outside([process.pid], span_s)), None)


def _account(document: Document, path: str) -> Account:
    folder, host, status = os.path.dirname(path) or ".", str(document["host"]), document["status"]
    notes: list[str] = []
    attempts, endings, views, recorded = [], [], [], None
    for attempt in document["attempts"]:
        endings = [_ending(rank, host, folder) for rank in attempt["ranks"]]
        views = [from_json(view) for view in attempt.get("stacks") or ()]
        recorded = recorded_cause(_dumps(document, attempt, path), endings, notes)
        cause, verdict = weigh(endings, views, recorded), attempt.get("verdict")
        if verdict is not None and not (cause and cause is recorded):
            cause = attempt["cause"] and typed(attempt["cause"], Cause)
        attempts.append(Attempt(_state(attempt), attempt["status"], cause, verdict and str(verdict)))
        if "stacks" not in attempt and attempts[-1].state == "hung":
            notes.append("this record does not say whether --hang-timeout or --timeout ran out, and has no stacks")
    state = attempts[-1].state if attempts and attempts[-1].status == status else "stopped"
    if status is None and host != os.uname().nodename:
        state = "running"
        notes.append(f"the record has no end; if the job still runs, `bindlaunch why` on {host} shows its ranks")
    elif status is None:
        notes.append("the record has no end, and the job is gone: bindlaunch was killed, or the node went down")
    if attempts and attempts[-1].status is None:
        attempts[-1] = attempts[-1]._replace(state=state)
    command = [str(word) for word in document["plan"]["ranks"][0]["argv"]]
    notes = list(dict.fromkeys(notes))
    return Account(folder, host, command, state, status, attempts, endings, views, notes, recorded)


def _dumps(document: Document, attempt: Document, path: str) -> list[str]:
    """Return the flight recorder's dumps of an attempt. Those that were copied beside the record are the last one's."""
    if not (ranks := attempt["ranks"]) or attempt["status"] == 0:
        return []
    prefixes = [os.path.join(document["folder"], prefix) for prefix in document.get("flight_recorder", ())]
    began, ended = min(rank["started"] for rank in ranks), max(rank["ended"] or time.time() for rank in ranks)
    dumps = list(dumps_between(prefixes, os.stat(path).st_uid, began, ended))
    if attempt is document["attempts"][-1]:
        dumps += filter(os.path.isfile, glob.glob(os.path.join(glob.escape(os.path.dirname(path)), "*trace*[0-9]")))
    return dumps


def _state(attempt: Document) -> str:
    if "state" in attempt:
        return str(attempt["state"]) if attempt["state"] != "running" else "stopped"
    status = attempt["status"]
    if status is not None and attempt["failed_rank"] is None and status <= 128:
        return {0: "succeeded", TIMED_OUT: "hung"}.get(status, "failed")
    return "stopped" if attempt["failed_rank"] is None else "failed"


def _ending(rank: Document, host: str, folder: str) -> Ending:
    ending: Ending = typed({"host": host, **rank}, Ending)
    logs = [os.path.join(folder, log) for log in rank["logs"] if not log.endswith("stdout.log")]
    if "last_lines" in rank or not logs:
        return ending
    if os.path.isfile(logs[-1]):
        with contextlib.suppress(OSError), open(logs[-1], "rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - TAIL_BYTES))
            ending = ending._replace(last_lines=last_lines(log.read(TAIL_BYTES)))
    return ending._replace(exception=recorded_exception(os.path.join(os.path.dirname(logs[-1]), "error.json")))
