"""A job that a rank table describes: wait for the table, find this server in it, or make one."""

from __future__ import annotations

import hashlib
import os
import socket
import time
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from bindlaunch.context.model import DEFAULT_PORT, LOOPBACK, Job, Process, Task
from bindlaunch.context.ranktable.hccn import parse_hccn_conf, parse_hccn_tool
from bindlaunch.context.ranktable.locate import named_server, this_server
from bindlaunch.context.ranktable.reader import MAX_TABLE_MIB, TableNotReadyError, parse_table
from bindlaunch.context.ranktable.rules import chip_warnings
from bindlaunch.context.ranktable.table import RankTable, Server, normal_ip
from bindlaunch.context.ranktable.writer import new_table, table_text
from bindlaunch.errors import InputError, counted
from bindlaunch.idlist import format_ids
from bindlaunch.messages import say
from bindlaunch.policies.devices import count_ranks, job_devices
from bindlaunch.policies.hccl import base_port_variable
from bindlaunch.policies.request import Placement
from bindlaunch.prepare.membership import given_master, named, require_free
from bindlaunch.prepare.request import Options
from bindlaunch.prepare.surroundings import claim_port
from bindlaunch.topology.model import Topology
from bindlaunch.topology.source import LiveSource, ToolError
from bindlaunch.userfile import read_text, replace

HCCN_CONF = "/etc/hccn.conf"
TABLE_WAIT_S = 1800.0  # as long as HCCL itself waits
TABLE_POLL_S = 0.5


class TableJob(NamedTuple):
    job: Job
    task: Task | None  # ours, with the table's rank, if we are one of several


def read_table(path: str, wait_s: float = 0.0) -> RankTable:
    deadline, announced = time.monotonic() + wait_s, False
    while True:
        try:
            text = read_text(path, "rank table", MAX_TABLE_MIB)
            return parse_table(text, path)
        except InputError as error:
            # Once it has been seen unfinished, a file that is missing or cut short is being replaced.
            unfinished = isinstance(error, TableNotReadyError) or (announced and not _looks_whole(path))
            if not unfinished or not wait_s:
                raise
            if time.monotonic() >= deadline:
                raise InputError(
                    f"{path} is still initializing after {wait_s:g} s; are all pods up? See --rank-table-timeout"
                ) from None
        if not announced:
            say(f"{path} is initializing; waiting up to {wait_s:g} s for the cluster to fill it in")
            announced = True
        time.sleep(min(TABLE_POLL_S, max(0.0, deadline - time.monotonic())))


def _looks_whole(path: str) -> bool:
    try:
        text = read_text(path, "rank table", MAX_TABLE_MIB)
    except InputError:
        return False
    return text.count("{") == text.count("}") > 0


def job_of_table(
    path: str,
    options: Options,
    env: Mapping[str, str],
    topology: Topology,
    placement: Placement,
    task: Task | None,
    to_launch: bool,
    warnings: list[str],
) -> TableJob:
    if (placement.devices_per_rank or 1) > 1:
        raise InputError("a rank table gives each rank one device; leave --devices-per-rank out")
    if path == "auto":
        if options.get("nnodes", (1, 1))[1] > 1 or (task and (task.nnodes or 1) > 1):
            raise InputError(
                "--rank-table auto is for one server; run `bindlaunch ranktable new` on each, then `merge`"
            )
        wanted = task.local_size if task else placement.nproc_per_node and count_ranks(topology, placement)
        table = _own_table(options, topology, placement, wanted or None, to_launch)
    else:
        table = read_table(path, options.get("rank_table_timeout", TABLE_WAIT_S if to_launch else 0))
    model = next((device.model for device in topology.devices if device.vendor == "ascend"), None)
    warnings += [*table.warnings, *chip_warnings(table, model)]
    own_rank = Process(env).number("RANK_ID") if task and task.launcher == "nothing" else None
    server = _find_server(table, options, env, own_rank)
    if options.get("node_rank", (place := table.servers.index(server))) != place:
        raise InputError(f"server {server.id} is number {place} of {table.path}; leave --node-rank out")
    ranks, physical_ids = [entry.rank for entry in server.entries], [entry.device_id for entry in server.entries]
    if task and own_rank in ranks:
        task = task._replace(local_rank=ranks.index(own_rank), local_size=len(ranks))
    count = (task.local_size if task else options.get("nproc_per_node")) or len(ranks)
    nnodes = options.get("nnodes", (len(table.servers),) * 2)[1]
    if (
        (isinstance(count, int) and count != len(ranks))
        or nnodes != len(table.servers)
        or (task and task.local_rank >= len(ranks))
    ):
        raise InputError(
            f"{table.path} has {counted(len(table.servers), 'server')} and gives "
            f"this one {counted(len(ranks), 'rank')}, "
            f"not {count} on each of {nnodes}; let the table decide, or make another"
        )
    master = table.servers[0]
    first_device = min(entry.device_id for entry in master.entries)
    address, port = given_master(options)
    address = address or master.address or env.get("MASTER_ADDR")
    if not address:
        warnings.append(
            f"{table.path} has no address for server {master.id}, so MASTER_ADDR is not set; HCCL needs none"
        )
    serves = to_launch and ranks[task.local_rank if task else 0] == 0
    if port and serves:
        require_free(port)
    # Jobs that share a host have different devices, and all servers of a job read the same table.
    port = port or Process(env).number("MASTER_PORT") or DEFAULT_PORT + first_device
    if serves and address and not claim_port(min(port, 65535)):
        warnings.append(f"port {port} is in use, which HCCL does not mind but PyTorch does; see --master-port")
    variables = {"RANK_TABLE_FILE": os.path.realpath(table.path), **base_port_variable(first_device, env)}
    if "MINDSPORE_HCCL_CONFIG_PATH" in env:
        variables["MINDSPORE_HCCL_CONFIG_PATH"] = variables["RANK_TABLE_FILE"]
    job = Job(tuple(ranks), table.size, nnodes, table.servers.index(server), address, port)
    remark = f"the ranks are those of server {server.id} in {variables['RANK_TABLE_FILE']}, version {table.version}"
    job = job._replace(remarks=(remark,), physical_ids=tuple(physical_ids), env=tuple(variables.items()))
    return TableJob(named(job, options), task and task._replace(rank=ranks[task.local_rank], local_size=len(ranks)))


