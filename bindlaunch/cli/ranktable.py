"""`ranktable new`, `merge` and `check`."""

import sys
from collections.abc import Sequence
from typing import Annotated, NamedTuple, Optional

from bindlaunch.ascend.files import read_table, server_table, write_table
from bindlaunch.ascend.hccl import npu_ids, npus
from bindlaunch.ascend.rules import chip_warnings
from bindlaunch.ascend.table import RankTable, normal_ip
from bindlaunch.ascend.writer import merged, table_text
from bindlaunch.cli.command import Action, Command, exactly
from bindlaunch.errors import InputError, counted, excerpt
from bindlaunch.messages import say
from bindlaunch.options import values
from bindlaunch.options.declaration import Given, Option, options_of, read
from bindlaunch.options.launch import HCCN_CONF
from bindlaunch.options.placement import Machine, StoredMachine
from bindlaunch.planning.host import described_topology
from bindlaunch.topology.model import Device


def _address(text: str) -> str:
    if not normal_ip(text):
        raise InputError(f"{excerpt(text)} is not an IP address")
    return text


class Destination(NamedTuple):
    output: Annotated[Optional[str], Option("FILE", "where to write it (standard output)", aliases=("-o",))] = None


class NewTable(NamedTuple):
    devices: Annotated[
        Optional[tuple[int, ...]],
        Option("LIST", "physical ids, such as 4-7 (all that this job can use)", values.ordered_ids),
    ] = None
    server_id: Annotated[Optional[str], Option("ID", "a name that no other server has (this host's address)")] = None
    host_ip: Annotated[Optional[str], Option("ADDRESS", "where other servers reach this one", _address)] = None
    hccn_conf: Annotated[Optional[str], HCCN_CONF] = None
    machine: StoredMachine = StoredMachine()
    destination: Destination = Destination()


def new(given: Given, words: Sequence[str]) -> int:
    """Make this server's table, with the addresses of /etc/hccn.conf or hccn_tool."""
    exactly(0, words, "ranktable new --output FILE")
    options = read(NewTable, given)
    present = _npus(options.machine)
    table = server_table(options.devices or npu_ids(present), options.hccn_conf, options.server_id, options.host_ip)
    return _write(table, present, options.destination.output)


def merge(given: Given, paths: Sequence[str]) -> int:
    """Join tables in the order given, and count the ranks anew."""
    return _write(merged(_read(paths, "merge")), [], read(Destination, given).output)


def check(given: Given, paths: Sequence[str]) -> int:
    """Check tables as a launch does. Warnings name what HCCL will reject later."""
    present = _npus(read(StoredMachine, given))
    for table in _read(paths, "check"):
        _warn(table, present)
        print(
            f"{table.path}: version {table.version}, {counted(len(table.servers), 'server')}, "
            f"{counted(table.size, 'rank')}"
        )
    return 0


def _npus(machine: StoredMachine) -> list[Device]:
    return npus(described_topology(Machine(machine.topology)).devices)


def _read(paths: Sequence[str], verb: str) -> list[RankTable]:
    if not paths:
        raise InputError(f"there is nothing to {verb}", remedy=f"write `bindlaunch ranktable {verb} FILE...`")
    return [read_table(path) for path in paths]


def _warn(table: RankTable, present: Sequence[Device]) -> None:
    for warning in (*table.warnings, *chip_warnings(table, present[0].model if present else None)):
        say(warning)


def _write(table: RankTable, present: Sequence[Device], path: Optional[str]) -> int:
    _warn(table, present)
    if path:
        write_table(path, table)
    else:
        sys.stdout.write(table_text(table))
    return 0


def _command(action: Action, usage: str, options: type[NamedTuple], example: str) -> Command:
    return Command(
        action, usage, {"Options": options_of(options)}, f"bindlaunch ranktable {example}", runs_target=False
    )


ranktable_command = {
    "new": _command(new, "[OPTIONS]", NewTable, "new --devices 4-7 -o $(hostname).json"),
    "merge": _command(merge, "[OPTIONS] FILE...", Destination, "merge node1.json node2.json -o hccl.json"),
    "check": _command(check, "FILE...", StoredMachine, "check hccl.json"),
}
