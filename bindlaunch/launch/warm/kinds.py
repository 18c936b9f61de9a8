"""Which ranks can come from one parent, and what the user is told of it. Pure."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bindlaunch.errors import abridged, counted
from bindlaunch.launch.warm.parent.protocol import READ_AT_LOAD, READ_AT_START, Document
from bindlaunch.notes import Message, remark, warning
from bindlaunch.policies.plan import RankPlan
from bindlaunch.python_line import python_line

PINNING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


class Kind(NamedTuple):
    """All that is settled when Python starts or a library is loaded, such as the size of a thread pool."""

    python: tuple[str, ...]  # with its options
    program: tuple[str, ...]
    folder: str | None  # if the program is found from there
    variables: frozenset[tuple[str, str]]
    cpus: int | tuple[int, ...]  # their number will do, unless OpenMP is to pin its threads


def kind_of(rank: RankPlan, env: Mapping[str, str]) -> Kind | None:
    if not (line := python_line(rank.argv)):
        return None
    variables = frozenset(entry for entry in env.items() if _is_read_early(entry[0]))
    folder = None if os.path.isabs(line.program[-1]) else rank.folder
    cpus = rank.cpus if any(map(env.get, PINNING)) else len(rank.cpus)
    return Kind(line.python, line.program, folder, variables, cpus)


def varying(ranks: Sequence[RankPlan]) -> list[str]:
    """Return the variables that differ among these ranks, or will in a sweep's next trial."""
    first = ranks[0].env
    names = {name for rank in ranks for name, _ in rank.env.items() ^ first.items()}
    if trial := first.get("BINDLAUNCH_TRIAL_ID"):
        names.update(name for name, value in first.items() if trial in value or name.endswith("_VISIBLE_DEVICES"))
    return sorted(name for name in names if not _is_read_early(name))


def _is_read_early(name: str) -> bool:
    return bool(READ_AT_START.fullmatch(name) or READ_AT_LOAD.fullmatch(name))


def report_messages(report: Document) -> list[Message]:
    """Word the report of a parent that is ready."""
    packages = f", of {abridged(report['packages'], limit=12)}" if report["packages"] else ""
    messages = [remark(f"the warm parent has loaded {counted(report['count'], 'module')}{packages}")]
    for name, reason in report["left"].items():
        messages.append((warning if name in report["wanted"] else remark)(f"{name} is left to the ranks: it {reason}"))
    if report["obstacle"]:
        remedy = "import it at the top of the script"
        messages.append(warning(f"torch is left to the ranks: {report['obstacle']}", remedy=remedy))
    return messages
