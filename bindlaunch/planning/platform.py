"""What a platform or a hostfile says of this node, as the defaults of options."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from bindlaunch.context.model import LOCAL_NAMES
from bindlaunch.context.platforms import BY_RANK, find_pod
from bindlaunch.errors import InputError
from bindlaunch.notes import Notes
from bindlaunch.options.declaration import options_of, read, value_of, with_defaults
from bindlaunch.options.launch import LaunchOptions, Nodes
from bindlaunch.options.values import NodeRange
from bindlaunch.planning.host import LONE_TASK, Host, inherited_table

# torchrun takes the default of each of these options from PET_ and its name. Kubeflow tells a pod its place that way.
TORCHRUN_OPTIONS = (
    "nnodes nproc_per_node node_rank master_addr master_port local_addr standalone rdzv_backend rdzv_endpoint rdzv_id "
    "rdzv_conf role max_restarts monitor_interval start_method event_log_handler module no_python run_path log_dir "
    "redirects tee local_ranks_filter duplicate_stdout_filters duplicate_stderr_filters signals_to_handle "
    "shutdown_timeout virtual_local_rank"
)


def with_place(options: LaunchOptions, host: Host, notes: Notes) -> tuple[LaunchOptions, Sequence[str]]:
    """Fill in what a hostfile or the platform says. Return the options, and the job's hosts as far as known."""
    env, task, hosts = host.platform or {}, host.task, list[str]()
    if options.nodes.hostfile:
        from bindlaunch.planning.hostfile import read_hostfile  # it brings json and socket

        listed, hosts = read_hostfile(options.nodes.hostfile, options)
        options = with_defaults(options, listed if host.role == "node" else LaunchOptions(nodes=listed.nodes))
    is_placed = task and task is not LONE_TASK and not (task.is_bare and task.size is None)
    if host.role == "node":
        options = with_defaults(options, _torchrun_defaults(env))
    elif not is_placed and env.get("PET_NODE_RANK") and ":" not in env.get("PET_NNODES", ""):
        options = options._replace(nodes=with_defaults(options.nodes, _torchrun_defaults(env).nodes))
    has_table = options.ascend.rank_table or inherited_table(options, host)
    if is_placed or has_table or hosts or env.get("PET_NNODES") or "TORCHELASTIC_RUN_ID" in env:
        return options, hosts
    nodes, pods = _pod_defaults(options, env, notes)
    return options._replace(nodes=with_defaults(options.nodes, nodes)), pods


def _torchrun_defaults(env: Mapping[str, str]) -> LaunchOptions:
    given: dict[str, str | bool] = {}
    for name in TORCHRUN_OPTIONS.split():
        if text := env.get(variable := f"PET_{name.upper()}"):
            option = options_of(LaunchOptions)["grace" if name == "shutdown_timeout" else name]
            given[option.name] = text if option.metavar else text.strip().lower() not in ("0", "false")
            try:
                value_of(option, given[option.name])
            except InputError as error:
                raise error.about(variable) from None
    return read(LaunchOptions, given) if given else LaunchOptions()


def _pod_defaults(options: LaunchOptions, env: Mapping[str, str], notes: Notes) -> tuple[Nodes, Sequence[str]]:
    """Where the user has typed another number of nodes, the platform is not heeded."""
    nodes, alone = options.nodes, (Nodes(), ())
    has_master = bool(nodes.master_addr or nodes.rdzv_endpoint)
    is_one_node = nodes.standalone or nodes.nnodes == (1, 1)
    found = None if is_one_node or (nodes.nnodes and nodes.node_rank is not None and has_master) else find_pod(env)
    if not found:
        return alone
    name, pod = found
    count = nodes.nnodes.most if nodes.nnodes else pod.nnodes
    place = pod.node_rank if nodes.node_rank is None else nodes.node_rank
    if count == 1 or (pod.nnodes and count != pod.nnodes):
        return alone
    seen = (
        f"by {name}, this is {'one node' if place is None else f'node {place}'} of {count or 'a job of unknown size'}"
    )
    if not count:  # it may as well be one of an array of separate jobs
        notes.warn(f"{seen}, and it runs alone", remedy="add --nnodes N and --master-addr HOST, or --standalone")
        return alone
    master = pod.hosts[0] if pod.hosts else None
    # Scripts for one node often export these for their first rank.
    may_count_ranks = name == BY_RANK and place == 0 and not nodes.nnodes
    fits_this_node = may_count_ranks and options.placement.nproc_per_node == count
    if may_count_ranks and (not master or (fits_this_node and master in LOCAL_NAMES)) and not has_master:
        notes.warn(
            f"RANK=0 and WORLD_SIZE={count} are set, but MASTER_ADDR names no other host, so this node runs alone",
            remedy=f"add --nnodes {count} if they count nodes, or --standalone",
        )
        return alone
    if place is not None and place >= count:
        raise InputError(f"{seen}, but nodes count from 0", remedy="give the right --node-rank, or add --standalone")
    if place is None or not (master or has_master):
        lacks = "--node-rank" if place is None else "--master-addr HOST"
        raise InputError(f"{seen}, which is not enough to join the others", remedy=f"add {lacks}, or --standalone")
    if fits_this_node and "KUBERNETES_SERVICE_HOST" not in env:
        notes.warn(seen, remedy="if WORLD_SIZE counts this node's ranks, add --standalone")
    else:
        notes.remark(seen)
    port = None if "MASTER_PORT" in env else pod.port
    return Nodes(NodeRange(count, count), place, master, port), pod.hosts
