"""NCCL's configuration files, in which sites and cloud images set what no environment shows."""

from __future__ import annotations

import contextlib
import os
import pwd
from collections.abc import Mapping

from bindlaunch.topology.source import LiveSource, Source

SITE_FILE = "etc/nccl.conf"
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


def _users_file(env: Mapping[str, str]) -> list[str]:
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no entry, and our folder may be gone
        path = env.get("NCCL_CONF_FILE") or f"{pwd.getpwuid(os.getuid()).pw_dir}/.nccl.conf"
        return [os.path.abspath(path).lstrip("/")]
    return []
