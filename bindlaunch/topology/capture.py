"""Save a machine: the files that a probe reads, less all that could tell whose machine it is."""

from __future__ import annotations

import contextlib
import gzip
import io
import json
import os
import posixpath
import re
import tarfile
from collections.abc import Sequence

from bindlaunch.errors import PlacementError
from bindlaunch.idlist import format_ids
from bindlaunch.topology.cpus import CPU
from bindlaunch.topology.health import MEMLOCK_LINE, OPEN_DRIVER, PASSTHROUGH, read_health
from bindlaunch.topology.locality.hints import STORED, stored_text
from bindlaunch.topology.model import SYSFS, Grant
from bindlaunch.topology.nccl import FILE_VARIABLES, SITE_FILE, read_settings
from bindlaunch.topology.nics import MANAGEMENT_MARK
from bindlaunch.topology.probe import probe
from bindlaunch.topology.processor import read_processor
from bindlaunch.topology.source import Source, capacity_path, command_path
from bindlaunch.topology.stored import FORMAT, MANIFEST
from bindlaunch.topology.tools import ToolError
from bindlaunch.topology.vendors import VENDORS, nvidia, with_links

TOP = "machine"
QUOTA_PERIOD_US = 1_000_000
# Mount points and cgroups are named after hosts, users and pods, so the grant is written anew instead.
KEPT_FOLDERS = re.compile(
    r"(sys/(?!fs\b)|proc/driver\b|proc/(meminfo|cmdline|self/limits|sys/kernel/numa_balancing)$|commands/|notes$|etc/nv_tegra_release$)"
)
KFD_KEYS = "simd_count|cpu_cores_count|location_id|domain|drm_render_minor|vendor_id|device_id|gfx_target_version"
KFD_LINK_KEYS = "type|node_to|max_bandwidth"
KEPT_LINES = {
    "/information": r"(Model|GPU UUID|Device Minor|GPU Excluded|Blacklisted):",
    "/properties": rf"({KFD_KEYS}|{KFD_LINK_KEYS}|unique_id) ",
    "/meminfo": r".*MemTotal:",
    "_board_": r".*PCIe Bus Info",
}
KEPT_WORDS = {
    "/vpd": MANAGEMENT_MARK,
    "/nv_tegra_release": r"R[0-9]+",
    "/cmdline": PASSTHROUGH,
    "/limits": MEMLOCK_LINE,
    "driver/nvidia/version": OPEN_DRIVER,
}


def capture(source: Source, grant: Grant | None = None, locality: str | None = None) -> bytes:
    """Return a gzipped tar archive from which the probe makes the same model as from `source`."""
    recorder = _Recorder(source)
    topology = probe(recorder, {})
    if any(device.vendor == "nvidia" for device in topology.devices) and source.is_folder("dev"):
        with contextlib.suppress(ToolError):  # whoever reads the capture may name MIG devices
            nvidia.ask_nvml(recorder)
    with_links(topology, recorder)
    read_health(recorder, topology)
    for vendor in VENDORS:
        with contextlib.suppress(PlacementError):
            probe(recorder, {}, vendor.name)
    processor = read_processor(source)
    files = {path: _scrubbed(path, text) for path, text in recorder.files.items() if KEPT_FOLDERS.match(path)}
    files.update(dict.fromkeys(recorder.device_files, ""))
    files[SITE_FILE] = "".join(f"{name}={value}\n" for name, value in read_settings(source, os.environ).items())
    located = probe(source, {name: os.environ[name] for name in FILE_VARIABLES if name in os.environ}, None, locality)
    if located.locality != SYSFS:
        files[STORED] = stored_text(located)
    files.update(_grant_files(grant or topology.grant))
    files[f"{CPU}/online"] = format_ids(cpu for core in topology.cores for cpu in core.cpus) + "\n"
    files[MANIFEST] = json.dumps({"format": FORMAT, "cpu_model": processor.model, "cpu_features": processor.features})
    links = {path: target for path, target in recorder.links.items() if KEPT_FOLDERS.match(path)}
    folders = [path for path in recorder.folders if KEPT_FOLDERS.match(path) or path == "dev"]
    return _archive(files, links, folders)


