"""Which ranks can come from one parent. Pure."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bindlaunch.launch.warm.parent.protocol import READ_AT_LOAD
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
    variables = frozenset(entry for entry in env.items() if READ_AT_LOAD.fullmatch(entry[0]))
    folder = None if os.path.isabs(line.program[-1]) else rank.folder
    cpus = rank.cpus if any(map(env.get, PINNING)) else len(rank.cpus)
    return Kind(line.python, line.program, folder, variables, cpus)


def varying(ranks: Sequence[RankPlan]) -> list[str]:
    """Return the variables that differ among these ranks, or will in a sweep's next trial."""
    first = ranks[0].env
    names = {name for rank in ranks for name, _ in rank.env.items() ^ first.items()}
    if trial := first.get("BINDLAUNCH_TRIAL_ID"):
        names.update(name for name, value in first.items() if trial in value or name.endswith("_VISIBLE_DEVICES"))
    return sorted(name for name in names if not READ_AT_LOAD.fullmatch(name))
