"""What Slurm says of its nodes."""

from __future__ import annotations

import os
import re
import subprocess

from bindlaunch.jobs.submit.resources import device_request
from bindlaunch.options.jobs import Slurm
from bindlaunch.options.placement import Placement


def is_configured() -> bool:
    """Without a configuration, Slurm's clients would search the network for one."""
    return "SLURM_CONF" in os.environ or any(map(os.path.exists, ("/etc/slurm/slurm.conf", "/run/slurm/conf")))


def cores_beside(slurm: Slurm, placement: Placement) -> int | None:
    """Return the devices' share of a node's cores, on the kind of node where that is least."""
    if not (request := device_request(slurm, placement)):
        return None
    try:
        done = subprocess.run(["scontrol", "--oneliner", "show", "nodes"], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return None
    resource, wanted = request
    shares = []
    for line in done.stdout.splitlines():
        node = dict(reversed(re.findall(r"(\w+)=(\S+)", line)))
        offered = re.findall(rf"(?:^|,){re.escape(resource)}(?::[^:,(]+)?:([0-9]+)", node.get("Gres", ""))
        is_open = not slurm.partition or set(slurm.partition.split(",")) & set(node.get("Partitions", "").split(","))
        if is_open and (devices := sum(map(int, offered))) >= wanted:
            # CPUEfctv leaves out the cores that are set aside for the system.
            cores = int(node.get("CPUEfctv") or node["CPUTot"]) // int(node["ThreadsPerCore"])
            shares.append(cores * wanted // devices)
    return min(shares, default=None)