class _Recorder(Source):
    def __init__(self, inner: Source) -> None:
        super().__init__()
        self._inner = inner
        self._answers: dict[str, str | ToolError] = {}
        self.files: dict[str, str] = {}
        self.links: dict[str, str] = {}
        self.folders: set[str] = set()
        self.device_files = {
            f"dev/{name}" for each in VENDORS for name in each.device_files if name in inner.names("dev")
        }

    def link_at(self, path: str) -> str | None:
        target = self._inner.link_at(path)
        if target is not None:
            reached = self._inner.resolve(path) or path
            self.links[path] = posixpath.relpath(f"/{reached}", f"/{posixpath.dirname(path)}")
        return target

    def bytes_at(self, path: str) -> bytes | None:
        data = self._inner.bytes_at(path)
        if data is not None:
            self.files[path] = data.decode("utf-8", "replace")
        return data

    def names_at(self, path: str) -> list[str] | None:
        names = self._inner.names_at(path)
        if names is not None:
            self.folders.add(path)
            # Some entries count by being there: a port or a GPU with nothing to read, an adapter's verbs device.
            if path.endswith(("/ports", "/gpus", "/infiniband_verbs", "/cxi", "/drm")):
                self.folders.update(f"{path}/{name}" for name in names if self._inner.link_at(f"{path}/{name}") is None)
        return names

    def opens(self, device_file: str) -> bool:
        opens = self._inner.opens(device_file)
        if opens and self.is_folder("dev"):
            self.device_files.add(device_file)
        return opens

    def capacity(self, folder: str) -> int | None:
        size = self._inner.capacity(folder)
        if size is not None:
            self.files[capacity_path(folder)] = str(size)
        return size

    def output(self, name: Sequence[str], argv: Sequence[str] | None = None) -> str:
        path = command_path(name)
        if path not in self._answers:
            try:
                self._answers[path] = self.files[path] = self._inner.output(name, argv)
            except ToolError as error:
                self._answers[path] = error
        answer = self._answers[path]
        if isinstance(answer, ToolError):
            raise answer
        return answer


def _scrubbed(path: str, text: str) -> str:
    for marker, pattern in KEPT_LINES.items():
        if marker in path:
            text = "".join(line for line in text.splitlines(keepends=True) if re.match(pattern, line))
    for ending, pattern in KEPT_WORDS.items():
        if path.endswith(ending):
            text = " ".join(found[0] for found in re.finditer(pattern, text))
    text = text.partition("Process id")[0]
    # The first eight digits of a UUID are enough to match a visibility variable.
    text = re.sub(r"((?:GPU|MIG)-[0-9a-fA-F]{8})[-0-9a-fA-F]+", r"\1", text)
    return re.sub(r"(?<=unique_id )[0-9]{1,20}", lambda found: str(int(found[0]) >> 32 << 32), text)


def _grant_files(grant: Grant) -> dict[str, str]:
    quota = "max" if grant.cpu_quota is None else round(grant.cpu_quota * QUOTA_PERIOD_US)
    return {
        "proc/self/status": (
            f"Cpus_allowed_list:\t{format_ids(grant.cpus)}\nMems_allowed_list:\t{format_ids(grant.memory_nodes)}\n"
        ),
        "proc/self/cgroup": "0::/\n",
        "sys/fs/cgroup/cpuset.cpus.effective": format_ids(grant.cpuset) + "\n",
        "sys/fs/cgroup/cpu.max": f"{quota} {QUOTA_PERIOD_US}\n",
    }


def _archive(files: dict[str, str], links: dict[str, str], folders: list[str]) -> bytes:
    packed, guids = io.BytesIO(), dict[str, int]()

    def anonymous(path: str) -> str:
        """Some sites name adapters after their GUID, which is an address."""
        return re.sub(r"(?<=x)[0-9a-f]{16}\b", lambda found: str(guids.setdefault(found[0], len(guids))), path)

    with tarfile.open(fileobj=packed, mode="w") as archive:
        for path in sorted({*files, *links, *folders}):
            member, data = tarfile.TarInfo(f"{TOP}/{anonymous(path)}"), files.get(path, "").encode()
            if path in links:
                member.type, member.linkname = tarfile.SYMTYPE, anonymous(links[path])
            elif path in files:
                member.size = len(data)
            else:
                member.type, member.mode = tarfile.DIRTYPE, 0o755
            archive.addfile(member, io.BytesIO(data))
    return gzip.compress(packed.getvalue(), mtime=0)
