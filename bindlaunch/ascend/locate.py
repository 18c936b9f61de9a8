"""Which of a table's servers is this one?"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from bindlaunch.ascend.table import RankTable, Server, normal_ip
from bindlaunch.errors import InputError, abridged, excerpt

NAME_KEYS = ("pod_name", "server_name", "server_id")
ADDRESS_KEYS = ("container_ip", "pod_ip", "host_ip", "server_ip", "host_nic_ip", "server_id")


def named_server(table: RankTable, name: str) -> Server:
    found = [server for server in table.servers if server.id == name]
    found = found or [server for server in table.servers if name in server.values(*NAME_KEYS, *ADDRESS_KEYS)]
    if len(found) != 1:
        raise InputError(
            f"--server-id {excerpt(name)} names no single server of {table.path}",
            remedy=f"it has {_listed(table.servers)}",
        )
    return found[0]


def this_server(
    table: RankTable,
    names: Collection[str],
    addresses: Callable[[], Collection[str]],
    device_addresses: Callable[[], Collection[str]],
) -> Server:
    """Narrow the servers down by each clue in turn, asking for the costly ones only if they are needed."""
    clues: list[tuple[Callable[[], Collection[str]], Callable[[Server], Sequence[str | None]]]] = [
        (addresses, lambda server: [normal_ip(text) for text in server.values("container_ip", "pod_ip")]),
        (addresses, lambda server: [normal_ip(text) for text in (server.id, *server.values(*ADDRESS_KEYS))]),
        (
            lambda: {_short(name) for name in names},
            lambda server: [_short(text) for text in (server.id, *server.values(*NAME_KEYS))],
        ),
        (device_addresses, lambda server: [entry.device_ip for entry in server.entries]),
    ]
    servers: Sequence[Server] = table.servers
    for ours, theirs in clues:
        if len(servers) > 1:
            known = ours()
            servers = [server for server in servers if any(value in known for value in theirs(server))] or servers
    if len(servers) > 1:
        raise InputError(
            f"{table.path}: this host's names, addresses and NPU addresses do not tell which server it is",
            remedy=f"give --server-id with one of {_listed(servers)}",
        )
    return servers[0]


def _short(name: str) -> str:
    return name if normal_ip(name) else name.lower().partition(".")[0]


def _listed(servers: Sequence[Server]) -> str:
    return abridged([server.id for server in servers])
