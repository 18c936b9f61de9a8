"""An account as text, and as JSON."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence

from bindlaunch.inspect.why.account import Account
from bindlaunch.launch.stacks.folding import cause_line, fold, group_lines
from bindlaunch.launch.stacks.model import RankView, to_json
from bindlaunch.launch.verdict import Cause, Ending
from bindlaunch.report.columns import printable, table

FORMAT = 1
WIDEST = 100


def as_json(accounts: Sequence[Account]) -> str:
    newest, *others = map(_document, accounts)
    return json.dumps({"format": FORMAT, **newest, "other_jobs": others}) + "\n"


def as_text(accounts: Sequence[Account]) -> str:
    return "\n".join(map(_text, accounts))


def _document(account: Account) -> dict[str, object]:
    views = {view.rank: to_json(view) for view in account.views}
    return {
        "job": account.job,
        "host": account.host,
        "command": account.command,
        "state": account.state,
        "status": account.status,
        "cause": _cause(account.cause),
        "groups": [group._asdict() for group in fold(account.views, account.cause)],
        "ranks": [
            {**dict.fromkeys(RankView._fields), **views.get(each.rank, {}), **each._asdict(), **_shown(account, each)}
            for each in account.endings
        ],
        "attempts": [{**attempt._asdict(), "cause": _cause(attempt.cause)} for attempt in account.attempts],
        "notes": account.notes,
    }


def _cause(cause: Cause | None) -> dict[str, object] | None:
    return cause._asdict() if cause else None


def _view(account: Account, ending: Ending) -> RankView | None:
    return next((view for view in account.views if view.rank == ending.rank), None)


def _shown(account: Account, ending: Ending) -> dict[str, str | None]:
    view = _view(account, ending)
    state = "ended" if ending.status is not None else view.state if view else "unknown"
    return {"state": state, "last_line": view.last_line if view else next(reversed(ending.last_lines or ()), None)}


def _text(account: Account) -> str:
    status = f" with status {account.status}" if account.status else ""
    lines = [f"{account.job} on {account.host}, {account.state}{status}: {_cut(shlex.join(account.command))}"]
    for number, attempt in enumerate(account.attempts):
        lead = [f"attempt {number} {attempt.state}"] if account.attempts[1:] else []
        nobody = (
            ["no rank stands out"]
            if attempt.state in ("running", "hung") and any(view.samples for view in account.views)
            else []
        )
        causes = [cause_line(attempt.cause)] if attempt.cause else (attempt.verdict or "").splitlines() + nobody
        lines += filter(None, [", ".join([*lead, *causes])])
    rows = [_row(account, ending) for ending in account.endings]
    heads = ("RANK", "PID", "STATE", "CPU", "SILENT", "LAST LINE")
    columns = [column for column in zip(heads, *rows) if set(column[1:]) - {"-"}]
    parts = [lines, table(list(zip(*columns))).splitlines(), group_lines(fold(account.views, account.cause))]
    parts.append([f"note: {note}" for note in account.notes])
    return "\n".join("".join(printable(line) + "\n" for line in part) for part in parts if part)


def _row(account: Account, ending: Ending) -> list[str]:
    view, shown = _view(account, ending), _shown(account, ending)
    end = "stopped by bindlaunch" if ending.stopped else ending.signal or f"status {ending.status}"
    return [
        str(ending.rank),
        str(view.pid) if view else "-",
        str(shown["state"] if ending.status is None else end),
        f"{view.cpu_percent:.0f}%" if view and view.cpu_percent is not None else "-",
        f"{view.silent_s:.1f} s" if view and view.silent_s is not None else "-",
        _cut(shown["last_line"] or "-"),
    ]


def _cut(text: str) -> str:
    return text if len(text) <= WIDEST else text[: WIDEST - 3] + "..."
