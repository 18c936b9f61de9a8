"""A rank table of any version, reduced to servers and their devices."""

from __future__ import annotations

import socket
from collections.abc import Mapping
from typing import Any, NamedTuple

from bindlaunch.notes import Message


class Entry(NamedTuple):
    rank: int
    device_id: int  # physical
    device_ip: str | None
    extras: Mapping[str, Any]  # keys that we do not use and must not lose


class Server(NamedTuple):
    id: str
    entries: tuple[Entry, ...]  # by rank
    extras: Mapping[str, Any]

    def values(self, *keys: str) -> list[str]:
        return [value for key in keys if isinstance(value := self.extras.get(key), str) and value]

    @property
    def lowest_device(self) -> int:
        return min(entry.device_id for entry in self.entries)

    @property
    def address(self) -> str | None:
        return next(filter(normal_ip, [*self.values("host_ip", "server_id"), self.id]), None)


class RankTable(NamedTuple):
    path: str
    version: str
    servers: tuple[Server, ...]  # by their first rank
    super_pods: Mapping[str, tuple[str, ...]]  # the ids of each pod's servers
    warnings: tuple[Message, ...] = ()

    @property
    def size(self) -> int:
        return sum(len(server.entries) for server in self.servers)


def normal_ip(text: str) -> str | None:
    """Return one spelling for all of an address, or None if the text is no address."""
    family = socket.AF_INET6 if ":" in text else socket.AF_INET
    try:
        return socket.inet_ntop(family, socket.inet_pton(family, text))
    except (OSError, ValueError):
        return None
