"""Learn from Slurm what became of a job, and put a question to all the nodes of one that runs."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from bindlaunch import processes
from bindlaunch.inspect.why.account import MALFORMED, Account, merged
from bindlaunch.inspect.why.live import NoSuchJob, all_jobs
from bindlaunch.job.stacks import ANSWER_S
from bindlaunch.launch.join.letters import checked

JOB_ID = r"[0-9]{1,10}(_[0-9]{1,10})?"  # with the index of an array's element
LISTED = r"([0-9]{1,10})\|([A-Z_]+)[^|]*\|([0-9]{1,9})[^|]*\|([^\0]*)"  # sacct says CANCELLED by 1000
LIMIT_S = 20
PIECE_LENGTH = 500
CONFIGURATIONS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")


class Job(NamedTuple):
    number: str  # its SLURM_JOB_ID; each element of an array has its own
    state: str
    nodes: int
    folder: str


class Reply(NamedTuple):
    lines: list[str]
    complaint: str  # empty unless the command failed


def has_slurm() -> bool:
    configurations = (os.environ.get("SLURM_CONF", ""), *CONFIGURATIONS)
    return bool(shutil.which("squeue")) and any(map(os.path.exists, configurations))


def find_job(job_id: str) -> Job:
    """squeue forgets a job minutes after its end. sacct then knows it, if the site keeps accounts."""
    mine = ("--noheader", f"--jobs={job_id}", f"--user={os.getuid()}")
    replies = []
    for command in (
        ("squeue", *mine, "--states=all", "--format=%A|%T|%D|%Z"),
        ("sacct", *mine, "--allocations", "--parsable2", "--format=JobIDRaw,State,NNodes,WorkDir"),
    ):
        replies.append(_run(command, LIMIT_S))
        if jobs := listed_jobs(replies[-1].lines):  # an array's id lists all its elements
            return next((job for job in jobs if job.number == job_id), jobs[0])
    raise NoSuchJob(
        f"Slurm shows no job {job_id} of yours{_complaints(*replies)}", remedy="if it has ended, name its --log-dir"
    )


def listed_jobs(lines: Sequence[str]) -> list[Job]:
    matches = filter(None, (re.fullmatch(LISTED, line) for line in lines))
    return [Job(match[1], match[2], int(match[3]), match[4]) for match in matches]


def ask_nodes(job: Job, span_s: float) -> list[Account]:
    """Return one account, or those of the nodes if they run different jobs."""
    step = [f"--jobid={job.number}", "--overlap", "--mem=0", "--chdir=/", "--label"]
    step += [f"--nodes={job.nodes}", f"--ntasks={job.nodes}", "--ntasks-per-node=1"]
    question = (sys.executable, "-m", __name__, str(span_s))
    reply = _run(("srun", *step, *question), span_s + ANSWER_S + LIMIT_S)
    if not (nodes := labelled_accounts(reply.lines)):
        raise NoSuchJob(
            f"no rank of Slurm job {job.number} answers{_complaints(reply)}",
            remedy="ask again once its ranks are up, or name its --log-dir",
        )
    if silent := job.nodes - len({node.host for node in nodes}):
        note = f"{silent} of its {job.nodes} nodes showed no rank{_complaints(reply)}"
        nodes[0] = nodes[0]._replace(notes=[*nodes[0].notes, note])
    ranks = [ending.rank for node in nodes for ending in node.endings]
    return [merged(nodes, f"Slurm job {job.number}")] if len(set(ranks)) == len(ranks) else nodes


def labelled_accounts(lines: Sequence[str]) -> list[Account]:
    """Put together the pieces that `_answer` has printed on each node."""
    answers: dict[str, list[str]] = {}
    for line in lines:
        task, _, piece = line.partition(": ")
        answers.setdefault(task, []).append(piece)
    accounts: list[Account] = []
    for pieces in answers.values():
        with contextlib.suppress(*MALFORMED):
            accounts += checked(json.loads("".join(pieces)), Sequence[Account])
    return accounts


def _run(command: Sequence[str], limit_s: float) -> Reply:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=limit_s)
    except OSError as error:
        return Reply([], f"{command[0]}: {error.strerror}")
    except subprocess.TimeoutExpired:
        return Reply([], f"{command[0]}: no answer in {limit_s:g} s")
    said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200] or f"status {done.returncode}"
    complaint = f"{command[0]}: {said.removeprefix(command[0] + ': ')}" if done.returncode else ""
    return Reply(os.fsdecode(done.stdout).split("\n"), complaint)


def _complaints(*replies: Reply) -> str:
    text = "; ".join(reply.complaint for reply in replies if reply.complaint)
    return text and f" ({text})"


def _is_in_our_job(pid: int) -> bool:
    env = processes.environment(pid)
    return all(env.get(name) == os.environ[name] for name in ("SLURM_JOB_ID", "SLURMD_NODENAME"))


def _answer(span_s: str) -> None:
    """Run on each node. srun would mix the nodes' long lines, so an account goes out in short ones, under its label."""
    with contextlib.suppress(NoSuchJob):
        jobs = all_jobs(float(span_s))
        text = json.dumps([job for job in jobs if _is_in_our_job(int(job.job.removeprefix("pid ")))])
        print(*(text[start : start + PIECE_LENGTH] for start in range(0, len(text), PIECE_LENGTH)), sep="\n")


if __name__ == "__main__":
    _answer(*sys.argv[1:])
