"""A plan as a table for a person, and as the shell lines that would do the same."""

from __future__ import annotations

import shlex

from bindlaunch.idlist import format_ids
from bindlaunch.options.placement import Binder
from bindlaunch.policies.binders import binder_words
from bindlaunch.policies.plan import Plan, RankPlan
from bindlaunch.report.columns import printable, table


def plan_table(plan: Plan, heading: bool = True) -> str:
    ranks = plan.following.workers if plan.following else plan.ranks
    columns = {
        "RANK": [str(rank.rank) for rank in ranks],
        "LOCAL": [str(rank.local_rank) for rank in ranks] if plan.nnodes > 1 else [],
        "DEVICE": [_devices(rank) for rank in ranks],
        "CPUS": [format_ids(rank.cpus) for rank in ranks],
        "MEMORY": [f"{rank.memory.policy} {format_ids(rank.memory.nodes)}" for rank in ranks],
        "ADAPTER": [",".join(nic.label for nic in rank.nics) for rank in ranks],
        "THREADS": [rank.env.get("OMP_NUM_THREADS", "") for rank in ranks],
        "WHY": [rank.reason for rank in ranks],
    }
    shown = {title: cells for title, cells in columns.items() if any(cells)}
    lines = table([list(shown), *zip(*shown.values())])
    return lines if heading else lines.partition("\n")[2]


def _devices(rank: RankPlan) -> str:
    if not rank.devices:
        return ""
    if len(rank.devices) > 1:
        return f"{rank.devices[0].vendor} {format_ids(device.index for device in rank.devices)}"
    (device,) = rank.devices
    physical = "" if device.physical_id in (None, device.index) else f" (physical {device.physical_id})"
    return f"{device.vendor} {device.index}{physical} {device.location.pci or ''}".strip()


def plan_notes(plan: Plan) -> str:
    return "".join(f"note: {printable(note)}\n" for note in plan.notes)


def plan_script(plan: Plan) -> str:
    """Return a script that binds as the plan does. With no command in the plan, it runs its own arguments."""
    lines = [
        "#!/bin/sh",
        "# Binding and variables only: no supervision, --stage or --ulimit, and no file for --rank-table auto.",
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
