"""How an attempt has ended that did not succeed: its status, its state and its cause."""

from __future__ import annotations

from bindlaunch.control.attempt import Attempt, Growth, Hang, Trouble
from bindlaunch.control.roster import Member
from bindlaunch.control.suspect import suspects
from bindlaunch.control.verdict import culprits
from bindlaunch.errors import REFUSED
from bindlaunch.job.cause import Cause, Ending, Evidence
from bindlaunch.job.events import AttemptEnded, Findings, Leaving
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
        is_shared = trouble.kind == "signal" and all(each.leaving == trouble for each in attempt.members)
        text = departure_text(node, trouble, is_alone or is_shared)
        if trouble.kind == "refusal" or (trouble.kind == "lost" and not is_alone):
            return ended._replace(text=text)
        return ended._replace(state="stopped", text=text + _how_the_ranks_ended(attempt, now))
    ended = ended._replace(culprits=causes, node=_blamed_node(attempt, causes[0]) if causes else None)
    if isinstance(trouble, Hang):
        return ended._replace(state="hung", status=TIMED_OUT, trouble="hang", text=trouble.text)
    return ended._replace(status=trouble.status or REFUSED, trouble="failure", first_failed=trouble)


def departure_text(node: Member, leaving: Leaving, is_alone: bool) -> str:
    who = "the job" if is_alone or leaving.kind == "slurm" else node.name  # Slurm signals all of a step's nodes
    return leaving.text if leaving.kind == "timeout" else f"{who} {leaving.text}"


def hang_suspects(attempt: Attempt) -> list[Cause]:
    """Return the ranks that hold up the others, now that the nodes have looked."""
    seen, recorded = suspects(attempt.views), _recorded(attempt, were_requested=True)
    if not recorded or (seen and seen[0].certain):
        return seen
    by_rank = {cause.rank: cause for cause in seen}  # its stack tells more of what a rank does
    return [by_rank.get(cause.rank, cause) for cause in recorded]


def _blamed_node(attempt: Attempt, cause: Cause) -> str | None:
    known = attempt.endings.get(cause.rank if cause.started_by is None else cause.started_by)
    return known[0].id if known and cause.host and cause.kind != "victim" else None


def _causes(attempt: Attempt, trouble: Trouble) -> list[Cause]:
    if isinstance(trouble, Hang):
        return hang_suspects(attempt)
    if not isinstance(trouble, Ending):
        return []
    evidence = [each for each in attempt.findings if isinstance(each, Evidence)]
    causes = culprits(attempt.ordered_endings(), evidence)
    causes = _among_workers(attempt, causes, evidence) or causes
    is_open = causes and causes[0].kind in ("victim", "unresponsive")
    return (_recorded(attempt, were_requested=False) if is_open else None) or causes


def _among_workers(attempt: Attempt, causes: list[Cause], evidence: list[Evidence]) -> list[Cause]:
    """Return the culprits among the workers of followed programs, unless those programs' own endings say more."""
    workers: dict[int | str, tuple[int | str, Ending]] = {}
    findings = [each for each in attempt.findings if isinstance(each, Findings) and each.workers]
    for finding in findings:
        # Each node's output implies ranks that it does not show, which may be another node's.
        for each in (each for each in finding.workers if each.status or not findings[1:]):
            workers.setdefault(each.rank, (finding.target, each))
    found = culprits([each for _, each in workers.values()], [each._replace(ranks=()) for each in evidence])
    is_settled = causes and causes[0].certain and causes[0].kind in ("signal", "oom")
    if not found or is_settled or found[0].rank in ("a rank", "the job"):
        return []
    return [cause._replace(started_by=workers[cause.rank][0]) for cause in found]


def _recorded(attempt: Attempt, were_requested: bool) -> list[Cause]:
    sent = [
        each.dumps for each in attempt.findings if isinstance(each, Findings) and each.were_requested == were_requested
    ]
    if not any(sent):
        return []
    from bindlaunch.control.collectives import recorded_culprits, typed_dumps

    dumps = {rank: dump for each in sent for rank, dump in typed_dumps(each).items()}
    hosts = {rank: ending.host for rank, (_, ending) in attempt.endings.items() if isinstance(rank, int)}
    return recorded_culprits(dumps, hosts)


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
