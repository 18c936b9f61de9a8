"""Which ranks broke a job. It weighs plain records, of a live job or a stored one, from one node or many.

When a rank of a collective job dies, its peers fail too, and often exit before it does. They are its victims.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Optional

from bindlaunch.control.failures import ANY, BY_NAME, FAILURES
from bindlaunch.control.rank_errors import read_error
from bindlaunch.errors import counted
from bindlaunch.job.cause import Cause, Ending, Evidence, RankError

CRASHES = {"SIGSEGV": "crash", "SIGILL": "crash", "SIGFPE": "crash", "SIGBUS": "bus-error"}
KILLED = (137, 247)  # as a shell and a Python wrapper pass SIGKILL on
UNCAUGHT = (1, 134)  # how Python and C++ end on an exception


class _Rank(NamedTuple):
    ending: Ending
    error: RankError  # only if it bears on the ending

    @property
    def has_failed(self) -> bool:
        return bool(self.ending.status) and not self.ending.stopped

    @property
    def was_struck(self) -> bool:
        """A signal ended it that neither a lost peer nor our stopping it explains."""
        ending = self.ending
        return ending.signal in CRASHES or (ending.signal == "SIGKILL" and (ending.oom or not ending.stopped))

    @property
    def is_victim(self) -> bool:
        return self.error.role == "victim"

    @property
    def has_a_fault(self) -> bool:
        return self.was_struck or self.error.role == "own"


def judge(endings: Iterable[Ending], evidence: Iterable[Evidence] = ()) -> Optional[Cause]:
    """Return the cause of an attempt's failure, or None if no rank has failed by itself."""
    return next(iter(culprits(endings, evidence)), None)


def culprits(endings: Iterable[Ending], evidence: Iterable[Evidence] = ()) -> list[Cause]:
    """Return every rank that broke the attempt, the likeliest first."""
    ranks = [_rank(each) for each in sorted(endings, key=lambda each: each.ended or float("inf"))]
    if not any(rank.has_failed for rank in ranks):
        return []
    causes = _with_faults(ranks) or _without_faults(ranks)
    return _compared(_explained(causes, ranks, evidence), ranks)


def lacks_culprit(endings: Collection[Ending]) -> bool:
    """Say whether a victim has failed, and it is not yet certain whose."""
    cause = judge(endings)
    return bool(cause and not cause.certain) and any(each.status and is_victim(each) for each in endings)


def is_victim(ending: Ending) -> bool:
    """Say whether the rank's own words are that a peer has gone, or has not answered."""
    return _rank(ending).is_victim


def classified(cause: Cause, failure: Optional[str]) -> Cause:
    """Return the cause with what the table says of this kind of failure."""
    if not (row := BY_NAME.get(failure or "")):
        return cause
    fault = "unknown" if row.fault == "victim" else row.fault
    return cause._replace(failure=row.name, fault=fault, remedy=row.remedy, advice=row.advice)


def _read(ending: Ending) -> Optional[RankError]:
    if ending.error or (ending.last_lines is None and not ending.exception):
        return ending.error
    return read_error("\n".join(ending.last_lines or ()), ending.exception)


def _rank(ending: Ending) -> _Rank:
    rank = _Rank(ending._replace(error=_read(ending)), RankError())
    error = rank.ending.error or RankError()
    if rank.was_struck:  # a crash at exit can follow the real error
        bears = error.role == "own" and error.is_last and (error.is_uncaught or not error.is_exception)
        bears = bears and (ending.signal in CRASHES or ending.stopped) and not ending.oom
    elif rank.has_failed:
        bears = error.is_last or ending.status in UNCAUGHT
    else:  # a line in the log of a rank that lives on is only a warning
        row = BY_NAME.get(error.failure or "")
        bears = error.is_last and (error.is_exception or bool(row and row.is_logged) or error.role != "own")
        bears = bears and (ending.status != 0 or ending.stopped or error.is_exception)
    return rank._replace(error=error) if bears else rank


