"""Ask this host for free ports, and for another host's address."""

from __future__ import annotations

import _socket  # `socket` adds nothing that is needed here, and 4 ms to every launch
import contextlib
import errno

from bindlaunch.context.model import DEFAULT_PORT, Master
from bindlaunch.errors import LaunchError
from bindlaunch.notes import Notes

PORT_TRIES = 100


def claim_port(port: int = 0) -> int | None:
    """Return the port, or a free one for 0, if a server could listen there now."""
    try:
        probe = _socket.socket()
    except OSError as error:
        raise LaunchError(
            f"cannot look for a free port: {error.strerror}", remedy="this container must allow sockets"
        ) from error
    with contextlib.closing(probe):
        try:
            probe.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, bool(port))
            probe.bind(("", port))
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                return None
            raise LaunchError(f"cannot look for a free port: {error.strerror}", remedy="give --master-port") from error
        return int(probe.getsockname()[1])


def claimed(master: Master, count: int, notes: Notes) -> Master:
    """Claim this many ports in a row."""

    def first_taken(first: int, start: int = 0) -> int | None:
        return next(
            (port for port in range(first + start, first + count) if port > 65535 or not claim_port(port)), None
        )

    if master.claim == "none" or (master.claim != "any" and not (port := first_taken(master.port))):
        return master
    if master.claim == "required":
        raise LaunchError(
            f"port {port} is in use or reserved on this host",
            remedy="choose another --master-port, or end what holds it",
        )
    if master.claim == "wanted":
        notes.warn(f"port {port} is in use, which HCCL does not mind but PyTorch does", remedy="see --master-port")
        return master
    if master.claim == "preferred":
        notes.warn(f"the inherited MASTER_PORT {port} is in use, so the ranks get a free one")
    free = (claim_port() or DEFAULT_PORT for _ in range(PORT_TRIES))
    return master._replace(port=next((port for port in free if not first_taken(port, 1)), DEFAULT_PORT))


def resolved(host: str) -> str:
    try:
        return host if ":" in host else _socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise LaunchError(
            f"MindSpore needs the address of {host}, which does not resolve", remedy="give it with --master-addr"
        ) from error
