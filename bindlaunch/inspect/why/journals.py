"""The account of a job from its journals: one for each round, or for each node if they were not joined."""

from __future__ import annotations

import bisect
import os
import time
from collections.abc import Iterator, Sequence

from bindlaunch.control.folding import cause_line
from bindlaunch.control.goodput import Span, goodput
from bindlaunch.errors import abridged
from bindlaunch.inspect.why.account import Account, merged, period
from bindlaunch.job import history
from bindlaunch.job.events import AttemptEnded
from bindlaunch.job.history import Contents, Journal
from bindlaunch.report.columns import duration, moment

SAME_START_S = 600  # how far apart the launchers of one job may start, if they are not joined
MOST_STALLS = 5
Rounds = Sequence[Sequence[Contents]]


def read_rounds(last: Journal, known: Sequence[Journal] | None = None) -> Rounds:
    """Return what each node says of each round up to this one. `known` holds the job's other journals."""
    start, folder, name = last.start, *os.path.split(os.path.realpath(last.path))
    if name.startswith("attempt-"):
        earlier = [each._replace(is_over=True) for each in history.of_trial(folder) if each.started < last.started]
        return [[history.read(each)] for each in (*earlier, last)]
    if known is None:
        known = history.journals() if start.round or start.unjoined_job else []
    known = [each for each in known if each.start.slurm_job == start.slurm_job and each.start.id != start.id]
    earlier = [each for each in known if each.start.round < start.round and each.started < last.started]
    return [_nodes(each, known) for each in history.rounds([last, *earlier])]


def _nodes(own: Journal, known: Sequence[Journal]) -> list[Contents]:
    """Of two journals with the same ranks, the nearer in time is of this job."""
    nodes = [history.read(own)]
    key = own.start.unjoined_job, own.start.round
    for other in sorted(known, key=lambda each: abs(each.started - own.started)) if key[0] else ():
        if (other.start.unjoined_job, other.start.round) == key and abs(other.started - own.started) < SAME_START_S:
            node, ranks = history.read(other), {ending.rank for each in nodes for ending in each.endings}
            nodes += [node] if node.endings and node.endings[0].rank not in ranks else []
    return nodes


def account(rounds: Rounds, job: str) -> Account:
    accounts = [merged([_of_node(node) for node in nodes], job) for nodes in rounds]
    periods, attempts, timed = [], list[AttemptEnded](), list[Contents]()
    for number, (nodes, told) in enumerate(zip(rounds, accounts), 1):
        node = max(nodes, key=lambda node: any(each.pace.last_step for each in node.attempts))  # often only one prints
        periods += [each._replace(round=max(number, node.journal.start.round + 1)) for each in told.attempts]
        attempts += node.attempts
        timed.append(node)
        if nodes[1:] and node.attempts:
            attempts[-1] = attempts[-1]._replace(culprits=told.culprits, node=told.cause and told.cause.host)
    last = timed[-1]
    ended = time.time() if accounts[-1].state == "running" else last.journal.written
    if last.is_open and accounts[-1].state == "running":
        attempts[-1] = attempts[-1]._replace(ended=ended, trouble=None, node=None)
    stalls = sorted({span for node in timed for span in _stalls(node, ended)})
    matches = [when for node in timed if node.journal.start.rules.has_pattern for when in node.output]
    spent = goodput(attempts, (timed[0].journal.started, ended), stalls, matches)
    return accounts[-1]._replace(attempts=periods, time=spent, id=rounds[-1][0].journal.start.id)


def with_past(live: Account) -> Account:
    """Add a running job's earlier rounds, and where its time has gone."""
    if live.state != "running" or live.time.shares.total_s or not (journal := history.find(live.id or "")):
        return live
    past = account(read_rounds(journal), live.job)
    if not past.attempts:
        return live
    number = past.attempts[-1].round
    attempts = [each for each in past.attempts if each.round < number]
    attempts += [each._replace(round=number) for each in live.attempts]
    if attempts[-1].state == past.attempts[-1].state == "running":
        attempts[-1] = attempts[-1]._replace(pace=past.attempts[-1].pace)
    return live._replace(attempts=attempts, time=past.time)


def _of_node(node: Contents) -> Account:
    start, end, state = node.journal.start, node.journal.end, node.journal.state
    attempts = list(map(period, node.attempts))
    if node.is_open and not end:
        attempts[-1] = attempts[-1]._replace(status=None)
    if node.is_open and state == "running":
        attempts[-1] = attempts[-1]._replace(state=state, verdict=None, ended=None)
    hosts = [*(node.attempts[-1].hosts if node.attempts else ()), *(each.host for each in node.endings)]
    host = abridged(list(dict.fromkeys(hosts or [start.host])), 4)
    status, notes = end.status if end else None, list(_notes(node, state))
    return Account(start.id, host, start.command, state, status, attempts, node.endings, node.views, notes)


def _notes(node: Contents, state: str) -> Iterator[str]:
    journal, host = node.journal, node.journal.start.host
    for when, stall in node.stalls[-MOST_STALLS:]:
        yield f"at {moment(when)}, {stall.text}" + (f"; {cause_line(stall.cause)}" if stall.cause else "")
    if journal.end:
        yield from {journal.end.text} - {"", *(each.text for each in node.attempts[-1:])}
    elif state == "running":
        ago = duration(max(0.0, time.time() - journal.written))
        yield f"the journal has no end yet, and was written {ago} ago; `bindlaunch why` on {host} shows the ranks"
    elif node.is_open and node.attempts[-1].trouble in ("slurm", "signal"):
        yield "the job was probably killed within its --grace, as Slurm does after KillWait; give a shorter one"
    else:
        yield (
            f"the journal has no end after {moment(journal.written)}, and the job is gone: {host} went down, "
            "bindlaunch was killed, or the journal's disk was full"
        )


def _stalls(node: Contents, now: float) -> Iterator[Span]:
    """A stall lasts from the progress before it to the next, within its attempt."""
    for when, stall in node.stalls:
        place = bisect.bisect(node.progress, when)
        for attempt in (each for each in node.attempts if each.attempt == stall.attempt):
            is_running = node.is_open and attempt is node.attempts[-1] and node.journal.state == "running"
            began, ended = max([attempt.started, *node.progress[:place][-1:]]), now if is_running else attempt.ended
            yield began, min([ended, *node.progress[place : place + 1]])
