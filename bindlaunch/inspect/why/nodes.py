"""One account for all nodes of a job: from their records in a shared folder, or by asking them through Slurm."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Iterator

from bindlaunch.errors import InputError
from bindlaunch.inspect.why import slurm
from bindlaunch.inspect.why.account import MALFORMED, Account, merged
from bindlaunch.inspect.why.live import NoSuchJob
from bindlaunch.inspect.why.stored import RECORD, Document, load, read_run
from bindlaunch.slurm.client import Job

SAME_START_S = 600  # how far apart the launchers of one job may start, if they are not joined
UNREADABLE = (InputError, OSError, *MALFORMED)


def read_job(path: str, span_s: float) -> Account:
    """Return the account of the job that wrote this record, with its other nodes' records beside it."""
    own, others = read_run(path, span_s), list[str]()
    with contextlib.suppress(*UNREADABLE):
        document = load(path)
        others = _last_attempts_records(path, document)
        if others[1:] and own.state == "running" and (job_id := document.get("slurm_job")):
            return slurm.ask_nodes(slurm.find_job(job_id), span_s)[0]._replace(job=own.job)
    nodes = [own if other == os.path.abspath(path) else read_run(other, span_s) for other in others]
    return merged(nodes, os.path.dirname(own.job) or own.job) if nodes[1:] else next(iter(nodes), own)


def slurm_jobs(job: Job, span_s: float) -> list[Account]:
    """Ask the job's ranks, or else read the newest record that it has left."""
    failure = NoSuchJob(
        f"Slurm job {job.number} ({job.state}) has no ranks now, and no record in {job.folder} or two levels below",
        remedy="name its --log-dir, if it had one",
    )
    if job.state == "RUNNING":
        try:
            return slurm.ask_nodes(job, span_s)
        except NoSuchJob as error:
            failure = error
    patterns = [os.path.join(glob.escape(job.folder), *["*"] * depth, "[0-9]*-*", RECORD) for depth in range(3)]
    records = (record for pattern in patterns for record in _records(pattern))
    starts = {path: document["started"] for path, document in records if document.get("slurm_job") == job.number}
    if not starts:
        raise failure
    return [read_job(max(starts, key=starts.__getitem__), span_s)]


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
        with contextlib.suppress(*UNREADABLE):
            if os.path.getmtime(path) >= since and _job_of(document := load(path)) and document["started"] > 0:
                yield path, document
