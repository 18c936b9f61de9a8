"""Get a rank table: from a file, which may have to be waited for, or from this server's addresses."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Sequence

from bindlaunch.ascend.hccn import parse_hccn_conf, parse_hccn_tool
from bindlaunch.ascend.reader import MAX_TABLE_MIB, TableNotReadyError, is_table, parse_table
from bindlaunch.ascend.table import RankTable, normal_ip
from bindlaunch.ascend.writer import new_table, table_text
from bindlaunch.context.model import LOOPBACK
from bindlaunch.errors import InputError
from bindlaunch.idlist import format_ids
from bindlaunch.messages import say
from bindlaunch.notes import warning
from bindlaunch.topology.source import LiveSource
from bindlaunch.topology.tools import ToolError
from bindlaunch.userfile import UNREADABLE, holds_data, not_unicode, read_text, replace

HCCN_CONF = "/etc/hccn.conf"
TABLE_POLL_S = 0.5


def read_table(path: str, wait_s: float = 0.0) -> RankTable:
    deadline, announced = time.monotonic() + wait_s, False
    while True:
        try:
            text = read_text(path, "rank table", MAX_TABLE_MIB)
            if UNREADABLE in text:  # JSON has no comments
                raise not_unicode(f"{path}, line {len(text[: text.index(UNREADABLE) + 1].splitlines())}")
            return parse_table(text, path)
        except InputError as error:
            # Once it has been seen unfinished, a file that is missing or cut short is being replaced.
            unfinished = isinstance(error, TableNotReadyError) or (announced and not _looks_whole(path))
            if not unfinished or not wait_s:
                raise
            if time.monotonic() >= deadline:
                raise InputError(
                    f"{path} is still initializing after {wait_s:g} s",
                    remedy="are all pods up? See --rank-table-timeout",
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


def write_table(path: str, table: RankTable) -> None:
    if holds_data(path) and not _holds_table(path):
        raise InputError(f"{path} exists, and is not a rank table", remedy="choose another name, or remove it")
    replace(path, table_text(table))


def _holds_table(path: str) -> bool:
    try:
        return is_table(read_text(path, "rank table", MAX_TABLE_MIB))
    except InputError:
        return False


def host_addresses() -> list[str]:
    """Return the addresses of this host's interfaces, those that others can reach first."""
    import psutil

    listed = (each.address.partition("%")[0] for interface in psutil.net_if_addrs().values() for each in interface)
    addresses = [address for address in map(normal_ip, listed) if address]
    return sorted(
        addresses, key=lambda address: (address.startswith(("127.", "::1", "fe80", "169.254.")), ":" in address)
    )


def device_addresses(conf: str | None, wanted: Collection[int] = ()) -> dict[int, str]:
    """Read hccn.conf, and ask hccn_tool for those of the `wanted` devices that the system's file lacks."""
    if conf:
        return parse_hccn_conf(read_text(conf, "hccn.conf", 1), conf)
    known = device_addresses(HCCN_CONF) if os.access(HCCN_CONF, os.R_OK) else {}
    for device in sorted(set(wanted) - known.keys()):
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
    addresses = device_addresses(conf, devices or ())
    devices = devices or sorted(addresses)
    if not devices:
        raise InputError(
            f"no NPU can be seen, and {conf or HCCN_CONF} names none", remedy="give the physical ids with --devices"
        )
    missing = [device for device in devices if device not in addresses]
    if missing and addresses:
        raise InputError(
            f"{conf or HCCN_CONF} has no address_N for device {format_ids(missing)}", remedy="set it with hccn_tool"
        )
    server_id = server_id or host_ip or next(iter(host_addresses()), LOOPBACK)
    table = new_table(server_id, host_ip, {device: addresses.get(device) for device in devices})
    note = warning(
        "neither hccn.conf nor hccn_tool gives the NPUs' addresses",
        remedy="only one server of 910B or later works without",
    )
    return table._replace(warnings=(*table.warnings, note)) if missing else table
