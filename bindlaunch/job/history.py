"""Find a user's journals, and read what they say of each attempt."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from bindlaunch import processes, userfile
from bindlaunch.errors import REFUSED, InputError
from bindlaunch.idlist import whole_number
from bindlaunch.job import events, journal
from bindlaunch.job.cause import Ending
from bindlaunch.job.events import OWN, AttemptEnded, JobEnded, JobStarted, Pace
from bindlaunch.job.journal import Entry
from bindlaunch.job.stacks import RankView

FORMAT = 1  # the latest that we can read
GONE_AFTER_S = 600.0  # a running job writes every minute; the rest allows for clocks and caches
TAIL_BYTES = 1 << 14
DETAILS = tuple(b'{"type":"%s"' % name for name in (b"Running", b"Failed", b"Stacks", b"Ended"))


class Journal(NamedTuple):
    """What the first and the last line of one say."""

    path: str
    start: JobStarted
    started: float
    end: JobEnded | None
    written: float  # the time of the end, or else of the last write
    is_over: bool = False  # known to be, with or without an end
    is_cancelled: bool = False  # Slurm has begun to end it, and may kill it before it can write an end

    @property
    def state(self) -> str:
        """Without an end, a job runs as long as its supervisor does. On another host, only its writes show that."""
        if self.end:
            return self.end.state
        if self.is_over:
            return "stopped"
        if self.start.host != os.uname().nodename:
            return "stopped" if self.is_cancelled or time.time() > self.written + GONE_AFTER_S else "running"
        return "running" if is_alive(*self.start.supervisor) else "stopped"


class Contents(NamedTuple):
    """In the attempts, `node` is a host's name. The coordinator's ids mean nothing in another journal."""

    journal: Journal
    attempts: Sequence[AttemptEnded]
    is_open: bool  # the last attempt has no end. It is given as if the job was killed or lost at the last write
    endings: Sequence[Ending]  # of the last attempt, as are the views
    views: Sequence[RankView]
    progress: Sequence[float]  # when there was any
    output: Sequence[float]  # and when it showed in the ranks' output
    stalls: Sequence[tuple[float, events.Stall]]  # each with the time at which it was reported


def is_alive(pid: int, start_ticks: int) -> bool:
    process = processes.describe(pid)
    return bool(process and process.start_ticks == start_ticks and process.state != "Z")


def slurm_attempts(job: str) -> list[AttemptEnded]:
    """Return the attempts of all rounds of a Slurm job, the oldest first."""
    return [attempt for each in rounds(of_slurm_job(job)) for attempt in read(each).attempts]


def trial_attempts(folder: str) -> list[AttemptEnded]:
    """Return the attempts of all runs of a sweep's trial, the oldest first."""
    return [attempt for each in of_trial(folder) for attempt in read(each).attempts]


# Finding


def place() -> str:
    """Name the history in a message."""
    return journal.history_folder(os.environ) or "the history, which is off (BINDLAUNCH_HISTORY)"


def journals() -> list[Journal]:
    """Return this user's, the one that began last first."""
    if not (folder := journal.history_folder(os.environ)):
        return []
    with userfile.os_errors(f"cannot read the history {folder}"):
        paths = journal.paths(folder) if os.path.exists(folder) else []
    found, latest = [], dict[str, int]()
    for each in sorted(_readable(paths), key=lambda each: -each.started):
        job, number = each.start.slurm_job, each.start.round
        found.append(each._replace(is_over=bool(job and number < latest.setdefault(job, number))))
    return found


def find(job_id: str) -> Journal | None:
    if not (re.fullmatch(journal.ID, job_id) and (folder := journal.history_folder(os.environ))):
        return None
    paths = [os.path.join(folder, job_id + suffix) for suffix in (journal.SUFFIX, journal.LINK_SUFFIX)]
    return next(_readable(paths), None)


def of_slurm_job(job: str) -> list[Journal]:
    """Take a job's number, or JOB_INDEX for an element of an array. The newest comes first."""
    return [each for each in journals() if job in (each.start.slurm_job, each.start.slurm_array)]


def of_trial(folder: str) -> list[Journal]:
    """Return one for each run of the trial, the oldest first."""
    paths = glob.glob(os.path.join(glob.escape(folder), f"attempt-*{journal.SUFFIX}"))
    return sorted(_readable(paths), key=lambda each: whole_number(each.path.rpartition("-")[2].partition(".")[0]) or 0)


def rounds(launches: Sequence[Journal]) -> list[Journal]:
    """Return the first of a Slurm job's launches, which is its newest, after one for each earlier round.

    Where a round's script has made several, that is the last one with the same command.
    """
    chosen = list(launches[:1])
    for each in launches[1:]:
        start, last = each.start, chosen[-1].start
        if start.round < last.round:
            chosen.append(each)
        elif start.round == last.round and start.command == chosen[0].start.command != last.command:
            chosen[-1] = each
    return chosen[::-1]


