"""The job that a rank table describes, as this server sees it."""

from __future__ import annotations

import hashlib
import os
import socket
from functools import cache

from bindlaunch.ascend.files import AUTO_IS_FOR_ONE_SERVER, device_addresses, host_addresses, read_table, server_table
from bindlaunch.ascend.hccl import base_port_variable, shared_port_range
from bindlaunch.ascend.locate import named_server, this_server
from bindlaunch.ascend.rules import chip_warnings
from bindlaunch.ascend.table import RankTable, Server
from bindlaunch.ascend.writer import table_text
from bindlaunch.context.model import DEFAULT_PORT, Job, Process, Task
from bindlaunch.errors import InputError, counted
from bindlaunch.notes import remark
from bindlaunch.planning.master import claim_port, given_master, inherited_port, require_free
from bindlaunch.planning.request import Options
from bindlaunch.planning.situation import Situation
from bindlaunch.policies.devices import count_ranks, job_devices
from bindlaunch.userfile import replace

TABLE_WAIT_S = 1800.0  # as long as HCCL itself waits


def job_of_table(situation: Situation, path: str, task: Task | None, as_task: bool) -> tuple[Job, Task | None]:
    """Return the job and, if our task is one rank of it and not a whole node, that task with the table's rank."""
    table = _table(situation, path, task if as_task else None)
    if task and "standalone" not in situation.options:
        _check_room(table, path, task, as_task)
    task = task if as_task else None
    # A shell loop that calls `exec` for each device says in RANK_ID which rank is meant.
    own_rank = Process(situation.env).number("RANK_ID") if task and task.launcher == "nothing" else None
    server = _find_server(situation, table, own_rank)
    ranks = tuple(entry.rank for entry in server.entries)
    if task and own_rank in ranks:
        task = task._replace(local_rank=ranks.index(own_rank), local_size=len(ranks))
    _check_shape(situation.options, table, server, task)
    address, port = _master(situation, table, has_rank_0=ranks[task.local_rank if task else 0] == 0)
    file = os.path.realpath(table.path)
    lowest = {each.id: each.lowest_device for each in table.servers}
    variables = {"RANK_TABLE_FILE": file, **base_port_variable(shared_port_range(lowest), situation.env)}
    if "MINDSPORE_HCCL_CONFIG_PATH" in situation.env:
        variables["MINDSPORE_HCCL_CONFIG_PATH"] = file
    job = Job(
        ranks=ranks,
        world_size=table.size,
        nnodes=len(table.servers),
        node_rank=table.servers.index(server),
        master_addr=address,
        master_port=port,
        physical_ids=tuple(entry.device_id for entry in server.entries),
        remarks=(remark(f"the ranks are those of server {server.id} in {file}, version {table.version}"),),
        env=tuple(variables.items()),
    )
    return job, task and task._replace(rank=ranks[task.local_rank], local_size=len(ranks))


def _table(situation: Situation, path: str, task: Task | None) -> RankTable:
    if (situation.placement.devices_per_rank or 1) > 1:
        raise InputError("a rank table gives each rank one device", remedy="leave --devices-per-rank out")
    wait_s = situation.options.get("rank_table_timeout", TABLE_WAIT_S if situation.to_launch else 0)
    table = _own_table(situation, task) if path == "auto" else read_table(path, wait_s)
    model = next((device.model for device in situation.topology.devices if device.vendor == "ascend"), None)
    situation.warnings += (*table.warnings, *chip_warnings(table, model))
    return table


