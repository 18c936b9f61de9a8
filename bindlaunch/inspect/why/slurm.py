"""Ask all the nodes of a running Slurm job."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Sequence

from bindlaunch import processes
from bindlaunch.inspect.why.account import MALFORMED, Account, merged
from bindlaunch.inspect.why.live import NoSuchJob, all_jobs
from bindlaunch.job.codec import plain, typed
from bindlaunch.job.stacks import ANSWER_S
from bindlaunch.slurm import client
from bindlaunch.slurm.client import Job

PIECE_LENGTH = 500


def ask_nodes(job: Job, span_s: float) -> list[Account]:
    """Return one account, or those of the nodes if they run different jobs."""
    reply = client.run_on_nodes(job, (sys.executable, "-m", __name__, str(span_s)), span_s + ANSWER_S)
    complaint = reply.complaint and f" ({reply.complaint})"
    if not (nodes := labelled_accounts(reply.lines)):
        raise NoSuchJob(
            f"no rank of Slurm job {job.number} answers{complaint}",
            remedy="ask again once its ranks are up, or name its --log-dir",
        )
    if silent := job.nodes - len({node.host for node in nodes}):
        note = f"{silent} of its {job.nodes} nodes showed no rank{complaint}"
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
            accounts += typed(json.loads("".join(pieces)), Sequence[Account])
    return accounts


def _is_in_our_job(pid: int) -> bool:
    env = processes.environment(pid)
    return all(env.get(name) == os.environ[name] for name in ("SLURM_JOB_ID", "SLURMD_NODENAME"))


def _answer(span_s: str) -> None:
    """Run on each node. srun would mix the nodes' long lines, so an account goes out in short ones, under its label."""
    jobs = all_jobs(float(span_s))
    text = json.dumps([plain(job) for job in jobs if _is_in_our_job(int(job.job.removeprefix("pid ")))])
    print(*(text[start : start + PIECE_LENGTH] for start in range(0, len(text), PIECE_LENGTH)), sep="\n")


if __name__ == "__main__":
    _answer(*sys.argv[1:])
