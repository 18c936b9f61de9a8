"""A rank table of any version, reduced to servers and their devices."""

import _socket  # every launch imports this module, and `socket` is slow to import
from collections.abc import Mapping
from typing import Any, NamedTuple, Optional

from bindlaunch.notes import Message


class Entry(NamedTuple):
    rank: int
    device_id: int  # physical
    device_ip: Optional[str]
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
    def address(self) -> Optional[str]:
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


class FoundTable(NamedTuple):
    table: RankTable
    server: Server
    real_path: str
    own_rank: Optional[int] = None  # a shell loop that calls `exec` for each device says in RANK_ID which is meant
    unwritten_text: Optional[str] = None
    is_borrowed: bool = False  # its one server has another machine's address, as in many published tables


def normal_ip(text: str) -> Optional[str]:
    """Return one spelling for all of an address, or None if the text is no address."""
    family = _socket.AF_INET6 if ":" in text else _socket.AF_INET
    try:
        return _socket.inet_ntop(family, _socket.inet_pton(family, text))
    except (OSError, ValueError):
        return None
