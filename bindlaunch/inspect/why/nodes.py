"""One account for all nodes of a job: from their records in a shared folder, or by asking them through Slurm."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence

from bindlaunch import processes, userfile
from bindlaunch.errors import InputError
from bindlaunch.inspect.why.account import Account, merged
from bindlaunch.inspect.why.live import NoSuchJob, all_jobs
from bindlaunch.inspect.why.stored import LIMIT_MIB, RECORD, Document, read_run
from bindlaunch.launch.join.letters import checked
from bindlaunch.launch.stacks.model import ANSWER_S

SAME_START_S = 600  # how far apart the launchers of one job may start, if they are not joined
SLURM_ANSWER_S = 20
SLURM_FILES = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
UNREADABLE = (InputError, OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)


def read_job(path: str, span_s: float) -> Account:
    """Return the account of the job that wrote this record, with its other nodes' records beside it."""
    own, others = read_run(path, span_s), list[str]()
    with contextlib.suppress(*UNREADABLE):
        others, document = _last_attempts_records(path), _load(path)
        if others[1:] and own.state == "running" and (number := document.get("slurm_job")):
            return _ask_nodes(int(number), span_s)[0]._replace(job=own.job)
    nodes = [own if other == os.path.abspath(path) else read_run(other, span_s) for other in others]
    return merged(nodes, os.path.dirname(own.job) or own.job) if nodes[1:] else next(iter(nodes), own)


def _last_attempts_records(path: str) -> list[str]:
    own, found = _load(path), {}
    if not own.get("job") and len(own["plan"]["ranks"]) == int(own["plan"]["ranks"][0]["env"]["WORLD_SIZE"]):
        return []
    runs = glob.escape(os.path.dirname(os.path.dirname(os.path.abspath(path))))
    for other, document in _records(os.path.join(runs, "*", RECORD), own["started"] - SAME_START_S):
        apart_s = abs(document["started"] - own["started"])
        if _job_of(document) == _job_of(own) and document["attempts"] and (own.get("job") or apart_s < SAME_START_S):
            found[other] = (document["attempts"][-1]["attempt"], document["plan"]["ranks"][0]["rank"], apart_s)
    last = max((attempt for attempt, _, _ in found.values()), default=0)
    nearest_last = sorted(found, key=lambda other: -found[other][2])
    return sorted({found[other][1]: other for other in nearest_last if found[other][0] == last}.values())


def _job_of(document: Document) -> object:
    env = document["plan"]["ranks"][0]["env"]
    return document.get("job") or (
        document.get("slurm_job"),
        *map(env.get, ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE")),
    )


def _records(pattern: str, since: float = 0) -> Iterator[tuple[str, Document]]:
    for path in glob.iglob(pattern):
        with contextlib.suppress(*UNREADABLE):
            if os.path.getmtime(path) >= since and _job_of(document := _load(path)):
                yield path, document


def _load(path: str) -> Document:
    document: Document = json.loads(userfile.read_bytes(path, "run record", LIMIT_MIB))
    return document


def is_a_slurm_job(number: int) -> bool:
    has_slurm = shutil.which("squeue") and any(map(os.path.exists, (os.environ.get("SLURM_CONF", ""), *SLURM_FILES)))
    return bool(has_slurm and _describe(number))


def slurm_jobs(number: int, span_s: float) -> list[Account]:
    if not (description := _describe(number)):
        raise NoSuchJob(f"Slurm knows no job {number} of yours", remedy="if it has ended, name its --log-dir")
    state, _, folder = description
    if state == "RUNNING":
        with contextlib.suppress(NoSuchJob):
            return _ask_nodes(number, span_s)
    patterns = [os.path.join(glob.escape(folder), *["*"] * depth, "[0-9]*-*", RECORD) for depth in range(3)]
    records = [each for pattern in patterns for each in _records(pattern) if each[1].get("slurm_job") == str(number)]
    if not records:
        raise NoSuchJob(
            f"Slurm job {number} is {state.lower()}, has no ranks now, and left no record in or just below {folder}",
            remedy="name its --log-dir, if it had one",
        )
    return [read_job(max(records, key=lambda each: each[1]["started"])[0], span_s)]


def _describe(number: int) -> list[str]:
    """Return the job's state, number of nodes and folder. squeue forgets a job minutes after its end."""
    mine = ("--noheader", f"--jobs={number}", f"--user={os.getuid()}")
    listed = _run("squeue", *mine, "--states=all", "--format=%T|%D|%Z")
    listed = listed or _run("sacct", *mine, "--allocations", "--parsable2", "--format=State,NNodes,WorkDir")
    return listed[0].split("|", 2) if listed and listed[0].count("|") >= 2 else []


def _ask_nodes(number: int, span_s: float) -> list[Account]:
    count = (_describe(number) or ["", "1"])[1]
    step = (f"--jobid={number}", "--overlap", f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1", "--mem=0")
    question = (sys.executable, "-m", __name__, str(span_s))
    answers: dict[str, str] = {}
    for line in _run("srun", *step, "--chdir=/", "--label", *question, limit_s=span_s + ANSWER_S + SLURM_ANSWER_S):
        task, _, piece = line.partition(": ")
        answers[task] = answers.get(task, "") + piece
    nodes: list[Account] = []
    for answer in answers.values():
        with contextlib.suppress(*UNREADABLE):
            nodes += checked(json.loads(answer), Sequence[Account])
    if not nodes:
        raise NoSuchJob(f"no rank of Slurm job {number} answers")
    ranks = [ending.rank for node in nodes for ending in node.endings]
    if silent := int(count) - len({node.host for node in nodes}):
        nodes[0] = nodes[0]._replace(notes=[*nodes[0].notes, f"{silent} of its {count} nodes showed no rank"])
    return [merged(nodes, f"Slurm job {number}")] if len(set(ranks)) == len(ranks) else nodes


def _run(*command: str, limit_s: float = SLURM_ANSWER_S) -> Sequence[str]:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=limit_s)
    except (OSError, subprocess.TimeoutExpired):
        return []
    return done.stdout.decode(errors="replace").splitlines()


def _is_in_our_job(pid: int) -> bool:
    env = processes.environment(pid)
    return all(env.get(name) == os.environ[name] for name in ("SLURM_JOB_ID", "SLURMD_NODENAME"))


def _answer(span_s: str) -> None:
    """Run on each node. srun would mix the nodes' long lines, so an account goes out in short ones, under its label."""
    with contextlib.suppress(NoSuchJob):
        jobs = all_jobs(float(span_s))
        text = json.dumps([job for job in jobs if _is_in_our_job(int(job.job.removeprefix("pid ")))])
        print(*(text[start : start + 500] for start in range(0, len(text), 500)), sep="\n")


if __name__ == "__main__":
    _answer(*sys.argv[1:])
