"""`check`."""

import os
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Annotated, NamedTuple

from bindlaunch.cli.command import Command
from bindlaunch.errors import InputError, excerpt
from bindlaunch.idlist import whole_number
from bindlaunch.inspect.check.discovery import find_ranks
from bindlaunch.inspect.check.findings import audit
from bindlaunch.inspect.check.observation import observe
from bindlaunch.inspect.check.rendering import audit_json, audit_table
from bindlaunch.options import values
from bindlaunch.options.declaration import FORMAT, Given, Option, TableOrJson, options_of, read
from bindlaunch.options.placement import Machine
from bindlaunch.topology.model import Topology
from bindlaunch.topology.nccl import FILE_VARIABLES
from bindlaunch.topology.probe import open_source, probe
from bindlaunch.topology.vendors import VISIBILITY_VARIABLES

HAS_FINDINGS = 1


class CheckOptions(NamedTuple):
    format: Annotated[TableOrJson, FORMAT] = "table"
    interval: Annotated[float, Option("TIME", "how long to watch (0.5s)", values.seconds)] = 0.5
    machine: Machine = Machine()


def check(given: Given, words: Sequence[str]) -> int:
    """Audit running ranks, whoever started them: their threads, pages, device and adapter.
    A PID is a rank's or a launcher's; with none, all your ranks on this node are found.
    The status is 0 if all is sound, and 1 if there are findings."""
    options = read(CheckOptions, given)
    pids = [whole_number(word) or 0 for word in words]
    if not all(0 < pid < 2**31 for pid in pids):
        raise InputError(
            f"{excerpt(' '.join(words))} is not a list of process ids", remedy="write `bindlaunch check [PID...]`"
        )
    source = open_source(options.machine.topology)

    @cache
    def probed(visibility: tuple[tuple[str, str], ...]) -> Topology:
        return probe(source, dict(visibility), options.machine.vendor, options.machine.locality)

    def as_seen_by(env: Mapping[str, str]) -> Topology:
        return probed(tuple((name, env[name]) for name in (*VISIBILITY_VARIABLES, *FILE_VARIABLES) if name in env))

    result = audit(observe(find_ranks(pids), options.interval), as_seen_by)
    if not result.ranks:
        raise InputError(
            f"no rank of yours can be found on {os.uname().nodename}",
            remedy="run this on the job's node, or give a PID",
        )
    sys.stdout.write(audit_json(result) if options.format == "json" else audit_table(result))
    return HAS_FINDINGS if result.findings else 0


check_command = Command(
    check,
    "[OPTIONS] [PID...]",
    {"Options": options_of(CheckOptions)},
    "bindlaunch check\nbindlaunch check $(pgrep -f torchrun)\n"
    "srun --overlap --jobid 1234 bindlaunch check --format json",
    runs_target=False,
)
