"""How an attempt has ended that did not succeed: its status, its state and its cause."""

from __future__ import annotations

from bindlaunch.control.attempt import Attempt, Growth, Hang, Trouble
from bindlaunch.control.roster import Member
from bindlaunch.control.suspect import suspects
from bindlaunch.control.verdict import culprits
from bindlaunch.errors import REFUSED
from bindlaunch.job.cause import Cause, Ending, Evidence
from bindlaunch.job.events import AttemptEnded, Leaving
from bindlaunch.options.supervision import TIMED_OUT

MOST_CULPRITS = 32


def outcome(attempt: Attempt, is_alone: bool, now: float) -> AttemptEnded:
    """`is_alone` says that the job can have only one node, which then needs no name."""
    ended = AttemptEnded(attempt.number, attempt.started, now, "failed", REFUSED)
    if not attempt.troubles:
        return ended._replace(trouble="refusal", text="a process could not be killed")
    node, trouble = attempt.troubles[0]
    causes = _causes(attempt, trouble)[:MOST_CULPRITS]
    if isinstance(trouble, (Ending, Hang)):
        node, trouble = _departure_behind(attempt, node, causes) or (node, trouble)
    if isinstance(trouble, Growth):
        text = f"the job grows from {len(attempt.members)} to {trouble.size} nodes"
        return ended._replace(state="stopped", trouble="growth", text=text)
    if isinstance(trouble, Leaving):
        ended = ended._replace(status=trouble.status, trouble=trouble.kind, node=node.id)
        text = departure_text(node, trouble, is_alone)
        if trouble.kind == "refusal" or (trouble.kind == "lost" and not is_alone):
            return ended._replace(text=text)
        return ended._replace(state="stopped", text=text + _how_the_ranks_ended(attempt, now))
    is_blamed = causes and causes[0].host and causes[0].kind != "victim" and causes[0].rank in attempt.endings
    ended = ended._replace(culprits=causes, node=attempt.endings[causes[0].rank][0].id if is_blamed else None)
    if isinstance(trouble, Hang):
        return ended._replace(state="hung", status=TIMED_OUT, trouble="hang", text=trouble.text)
    return ended._replace(status=trouble.status or REFUSED, trouble="failure", first_failed=trouble)


def departure_text(node: Member, leaving: Leaving, is_alone: bool) -> str:
    return leaving.text if leaving.kind == "timeout" else f"{'the job' if is_alone else node.name} {leaving.text}"


def hang_suspects(attempt: Attempt) -> list[Cause]:
    """Return the ranks that hold up the others, now that the nodes have looked."""
    return suspects(attempt.views)


def _causes(attempt: Attempt, trouble: Trouble) -> list[Cause]:
    if isinstance(trouble, Hang):
        return hang_suspects(attempt)
    evidence = [each for each in attempt.findings if isinstance(each, Evidence)]
    return culprits(attempt.ordered_endings(), evidence) if isinstance(trouble, Ending) else []


def _departure_behind(attempt: Attempt, first: Member, causes: list[Cause]) -> tuple[Member, Trouble] | None:
    """The ranks of the other nodes often notice that one has gone before the coordinator does."""
    is_own_fault = bool(causes) and causes[0].certain and causes[0].kind != "victim"
    is_programs = is_own_fault and causes[0].fault == "program"
    for node, trouble in attempt.troubles:
        if not isinstance(trouble, Leaving) or node is first or trouble.kind == "timeout":
            continue
        if not (is_programs if trouble.kind == "lost" else is_own_fault):
            return node, trouble
    return None


def _how_the_ranks_ended(attempt: Attempt, now: float) -> str:
    if any(each.was_killed for each in attempt.ended.values()):
        return "; what had not ended within the grace was killed"
    if any(isinstance(trouble, Leaving) and trouble.kind == "lost" for _, trouble in attempt.troubles):
        return ""
    return f"; the ranks ended {now - (attempt.halted or now):.1f} s later, within the grace"
