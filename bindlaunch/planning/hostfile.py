"""`--hostfile`: find this host in the file, and with that its place in the job."""

from __future__ import annotations

import os
from functools import cache

from bindlaunch.ascend.files import host_addresses
from bindlaunch.context.hostfile import MAX_HOSTFILE_MIB, parse_hostfile
from bindlaunch.errors import InputError, abridged, counted
from bindlaunch.options.launch import LaunchOptions, Nodes
from bindlaunch.options.placement import Placement
from bindlaunch.options.values import NodeRange
from bindlaunch.userfile import read_text


def read_hostfile(path: str, options: LaunchOptions) -> tuple[LaunchOptions, list[str]]:
    """Return the options that the file stands for on this host, and its hosts. --nnodes takes the first of them."""
    logins = parse_hostfile(read_text(path, "hostfile", MAX_HOSTFILE_MIB), path)
    slots = {login.rpartition("@")[2]: count for login, count in logins.items()}
    nodes, hosts = options.nodes, list(slots)
    count = nodes.nnodes.most if nodes.nnodes else len(hosts)
    if count > len(hosts):
        raise InputError(
            f"--nnodes is {count}, but {path} names {counted(len(hosts), 'host')}", remedy="leave --nnodes out"
        )
    hosts, where = hosts[:count], path if count == len(hosts) else f"the first {count} of {path}"
    place = _place_of_this_host(hosts, where) if nodes.node_rank is None else nodes.node_rank
    if place >= count:
        raise InputError(f"--node-rank {place} is beyond {where} ({abridged(hosts)})", remedy="nodes count from 0")
    are_unequal = len({slots[host] for host in hosts}) > 1 and not options.placement.nproc_per_node
    if are_unequal and nodes.join == "off":
        raise InputError(f"the hosts of {path} have different numbers of slots", remedy="leave --join off out")
    master, stated = hosts[0] if count > 1 else None, nodes.nnodes or NodeRange(count, count)
    listed = Nodes(stated, place, master, join="on" if are_unequal else "auto")
    return LaunchOptions(Placement(slots[hosts[place]]), nodes=listed), hosts


def _place_of_this_host(hosts: list[str], where: str) -> int:
    """The whole name counts first, then the name without its domain, then an address of ours."""
    name, names = os.uname().nodename.lower(), [host.lower() for host in hosts]
    places = (
        [place for place, host in enumerate(names) if host == name]
        or [place for place, host in enumerate(names) if host.partition(".")[0] == name.partition(".")[0]]
        or [place for place, host in enumerate(names) if host in _addresses()]
    )
    if len(places) != 1:
        raise InputError(
            f"this host, {name}, is {'more than one' if places else 'none'} of those in {where} ({abridged(hosts)})",
            remedy="correct the file, or give --node-rank",
        )
    return places[0]


_addresses = cache(lambda: {"localhost", *host_addresses()})
