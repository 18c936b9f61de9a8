"""What passes over a follower's socket: NAME=VALUE, with NUL between. `check` asks it for the workers."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Mapping

from bindlaunch.policies.plan import RankPlan

WHO = b"who"
MOST_BYTES = 1 << 20
PATIENCE_S = 5


def fields_of(packet: bytes) -> dict[str, str]:
    return {name: value for name, _, value in (field.partition("=") for field in os.fsdecode(packet).split("\0"))}


def packet_of(fields: Mapping[str, object]) -> bytes:
    return os.fsencode("\0".join(f"{name}={value}" for name, value in fields.items()))


def listing(workers: Mapping[int, tuple[int, RankPlan]]) -> bytes:
    fields = {}
    for pid, (rank, place) in workers.items():
        env = {"RANK": rank, "LOCAL_RANK": place.local_rank, **place.env}
        fields.update({f"{pid} {name}": value for name, value in env.items()})
    return packet_of(fields)


def followed_workers(follow: str) -> dict[int, dict[str, str]]:
    """Given a followed job's BINDLAUNCH_FOLLOW, return its workers' pids, each with the variables that it was given."""
    workers: dict[int, dict[str, str]] = {}
    with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as channel:
        channel.settimeout(PATIENCE_S)
        channel.connect("\0" + follow.partition(" ")[0])
        channel.send(WHO)
        for key, value in fields_of(channel.recv(MOST_BYTES)).items():
            pid, name = key.split()
            workers.setdefault(int(pid), {})[name] = value
    return workers