def _find_server(table: RankTable, options: Options, env: Mapping[str, str], own_rank: int | None) -> Server:
    if "server_id" in options:
        return named_server(table, options["server_id"])
    if own_rank is not None:
        for server in table.servers:
            if any(entry.rank == own_rank for entry in server.entries):
                return server
        raise InputError(
            f"RANK_ID={own_rank} is not in {table.path}, whose ranks are 0 to {table.size - 1}; correct it"
        )
    if options.get("node_rank", 0) >= len(table.servers):
        raise InputError(f"--node-rank: {table.path} has {counted(len(table.servers), 'server')}, counted from 0")
    if "node_rank" in options:
        return table.servers[int(options["node_rank"])]
    names = [socket.gethostname(), *(env[name] for name in ("POD_NAME", "SLURMD_NODENAME") if name in env)]
    addresses = cache(lambda: {*host_addresses(), env.get("XDL_IP", "")})  # MindCluster's name for the host's address
    ids = {entry.device_id for server in table.servers for entry in server.entries}
    return this_server(table, names, addresses, lambda: set(device_addresses(options.get("hccn_conf"), ids).values()))


def host_addresses() -> list[str]:
    """Return the addresses of this host's interfaces, those that others can reach first."""
    import psutil

    listed = (each.address.partition("%")[0] for interface in psutil.net_if_addrs().values() for each in interface)
    addresses = [address for address in map(normal_ip, listed) if address]
    return sorted(
        addresses, key=lambda address: (address.startswith(("127.", "::1", "fe80", "169.254.")), ":" in address)
    )


def device_addresses(conf: str | None, wanted: Collection[int] | None) -> dict[int, str]:
    """Read hccn.conf, and ask hccn_tool for those of the `wanted` devices that the system's file lacks."""
    path = conf or HCCN_CONF
    known = parse_hccn_conf(read_text(path, "hccn.conf", 1), path) if conf or os.access(path, os.R_OK) else {}
    for device in [] if conf else sorted(set(wanted or ()) - known.keys()):
        try:
            if address := parse_hccn_tool(LiveSource().output(["hccn_tool", "-i", str(device), "-ip", "-g"])):
                known[device] = address
        except ToolError:
            break
    return known


def server_table(
    devices: Sequence[int] | None, conf: str | None, server_id: str | None, host_ip: str | None = None
) -> RankTable:
    """Make the table of these physical devices, or of all that have an address."""
    addresses = device_addresses(conf, devices)
    devices = devices or sorted(addresses)
    if not devices:
        raise InputError(
            f"no NPU can be seen, and {conf or HCCN_CONF} names none; give the physical ids with --devices"
        )
    missing = [device for device in devices if device not in addresses]
    if missing and addresses:
        raise InputError(
            f"{conf or HCCN_CONF} has no address_N for device {format_ids(missing)}; set it with hccn_tool"
        )
    server_id = server_id or host_ip or next(iter(host_addresses()), LOOPBACK)
    table = new_table(server_id, host_ip, {device: addresses.get(device) for device in devices})
    note = "neither hccn.conf nor hccn_tool gives the NPUs' addresses; only one server of 910B or later works without"
    return table._replace(warnings=(*table.warnings, note)) if missing else table


def _own_table(
    options: Options, topology: Topology, placement: Placement, count: int | None, to_launch: bool
) -> RankTable:
    seen = [device.physical_id for device in job_devices(topology, placement) if device.physical_id is not None]
    ids = seen or sorted(device_addresses(options.get("hccn_conf"), None)) or list(range(count or 0))
    if count and count > len(ids):
        raise InputError(f"--rank-table auto: {count} ranks need an NPU each, and this job has {len(ids)}; start fewer")
    table = server_table(ids[:count], options.get("hccn_conf"), options.get("server_id"))
    text = table_text(table)
    folder = "." if os.access(".", os.W_OK) else os.environ.get("TMPDIR", "/tmp")
    # Named by its content, it never replaces a table that another job is reading.
    path = os.path.join(folder, f"rank_table_{table.size}p_{hashlib.sha256(text.encode()).hexdigest()[:8]}.json")
    if to_launch:
        replace(path, text)
    return table._replace(path=path)
