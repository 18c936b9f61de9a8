"""Make and merge tables, and write them with the types that HCCL accepts: strings up to 1.2, integers in 2.0."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from bindlaunch.ascend.rules import checked
from bindlaunch.ascend.table import Entry, RankTable, Server
from bindlaunch.errors import InputError


def new_table(server_id: str, host_ip: str | None, devices: Mapping[int, str | None]) -> RankTable:
    """Make the table of one server from its physical device ids and their addresses."""
    entries = tuple(Entry(rank, device, devices[device], {}) for rank, device in enumerate(sorted(devices)))
    server = Server(server_id, entries, {"host_ip": host_ip} if host_ip else {})
    return checked(RankTable("the new table", "1.0", (server,), {}))


def merged(tables: Sequence[RankTable]) -> RankTable:
    """Join the servers in the order given, keeping each super pod together, and count the ranks anew."""
    versions = {"1.0" if table.version == "0.1" else table.version for table in tables}
    if len(versions) > 1:
        listed = ", ".join(f"{table.path} is {table.version}" for table in tables[:8])
        raise InputError(f"tables of different versions cannot be merged: {listed}", remedy="make them alike")
    pods: dict[str, tuple[str, ...]] = {}
    homes: dict[str, str] = {}
    for table in tables:
        for pod, members in table.super_pods.items():
            pods[pod] = (*pods.get(pod, ()), *members)
        for server in table.servers:
            if server.id in homes:
                raise InputError(
                    f"server {server.id} is in {homes[server.id]} and in {table.path}",
                    remedy="give each its own server_id",
                )
            homes[server.id] = table.path
    pod_place = {member: place for place, members in enumerate(pods.values()) for member in members}
    servers, rank = [], 0
    in_order = [server for table in tables for server in table.servers]
    for server in sorted(in_order, key=lambda server: pod_place.get(server.id, 0)):
        entries = tuple(entry._replace(rank=rank + step) for step, entry in enumerate(server.entries))
        servers.append(server._replace(entries=entries))
        rank += len(entries)
    return checked(RankTable("the merged table", versions.pop(), tuple(servers), pods))


def table_text(table: RankTable) -> str:
    top: dict[str, Any] = {"status": "completed", "version": table.version}
    if table.version == "2.0":
        top["rank_count"] = table.size
        top["rank_list"] = [
            {"rank_id": entry.rank, "device_id": entry.device_id, **_address(entry), **_with_integer_id(entry.extras)}
            for server in table.servers
            for entry in server.entries
        ]
    else:
        top["server_count"] = str(len(table.servers))
        top["server_list"] = [
            {
                **_strings({"server_id": server.id, **server.extras}),
                "server_id": server.id,
                "device": list(map(_device, server.entries)),
            }
            for server in table.servers
        ]
    if table.super_pods:
        top["super_pod_list"] = [
            {"super_pod_id": pod, "server_list": [{"server_id": member} for member in members]}
            for pod, members in table.super_pods.items()
        ]
    return json.dumps(top, indent=2) + "\n"


def _device(entry: Entry) -> dict[str, Any]:
    return _strings({"device_id": entry.device_id, **_address(entry), **entry.extras, "rank_id": entry.rank})


def _address(entry: Entry) -> dict[str, str]:
    return {"device_ip": entry.device_ip} if entry.device_ip else {}


def _strings(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: str(value) if type(value) is int else value for key, value in values.items()}


def _with_integer_id(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: int(value) if key == "local_id" and str(value).isdecimal() else value for key, value in values.items()}
