"""The restart policy: one function of the attempts so far."""

from __future__ import annotations

from collections.abc import Sequence

from bindlaunch.job.events import AttemptEnded, Decision, Rules

FIRST_BACK_OFF_S, LONGEST_BACK_OFF_S = 0.5, 30.0
REPEATEDLY = 2  # failures, from which on a node gives way to a spare


def decide(history: Sequence[AttemptEnded], rules: Rules, nodes: int) -> Decision:
    """The last attempt of the history has failed or hung, or lost a node. So many nodes are left, with the spares."""
    last, terms = history[-1], rules.terms
    has_left = last.trouble in ("signal", "lost")
    if last.trouble == "growth" or (has_left and terms.fewest < terms.most and nodes >= terms.fewest):
        return Decision("restart")
    restart = 1 + sum(bool(each.decision and each.decision.restart) for each in history)
    if restart > terms.max_restarts:
        return Decision("give-up")
    pause_s = min(FIRST_BACK_OFF_S * 2 ** min(restart - 1, 16), LONGEST_BACK_OFF_S)
    decision = Decision("restart", restart=restart, pause_s=0 if restart == 1 and rules.is_warm else pause_s)
    failures = sum(each.node == last.node for each in history)
    if last.node and last.cause and failures >= REPEATEDLY and nodes > terms.fewest:
        reason = f"{last.cause.host} has now been the cause {failures} times"
        return decision._replace(action="replace", reason=reason, node=last.node)
    return decision
