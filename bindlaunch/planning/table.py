"""Find the rank table of a launch, and this host's server in it."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from functools import cache

from bindlaunch.ascend.files import device_addresses, host_addresses, read_table, server_table
from bindlaunch.ascend.locate import named_server, this_server
from bindlaunch.ascend.table import FoundTable, RankTable, Server
from bindlaunch.ascend.writer import table_text
from bindlaunch.context.model import Process
from bindlaunch.errors import InputError, counted
from bindlaunch.options.launch import LaunchOptions
from bindlaunch.planning.host import LONE_TASK, Host
from bindlaunch.policies.devices import count_ranks, job_devices

AUTO = "auto"


def find_table(path: str, options: LaunchOptions, env: Mapping[str, str], host: Host) -> FoundTable:
    ascend = options.ascend
    if (options.placement.devices_per_rank or 1) > 1:
        raise InputError("a rank table gives each rank one device", remedy="leave --devices-per-rank out")
    table, text = (
        _own_table(options, env, host) if path == AUTO else (read_table(path, ascend.rank_table_timeout), None)
    )
    check_room(table, options, host)
    own_rank = Process(env).number("RANK_ID") if host.task is LONE_TASK else None
    server = _find_server(options, env, table, own_rank)
    is_borrowed = len(table.servers) == 1 and server.address is not None and server.address not in host_addresses()
    return FoundTable(table, server, os.path.realpath(table.path), own_rank, text, is_borrowed)


def _own_table(options: LaunchOptions, env: Mapping[str, str], host: Host) -> tuple[RankTable, str]:
    topology, placement, ascend = host.topology, options.placement, options.ascend
    if options.nodes.nnodes and options.nodes.nnodes.most > 1:
        raise auto_is_for_one_server()
    if host.task and host.role == "rank":
        count = host.task.local_size
    else:
        count = count_ranks(topology, placement) if placement.nproc_per_node else None
    seen = [device.physical_id for device in job_devices(topology, placement) if device.physical_id is not None]
    ids = seen or sorted(device_addresses(ascend.hccn_conf)) or list(range(count or 0))
    if count and count > len(ids):
        raise InputError(
            f"--rank-table auto: {count} ranks need an NPU each, and this job has {len(ids)}", remedy="start fewer"
        )
    table = server_table(ids[: count or None], ascend.hccn_conf, ascend.server_id)
    text = table_text(table)
    folder = "." if os.access(".", os.W_OK) else env.get("TMPDIR", "/tmp")
    # Named by its content, it never replaces a table that another job is reading.
    name = f"rank_table_{table.size}p_{hashlib.sha256(text.encode()).hexdigest()[:8]}.json"
    return table._replace(path=os.path.join(folder, name)), text


def auto_is_for_one_server() -> InputError:
    return InputError(
        "--rank-table auto is for one server", remedy="run `bindlaunch ranktable new` on each, then `merge`"
    )


def check_room(table: RankTable, options: LaunchOptions, host: Host) -> None:
    """Tasks that the table has no place for would repeat its ranks. Fewer may be one part of the job."""
    task = host.task
    places, noun = (table.size, "rank") if host.role == "rank" else (len(table.servers), "server")
    if not task or options.nodes.standalone or (task.size or 0) <= places:
        return
    if options.ascend.rank_table == AUTO:
        raise auto_is_for_one_server()
    raise InputError(
        f"{table.path} has {counted(places, noun)}, but {task.launcher} started {task.size}", remedy="make them agree"
    )


def _find_server(options: LaunchOptions, env: Mapping[str, str], table: RankTable, own_rank: int | None) -> Server:
    if options.ascend.server_id:
        return named_server(table, options.ascend.server_id)
    if own_rank is not None:
        if own_rank >= table.size:
            raise InputError(
                f"RANK_ID={own_rank} is not in {table.path}, whose ranks are 0 to {table.size - 1}", remedy="correct it"
            )
        return next(server for server in table.servers if any(entry.rank == own_rank for entry in server.entries))
    if (node_rank := options.nodes.node_rank) is not None:
        if node_rank >= len(table.servers):
            raise InputError(f"--node-rank: {table.path} has {counted(len(table.servers), 'server')}, counted from 0")
        return table.servers[node_rank]
    names = [os.uname().nodename, *(env[name] for name in ("POD_NAME", "SLURMD_NODENAME") if name in env)]
    addresses = cache(lambda: {*host_addresses(), env.get("XDL_IP", "")})  # MindCluster's name for the host's address
    ids = {entry.device_id for server in table.servers for entry in server.entries}
    return this_server(table, names, addresses, lambda: set(device_addresses(options.ascend.hccn_conf, ids).values()))
