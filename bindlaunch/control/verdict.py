"""Which rank broke a job. Pure: it weighs plain records, of a live job or a stored one, from one node or many.

When a rank of a collective job dies, its peers fail too, and often exit before it does. They are its victims.
"""

# No `from __future__ import annotations`: NamedTuple would compile each one at every launch.
import re
from collections.abc import Collection, Iterable
from typing import Optional

from bindlaunch.job.cause import Cause, Ending, Evidence

MESSAGE_LINES = 8  # of an exception; HCCL gives its code some lines down
VICTIMS_WORDS = (
    r"Connection closed by (remote )?peer"  # gloo, NCCL
    r"|gloo.*(Connection reset by peer|Broken pipe|Timed out waiting|Socket (unexpectedly )?closed)"
    r"|failed to pass monitoredBarrier"
    r"|Watchdog caught collective operation timeout|NCCL communicator was aborted"
    r"|remote process exited|ncclRemoteError"
    r"|Call to recv from .* failed : (Connection reset|Broken pipe)"  # which NCCL 2.14 calls an internal error
    r"|\bEI000[26]\b"  # HCCL: waiting for a peer, and connecting to it
    r"|store->get\(.*\) got error"  # the rank that hands out NCCL's id has gone, or is late
    r"|DistNetworkError: (Failed to (recv|send)|Connection reset|Broken pipe)"  # the store went with its rank
)
OUR_DOING = r"KeyboardInterrupt|SystemExit|SIGTERM|SignalException|killed by signal: Terminated"
CHAIN_LINKS = ("During handling of the above exception", "The above exception was the direct cause")
CRASHES = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE")


def culprits(endings: Iterable[Ending], evidence: Iterable[Evidence] = ()) -> list[Cause]:
    """Return every rank that broke the attempt, the likeliest first."""
    return list(filter(None, [judge(endings, evidence)]))


def judge(endings: Iterable[Ending], evidence: Iterable[Evidence] = ()) -> Optional[Cause]:
    """Return the cause of an attempt's failure, or None if no rank has failed by itself."""
    ranks = sorted(endings, key=lambda each: each.ended or float("inf"))
    failed = [each for each in ranks if each.status and not each.stopped]
    if not failed:
        return None
    first = failed[0]
    if not (is_victim(first) or _may_be_a_victim(first)) or len(ranks) == 1:
        return _cause(first, certain=not is_victim(first))
    others = [each for each in ranks if not is_victim(each)]
    for each in others:
        if _has_a_fault(each):
            return _cause(each, certain=is_victim(first) and (not each.stopped or _is_alone(each, others)))
    if own := [each for each in failed if not is_victim(each)]:
        return _cause(own[0], certain=is_victim(first) and _is_alone(own[0], others))
    others = [each for each in others if isinstance(each.rank, int)]
    if left := [each for each in others if each.status == 0 and not each.stopped]:
        text = "left with status 0 while other ranks still needed it"
        return Cause(left[0].rank, left[0].host, "early-exit", text, _is_alone(left[0], others))
    if len(others) == 1:
        return Cause(others[0].rank, others[0].host, "unresponsive", "did not answer the other ranks", False)
    return _cause(first, certain=False)


def lacks_culprit(endings: Collection[Ending]) -> bool:
    """Say whether a victim has failed, and it is not yet certain whose."""
    cause = judge(endings)
    return bool(cause and not cause.certain) and any(each.status and is_victim(each) for each in endings)


def is_victim(ending: Ending) -> bool:
    """Say whether the rank's own words are that a peer has gone, or has not answered."""
    if ending.signal in CRASHES or (ending.signal == "SIGKILL" and not ending.stopped):
        return False
    words = _exceptions(ending)[:1] or (ending.last_lines if ending.status else None) or ()
    return any(re.search(VICTIMS_WORDS, text) for text in words)


def gist(ending: Ending) -> Ending:
    """Return an ending that weighs the same, with nothing of the rank's output but the first line of its exception."""
    raised = _exceptions(ending)
    if is_victim(ending):
        raised = ["Connection closed by peer"]
    elif raised and not re.search(OUR_DOING, raised[0]):
        raised = _own(raised)[-1:]
    exception = raised[0].partition("\n")[0] if raised else None
    return ending._replace(exception=exception, last_lines=None if ending.last_lines is None else ())


def _may_be_a_victim(ending: Ending) -> bool:
    """It ended as Python or C++ does on any exception, and we did not hear which."""
    return ending.last_lines is None and not ending.exception and (ending.status == 1 or ending.signal == "SIGABRT")


def _has_a_fault(ending: Ending) -> bool:
    """Say whether something befell the rank that neither a lost peer nor our stopping it explains."""
    was_killed = ending.signal == "SIGKILL" and (ending.oom or not ending.stopped)
    raised = _exceptions(ending)
    return was_killed or ending.signal in CRASHES or bool(raised and not re.search(OUR_DOING, raised[0]))


def _is_alone(suspect: Ending, others: list[Ending]) -> bool:
    """Say whether all others but the victims were well until we stopped them."""
    return all(each is suspect or (each.stopped and not _has_a_fault(each)) for each in others)


def _cause(ending: Ending, certain: bool) -> Cause:
    raised = _exceptions(ending)
    if is_victim(ending):
        kind, text = "victim", "lost a peer, or waited for one in vain"
    elif ending.oom and ending.status in (137, 247):  # as a shell and a Python wrapper pass SIGKILL on
        kind, text = "oom", "was killed by the kernel for lack of memory"
    elif raised and ending.signal not in CRASHES and (ending.stopped or ending.signal != "SIGKILL"):
        kind, text = "exception", "raised " + (_own(raised) or raised)[-1].partition("\n")[0]
    elif ending.signal:
        kind, text = "signal", f"was killed by {ending.signal}"
    else:
        kind, text = "exit", f"exited with status {ending.status}"
    return Cause(ending.rank, ending.host, kind, text, certain)


def _own(messages: list[str]) -> list[str]:
    """Leave out the exceptions that a lost peer or our stopping the rank explains."""
    return [message for message in messages if not re.search(f"{VICTIMS_WORDS}|{OUR_DOING}", message)]


def _exceptions(ending: Ending) -> list[str]:
    """Return the last exception, after those that led to it."""
    if ending.exception:
        return [ending.exception]
    # torch starts each line of a traceback with the rank, and C++ starts its own warnings with a letter and the date.
    lines = [re.sub(r"^\[rank\d+\]: ?", "", line) for line in ending.last_lines or ()]
    lines = [line for line in lines if line.strip() and not re.match(r"\[[WI]\d", line)]
    chain: list[list[str]] = []
    in_frames = is_linked = False
    for line in lines:
        if line.startswith('  File "') and ", line " in line:
            in_frames = True
        elif line.startswith(CHAIN_LINKS):
            is_linked = True
        elif in_frames and not line.startswith(" "):
            if re.match(r"[A-Za-z_][\w.<>]*(: |:?$)", line):
                chain = [*(chain if is_linked else ()), [line]]
            in_frames = is_linked = False
        elif chain and not (in_frames or is_linked):
            chain[-1].append(line)
    # A rank that wrote on, long after a traceback, has handled that exception.
    if chain and len(chain[-1]) > MESSAGE_LINES and not (ending.status and not ending.stopped):
        return []
    return ["\n".join(message[:MESSAGE_LINES]) for message in chain]
