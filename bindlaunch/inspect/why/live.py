"""Find the jobs that run on this node, and ask them."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import socket
import struct
import time
from collections.abc import Iterator, Sequence

from bindlaunch import processes
from bindlaunch.control.collectives import recorded_culprits, typed_dumps
from bindlaunch.errors import InputError
from bindlaunch.inspect.why.account import Account, Period, period, weigh
from bindlaunch.inspect.why.logs import recorded_causes
from bindlaunch.job.cause import Ending
from bindlaunch.job.codec import decode
from bindlaunch.job.stacks import ANSWER_S, RankView
from bindlaunch.launch.flight import dumps_between
from bindlaunch.launch.stacks.answering import Answer
from bindlaunch.launch.stacks.observer import address
from bindlaunch.masking import masked_words

UNSUPERVISED = "no supervisor of bindlaunch answers for these ranks, so their output and earlier attempts are unknown"


class NoSuchJob(InputError):
    pass


def all_jobs(span_s: float) -> list[Account]:
    """Return the user's jobs, the newest first."""
    mine = [pid for pid, owner in supervisors().items() if owner == os.geteuid()]
    return _ask_all(mine, span_s) or look_from_outside([], span_s)


def jobs_of(pid: int, span_s: float) -> list[Account]:
    """Return the jobs that this process has started, or else the one that it is part of."""
    if not (uids := processes.read(pid, "status").partition("Uid:")[2].split()):
        raise NoSuchJob(
            f"there is no process or folder {pid} on {os.uname().nodename}",
            remedy="if the job has ended, try `bindlaunch why last`",
        )
    require_owner(int(uids[1]), f"process {pid}")
    mine = [each for each, owner in supervisors().items() if owner == os.geteuid()]
    below = [each for each in mine if pid in _lineage(each)]
    above = [each for each in _lineage(pid) if each in mine]
    if found := _ask_all(below or above[:1], span_s) or look_from_outside([pid], span_s):
        return found
    if below or above:
        raise NoSuchJob(f"the job of process {pid} has just ended", remedy="try `bindlaunch why last`")
    raise NoSuchJob(f"process {pid} is no launcher, and has no rank", remedy="leave it out to find your jobs")


def require_owner(uid: int, what: str) -> None:
    if uid != os.geteuid():
        name = str(uid)
        with contextlib.suppress(KeyError):
            name = pwd.getpwuid(uid).pw_name
        raise InputError(f"{what} belongs to user {name}, and only a job's owner can ask", remedy="ask as that user")


def supervisors() -> dict[int, int]:
    """Return the owner of each that listens here, by its pid, the newest first."""
    listed = re.findall(r" @(bindlaunch/([0-9]+)/([0-9]+)/([0-9]+))$", processes.read(os.getpid(), "net/unix"), re.M)
    listed.sort(key=lambda each: -int(each[3]))
    return {int(pid): int(uid) for name, uid, pid, _ in listed if name == address(int(uid), int(pid))}


def ask(supervisor: int, span_s: float) -> Account | None:
    """Return nothing if the job has ended meanwhile."""
    for _ in range(2):  # the end of an attempt cuts an answer short
        if (process := processes.describe(supervisor)) and (answer := _question(process, span_s)):
            break
    else:
        if supervisor not in supervisors():
            return None
        raise InputError(f"the supervisor {supervisor} gave no answer", remedy="is the node short of memory or pids?")
    try:
        return _account(decode(answer, Answer), process)
    except ValueError:
        text = f"the job of pid {process.parent} is of another release"
        raise InputError(text, remedy="ask with its own bindlaunch") from None


def _account(answer: Answer, process: processes.Process) -> Account:
    endings, views, notes = answer.endings, answer.views, list[str]()
    prefixes = [os.path.join(f"/proc/{process.pid}/cwd", prefix) for prefix in answer.flight_recorder]
    recorded = recorded_causes(dumps_between(prefixes, os.geteuid(), answer.started, time.time()), endings, notes)
    hosts = {each.rank: each.host for each in endings if isinstance(each.rank, int)}
    recorded = recorded_culprits(typed_dumps(answer.dumps), hosts) or recorded
    attempts = list(map(period, answer.earlier))
    if any(ending.status is None for ending in endings) or not attempts:
        attempts.append(Period("running", None, weigh(endings, views, recorded), started=answer.started))
    job, host = f"pid {process.parent}", os.uname().nodename
    account = Account(job, host, answer.command, "running", None, attempts, endings, views, notes, recorded)
    return account._replace(id=answer.journal or None)


def look_from_outside(pids: Sequence[int], span_s: float) -> list[Account]:
    """Ranks of torchrun, srun or mpirun have no supervisor of ours to ask."""
    from bindlaunch.inspect.check.discovery import find_ranks  # with psutil, it would double the start
    from bindlaunch.launch.stacks.taking import take

    jobs: dict[tuple[str | None, ...], list[RankView]] = {}
    host, accounts = os.uname().nodename, []
    for rank in find_ranks(pids):
        if rank.rank is not None:
            job = tuple(map(rank.env.get, ("MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")))
            jobs.setdefault(job, []).append(RankView(rank.rank, host, rank.pid))
    for ranks in jobs.values():
        command = masked_words(processes.read(ranks[0].pid, "cmdline").split("\0")[:-1])
        views, endings = take(ranks, span_s, {}), [Ending(rank.rank, host) for rank in ranks]
        attempts = [Period("running", None, weigh(endings, views))]
        name = f"pid {ranks[0].pid}"
        accounts.append(Account(name, host, command, "running", None, attempts, endings, views, [UNSUPERVISED]))
    return accounts


def _ask_all(pids: Sequence[int], span_s: float) -> list[Account]:
    return [account for pid in pids if (account := ask(pid, span_s))]


def _lineage(pid: int) -> Iterator[int]:
    while process := processes.describe(pid):
        yield pid
        pid = process.parent


def _question(supervisor: processes.Process, span_s: float) -> bytes | None:
    pid = supervisor.pid
    if supervisor.state in "Tt":
        raise InputError("the job's supervisor is stopped", remedy=f"`kill -CONT {pid}` lets it answer")
    with socket.socket(socket.AF_UNIX) as line:
        line.settimeout(span_s + ANSWER_S)
        try:
            line.connect("\0" + address(os.geteuid(), pid))
            # Anybody can listen under any abstract name.
            peer = struct.unpack("III", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            require_owner(peer[1], f"the socket of process {pid}")
            line.sendall(b"%f\n" % span_s)
            answer = b"".join(iter(lambda: line.recv(1 << 16), b""))
        except OSError:
            return None
    return answer if answer.endswith(b"\n") else None