def _own_table(situation: Situation, task: Task | None) -> RankTable:
    options, topology, placement = situation.options, situation.topology, situation.placement
    if options.get("nnodes", (1, 1))[1] > 1:
        raise InputError(AUTO_IS_FOR_ONE_SERVER)
    count = task.local_size if task else count_ranks(topology, placement) if placement.nproc_per_node else None
    seen = [device.physical_id for device in job_devices(topology, placement) if device.physical_id is not None]
    ids = seen or sorted(device_addresses(options.get("hccn_conf"))) or list(range(count or 0))
    if count and count > len(ids):
        raise InputError(
            f"--rank-table auto: {count} ranks need an NPU each, and this job has {len(ids)}", remedy="start fewer"
        )
    table = server_table(ids[: count or None], options.get("hccn_conf"), options.get("server_id"))
    text = table_text(table)
    folder = "." if os.access(".", os.W_OK) else os.environ.get("TMPDIR", "/tmp")
    # Named by its content, it never replaces a table that another job is reading.
    path = os.path.join(folder, f"rank_table_{table.size}p_{hashlib.sha256(text.encode()).hexdigest()[:8]}.json")
    if situation.to_launch:
        replace(path, text)
    return table._replace(path=path)


def _find_server(situation: Situation, table: RankTable, own_rank: int | None) -> Server:
    options, env = situation.options, situation.env
    if "server_id" in options:
        return named_server(table, options["server_id"])
    if own_rank is not None:
        if own_rank >= table.size:
            raise InputError(
                f"RANK_ID={own_rank} is not in {table.path}, whose ranks are 0 to {table.size - 1}", remedy="correct it"
            )
        return next(server for server in table.servers if any(entry.rank == own_rank for entry in server.entries))
    if options.get("node_rank", 0) >= len(table.servers):
        raise InputError(f"--node-rank: {table.path} has {counted(len(table.servers), 'server')}, counted from 0")
    if "node_rank" in options:
        return table.servers[int(options["node_rank"])]
    names = [socket.gethostname(), *(env[name] for name in ("POD_NAME", "SLURMD_NODENAME") if name in env)]
    addresses = cache(lambda: {*host_addresses(), env.get("XDL_IP", "")})  # MindCluster's name for the host's address
    ids = {entry.device_id for server in table.servers for entry in server.entries}
    return this_server(table, names, addresses, lambda: set(device_addresses(options.get("hccn_conf"), ids).values()))


def _check_room(table: RankTable, path: str, task: Task, as_task: bool) -> None:
    """Tasks that the table has no place for would repeat its ranks. Fewer may be one part of the job."""
    places, noun = (table.size, "rank") if as_task else (len(table.servers), "server")
    if (task.size or 0) > places:
        raise InputError(
            AUTO_IS_FOR_ONE_SERVER
            if path == "auto"
            else f"{path} has {counted(places, noun)}, but {task.launcher} started {task.size}; make them agree"
        )


def _check_shape(options: Options, table: RankTable, server: Server, task: Task | None) -> None:
    """Refuse counts and numbers, the user's or a launcher's, that contradict the table."""
    place, servers, ranks = table.servers.index(server), len(table.servers), len(server.entries)
    if options.get("node_rank", place) != place:
        raise InputError(f"server {server.id} is number {place} of {table.path}", remedy="leave --node-rank out")
    count = (task.local_size if task else options.get("nproc_per_node")) or ranks
    nnodes = options.get("nnodes", (servers, servers))[1]
    if (isinstance(count, int) and count != ranks) or nnodes != servers or (task and task.local_rank >= ranks):
        raise InputError(
            f"{table.path} has {counted(servers, 'server')} and gives this one {counted(ranks, 'rank')}, "
            f"not {count} on each of {nnodes}",
            remedy="let the table decide, or make another",
        )


def _master(situation: Situation, table: RankTable, has_rank_0: bool) -> tuple[str | None, int]:
    first, serves = table.servers[0], has_rank_0 and situation.to_launch
    address, port = given_master(situation.options)
    address = address or first.address or situation.env.get("MASTER_ADDR")
    if not address:
        situation.warn(
            f"{table.path} has no address for server {first.id}, so MASTER_ADDR is not set", remedy="HCCL needs none"
        )
    if port and serves:
        require_free(port)
    # Jobs that share a host have different devices.
    port = port or inherited_port(situation.env) or DEFAULT_PORT + first.lowest_device
    if serves and address and not claim_port(port):
        situation.warn(f"port {port} is in use, which HCCL does not mind but PyTorch does", remedy="see --master-port")
    return address, port
