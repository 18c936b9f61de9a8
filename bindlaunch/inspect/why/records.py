"""The account of a run from its `run.json`, for where there is no journal: it is gone, another user's, or never was.

Release 0.1.0 kept less in the record, and the rest is taken from the logs beside it.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

from bindlaunch import userfile
from bindlaunch.control.goodput import Goodput, Shares
from bindlaunch.errors import InputError
from bindlaunch.inspect.why.account import MALFORMED, Account, Period, likeliest, merged, weigh
from bindlaunch.inspect.why.journals import SAME_START_S
from bindlaunch.inspect.why.logs import RECORD, recorded_causes
from bindlaunch.job.cause import Cause, Ending
from bindlaunch.job.codec import plain, typed
from bindlaunch.job.stacks import from_json
from bindlaunch.launch.flight import dumps_between
from bindlaunch.launch.output.text import TAIL_BYTES, last_lines, recorded_exception
from bindlaunch.launch.record import FORMAT
from bindlaunch.options.supervision import TIMED_OUT

LIMIT_MIB = 256
Document = Mapping[str, Any]


def newest_record(folder: str) -> str | None:
    """Take a run's folder, or the --log-dir, in which the runs' names start with their time."""
    with userfile.os_errors(f"cannot read {folder}"):
        names = os.listdir(folder)
    if RECORD in names:
        return os.path.join(folder, RECORD)
    for name in sorted(names, key=lambda name: (name[:8].isdigit(), name[:15], len(name), name), reverse=True):
        with (
            userfile.os_errors(f"cannot read {os.path.join(folder, name)}"),
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
        ):
            os.stat(path := os.path.join(folder, name, RECORD))
            return path
    return None


def newest_of_slurm_job(folder: str, number: str) -> str | None:
    patterns = [os.path.join(glob.escape(folder), *["*"] * depth, "[0-9]*-*", RECORD) for depth in range(3)]
    records = (record for pattern in patterns for record in _records(pattern))
    starts = {path: document["started"] for path, document in records if document.get("slurm_job") == number}
    return max(starts, key=starts.__getitem__, default=None)


@contextlib.contextmanager
def opened(path: str) -> Iterator[Document]:
    """Refuse the record if it, or what the block takes from it, has another shape."""
    try:
        document = json.loads(userfile.read_bytes(path, "run record", LIMIT_MIB))
        if document["format"] > FORMAT:
            raise InputError(f"{path} is of a later release", remedy="upgrade bindlaunch")
        yield document
    except MALFORMED as error:
        if os.path.basename(path) != RECORD:
            raise InputError(f"{path} is no run record", remedy="name the --log-dir of a job") from error
        raise InputError(
            f"{path} is half written, or no run record", remedy="the ranks' logs are in the folders beside it"
        ) from error


def read_job(path: str) -> Account:
    """Return the account of the job that wrote this record, with its other nodes' records beside it."""
    own, others = read_run(path), list[str]()
    with contextlib.suppress(InputError, OSError), opened(path) as document:
        others = _last_attempts_records(path, document)
    nodes = [own if other == os.path.abspath(path) else read_run(other) for other in others]
    return merged(nodes, os.path.dirname(own.job) or own.job) if nodes[1:] else next(iter(nodes), own)


def read_run(path: str) -> Account:
    with opened(path) as document:
        account = _account(document, path)
        typed(plain(account), Account)  # a value of the wrong type could not be shown
    return account


def with_dumps(account: Account, path: str) -> Account:
    """Dumps that the coordinator has not seen may name the rank where it could not."""
    with opened(path) as document:
        paths = [each for attempt in document["attempts"][-1:] for each in _dumps(document, attempt, path)]
    notes = list(account.notes)
    found = likeliest(account.culprits, recorded_causes(paths, account.endings, notes))
    return account.with_culprits(found)._replace(notes=notes)


def _account(document: Document, path: str) -> Account:
    folder, host, status = os.path.dirname(path) or ".", str(document["host"]), document["status"]
    notes: list[str] = []
    attempts, endings, views, recorded = [], [], [], list[Cause]()
    for attempt in document["attempts"]:
        endings = [_ending(rank, host, folder) for rank in attempt["ranks"]]
        views = [from_json(view) for view in attempt.get("stacks") or ()]
        recorded = recorded_causes(_dumps(document, attempt, path), endings, notes)
        if "cause" in attempt:
            found = likeliest([typed(attempt["cause"], Cause)] if attempt["cause"] else [], recorded)
        else:
            found = weigh(endings, views, recorded)
        times = [attempt.get(key, rank.get(key)) for key in ("started", "ended") for rank in attempt["ranks"][:1]]
        attempts.append(Period(_state(attempt), attempt["status"], found, attempt.get("verdict"), *times))
        if "stacks" not in attempt and attempts[-1].state == "hung":
            notes.append("this record does not say whether --hang-timeout or --timeout ran out, and has no stacks")
    state = attempts[-1].state if attempts and attempts[-1].status == status else "stopped"
    if status is None and host != os.uname().nodename:
        state = "running"
        notes.append(f"the record has no end; if the job still runs, `bindlaunch why` on {host} shows its ranks")
    elif status is None:
        notes.append(
            "the record has no end, and the job is gone: the log's disk was full, bindlaunch was killed, "
            "or the node went down"
        )
    if attempts and attempts[-1].status is None:
        attempts[-1] = attempts[-1]._replace(state=state)
    command = [str(word) for word in document["plan"]["ranks"][0]["argv"]]
    account = Account(folder, host, command, state, status, attempts, endings, views, [*dict.fromkeys(notes)], recorded)
    ended = document.get("ended")
    spent = Goodput(Shares(ended and round(ended - document["started"], 3)))
    return account._replace(is_agreed=bool(attempts) and attempts[-1].verdict is not None, time=spent)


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


def _last_attempts_records(path: str, own: Document) -> list[str]:
    """Return a record for each node of the job's last attempt. Of two with the same ranks, the nearer in time."""
    if not own.get("job") and len(own["plan"]["ranks"]) == int(own["plan"]["ranks"][0]["env"]["WORLD_SIZE"]):
        return []
    runs, found = glob.escape(os.path.dirname(os.path.dirname(os.path.abspath(path)))), []
    for other, document in _records(os.path.join(runs, "*", RECORD), own["started"] - SAME_START_S):
        apart_s = abs(document["started"] - own["started"])
        if _job_of(document) == _job_of(own) and document["attempts"] and (own.get("job") or apart_s < SAME_START_S):
            found.append((apart_s, other, document["attempts"][-1]["attempt"], document["plan"]["ranks"][0]["rank"]))
    last = max((attempt for _, _, attempt, _ in found), default=0)
    by_first_rank = {rank: other for _, other, attempt, rank in sorted(found, reverse=True) if attempt == last}
    return sorted(by_first_rank.values())


def _job_of(document: Document) -> object:
    """Return what the records of one job's nodes have in common."""
    env = document["plan"]["ranks"][0]["env"]
    master = [env.get(name) for name in ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE")]
    return document.get("job") or (document.get("slurm_job"), *master)


def _records(pattern: str, since: float = 0) -> Iterator[tuple[str, Document]]:
    """Leave out what is no record, so that one broken file does not hide the others."""
    for path in glob.iglob(pattern):
        with contextlib.suppress(OSError):
            if os.path.getmtime(path) < since:
                continue
        with contextlib.suppress(InputError), opened(path) as document:
            if _job_of(document) and document["started"] > 0:
                yield path, document
