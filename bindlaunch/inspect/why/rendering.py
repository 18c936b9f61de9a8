"""An account as text, and as JSON."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence

from bindlaunch.control.folding import cause_line, fold, group_lines, rank_names
from bindlaunch.inspect.why.account import Account
from bindlaunch.job.cause import Cause, Ending
from bindlaunch.job.stacks import RankView, to_json
from bindlaunch.report.columns import printable, table

FORMAT = 1
WIDEST = 100
MOST_CULPRITS = 7
HEADS = ("RANK", "PID", "STATE", "CPU", "SILENT", "LAST LINE")


def as_json(accounts: Sequence[Account]) -> str:
    newest, *others = map(_document, accounts)
    return json.dumps({"format": FORMAT, **newest, "other_jobs": others}) + "\n"


def as_text(accounts: Sequence[Account]) -> str:
    return "\n".join(map(_text, accounts))


def _document(account: Account) -> dict[str, object]:
    return {
        "job": account.job,
        "host": account.host,
        "command": account.command,
        "state": account.state,
        "status": account.status,
        "cause": _cause(account.cause),
        "culprits": [_cause(each) for each in (account.cause, *account.others) if each],
        "groups": [group._asdict() for group in fold(account.views, account.cause)],
        "ranks": [_rank(ending, view) for ending, view in _ranks(account)],
        "attempts": [{**attempt._asdict(), "cause": _cause(attempt.cause)} for attempt in account.attempts],
        "notes": account.notes,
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
    parts = [_summary(account), _table(account), stacks, [f"note: {note}" for note in account.notes]]
    return "\n".join("".join(printable(line) + "\n" for line in part) for part in parts if part)


def _summary(account: Account) -> list[str]:
    status = f" with status {account.status}" if account.status else ""
    host = f" on {account.host}" if account.host else ""
    command = f": {_cut(shlex.join(account.command))}" if account.command else ""
    lines = [f"{account.job}{host}, {account.state}{status}{command}"]
    has_samples = any(view.samples for view in account.views)
    for number, attempt in enumerate(account.attempts):
        lead = [f"attempt {number} {attempt.state}"] if account.attempts[1:] else []
        nobody = ["no rank stands out"] if attempt.state in ("running", "hung") and has_samples else []
        causes = [cause_line(attempt.cause)] if attempt.cause else (attempt.verdict or "").splitlines() + nobody
        if lead or causes:
            lines.append(", ".join(lead + causes))
    others = [each for each in account.others if not each.all_ranks]
    lines += map(cause_line, others[:MOST_CULPRITS])
    lines += [f"and {rank_names([each.rank for each in others[MOST_CULPRITS:]])}"] if others[MOST_CULPRITS:] else []
    if (cause := account.cause) and cause.remedy:
        lines += [f"fault: {cause.fault}"] * (cause.fault != "unknown") + [f"remedy: {cause.remedy}"]
    return lines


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
        _cut(_last_line(ending, view) or "-"),
    ]


def _cut(text: str) -> str:
    return text if len(text) <= WIDEST else text[: WIDEST - 3] + "..."
