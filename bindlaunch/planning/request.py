"""Sort parsed options into the records that the policies and the supervisor take."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from bindlaunch.errors import InputError
from bindlaunch.idlist import format_ids
from bindlaunch.options import values
from bindlaunch.options.launch import flag_of
from bindlaunch.options.placement import Placement
from bindlaunch.options.supervision import Supervision
from bindlaunch.policies.plan import Plan

Options = Mapping[str, Any]

NUMA_BINDINGS = {
    "node": {"cpu": "node"},
    "socket": {"cpu": "socket"},
    "exclusive": {"cpu": "exclusive", "scope": "node"},
    "core-complex": {"cpu": "l3"},
}
AROUND_EXEC = "torchrun [ITS OPTIONS] --no-python bindlaunch exec train.py"
GRACE_VARIABLES = ("BINDLAUNCH_GRACE", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT")


def placement_from(options: Options) -> Placement:
    fields: dict[str, Any] = {name: value for name, value in options.items() if name in Placement._fields}
    implied = {"no_membind": {"mem": "off"}, "numa_binding": NUMA_BINDINGS.get(options.get("numa_binding", ""), {})}
    for option in implied.keys() & options.keys():
        for name, value in implied[option].items():
            if fields.setdefault(name, value) != value:
                raise InputError(f"{flag_of(option)} means --{name} {value}", remedy="give only one of the two")
    return Placement(**fields)


def supervision_from(options: Options, env: Mapping[str, str]) -> Supervision:
    fields = {name: value for name, value in options.items() if name in Supervision._fields}
    if fields.get("log_dir") == "/dev/null":  # torchrun's way to keep no logs, whatever else is asked
        fields = {name: value for name, value in fields.items() if name not in ("log_dir", "tee", "redirects")}
    for variable in GRACE_VARIABLES:
        if "grace" not in fields and env.get(variable):
            try:
                fields["grace"] = values.seconds(env[variable])
            except InputError as error:
                raise error.about(variable) from None
    if "tee" in fields and (template := env.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")):
        fields.setdefault("log_line_prefix_template", template)
    supervision = Supervision(**fields)
    if supervision.stage and "rank_dir" not in options:
        raise InputError("--stage copies files into each rank's folder", remedy="name it with --rank-dir 'LOG{rank}'")
    if (supervision.duplicate_stdout_filters or supervision.duplicate_stderr_filters) and not supervision.keeps_logs:
        raise InputError(
            "--duplicate-stdout-filters and its twin search the ranks' logs", remedy="add --log-dir or --tee 3"
        )
    return supervision


def needs_supervisor(options: Options) -> bool:
    """Say whether the options ask for something that a rank which replaces us could not have."""
    names = {*Supervision._fields, "rank_dir", "msrun"} - {"ulimit"}
    return any(options.get(name) not in (None, 0, {None: 0}) for name in names)


def check_supervision(supervision: Supervision, plan: Plan) -> None:
    if supervision.max_restarts and plan.world_size > len(plan.ranks):
        raise InputError(
            "--max-restarts cannot be agreed between the launchers of several nodes or tasks",
            remedy=f"use Slurm's requeue (sbatch --requeue), or let torchrun restart: {AROUND_EXEC}",
        )
    named = {
        "--stdin-rank": {supervision.stdin_rank or 0},
        "--local-ranks-filter": supervision.local_ranks_filter or {0},
    }
    local_size = int(plan.ranks[0].env["LOCAL_WORLD_SIZE"])
    for option, local_ranks in named.items():
        if min(local_ranks) >= local_size:
            raise InputError(f"{option} {format_ids(local_ranks)}: the local ranks are {format_ids(range(local_size))}")