def _with_faults(ranks: Sequence[_Rank]) -> list[Cause]:
    """Return the ranks that have failed for a reason of their own."""
    has_victims = any(rank.is_victim for rank in ranks)
    failed = [rank for rank in ranks if rank.has_failed and not (has_victims and rank.error.role == "interrupted")]
    first = failed[0] if failed else ranks[0]
    faulty = [rank for rank in ranks if rank.has_a_fault]
    faulty.sort(key=lambda rank: not _is_sure(rank))
    silent = [rank for rank in failed if not rank.is_victim and not rank.has_a_fault]
    if first in silent[:1] and not (faulty and first.ending.status in UNCAUGHT and _is_sure(faulty[0])):
        # With its words unheard, it may have ended as any victim does.
        is_unheard = first.ending.error is None and first.ending.status in UNCAUGHT and len(ranks) > 1
        return [_cause(first, not is_unheard), *(_cause(rank, False) for rank in faulty if _is_sure(rank))]
    if faulty and (_is_sure(faulty[0]) or not silent):
        is_doubtful = first in silent[:1]
        sure = [_cause(rank, not is_doubtful) for rank in faulty if _is_sure(rank)]
        return sure or [_cause(rank, False) for rank in faulty]
    unexplained = [rank for rank in ranks if not rank.is_victim and not rank.ending.stopped]
    return [_cause(rank, len(unexplained) == 1) for rank in silent[:1]]


def _is_sure(rank: _Rank) -> bool:
    """A rank that we stopped may have handled the exception that it printed."""
    return rank.was_struck or rank.has_failed or rank.error.is_uncaught


def _without_faults(ranks: Sequence[_Rank]) -> list[Cause]:
    """Only victims have failed. Return the ranks that they have missed."""
    victims = [rank for rank in ranks if rank.is_victim]
    others = [rank.ending for rank in ranks if not rank.is_victim and isinstance(rank.ending.rank, int)]
    if left := [each for each in others if each.status == 0 and not each.stopped]:
        text = "left with status 0 while other ranks still needed it"
        is_alone = sum(not each.stopped for each in others) == 1
        return [classified(Cause(each.rank, each.host, "early-exit", text, is_alone), "early-exit") for each in left]
    named = {number for rank in victims for number in rank.error.blames}
    # The first victim's end can cut the others short, so silence counts only in a minority.
    is_minority = len(others) == 1 or len(others) <= len(victims) / 3
    if silent := [each for each in others if each.rank in named] or (others if is_minority else []):
        text = "did not answer the other ranks"
        return [classified(Cause(each.rank, each.host, "unresponsive", text, False), "unresponsive") for each in silent]
    doubtful = [rank for rank in victims if (row := BY_NAME.get(rank.error.failure or "")) and row.may_be_victim]
    if doubtful and len(doubtful) <= len(ranks) / 2:
        return [_cause(rank, False) for rank in doubtful]
    first = (doubtful or [rank for rank in victims if rank.has_failed] or victims)[0]
    text = "lost a peer, or waited for one in vain"
    return [classified(Cause(first.ending.rank, None, "victim", text, False), first.error.failure)]


def _cause(rank: _Rank, certain: bool) -> Cause:
    ending, error = rank
    failure, fingerprint = error.failure, error.fingerprint
    how = f"was killed by {ending.signal}" if ending.signal else f"exited with status {ending.status}"
    if ending.oom and ending.status in KILLED:
        kind, text, failure, fingerprint = "oom", "was killed by the kernel for lack of memory", "oom-kill", ""
    elif error.is_exception:
        kind, text = "exception", f"raised {error.text}"
        failure = "oom-kill" if ending.oom and failure == "loader-killed" else failure
    elif error.crashed_at and ending.signal in CRASHES:
        kind, text = "signal", f"{how} at {error.crashed_at}"
    elif error.text and not rank.has_failed and not rank.was_struck:
        kind, text = "error", f"printed {error.text}"
    else:
        kind, text = "signal" if ending.signal else "exit", f"{how} after printing {error.text}" if error.text else how
        failure = failure or {**CRASHES, "SIGKILL": "killed"}.get(ending.signal or "")
    cause = classified(Cause(ending.rank, ending.host, kind, text, certain), failure)
    if cause.advice == "stop" and not (certain and (error.is_last or error.is_uncaught)):
        cause = cause._replace(advice="once")  # to give up wrongly costs far more than to try again
    return cause._replace(fingerprint=fingerprint or ("" if failure == "killed" else failure or ""))


