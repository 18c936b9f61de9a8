"""What a rank is told of its supervision. The supervisor asks again for each attempt."""

from __future__ import annotations

from bindlaunch.environment.subject import Subject, Values
from bindlaunch.options.supervision import Supervision
from bindlaunch.policies.plan import RankPlan

RESTART_COUNT = "TORCHELASTIC_RESTART_COUNT"


def first_attempt(subject: Subject) -> Values:
    is_ours_to_count = not (subject.job.under_torchrun or subject.options.program.follow)
    return attempt_variables(subject.rank, subject.options.supervision, 0 if is_ours_to_count else None)


def attempt_variables(
    rank: RankPlan, supervision: Supervision, attempt: int | None, error_file: str | None = None
) -> dict[str, str]:
    """`attempt` is None where a torchrun above us does the counting."""
    env = {"PYTHONFAULTHANDLER": "1"} if supervision.dumps_stacks else {}
    if supervision.wants_lines or rank.folder:  # Python would hold its output back, seeing a pipe, and seem to hang
        env["PYTHONUNBUFFERED"] = "1"
    if attempt is not None:
        env.update({RESTART_COUNT: str(attempt), "TORCHELASTIC_MAX_RESTARTS": str(supervision.restarts)})
        env.update({"TORCHELASTIC_ERROR_FILE": error_file} if error_file else {})
    return env
