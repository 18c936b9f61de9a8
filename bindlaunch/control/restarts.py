"""The restart policy: one function of the attempts so far, for a job, a sweep's trial and the rounds of a batch job.

To give up wrongly costs a night, and a needless restart a minute. So whatever is in doubt is restarted.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from bindlaunch.control.counters import ended_apart, steps
from bindlaunch.errors import counted
from bindlaunch.job.events import NEVER, AttemptEnded, Decision, Pace, Rules, rank_name

FIRST_BACK_OFF_S, LONGEST_BACK_OFF_S = 0.5, 30.0
SHORT_S = 300.0  # a longer attempt that shows no steps may have saved its work unseen
# Rows of control.failures. The program is to blame for the first, unless another node does not have them.
MAY_BE_THE_NODES = ("illegal-access", "amd-access-fault")
NEVER_THE_NODES = ("connection", "port-in-use", "preempted", "time-limit", "early-exit")


def decide(history: Sequence[AttemptEnded], rules: Rules, nodes: int) -> Decision:
    """The last attempt of the history has failed or hung, or lost a node. So many sound nodes are left, with spares."""
    last, terms = history[-1], rules.terms
    has_left = last.trouble in ("signal", "lost")
    if last.trouble == "growth":
        return Decision("restart")
    if has_left and terms.fewest < terms.most and nodes >= terms.fewest:
        return Decision("replace" if nodes >= len(last.hosts) else "restart")
    if not terms.max_restarts:
        return Decision("give-up")
    recent = [each for each in history if last.ended - each.ended <= (rules.restart_window_s or NEVER)]
    blame = _evidence_against_node(recent) if nodes > terms.fewest else ""
    if reason := _forbidden(last, rules):
        return Decision("give-up", f"giving up: {reason}, which --give-up-on names")
    if last.cause and not (blame or rules.restarts_on_any) and (reason := _hopeless(history)):
        remedy = f"{last.cause.remedy}, or retry every failure with --restart-on any"
        return Decision("give-up", f"giving up: {reason}", remedy)
    restart = 1 + sum(bool(each.decision and each.decision.restart) for each in recent)
    if restart > terms.max_restarts:
        within = f" within {rules.restart_window_s:g} s" if rules.restart_window_s else ""
        reason = f"giving up after {counted(terms.max_restarts, 'restart')}{within}"
        return Decision("give-up", reason, "a higher --max-restarts allows more")
    pauses = min(restart, _failures_in_a_row(history))
    back_off_s = min(FIRST_BACK_OFF_S * 2 ** min(pauses - 1, 16), LONGEST_BACK_OFF_S)
    pause_s = 0 if pauses == 1 and rules.is_warm else back_off_s
    if blame and last.cause:
        return Decision("replace", blame, last.cause.remedy, restart, pause_s, last.node)
    return Decision(
        "replace" if has_left and nodes >= terms.fewest else "restart", _hope(history), "", restart, pause_s
    )


def _failures_in_a_row(history: Sequence[AttemptEnded]) -> int:
    """Count the attempts since the one that has come farthest, and that one."""
    reached = [each.pace.last_step or 0 for each in history]
    return len(reached) - reached.index(max(reached))


def _forbidden(last: AttemptEnded, rules: Rules) -> str:
    return last.fatal or (f"the status is {last.status}" if last.status in rules.give_up_statuses else "")


def _hopeless(history: Sequence[AttemptEnded]) -> str:
    last = history[-1]
    if not (cause := last.cause) or not cause.certain:
        return ""
    if cause.failure == "local-disk-full" or (cause.fault == "program" and cause.advice == "stop"):
        return f"no retry can help, since {rank_name(cause.rank)} {cause.text}"
    if cause.fault != "program" or len(history) < 2 or not _is_same_error(history[-2], last):
        return ""
    if _is_same_place(history[-2], last):
        reached = steps(last)
        return f"the same error came again{f' after step {reached[1]}' if reached else ''}, with no progress in between"
    if len(history) > 2 and _is_same_error(history[-3], last) and _fall_short(history[-3].pace, history[-2:]):
        return f"the same error came a third time, and no attempt has got past step {history[-3].pace.last_step}"
    return ""


def _fall_short(best: Pace, later: Sequence[AttemptEnded]) -> bool:
    """Say whether these attempts have all ended before the last step of an earlier one."""
    return all(0 < (each.pace.last_step or 0) < (best.last_step or 0) for each in later)


def _is_same_error(earlier: AttemptEnded, later: AttemptEnded) -> bool:
    before, after = earlier.cause, later.cause
    return bool(before and after and before.fingerprint and before.fingerprint == after.fingerprint)


def _is_same_place(earlier: AttemptEnded, later: AttemptEnded) -> bool:
    is_short = all(each.ended - each.started < SHORT_S for each in (earlier, later))
    return not ended_apart(earlier, later) and (is_short or bool(steps(earlier) and steps(later)))


def _evidence_against_node(history: Sequence[AttemptEnded]) -> str:
    """Return why the last cause's node is to blame, if it is."""
    last = history[-1]
    if not (last.node and (cause := last.cause)):
        return ""
    if cause.fault == "node":
        return f"{cause.host} has a fault of its own"
    failures = [each for each in history if _may_be_the_nodes(each)]
    counts = Counter(each.node for each in failures)
    count = counts.pop(last.node, 0)
    if not _may_be_the_nodes(last) or count < 2 or count <= max(counts.values(), default=0):
        return ""
    alike = [each for each in failures[:-1] if _is_same_error(each, last)]
    follows_rank = any(each.node != last.node and each.cause and each.cause.rank == cause.rank for each in alike)
    follows_step = any(steps(each) and not ended_apart(each, last) for each in failures[:-1])
    return "" if follows_rank or follows_step else f"{cause.host} has now been the cause {count} times"


def _may_be_the_nodes(attempt: AttemptEnded) -> bool:
    if not (attempt.node and (cause := attempt.cause)) or cause.all_ranks:
        return False
    return cause.failure in MAY_BE_THE_NODES if cause.fault == "program" else cause.failure not in NEVER_THE_NODES


def _hope(history: Sequence[AttemptEnded]) -> str:
    """Return why a restart on the same nodes is worth a try."""
    last = history[-1]
    fault = last.cause.fault if last.cause else "unknown"
    if last.trouble in ("signal", "lost"):
        return "a node has left"
    if fault == "node":
        return "the node is at fault, but there is no spare"
    if fault != "program":
        return "such a failure often passes" if fault == "passing" else "the failure may pass"
    if len(history) < 2 or not _is_same_error(history[-2], last):
        return "the error may not come again"
    return "the error came again, but " + ("in another place" if ended_apart(history[-2], last) else "may yet pass")
