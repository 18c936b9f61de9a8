"""An account as text, and as JSON."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator, Sequence

from bindlaunch.control.folding import cause_line, fold, group_lines, rank_names
from bindlaunch.errors import counted
from bindlaunch.inspect.why.account import Account, Period
from bindlaunch.job.cause import Cause, Ending
from bindlaunch.job.stacks import RankView, to_json
from bindlaunch.report.columns import cut, duration, moment, printable, table

FORMAT = 1
MOST_CULPRITS, MOST_COSTS = 7, 3
HEADS = ("RANK", "PID", "STATE", "CPU", "SILENT", "LAST LINE")


def as_json(accounts: Sequence[Account]) -> str:
    newest, *others = map(_document, accounts)
    return json.dumps({"format": FORMAT, **newest, "other_jobs": others}) + "\n"


def as_text(accounts: Sequence[Account]) -> str:
    return "\n".join(map(_text, accounts))


def _document(account: Account) -> dict[str, object]:
    return {
        "job": account.job,
        "id": account.id,
        "host": account.host,
        "command": account.command,
        "state": account.state,
        "status": account.status,
        "cause": _cause(account.cause),
        "culprits": list(map(_cause, account.culprits)),
        "groups": [group._asdict() for group in fold(account.views, account.cause)],
        "ranks": [_rank(ending, view) for ending, view in _ranks(account)],
        "attempts": list(map(_attempt, account.attempts)),
        "time": account.time.shares._asdict(),
        "costs": {key: [each._asdict() for each in getattr(account.time, key)] for key in ("causes", "nodes")},
        "notes": account.notes,
    }


def _attempt(attempt: Period) -> dict[str, object]:
    decision = attempt.decision
    return {
        **{key: getattr(attempt, key) for key in ("state", "status", "verdict", "round", "started", "ended")},
        "cause": _cause(next(iter(attempt.culprits), None)),
        "first_step": attempt.pace.first_step,
        "last_step": attempt.pace.last_step,
        "decision": decision and decision.action,
        "reason": (decision and decision.reason) or None,
    }


def _cause(cause: Cause | None) -> dict[str, object] | None:
    return cause._asdict() if cause else None


def _ranks(account: Account) -> list[tuple[Ending, RankView | None]]:
    views = {view.rank: view for view in account.views}
    return [(ending, views.get(ending.rank)) for ending in account.endings]


def _rank(ending: Ending, view: RankView | None) -> dict[str, object]:
    seen = to_json(view) if view else dict.fromkeys(RankView._fields)
    fields = {**ending._asdict(), "error": ending.error and ending.error._asdict()}
    return {**seen, **fields, "state": _state(ending, view), "last_line": _last_line(ending, view)}


def _state(ending: Ending, view: RankView | None) -> str:
    return "ended" if ending.status is not None else view.state if view else "unknown"


def _last_line(ending: Ending, view: RankView | None) -> str | None:
    return view.last_line if view else ending.last_lines[-1] if ending.last_lines else None


def _text(account: Account) -> str:
    stacks = group_lines(fold(account.views, account.cause))
    notes = [f"note: {note}" for note in account.notes]
    parts = [_summary(account), list(_time(account)), _table(account), stacks, notes]
    return "\n".join("".join(printable(line) + "\n" for line in part) for part in parts if part)


def _summary(account: Account) -> list[str]:
    status = f" with status {account.status}" if account.status else ""
    host = f" on {account.host}" if account.host else ""
    command = f": {cut(shlex.join(account.command))}" if account.command else ""
    lines = [f"{account.job}{host}, {account.state}{status}{command}"]
    has_samples = any(view.samples for view in account.views)
    for place, attempt in enumerate(account.attempts):
        number = sum(each.round == attempt.round for each in account.attempts[:place])
        lead = [f"round {attempt.round}"] if account.attempts[-1].round > 1 else []
        lead += [f"attempt {number} {attempt.state}"] if lead or account.attempts[1:] else []
        nobody = ["no rank stands out"] if attempt.state in ("running", "hung") and has_samples else []
        causes = [*map(cause_line, attempt.culprits[:1])] or (attempt.verdict or "").splitlines() + nobody
        lines += filter(None, [", ".join(lead + causes), _when(attempt)])
    others = [each for each in account.culprits[1:] if not each.all_ranks]
    lines += map(cause_line, others[:MOST_CULPRITS])
    lines += [f"and {rank_names([each.rank for each in others[MOST_CULPRITS:]])}"] if others[MOST_CULPRITS:] else []
    if (cause := account.cause) and cause.remedy:
        lines += [f"fault: {cause.fault}"] * (cause.fault != "unknown") + [f"remedy: {cause.remedy}"]
    elif account.attempts and (decision := account.attempts[-1].decision) and decision.remedy:
        lines += [f"remedy: {decision.remedy}"]
    return lines


def _when(attempt: Period) -> str:
    if attempt.started is None:
        return ""
    text, pace, decision = f"  from {moment(attempt.started)}", attempt.pace, attempt.decision
    text += f" for {duration(attempt.ended - attempt.started)}" if attempt.ended else ""
    text += f", steps {pace.first_step} to {pace.last_step}" if pace.last_step is not None else ""
    if decision and (decision.reason or decision.action != "give-up"):
        action = [] if decision.action == "give-up" else [decision.action]  # that one's reason says so
        text += "; " + ": ".join(filter(None, [*action, decision.reason]))
    return text


def _time(account: Account) -> Iterator[str]:
    """One attempt whose steps are unknown has nothing to add to its line."""
    shares, costs = account.time.shares, (account.time.causes, account.time.nodes)
    causes, nodes = ([cost for cost in each if round(cost.lost_s, 1)] for each in costs)
    if not shares.total_s or shares.waiting_s is None or not (account.attempts[1:] or shares.useful_s or shares.hung_s):
        return
    named = [(name.removesuffix("_s"), each) for name, each in shares._asdict().items()][1:]
    known = [f"{name} {duration(each)} ({each / shares.total_s:.0%})" for name, each in named if each is not None]
    yield f"time: {duration(shares.total_s)}; {', '.join(known)}"
    if unknown := [name for name, each in named if each is None]:
        yield f"  unknown without the job's steps (see --progress): {', '.join(unknown)}"
    for cost in causes[:MOST_COSTS] if account.attempts[1:] else ():
        yield f"  {duration(cost.lost_s)} lost in {counted(cost.attempts, 'attempt')}: {cut(cost.name)}"
    if account.attempts[1:] and any(cost.name != account.host for cost in nodes):
        yield f"  by node: {', '.join(f'{cost.name} {duration(cost.lost_s)}' for cost in nodes[:MOST_COSTS])}"


def _table(account: Account) -> list[str]:
    """Leave out the columns in which nothing is known."""
    rows = [_row(ending, view) for ending, view in _ranks(account)]
    columns = [column for column in zip(HEADS, *rows) if set(column[1:]) - {"-"}]
    return table(list(zip(*columns))).splitlines()


def _row(ending: Ending, view: RankView | None) -> list[str]:
    end = "stopped by bindlaunch" if ending.stopped else ending.signal or f"status {ending.status}"
    return [
        str(ending.rank),
        str(view.pid) if view else "-",
        _state(ending, view) if ending.status is None else end,
        f"{view.cpu_percent:.0f}%" if view and view.cpu_percent is not None else "-",
        f"{view.silent_s:.1f} s" if view and view.silent_s is not None else "-",
        cut(_last_line(ending, view) or "-"),
    ]
