"""Put the model together from a source."""

from __future__ import annotations

import os
from collections.abc import Mapping

from bindlaunch.errors import InputError
from bindlaunch.notes import warning
from bindlaunch.topology.cpus import online_cpus, read_cores
from bindlaunch.topology.grant import read_grant
from bindlaunch.topology.model import Grant, Topology
from bindlaunch.topology.nics import read_nics
from bindlaunch.topology.numa import read_nodes
from bindlaunch.topology.pci import PciTree
from bindlaunch.topology.source import NOTES, LiveSource, Source
from bindlaunch.topology.vendors import find_accelerators, with_vendor


def open_source(path: str | None) -> Source:
    if path is None:
        return LiveSource()
    from bindlaunch.topology.stored import open_stored  # tarfile and XML would slow down every launch

    return open_stored(path)


def probe(source: Source, env: Mapping[str, str], vendor: str | None = None, locality: str | None = None) -> Topology:
    """Describe the machine. `env` holds the visibility variables; `vendor` decides between kinds of accelerator."""
    live = isinstance(source, LiveSource)
    notes = [] if live else list(map(warning, (source.read(NOTES) or "").splitlines()))
    online = online_cpus(source)
    if not online and live:
        online = frozenset(os.sched_getaffinity(0))
        text = "/sys cannot be read, so each CPU counts as a core and nothing is known of NUMA"
        notes.append(warning(text, remedy="mount /sys"))
    if not online:
        raise InputError(
            "the topology describes no CPU", remedy="make one with `bindlaunch capture` or `lstopo --of xml`"
        )
    nodes, node_of = read_nodes(source, online, notes)
    node_ids = frozenset(node.id for node in nodes)
    grant = read_grant(source, online, node_ids)
    if live:  # the system call works without /proc too
        grant = grant._replace(cpus=grant.cpus & os.sched_getaffinity(0))
    pci = PciTree(source, node_of, node_ids)
    by_vendor = find_accelerators(source, pci, env, vendor)
    cores, nics = read_cores(source, online, node_of), read_nics(source, pci)
    topology = Topology(cores, nodes, grant, nics=nics, messages=tuple(notes), by_vendor=by_vendor)
    if locality or any(found.devices for found in by_vendor):
        # A launch without accelerators has no use for these.
        from bindlaunch.topology.locality import with_locality
        from bindlaunch.topology.nccl import read_settings

        topology = with_locality(topology, source, pci, env, locality)
        topology = topology._replace(nccl_settings=tuple(read_settings(source, env).items()))
    return with_vendor(topology, vendor)


def live_grant() -> Grant:
    """Return what this process may use, without probing the rest."""
    source = LiveSource()
    mask = frozenset(os.sched_getaffinity(0))
    online = online_cpus(source) or mask
    nodes, _ = read_nodes(source, online, [])
    grant = read_grant(source, online, frozenset(node.id for node in nodes))
    return grant._replace(cpus=grant.cpus & mask)
