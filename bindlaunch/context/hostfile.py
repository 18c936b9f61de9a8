"""A hostfile, as DeepSpeed, Open MPI and MPICH have it."""

from __future__ import annotations

import re

from bindlaunch.context.model import MAX_LOCAL_RANKS
from bindlaunch.errors import InputError, excerpt
from bindlaunch.userfile import UNREADABLE, not_unicode

MAX_HOSTFILE_MIB = 4
LINE = re.compile(
    r"(?P<user>[^\s@]+@)?(?P<host>[\w.-]+)(?::(?P<short>[0-9]{1,4}))?"
    r"(?:\s+(?:(?:slots|cpu|count)\s*=\s*(?P<slots>[0-9]{1,4})|(?:max[_-]slots|port)\s*=\s*[0-9]+))*"
)


def parse_hostfile(text: str, path: str) -> dict[str, int | None]:
    """Return the hosts in order, each with its slots if the file gives any. A name that is repeated counts them.

    A host keeps the `user@` of its first line.
    """
    hosts: dict[str, int | None] = {}
    users: dict[str, str] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        if UNREADABLE in entry:
            raise not_unicode(f"{path}, line {number}")
        found = LINE.fullmatch(entry) if len(entry) < 1000 else None
        slots = found and (found["slots"] or found["short"])
        if not found or (slots and not int(slots)):
            raise InputError(
                f"{path}, line {number}: {excerpt(entry)} is not a host with its slots",
                remedy="write it as `node1 slots=8`",
            )
        host, count = found["host"], int(slots) if slots else None
        users.setdefault(host, found["user"] or "")
        hosts[host] = (hosts[host] or 1) + (count or 1) if host in hosts else count
        if (hosts[host] or 1) > MAX_LOCAL_RANKS:
            raise InputError(
                f"{path}, line {number}: {host} has more than {MAX_LOCAL_RANKS} slots", remedy="give one for each rank"
            )
    if not hosts:
        raise InputError(f"{path} names no host", remedy="write one a line, as `node1 slots=8`")
    return {users[host] + host: slots for host, slots in hosts.items()}
