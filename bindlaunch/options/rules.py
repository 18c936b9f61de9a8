"""What options imply, and the ones that contradict each other on any machine."""

from __future__ import annotations

from collections.abc import Mapping

from bindlaunch.errors import InputError, PlacementError
from bindlaunch.options import values
from bindlaunch.options.declaration import chosen, with_defaults
from bindlaunch.options.launch import LaunchOptions, Nodes
from bindlaunch.options.placement import NumaBinding, Placement
from bindlaunch.options.supervision import Supervision

NUMA_BINDINGS: Mapping[NumaBinding, Placement] = {
    "node": Placement(cpu="node"),
    "socket": Placement(cpu="socket"),
    "exclusive": Placement(cpu="exclusive", scope="node"),
    "core-complex": Placement(cpu="l3"),
}
AROUND_EXEC = "torchrun [ITS OPTIONS] --no-python bindlaunch exec train.py"
GRACE_VARIABLES = ("BINDLAUNCH_GRACE", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT")


def settled(options: LaunchOptions, env: Mapping[str, str]) -> LaunchOptions:
    if options.program.module and options.program.no_python:
        raise InputError("-m runs a Python module and --no-python a program", remedy="give only one of the two")
    if options.folders.stage and not options.folders.rank_dir:
        raise InputError("--stage copies files into each rank's folder", remedy="name it with --rank-dir 'LOG{rank}'")
    if options.program.wrap_ranks and not options.program.wrap:
        raise InputError("--wrap-ranks chooses the ranks to wrap", remedy="add --wrap COMMAND")
    if options.ascend.rank_table and options.ascend.msrun:
        raise InputError("--msrun starts MindSpore without a rank table", remedy="give only one of the two")
    return options._replace(
        placement=_settled_placement(options.placement),
        nodes=_settled_nodes(options.nodes),
        supervision=settled_supervision(options.supervision, env),
    )


def _settled_placement(placement: Placement) -> Placement:
    if placement.no_membind:
        placement = _implying(placement, "--no-membind", Placement(mem="off"))
    if placement.numa_binding:
        placement = _implying(placement, "--numa-binding", NUMA_BINDINGS[placement.numa_binding])
    if placement.priority_cpus and not placement.gives_own_cores:
        raise PlacementError("--priority-cpus deals cores out", remedy="leave it out, or use --cpu exclusive")
    if placement.shield_cores and not placement.gives_own_cores:
        raise PlacementError("--shield-cores needs ranks with cores of their own", remedy="use --cpu exclusive")
    if placement.cores_per_rank and not placement.gives_own_cores:
        raise PlacementError(
            "--cores-per-rank gives each rank cores of its own", remedy="leave it out, or use --cpu exclusive"
        )
    return placement


def _implying(placement: Placement, flag: str, implied: Placement) -> Placement:
    typed = dict(chosen(placement))
    for option, value in chosen(implied):
        if typed.get(option, value) != value:
            raise InputError(f"{flag} means {option.flag} {value}", remedy="give only one of the two")
    return with_defaults(placement, implied)


def _settled_nodes(nodes: Nodes) -> Nodes:
    if nodes.standalone:
        return nodes._replace(nnodes=None, node_rank=None, master_addr=None, rdzv_endpoint=None, rdzv_backend=None)
    if (nodes.rdzv_backend or "").startswith("etcd"):
        raise InputError("--rdzv-backend etcd needs torchrun's agent", remedy=f"wrap its ranks: {AROUND_EXEC}")
    return nodes


def settled_supervision(supervision: Supervision, env: Mapping[str, str]) -> Supervision:
    output = supervision.output
    if output.log_dir == "/dev/null":  # torchrun's way to keep no logs, whatever else is asked
        output = output._replace(log_dir=None, tee=None, redirects=None)
    if output.tee and not output.log_line_prefix_template:
        output = output._replace(log_line_prefix_template=env.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE") or None)
    if (output.duplicate_stdout_filters or output.duplicate_stderr_filters) and not output.keeps_logs:
        raise InputError(
            "--duplicate-stdout-filters and its twin search the ranks' logs", remedy="add --log-dir or --tee 3"
        )
    if supervision.progress and not (supervision.shortest_silence_s or "step" in supervision.progress.groupindex):
        raise InputError(
            "--progress says which lines reset the clock of --hang-timeout",
            remedy=r"add --hang-timeout 10m, or name the step's number, as in 'step (?P<step>\d+)'",
        )
    grace = _inherited_grace(env) if supervision.grace is None else supervision.grace
    return supervision._replace(grace=grace, output=output)


def _inherited_grace(env: Mapping[str, str]) -> float | None:
    for variable in filter(env.get, GRACE_VARIABLES):
        try:
            return values.seconds(env[variable])
        except InputError as error:
            raise error.about(variable) from None
    return None
