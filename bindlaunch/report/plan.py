"""A plan as a table for a person, and as the shell lines that would do the same."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from textwrap import fill

from bindlaunch.context.model import Job
from bindlaunch.idlist import format_ids
from bindlaunch.options.placement import Binder
from bindlaunch.policies.binders import binder_words
from bindlaunch.policies.plan import Plan, RankPlan
from bindlaunch.report.columns import printable, table

WIDTH, GAP = 100, 2
Columns = Mapping[str, Sequence[str]]


def plan_table(plan: Plan, heading: bool = True) -> str:
    """It fits WIDTH. What does not is folded, and the reasons and PCI addresses move below the table."""
    ranks = plan.following.workers if plan.following else plan.ranks
    columns = {
        "RANK": [str(rank.rank) for rank in ranks],
        "LOCAL": [str(rank.local_rank) for rank in ranks] if plan.nnodes > 1 else [],
        "DEVICE": [f"{_devices(rank)} {_address(rank)}".strip() for rank in ranks],
        "CPUS": [format_ids(rank.cpus) for rank in ranks],
        "SHIELDED": [format_ids(rank.shielded) for rank in ranks],
        "MEMORY": [f"{rank.memory.policy} {format_ids(rank.memory.nodes)}" for rank in ranks],
        "ADAPTER": [",".join(nic.label for nic in rank.nics) for rank in ranks],
        "THREADS": [rank.env.get("OMP_NUM_THREADS", "") for rank in ranks],
        "WHY": [rank.reason for rank in ranks],
    }
    columns, below = {title: cells for title, cells in columns.items() if any(cells)}, list[str]()
    if _width(columns) > WIDTH:
        for reason in dict.fromkeys(columns.pop("WHY", ())):
            numbers = [rank.rank for rank in ranks if rank.reason == reason]
            below.append(f"{'rank' if len(numbers) == 1 else 'ranks'} {format_ids(numbers)}: {reason}")
    if _width(columns) > WIDTH and any(map(_address, ranks)):
        columns["DEVICE"] = list(map(_devices, ranks))
        below.append(
            ", ".join(dict.fromkeys(f"{_devices(rank)} is {_address(rank)}" for rank in ranks if _address(rank)))
        )
    lines = table(_folded(columns)) + "".join(map(_paragraph, below))
    return lines if heading else lines.partition("\n")[2]


def plan_place(job: Job, host: str) -> str:
    """Say which part of a job of several nodes a plan is."""
    return f"{printable(host)} is node {job.node_rank} of {job.nnodes}\n" if job.nnodes > 1 else ""


def plan_notes(plan: Plan) -> str:
    return "".join(_paragraph(f"note: {note}") for note in plan.notes)


def _devices(rank: RankPlan) -> str:
    if len(rank.devices) != 1:
        return " ".join(
            (rank.devices[0].vendor, format_ids(each.index for each in rank.devices)) if rank.devices else ()
        )
    (device,) = rank.devices
    physical = "" if device.physical_id in (None, device.index) else f" (physical {device.physical_id})"
    return f"{device.vendor} {device.index}{physical}"


def _address(rank: RankPlan) -> str:
    return rank.devices[0].location.pci or "" if len(rank.devices) == 1 else ""


def _widths(columns: Columns) -> dict[str, int]:
    return {title: max(map(len, (title, *cells))) for title, cells in columns.items()}


def _width(columns: Columns) -> int:
    return sum(_widths(columns).values()) + GAP * (len(columns) - 1)


def _folded(columns: Columns) -> list[Sequence[str]]:
    """Narrow the widest columns until the table fits. A list goes on in the next line, after a comma."""
    widths = _widths(columns)
    for _ in range(_width(columns) - WIDTH):
        widths[max(widths, key=widths.__getitem__)] -= 1
    rows: list[Sequence[str]] = [list(columns)]
    for cells in zip(*columns.values()):
        pieces = (
            re.findall(rf".{{1,{width}}}$|.{{1,{width - 1}}},|.{{{width}}}", cell)
            for cell, width in zip(cells, widths.values())
        )
        rows += zip_longest(*pieces, fillvalue="")
    return rows


def _paragraph(text: str) -> str:
    return fill(printable(text), WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False) + "\n"


def plan_script(plan: Plan) -> str:
    """Return a script that binds as the plan does. With no command in the plan, it runs its own arguments."""
    lines = [
        "#!/bin/sh",
        "# Binding and variables only: no supervision, --stage or --ulimit, and no file for --rank-table auto.",
        *(["# Nor --shield-cores, which needs the supervisor."] if any(rank.shielded for rank in plan.ranks) else []),
        "# The status is that of the lowest rank that fails.",
        *(f"# {printable(note)}" for note in plan.notes),
        "pids=",
    ]
    for rank in (*plan.helpers, *plan.ranks):
        binder: Binder = "taskset" if rank.memory.policy == "off" and plan.binder != "numactl" else "numactl"
        variables = [f"{name}={shlex.quote(value)}" for name, value in rank.env.items()]
        line = " ".join(
            [*variables, shlex.join([*binder_words(rank, binder), *rank.argv]), *([] if rank.argv else ['"$@"'])]
        )
        if rank.folder:
            folder = shlex.quote(rank.folder)
            line = f"mkdir -p -- {folder} && cd -- {folder} && {line} >>log.txt 2>&1"
        lines.append(f'{line} & pids="$pids $!"')
    return (
        "\n".join(
            [*lines, 'status=; for pid in $pids; do wait "$pid" || status=${status:-$?}; done; exit ${status:-0}']
        )
        + "\n"
    )
