"""Equal stacks once, the odd ranks first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bindlaunch.errors import abridged
from bindlaunch.idlist import format_ids
from bindlaunch.job.cause import Cause
from bindlaunch.job.stacks import RankView, Stack


class Group(NamedTuple):
    """Ranks whose trainers stand at one place."""

    ranks: list[int | str]
    hosts: list[str]
    stack: list[str]  # that place, and then each other thread and process under a heading


def fold(views: Sequence[RankView], cause: Cause | None = None) -> list[Group]:
    alike: dict[tuple[str, ...], list[RankView]] = {}
    for view in views:
        alike.setdefault(tuple(_own_lines(view)), []).append(view)
    groups = [
        Group(
            [view.rank for view in members],
            list(dict.fromkeys(view.host for view in members)),
            [*lines, *_other_lines(members)],
        )
        for lines, members in alike.items()
    ]
    return sorted(groups, key=lambda group: (not (cause and cause.rank in group.ranks), len(group.ranks)))


def folded_report(views: Sequence[RankView], cause: Cause | None) -> str:
    return "\n".join([*([cause_line(cause)] if cause else []), *group_lines(fold(views, cause))])


def group_lines(groups: Sequence[Group]) -> list[str]:
    lines = []
    for group in groups:
        lines += [f"{rank_names(group.ranks)} on {abridged(group.hosts, 4)}:", *(f"  {line}" for line in group.stack)]
    return lines


def cause_line(cause: Cause) -> str:
    host = f" on {cause.host}" if cause.host else ""
    return f"{'cause' if cause.certain else 'suspect'}: {rank_names([cause.rank])}{host} {cause.text}"


def rank_names(ranks: Sequence[int | str]) -> str:
    numbers = [rank for rank in ranks if isinstance(rank, int)]
    named = [f"rank{'s' if numbers[1:] else ''} {format_ids(numbers)}"] if numbers else []
    return ", ".join([*named, *(rank for rank in ranks if isinstance(rank, str))])


def _own_lines(view: RankView) -> Stack:
    if not view.processes:
        return ["(not found in /proc)" if view.status is None else f"(ended with status {view.status})"]
    trainer = view.processes[0]
    lacking = f"(no stack: {trainer.problem})" if trainer.problem else f"({trainer.name} runs no Python code)"
    return [*(["(stopped)"] if view.state == "stopped" else []), *(view.usual_stack or [lacking])]


def _other_lines(members: Sequence[RankView]) -> Iterator[str]:
    found: dict[tuple[str, tuple[str, ...]], list[int | str]] = {}
    for view in members:
        for what, stack in _others(view):
            found.setdefault((what, tuple(stack)), []).append(view.rank)
    for (what, stack), ranks in sorted(found.items(), key=lambda item: ("thread" in item[0][0], len(item[1]))):
        times = f", {len(ranks)} times" if len(ranks) > len(set(ranks)) else ""
        yield f"{what} of {rank_names(list(dict.fromkeys(ranks)))}{times}{':' if stack else ''}"
        yield from (f"  {frame}" for frame in stack)


def _others(view: RankView) -> Iterator[tuple[str, Stack]]:
    for number, process in enumerate(view.processes):
        what = f"{process.state + ' ' if process.state in ('stopped', 'disk wait') else ''}process {process.name}"
        if number:
            yield what, process.threads[0] if process.threads else [process.problem] if process.problem else ()
        for stack in filter(None, process.threads[1:]):
            yield f"thread in {what}" if number else "thread", stack
