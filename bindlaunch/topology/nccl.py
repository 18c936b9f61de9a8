"""NCCL's configuration files, in which sites and cloud images set what no environment shows."""

from __future__ import annotations

import contextlib
import os
import pwd
from collections.abc import Mapping

from bindlaunch.topology.source import LiveSource, Source

SITE_FILE = "etc/nccl.conf"
DEFAULT_TOPOLOGY = "var/run/nvidia-topologyd/virtualTopology.xml"
TOPOLOGY_FILE = "NCCL_TOPO_FILE"
FILE_VARIABLES = (TOPOLOGY_FILE, "NCCL_CONF_FILE")
FOR_PLACEMENT = ("NCCL_IB_HCA", "NCCL_IGNORE_CPU_AFFINITY")


def read_settings(source: Source, env: Mapping[str, str], names: tuple[str, ...] = FOR_PLACEMENT) -> dict[str, str]:
    """As in NCCL, the first line that sets a name counts, and nothing is trimmed or unquoted."""
    settings: dict[str, str] = {}
    for path in (*(_users_file(env) if isinstance(source, LiveSource) else ()), SITE_FILE):
        for line in (source.read(path) or "").split("\n"):
            name, equals, value = line.partition("=")
            if equals and name in names:
                settings.setdefault(name, value)
    return settings


def topology_file(source: Source, env: Mapping[str, str]) -> str | None:
    """Return the XML that NCCL would load. Our own variables say nothing about a captured machine's files."""
    named = env.get(TOPOLOGY_FILE) if isinstance(source, LiveSource) else None
    if named := named or read_settings(source, env, (TOPOLOGY_FILE,)).get(TOPOLOGY_FILE):
        return _from_root(named)
    return DEFAULT_TOPOLOGY if source.read(DEFAULT_TOPOLOGY) else None


def _from_root(path: str) -> str:
    with contextlib.suppress(OSError):  # our folder may have been deleted
        path = os.path.abspath(path)
    return path.lstrip("/")


def _users_file(env: Mapping[str, str]) -> list[str]:
    with contextlib.suppress(KeyError):  # a container's user may have no entry
        return [_from_root(env.get("NCCL_CONF_FILE") or f"{pwd.getpwuid(os.getuid()).pw_dir}/.nccl.conf")]
    return []