def outline(path: str) -> Journal:
    with userfile.os_errors(f"cannot read the journal {path}"), open(path, "rb") as file:
        first, status = next(journal.entries_in([file.readline(journal.MOST_BYTES)]), None), os.fstat(file.fileno())
        file.seek(max(0, status.st_size - TAIL_BYTES))
        tail = file.read(TAIL_BYTES).splitlines()
    if not (first and isinstance(first.record, JobStarted)):
        raise InputError(f"{path} is no journal, or its first line is cut", remedy="`bindlaunch history` lists jobs")
    if first.record.format > FORMAT:
        raise InputError(f"{path} is of a later release", remedy="upgrade bindlaunch")
    for last in journal.entries_in(line for line in tail if line.startswith(b'{"type":"JobEnded"')):
        if isinstance(last.record, JobEnded):
            return Journal(path, first.record, first.time, last.record, last.time)
    stop = _stop_in(journal.entries_in(line for line in tail if line.startswith(b'{"type":"Leaving"')))
    is_cancelled = bool(stop and stop.kind == "slurm")
    return Journal(path, first.record, first.time, None, max(status.st_mtime, first.time), is_cancelled=is_cancelled)


def _stop_in(entries: Iterable[Entry]) -> events.Leaving | None:
    """Return what has stopped the whole job: Slurm, or a signal to the coordinator's launcher."""
    leavings = ((node, record) for _, node, record in entries if isinstance(record, events.Leaving))
    return next((each for node, each in leavings if each.kind == "slurm" or (each.kind, node) == ("signal", OWN)), None)


def _readable(paths: Sequence[str]) -> Iterator[Journal]:
    for path in filter(os.path.isfile, paths):
        with contextlib.suppress(InputError):
            yield outline(path)


# Reading


def read(outlined: Journal) -> Contents:
    attempts: list[AttemptEnded] = []
    hosts: dict[str | None, str] = {}
    progress, stalls, latest = list[tuple[float, bool]](), list[tuple[float, events.Stall]](), list[Entry]()
    for entry in _entries(outlined.path):
        when, node, record = entry
        latest.append(entry)
        if isinstance(record, events.Offer):
            hosts[node] = record.host
        elif isinstance(record, events.Start):
            latest = [entry]
        elif isinstance(record, events.Progress):
            progress.append((when - record.idle_s, record.has_begun))
        elif isinstance(record, events.Stall):
            stalls.append((when, record))
        elif isinstance(record, AttemptEnded):
            decision = record.decision and record.decision._replace(node=hosts.get(record.decision.node))
            attempts.append(record._replace(node=hosts.get(record.node), decision=decision))
    last = attempts[-1].attempt if attempts else -1
    number = latest[0].record.attempt if latest and isinstance(latest[0].record, events.Start) else -1
    if number > last:
        attempts.append(_cut_off(outlined, number, latest))
    endings, views = _ranks(latest if number >= last else [], hosts)  # a full journal takes only the attempts' ends
    times, output = sorted(when for when, _ in progress), sorted(when for when, is_output in progress if is_output)
    return Contents(outlined, attempts, number > last, endings, views, times, output, stalls)


def _entries(path: str) -> Iterator[Entry]:
    """Pass over what the earlier attempts' ranks have reported, which is most of a large journal."""
    lines = journal.lines(path)
    last = max((number for number, line in enumerate(lines) if line.startswith(b'{"type":"Start"')), default=0)
    return journal.entries_in([*(line for line in lines[:last] if not line.startswith(DETAILS)), *lines[last:]])


def _cut_off(outlined: Journal, number: int, entries: Sequence[Entry]) -> AttemptEnded:
    """The coordinator has not lived to end this attempt, or not yet. Only a job's own end tells of anything else."""
    end, host, pace = outlined.end, outlined.start.host, _pace(entries)
    started, ended = entries[0].time, max(outlined.written, entries[-1].time)
    if end:
        return AttemptEnded(number, started, ended, end.state, end.status, text=end.text, pace=pace)
    if stop := _stop_in(entries):
        text = f"the job {stop.text}; the journal breaks off while its ranks still run"
        return AttemptEnded(number, started, ended, "stopped", stop.status, stop.kind, text, pace=pace)
    text = f"the journal breaks off: {host} went down, or bindlaunch was killed there"
    return AttemptEnded(number, started, ended, "stopped", REFUSED, "lost", text, node=host, pace=pace)


def _pace(entries: Sequence[Entry]) -> Pace:
    reports = [(when, record) for when, _, record in entries if isinstance(record, events.Progress)]
    last = max([entries[0].time, *(when - each.idle_s for when, each in reports)])
    when, most = max(reports, key=lambda each: (each[1].step or 0, each[0]), default=(0.0, events.Progress()))
    if most.first_step is None or most.step is None:
        return Pace(last)
    times = when - most.first_step_s, when - most.step_s
    return Pace(last, most.first_step, times[0], most.step, times[1], most.total_steps, most.stride)


def _ranks(entries: Sequence[Entry], hosts: dict[str | None, str]) -> tuple[list[Ending], list[RankView]]:
    endings: dict[int | str, Ending] = {}
    views: dict[int | str, RankView] = {}
    for _, node, record in entries:
        if isinstance(record, events.Running):
            endings.update({each.rank: Ending(each.rank, hosts.get(node, "")) for each in record.ranks})
        elif isinstance(record, (events.Failed, events.Ended)):
            endings.update({each.rank: each for each in record.endings})
        elif isinstance(record, events.Stacks):
            views.update({each.rank: each for each in record.views})
    return sorted(endings.values(), key=by_rank), sorted(views.values(), key=by_rank)


def by_rank(each: Ending | RankView) -> str:
    return f"{each.rank:>9}"