def _explained(causes: list[Cause], ranks: Sequence[_Rank], evidence: Iterable[Evidence]) -> list[Cause]:
    """Put first what the nodes' evidence says, where it accounts for the failure."""
    order = {row.name: place for place, row in enumerate(FAILURES)}
    first, found, remarks = causes[0], dict[str, Cause](), list[str]()
    hosts: dict[str, list[Ending]] = {}
    for rank in ranks:
        hosts.setdefault(rank.ending.host, []).append(rank.ending)
    for each in sorted((each for each in evidence if each.failure in order), key=lambda each: order[each.failure]):
        explains = BY_NAME[each.failure].explains
        concerned = [ending.rank for ending in hosts.get(each.host, ()) if not each.ranks or ending.rank in each.ranks]
        is_own, is_hardware = first.rank in concerned, ANY in explains
        if not concerned or each.host in found:
            continue
        if first.failure not in explains and not (is_hardware and (first.fault != "program" or not first.certain)):
            remarks += [each.text] if is_own and explains and first.fault == "unknown" else []
        elif is_own and first.kind != "victim":
            text = f"{first.text}; {each.text}"
            found[each.host] = classified(first._replace(text=text, certain=first.certain or is_hardware), each.failure)
        elif is_hardware or not first.certain:
            cause = Cause(concerned[0], each.host, "hardware", f"is where {each.text}", is_hardware)
            found[each.host] = classified(cause, each.failure)
    if not found:
        return [first._replace(text="; ".join([first.text, *list(dict.fromkeys(remarks))[:2]])), *causes[1:]]
    explained = [cause._replace(fingerprint=cause.failure or "") for cause in found.values()]
    named = {cause.rank for cause in explained}
    return [*explained, *(cause for cause in causes if cause.certain and cause.rank not in named)]


def _compared(causes: list[Cause], ranks: Sequence[_Rank]) -> list[Cause]:
    """What many ranks have in common is no fault of one host, and what only one host's ranks have may be."""
    first = causes[0]
    errors = {rank.ending.rank: rank.error.fingerprint for rank in ranks}
    key = errors[first.rank] or first.fingerprint
    alike = [cause for cause in causes if key and (errors[cause.rank] or cause.fingerprint) == key]
    if len(alike) < 2:
        return causes
    hosts, named = {cause.host for cause in alike}, {cause.rank for cause in alike}
    rest = [cause for cause in causes if cause.rank not in named]
    sizes = Counter(rank.ending.host for rank in ranks if isinstance(rank.ending.rank, int))
    is_all = len(alike) >= sum(sizes.values())
    row = BY_NAME.get(first.failure or "")
    text = f"{first.text}, as did {'all other ranks' if is_all else counted(len(alike) - 1, 'other rank')}"
    shared = first._replace(text=text, all_ranks=is_all)
    if is_all:
        alike.sort(key=lambda cause: f"{cause.rank:>9}")
    is_one_nodes = len(hosts) == 1 and first.fault == "node"
    if len(hosts) == 1 and row and row.is_local and _others_went_further(first, len(alike), sizes, ranks):
        shared = shared._replace(fault="node", advice="swap", remedy=f"{first.remedy}; the other nodes had no trouble")
    elif (is_all and not is_one_nodes) or (first.fault != "node" and (len(hosts) > 1 or len(sizes) == 1)):
        alike = [cause._replace(host=None) for cause in alike]
        shared = shared._replace(fault="unknown", advice="once") if first.fault == "node" else shared
    lead, *others = alike
    others = [each._replace(fault=shared.fault, advice=shared.advice, all_ranks=is_all) for each in others]
    return [shared._replace(rank=lead.rank, host=lead.host), *others, *rest]


def _others_went_further(first: Cause, count: int, sizes: "Counter[str]", ranks: Sequence[_Rank]) -> bool:
    """All ranks of the host have failed, and a rank elsewhere got as far as to miss them."""
    is_missed = any(rank.is_victim and rank.ending.host != first.host for rank in ranks)
    return is_missed and count == sizes[first.host or ""]
