"""What Slurm says of its nodes."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Callable

from bindlaunch.idlist import whole_number
from bindlaunch.jobs.submit.resources import device_request, is_exclusive
from bindlaunch.notes import Notes
from bindlaunch.options.jobs import Slurm
from bindlaunch.options.placement import Placement

ListNodes = Callable[[], str]


def slurms_nodes() -> str:
    """Return a line for each node, or nothing if Slurm does not answer."""
    command = ["scontrol", "--oneliner", "show", "nodes"]
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def nodes_if_configured() -> str:
    """Without a configuration, Slurm's clients would search the network for one."""
    usual = ("/etc/slurm/slurm.conf", "/run/slurm/conf")
    return slurms_nodes() if "SLURM_CONF" in os.environ or any(map(os.path.exists, usual)) else ""


def cores_beside(slurm: Slurm, placement: Placement, list_nodes: ListNodes, notes: Notes) -> int | None:
    """Return the cores that go with the devices, unless the options settle the cores."""
    request = device_request(slurm, placement)
    if not request or slurm.cores or placement.cores_per_rank or is_exclusive(slurm):
        return None
    resource, count = request
    if (share := least_share(list_nodes(), slurm.partition, resource, count)) is None:
        notes.warn(
            f"Slurm shows no node with {resource}:{count} whose cores could be shared out, so each device gets one",
            remedy="--cores N asks for more",
        )
    return share


def least_share(listing: str, partitions: str | None, resource: str, wanted: int) -> int | None:
    """Return the devices' share of a node's cores, on the kind of node where that is least."""
    shares = []
    for line in listing.splitlines():
        # Of two fields of one name, the later is part of a comment.
        node = dict(reversed(re.findall(r"\b(\w+)=(\S+)", line)))
        offered = re.findall(rf"(?:^|,){re.escape(resource)}(?::[^:,(]+)?:([0-9]{{1,9}})", node.get("Gres", ""))
        is_open = not partitions or set(partitions.split(",")) & set(node.get("Partitions", "").split(","))
        cpus = whole_number(node.get("CPUEfctv") or node.get("CPUTot"))  # the first leaves out the system's cores
        threads = whole_number(node.get("ThreadsPerCore"))
        if is_open and cpus and threads and (devices := sum(map(int, offered))) >= wanted:
            shares.append(cpus // threads * wanted // devices)
    return min(shares, default=None)
