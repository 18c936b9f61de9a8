"""`ranktable new`, `merge` and `check`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from bindlaunch.ascend.files import read_table, server_table, write_table
from bindlaunch.ascend.rules import chip_warnings
from bindlaunch.ascend.table import RankTable, normal_ip
from bindlaunch.ascend.writer import merged, table_text
from bindlaunch.cli.command import Action, Command, exactly
from bindlaunch.errors import InputError, counted, excerpt
from bindlaunch.messages import say
from bindlaunch.options import values
from bindlaunch.options.launch import MACHINE, OPTIONS, Given, Option, parse_own
from bindlaunch.planning.observe import read_topology
from bindlaunch.topology.model import Device


def _address(text: str) -> str:
    if not normal_ip(text):
        raise InputError(f"{excerpt(text)} is not an IP address")
    return text


OUTPUT = Option("output", "FILE", help="where to write it (standard output)", aliases=("-o",))
NEW_OPTIONS = (
    Option("devices", "LIST", values.ordered_ids, "physical ids, such as 4-7 (all that this job can use)"),
    Option("server_id", "ID", help="a name that no other server has (this host's address)"),
    Option("host_ip", "ADDRESS", _address, "where other servers reach this one"),
    OPTIONS["hccn_conf"],
    MACHINE[0],
    OUTPUT,
)


def new(given: Given, words: Sequence[str]) -> int:
    """Make this server's table, with the addresses of /etc/hccn.conf or hccn_tool."""
    exactly(0, words, "ranktable new --output FILE")
    options = parse_own(given, NEW_OPTIONS)
    npus = _npus(options.get("topology"))
    devices = options.get("devices") or [npu.physical_id or 0 for npu in npus]
    table = server_table(devices, options.get("hccn_conf"), options.get("server_id"), options.get("host_ip"))
    return _write(table, npus, options.get("output"))


def merge(given: Given, paths: Sequence[str]) -> int:
    """Join tables in the order given, and count the ranks anew."""
    return _write(merged(_read(paths, "merge")), [], parse_own(given, [OUTPUT]).get("output"))


def check(given: Given, paths: Sequence[str]) -> int:
    """Check tables as a launch does. Warnings name what HCCL will reject later."""
    npus = _npus(parse_own(given, MACHINE).get("topology"))
    for table in _read(paths, "check"):
        _warn(table, npus)
        print(
            f"{table.path}: version {table.version}, {counted(len(table.servers), 'server')}, "
            f"{counted(table.size, 'rank')}"
        )
    return 0


def _npus(topology: str | None) -> list[Device]:
    devices = read_topology({"topology": topology}, os.environ, to_launch=False).devices
    return [device for device in devices if device.vendor == "ascend"]


def _read(paths: Sequence[str], verb: str) -> list[RankTable]:
    if not paths:
        raise InputError(f"there is nothing to {verb}", remedy=f"write `bindlaunch ranktable {verb} FILE...`")
    return [read_table(path) for path in paths]


def _warn(table: RankTable, npus: Sequence[Device]) -> None:
    for warning in (*table.warnings, *chip_warnings(table, npus[0].model if npus else None)):
        say(warning)


def _write(table: RankTable, npus: Sequence[Device], path: str | None) -> int:
    _warn(table, npus)
    if path:
        write_table(path, table)
    else:
        sys.stdout.write(table_text(table))
    return 0


def _command(action: Action, usage: str, options: Sequence[Option], example: str) -> Command:
    return Command(action, usage, {"Options": options}, f"bindlaunch ranktable {example}", runs_target=False)


ranktable_command = {
    "new": _command(new, "[OPTIONS]", NEW_OPTIONS, "new --devices 4-7 -o $(hostname).json"),
    "merge": _command(merge, "[OPTIONS] FILE...", [OUTPUT], "merge node1.json node2.json -o hccl.json"),
    "check": _command(check, "FILE...", MACHINE[:1], "check hccl.json"),
}
