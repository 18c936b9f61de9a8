"""`submit --continue`: when a job is warned of its time limit, and whether a round is followed by another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from bindlaunch.control.counters import began_again, reached_total, steps
from bindlaunch.control.restarts import decide
from bindlaunch.errors import InputError
from bindlaunch.job.events import AttemptEnded, Rules
from bindlaunch.notes import Message, warning
from bindlaunch.options import values
from bindlaunch.options.jobs import EndSignal, Slurm
from bindlaunch.options.supervision import TIMED_OUT

USUAL_LEAD_S, REQUEUE_S = 120, 15
TO_SAVE = (
    "save in a handler of {}; for Transformers' Trainer set enable_jit_checkpoint=True, "
    "and for Lightning give --framework lightning"
)
TO_RESUME = (
    "save checkpoints, and load the latest at the start; for Transformers' Trainer pass resume_from_checkpoint "
    "to train(), and for Lightning keep one default_root_dir and pass no ckpt_path"
)
Attempts = Sequence[AttemptEnded]  # of one round. There are none if it has left no journal


class Sequel(NamedTuple):
    """What follows a round."""

    status: int
    goes_on: bool = False
    reason: Message | None = None
    blamed: Sequence[str] = ()  # hosts


def with_warning(slurm: Slurm) -> Slurm:
    """Add the warning that --continue needs. A job that began with its warning would do no work."""
    if slurm.avoid_blamed and not slurm.continue_:
        raise InputError("--avoid-blamed is for the next round, and there is none", remedy="add --continue N")
    if not slurm.time:
        if slurm.continue_:
            raise InputError("--continue must know the length of a round", remedy="add --time")
        return slurm
    limit_s = round(values.seconds(slurm.time))
    if slurm.signal and slurm.signal.lead_s >= limit_s:
        raise InputError(
            f"a signal {slurm.signal.lead_s} s before the end of {slurm.time} comes as soon as the job begins",
            remedy="raise --time, or lower --signal",
        )
    if not slurm.continue_:
        return slurm
    return slurm._replace(signal=slurm.signal or EndSignal("USR1", min(USUAL_LEAD_S, limit_s // 4)), requeue=True)


def saving_s(slurm: Slurm) -> int | None:
    """Return how long the ranks have after the warning."""
    if not slurm.signal:
        return None
    lead_s = slurm.signal.lead_s
    return lead_s - min(REQUEUE_S, lead_s // 4) if slurm.continue_ else lead_s


def not_resumed(rounds: Sequence[Attempts]) -> Message | None:
    """Say if the last round began where the one before had begun, though that ran to its time limit."""
    if len(rounds) < 2 or not any(each.warning for each in rounds[-2]):
        return None
    earlier, later = (next(filter(steps, attempts), None) for attempts in rounds[-2:])
    if not (earlier and later and began_again(earlier, later)):
        return None
    (_, reached), (first, _) = steps(earlier) or (0, 0), steps(later) or (0, 0)
    text = f"round {len(rounds)} began at step {first}, though round {len(rounds) - 1} had reached step {reached}"
    return warning(f"{text}: the program does not resume, so no round follows", remedy=TO_RESUME)


def after_warning(rounds: Sequence[Attempts], signal: str) -> Sequel | None:
    """Return nothing if the ranks have ended by themselves, and not on the warning."""
    if not rounds[-1]:
        return Sequel(TIMED_OUT, True)
    last = rounds[-1][-1]
    if last.state == "succeeded" and (last.warning != "heeded" or reached_total(last)):
        return None
    if last.state in ("failed", "hung") and last.warning != "heeded":
        return None
    if reason := not_resumed(rounds):
        return Sequel(TIMED_OUT, False, reason)
    if last.warning == "unheeded":
        text = "no rank had a handler for the warning, so the work since the program's last checkpoint is lost"
        reason = warning(text, remedy=TO_SAVE.format(signal))
    elif last.state == "failed":
        text = f"the ranks ended with status {last.status} after the warning, so they may not have saved"
        reason = warning(text, remedy=TO_SAVE.format(signal))
    return Sequel(TIMED_OUT, True, reason, _replaced(rounds[-1]))


def after_end(rounds: Sequence[Attempts], status: int, rules: Rules, nodes: int, avoids_blamed: bool) -> Sequel:
    """The round has ended before its time. So many nodes could run the next, its own among them."""
    last = rounds[-1][-1] if rounds[-1] else None
    if not status or (last and last.trouble in ("slurm", "timeout", "refusal")):
        return Sequel(status)
    if not last:
        return Sequel(status, avoids_blamed)
    if not (avoids_blamed or last.trouble == "lost"):
        return Sequel(status)
    decision = decide([each._replace(decision=None) for attempts in rounds for each in attempts], rules, nodes)
    host = last.node if last.trouble == "lost" else decision.node
    blamed = [*filter(None, [host]), *_replaced(rounds[-1])]
    return Sequel(status, decision.action != "give-up", warning(decision.reason, remedy=decision.remedy), blamed)


def _replaced(attempts: Attempts) -> list[str]:
    return [each.decision.node for each in attempts if each.decision and each.decision.node]
