"""Turn the JSON of versions 0.1, 1.0, 1.2 and 2.0 into a RankTable. Errors name file, server and field."""

from __future__ import annotations

import json
from typing import Any, NoReturn

from bindlaunch.ascend.rules import checked
from bindlaunch.ascend.table import Entry, RankTable, Server, normal_ip
from bindlaunch.errors import InputError, excerpt
from bindlaunch.idlist import whole_number
from bindlaunch.notes import Message, warning

MAX_TABLE_MIB = 128
MAX_DEVICE_ID = 1023
Json = dict[str, Any]


class TableNotReadyError(InputError):
    """Kubernetes has mounted the file and not yet filled it."""


def parse_table(text: str, path: str) -> RankTable:
    return checked(_Reader(path).table(text))


def is_table(text: str) -> bool:
    """Say whether this is meant as a rank table, be it a faulty or an unfinished one."""
    try:
        top = json.loads(text)
    except (ValueError, RecursionError):
        return False
    lists = ("group_list", "server_list", "rank_list")
    return isinstance(top, dict) and (top.get("status") == "initializing" or any(name in top for name in lists))


class _Reader:
    def __init__(self, path: str) -> None:
        self._path = path
        self._warnings: list[Message] = []
        self._has_numbers = False

    def table(self, text: str) -> RankTable:
        try:
            top = json.loads(text, object_pairs_hook=self._object)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{self._path} is not JSON that HCCL can read: {error}", remedy="correct it there"
            ) from None
        if not isinstance(top, dict):
            self._fail("", "it is not a JSON object", remedy="make a table with `bindlaunch ranktable new`")
        status = top.get("status")
        if status == "initializing":
            raise TableNotReadyError(
                f"{self._path} has the status `initializing`", remedy="wait until the cluster has filled it in"
            )
        version = str(top.get("version", "0.1" if "group_list" in top else "1.0")).strip()
        readers = {"0.1": self._groups, "1.0": self._servers, "1.2": self._servers, "2.0": self._ranks}
        if version not in readers:
            self._fail("version", f"{excerpt(version)} is unknown", remedy=f"{', '.join(readers)} are read")
        servers = sorted(readers[version](top), key=lambda server: server.entries[0].rank)
        if status != "completed":
            self._warn(f'status is {excerpt(status) if status else "missing"}, and HCCL waits for "completed"')
        if "version" not in top and version != "0.1":
            self._warn("version is missing, so HCCL will take this for a 0.1 table", remedy='add "version": "1.0"')
        if self._has_numbers and version != "2.0":
            self._warn(
                "some ids are JSON numbers, which HCCL rejects",
                remedy="`bindlaunch ranktable merge` rewrites them as strings",
            )
        return RankTable(self._path, version, tuple(servers), self._super_pods(top), tuple(self._warnings))

    def _object(self, pairs: list[tuple[str, Any]]) -> Json:
        found = dict(pairs)
        if len(found) < len(pairs):
            seen: set[str] = set()
            for key, _ in pairs:
                if key in seen:
                    self._fail(key[:60], "it stands twice in one object", remedy="keep one")
                seen.add(key)
        return found

    def _servers(self, top: Json) -> list[Server]:
        servers = []
        for place, raw in enumerate(self._objects(top, "server_list", "")):
            name = self._text(raw, "server_id", f"server_list[{place}]")
            where = f"server {name[:70]}"
            entries = []
            for number, device in enumerate(self._objects(raw, "device", where)):
                field = f"{where}, device[{number}]"
                entries.append(self._entry(device, self._number(device, "rank_id", field), field))
            servers.append(self._server(name, entries, _without(raw, "server_id", "device")))
        self._count(top, "server_count", len(servers), "")
        return servers

    def _groups(self, top: Json) -> list[Server]:
        """Version 0.1 has no ranks: HCCL counts through the server ids, sorted as text, and then the device ids."""
        groups = self._objects(top, "group_list", "")
        self._count(top, "group_count", len(groups), "")
        rows: list[tuple[str, int, str, int | None, Entry]] = []
        for place, group in enumerate(groups):
            instances, before = self._objects(group, "instance_list", f"group_list[{place}]"), len(rows)
            self._count(group, "instance_count", len(instances), f"group_list[{place}]")
            for number, instance in enumerate(instances):
                name = self._text(instance, "server_id", f"instance_list[{number}]")
                where = f"server {name[:70]}"
                first = self._number(instance, "rank_id", where) if "rank_id" in instance else None
                for step, device in enumerate(self._objects(instance, "devices", where)):
                    entry = self._entry(device, 0, f"{where}, devices[{step}]")
                    pod = str(instance.get("pod_name", ""))
                    rows.append((name, entry.device_id, pod, None if first is None else first + step, entry))
            self._count(group, "device_count", len(rows) - before, f"group_list[{place}]")
        pods: dict[tuple[str, str], list[Entry]] = {}
        pods_on: dict[str, set[str]] = {}
        for counted, (name, _, pod, rank, entry) in enumerate(sorted(rows, key=lambda row: row[:2])):
            pods.setdefault((name, pod), []).append(entry._replace(rank=counted if rank is None else rank))
            pods_on.setdefault(name, set()).add(pod)
        return [
            self._server(name, entries, {"pod_name": pod} if pod else {})
            if len(pods_on[name]) == 1
            else self._server(pod, entries, {"server_id": name})
            for (name, pod), entries in pods.items()
        ]

    def _ranks(self, top: Json) -> list[Server]:
        """Version 2.0 has no servers: ranks are on one if they share their lowest network and no device id."""
        ranks = self._objects(top, "rank_list", "")
        self._count(top, "rank_count", len(ranks), "")
        networks: dict[str, list[Entry]] = {}
        for place, raw in enumerate(ranks):
            where = f"rank_list[{place}]"
            lowest = self._objects(raw, "level_list", where)[0] if raw.get("level_list") else {}
            name = str(raw.get("server_id") or raw.get("host_ip") or lowest.get("net_instance_id") or "0")
            networks.setdefault(name, []).append(self._entry(raw, self._number(raw, "rank_id", where), where))
        servers = []
        for name, entries in networks.items():
            hosts = _by_host(entries)
            for number, own in enumerate(hosts):
                extras = {"host_ip": own[0].extras["host_ip"]} if "host_ip" in own[0].extras else {}
                servers.append(self._server(f"{name}/{number}" if len(hosts) > 1 else name, own, extras))
        return servers

    def _super_pods(self, top: Json) -> dict[str, tuple[str, ...]]:
        pods: dict[str, tuple[str, ...]] = {}
        listed = self._objects(top, "super_pod_list", "") if top.get("super_pod_list") else []
        for place, raw in enumerate(listed):
            name = self._text(raw, "super_pod_id", f"super_pod_list[{place}]")
            where = f"super pod {name[:70]}"
            if name in pods:
                self._fail(f"{where}, super_pod_id", "it is used twice")
            pods[name] = tuple(
                self._text(server, "server_id", where) for server in self._objects(raw, "server_list", where)
            )
        return pods

    def _server(self, name: str, entries: list[Entry], extras: Json) -> Server:
        for key in ("host_ip", "container_ip"):
            if extras.get(key) not in (None, "", "reserve") and not normal_ip(str(extras[key])):
                self._fail(f"server {name[:70]}, {key}", f"{excerpt(extras[key])} is not an IP address")
        return Server(name, tuple(sorted(entries, key=lambda entry: entry.rank)), extras)

    def _entry(self, raw: Json, rank: int, where: str) -> Entry:
        device_id, address = self._number(raw, "device_id", where), raw.get("device_ip")
        if device_id > MAX_DEVICE_ID:
            self._fail(f"{where}, device_id", f"{device_id} is beyond {MAX_DEVICE_ID}")
        normal = normal_ip(str(address).strip()) if address else None
        if address and not normal:
            self._fail(
                f"{where}, device_ip",
                f"{excerpt(address)} is not an IP address",
                remedy="see /etc/hccn.conf on that server",
            )
        if "super_device_id" in raw:
            self._number(raw, "super_device_id", where)
        return Entry(rank, device_id, normal, _without(raw, "device_id", "device_ip", "rank_id"))

    def _objects(self, raw: Json, key: str, where: str) -> list[Json]:
        value = raw.get(key)
        if not isinstance(value, list) or not value or not all(isinstance(item, dict) for item in value):
            self._fail(
                f"{where}, {key}", "it is missing" if value is None else "it must be a list of one or more objects"
            )
        return value

    def _text(self, raw: Json, key: str, where: str) -> str:
        value = raw.get(key)
        if type(value) not in (str, int) or not str(value).strip():
            self._fail(f"{where}, {key}", "it is missing or empty")
        self._has_numbers |= isinstance(value, int)
        return str(value).strip()

    def _number(self, raw: Json, key: str, where: str) -> int:
        number = whole_number(self._text(raw, key, where))
        if number is None:
            self._fail(f"{where}, {key}", f"{excerpt(raw[key])} is not a whole number")
        return number

    def _count(self, raw: Json, key: str, actual: int, where: str) -> None:
        if key in raw and (stated := self._number(raw, key, where)) != actual:
            self._fail(
                f"{where}, {key}", f"it says {stated}, but there are {actual}", remedy="correct the one that is wrong"
            )

    def _warn(self, text: str, *, remedy: str = "") -> None:
        self._warnings.append(warning(text, remedy=remedy).about(self._path))

    def _fail(self, where: str, problem: str, *, remedy: str = "") -> NoReturn:
        raise InputError(": ".join(filter(None, (self._path, where.strip(", "), problem))), remedy=remedy)


def _by_host(entries: list[Entry]) -> list[list[Entry]]:
    """A network may span hosts. The next one begins where a device id comes again."""
    if len(entries) <= 8 or len({str(entry.extras.get("local_id")) for entry in entries}) < len(entries):
        return [entries]
    hosts: list[dict[int, Entry]] = [{}]
    for entry in sorted(entries, key=lambda entry: entry.rank):
        if entry.device_id in hosts[-1]:
            hosts.append({})
        hosts[-1][entry.device_id] = entry
    return [list(host.values()) for host in hosts]


def _without(raw: Json, *keys: str) -> Json:
    return {key: value for key, value in raw.items() if key not in keys}
