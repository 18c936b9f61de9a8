"""The rules that span a table. What leaves a rank without a place is an error; what only HCCL minds is a warning."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain

from bindlaunch.ascend.table import RankTable
from bindlaunch.errors import InputError
from bindlaunch.idlist import format_ids
from bindlaunch.notes import Message, warning

MAX_SERVER_ID_LENGTH = 64
# The sets of four that the first 910's two rings can connect
FOURS_OF_THE_910 = ("0-3", "4-7", "0-1,4-5", "0,2,4,6", "0,3-4,7", "1-2,5-6", "1,3,5,7", "2-3,6-7")


def checked(table: RankTable) -> RankTable:
    if error := next(chain(_repeats_and_gaps(table), _super_pod_errors(table)), None):
        raise InputError(f"{table.path}: {error}")
    first_of_each_kind: dict[str, Message] = {}
    for kind, text in _objections(table):
        first_of_each_kind.setdefault(kind, warning(text).about(table.path))
    return table._replace(warnings=(*table.warnings, *first_of_each_kind.values()))


def _repeats_and_gaps(table: RankTable) -> Iterator[str]:
    owners: dict[tuple[object, ...], str] = {}
    for server in table.servers:
        claims: list[tuple[str, object, str | None]] = [("server_id", server.id, None)]
        for entry in server.entries:
            claims += [("rank_id", entry.rank, None), ("device_id", entry.device_id, server.id)]
            claims += [("device_ip", entry.device_ip, None)] if entry.device_ip else []
        for claim in claims:
            if claim in owners:
                other = "twice" if owners[claim] == server.id else f"by server {owners[claim]} too"
                yield f"server {server.id}, {claim[0]}: {claim[1]} is used {other}; give each its own"
                return
            owners[claim] = server.id
    size = table.size
    if missing := [rank for rank in range(size) if ("rank_id", rank, None) not in owners]:
        server = max(table.servers, key=lambda server: server.entries[-1].rank)
        yield (
            f"server {server.id}, rank_id: {server.entries[-1].rank} is used while {format_ids(missing[:20])} is not; "
            f"the ranks must be 0 to {size - 1}"
        )


def _super_pod_errors(table: RankTable) -> Iterator[str]:
    known, pod_of = {server.id for server in table.servers}, dict[str, str]()
    for pod, members in table.super_pods.items():
        for member in members:
            if member not in known:
                yield f"super_pod_list, super pod {pod}, server_id: {member} is not in server_list; add or remove it"
            elif member in pod_of:
                yield f"super_pod_list: server {member} is in super pod {pod_of[member]} and in {pod}; keep one"
            pod_of[member] = pod
    for server in table.servers:
        if table.super_pods and server.id not in pod_of:
            yield f"super_pod_list: server {server.id} is in no super pod; add it to one"


def _objections(table: RankTable) -> Iterator[tuple[str, str]]:
    """Yield the kind and the text of each thing that HCCL will reject."""
    crosses_pods = len(table.servers) > 1 and len(table.super_pods) != 1 and table.version != "2.0"
    for server in table.servers:
        entries, where = server.entries, f"server {server.id}"
        if entries[-1].rank - entries[0].rank >= len(entries):
            yield "order", f"{where}, rank_id: its ranks interleave with another server's, which HCCL rejects"
        if len(server.id) > MAX_SERVER_ID_LENGTH:
            yield "name", f"{where}, server_id: HCCL takes at most {MAX_SERVER_ID_LENGTH} characters"
        if crosses_pods and not all(entry.device_ip for entry in entries):
            yield "address", f"{where}, device_ip: it is missing, and HCCL needs it between servers"
        if table.super_pods and not all("super_device_id" in entry.extras for entry in entries):
            yield "pod", f"{where}, super_device_id: it is missing, and HCCL needs it in a super pod"
    if len({":" in entry.device_ip for server in table.servers for entry in server.entries if entry.device_ip}) > 1:
        yield "family", "device_ip: IPv4 and IPv6 are mixed, which HCCL rejects"
    if len(table.servers) > 1 and table.size / len(table.servers) not in (1, 2, 4, 8, 16) and table.version != "2.0":
        yield "count", "device: some releases of HCCL demand an average of 1, 2, 4, 8 or 16 devices a server"
    places = {server.id: place for place, server in enumerate(table.servers)}
    for pod, members in table.super_pods.items():
        if max(map(places.__getitem__, members)) - min(map(places.__getitem__, members)) >= len(members):
            yield "pods", f"super_pod_list: the ranks of super pod {pod} are not adjacent, which HCCL rejects"


def chip_warnings(table: RankTable, model: str | None) -> list[Message]:
    """Return what HCCL will reject on this chip. With no chip known, the first 910's rule is named as such."""
    name = (model or "").removeprefix("Ascend").strip()
    warnings = []
    if model and name.startswith("950") != (table.version == "2.0"):
        wanted = "2.0" if name.startswith("950") else "1.0 or 1.2"
        warnings.append(
            warning(f"{table.path}: version {table.version} does not fit the {model}, whose HCCL needs {wanted}")
        )
    first_910 = name in ("910A", "910ProA", "910ProB", "910PremiumA")
    may_be_first_910 = not model and table.version in ("0.1", "1.0")
    for server in table.servers:
        ids = [entry.device_id for entry in server.entries]
        if (first_910 or (may_be_first_910 and max(ids) < 8)) and not _connects_on_910(ids):
            warnings.append(
                warning(
                    f"{table.path}: server {server.id}, device_id: on an Ascend 910 (not 910B or later) HCCL cannot "
                    f"connect {format_ids(ids)}",
                    remedy=f"sets of four that it can are {' / '.join(FOURS_OF_THE_910)}",
                )
            )
            break
    if first_910 and not all(entry.device_ip for server in table.servers for entry in server.entries):
        warnings.append(warning(f"{table.path}: device_ip: it is missing, and HCCL needs it on an Ascend 910"))
    return warnings


def _connects_on_910(ids: Sequence[int]) -> bool:
    return max(ids) < 8 and (len(ids) != 4 or format_ids(ids) in FOURS_OF_THE_910)
