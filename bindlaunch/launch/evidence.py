"""What is wrong on this node, beyond what the ranks have printed. None of it needs root.

A dead file server or a sick driver can block any of these calls for good, so the supervisor makes them in a fork.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from bindlaunch import processes
from bindlaunch.control.failures import BY_XID, XID_LINE
from bindlaunch.job.cause import Evidence
from bindlaunch.policies.plan import RankPlan
from bindlaunch.topology.model import Device
from bindlaunch.topology.nics import read_nics
from bindlaunch.topology.pci import PciTree
from bindlaunch.topology.source import LiveSource, Source
from bindlaunch.topology.tools import ToolError
from bindlaunch.topology.vendors import BY_NAME

GIB = 1 << 30
FULL_BYTES, FULL_SHARE = 64 << 20, 0.01  # a disk is full if it has less free than both
LOCAL_FILE_SYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay")
SEARCH_S = 0.5  # for a file that was cut short
WAIT_MS = 60_000


def gather(
    ranks: Sequence[RankPlan],
    pids: Mapping[int | str, int],
    folders: Sequence[str],
    since: float,
    source: Source | None = None,
) -> Iterator[Evidence]:
    """Yield first what is least likely to block. `folders` are where the job writes, and `since` is when it began."""
    source = source or LiveSource()
    yield from _vanished(ranks, source)
    yield from kernel_reports(_kernel_log(since), ranks, pids)
    yield from _full_disks(["/dev/shm", *folders], since)
    for name in {device.vendor for rank in ranks for device in rank.devices} & BY_NAME.keys():
        with contextlib.suppress(ToolError):
            yield from _strangers(name, ranks, pids, source)
        with contextlib.suppress(ToolError):
            yield from _memory_errors(name, ranks, source)
    # torch.save does not say where it could not write.
    yield from _full_disks(list(_mounts()), since)


def watch_devices(ranks: Sequence[RankPlan], report: Callable[[Evidence], None]) -> None:
    """Report the Xids of the ranks' GPUs, which NVML tells only to who asked beforehand. Return if it cannot."""
    import pynvml as nvml

    devices = {each.location.pci: each for rank in ranks for each in rank.devices if each.vendor == "nvidia"}
    watched: dict[str, Device] = {}
    with contextlib.suppress(nvml.NVMLError):
        nvml.nvmlInit()
        events = nvml.nvmlEventSetCreate()
        for address, device in devices.items():
            with contextlib.suppress(nvml.NVMLError, AttributeError):
                gpu = nvml.nvmlDeviceGetHandleByPciBusId((address or "").encode())
                nvml.nvmlDeviceRegisterEvents(gpu, nvml.nvmlEventTypeXidCriticalError, events)
                watched[_handle(gpu)] = device
        while watched:
            try:
                event = nvml.nvmlEventSetWait(events, WAIT_MS)
            except nvml.NVMLError as error:
                if error.value != nvml.NVML_ERROR_TIMEOUT:
                    raise
                continue
            for evidence in _xid(event.eventData, watched[_handle(event.device)], ranks):
                report(evidence)


def _handle(gpu: object) -> str:
    """A handle is a pointer, and ctypes compares those by identity. A lost GPU cannot be asked for its address."""
    return bytes(memoryview(gpu)).hex()  # type: ignore[arg-type]


def _evidence(failure: str, text: str, ranks: Sequence[RankPlan] = ()) -> Evidence:
    return Evidence(os.uname().nodename, failure, text, [rank.helper or rank.rank for rank in ranks])


def _about(device: Device, failure: str, text: str, ranks: Sequence[RankPlan]) -> Evidence:
    users = [rank for rank in ranks if device.location in [each.location for each in rank.devices]]
    return _evidence(failure, f"{device.vendor} device {device.index} at {device.location.pci} {text}", users)


def _devices(ranks: Sequence[RankPlan]) -> dict[str, Device]:
    return {device.location.pci: device for rank in ranks for device in rank.devices if device.location.pci}


def _xid(number: int, device: Device, ranks: Sequence[RankPlan]) -> Iterator[Evidence]:
    if (row := BY_XID.get(number)) and row.explains:
        yield _about(device, row.name, f"reported Xid {number}", ranks)


def _vanished(ranks: Sequence[RankPlan], source: Source) -> Iterator[Evidence]:
    """Where none of the planned ones shows, a container hides them, or the plan is of another machine."""
    present = source.names("sys/bus/pci/devices")
    for address, device in _devices(ranks).items():
        if address not in present and not _devices(ranks).keys().isdisjoint(present):
            yield _about(device, "device-lost", "has vanished from the PCI bus", ranks)
    planned = {nic.label for rank in ranks for nic in rank.nics if nic.active}
    ports = {nic.label: nic.active for nic in read_nics(source, PciTree(source, {}, ()))} if planned else {}
    for label in sorted(label for label in planned if not ports.get(label) and not planned.isdisjoint(ports)):
        users = [rank for rank in ranks if label in [nic.label for nic in rank.nics]]
        yield _evidence("port-down", f"port {label} has gone down", users)


def _kernel_log(since: float) -> Iterator[str]:
    """Most containers, and kernel.dmesg_restrict, forbid reading it."""
    first_us = (time.monotonic() - (time.time() - since)) * 1e6
    with contextlib.suppress(OSError), open(os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as log:
        while record := log.read(8192):
            if (fields := re.match(rb"\d+,\d+,(\d+)[^;]*;(.*)", record)) and int(fields[1]) >= first_us:
                yield fields[2].decode(errors="replace")


def kernel_reports(
    lines: Iterable[str], ranks: Sequence[RankPlan], pids: Mapping[int | str, int]
) -> Iterator[Evidence]:
    for line in lines:
        if xid := re.search(XID_LINE, line):
            for address, device in _devices(ranks).items():
                if address.startswith(xid[1].lower()):  # the driver leaves out the function
                    yield from _xid(int(xid[2]), device, ranks)
        elif killed := re.search(r"ut of memory: Killed process (\d+)", line):
            for rank in ranks:
                if pids.get(rank.helper or rank.rank) == int(killed[1]):
                    yield _evidence("oom-kill", "the kernel killed it for lack of memory", [rank])


def _mounts() -> dict[str, str]:
    """Return the type of each file system that can be written to, by its mount point."""
    rows = [line.split() for line in (LiveSource().read("proc/self/mounts") or "").splitlines()]
    return {
        re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), row[1]): row[2]
        for row in rows
        if row[3:] and row[3].startswith("rw") and row[2] != "autofs"  # asking would mount it
    }


def _full_disks(folders: Sequence[str], since: float) -> Iterator[Evidence]:
    mounts = _mounts()
    for folder in dict.fromkeys(folders):
        with contextlib.suppress(OSError):
            size = os.statvfs(folder)
            lacks_room = size.f_bavail * size.f_frsize < FULL_BYTES and size.f_bavail < FULL_SHARE * size.f_blocks
            if not (lacks_room or (size.f_files and not size.f_favail)) or size.f_flag & os.ST_RDONLY:
                continue
            path = os.path.realpath(folder)
            mount = max((each for each in mounts if f"{path}/".startswith(f"{each.rstrip('/')}/")), key=len, default="")
            is_local = mounts.get(mount) in LOCAL_FILE_SYSTEMS
            failure = "shm-full" if mount == "/dev/shm" else "local-disk-full" if is_local else "disk-full"
            written = [file for when, file in _newest_files(path) if when >= since - 1 and _is_own(file)]
            last = f", and the job's last file there is {written[0]}" if written else ""
            state = "is full" if lacks_room else "has no free inode"
            yield _evidence(failure, f"the disk at {mount or path} {state}{last}")


def _is_own(path: str) -> bool:
    """Logs are written to the end, so they would always be the newest."""
    return not path.endswith((".log", ".out", ".err", ".json")) and os.stat(path).st_uid == os.geteuid()


def damaged_checkpoint(folder: str) -> Iterator[Evidence]:
    """torch.save writes a zip archive, whose index comes last."""
    import zipfile

    for _, path in _newest_files(folder)[:20]:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if file.read(4) == b"PK\x03\x04" and not zipfile.is_zipfile(file):
                yield _evidence("torn-checkpoint", f"{path} is cut short")
                return


def _newest_files(folder: str) -> list[tuple[float, str]]:
    """Return the times and paths of the files nearest to the folder and on its disk, the newest first."""
    found, queue, end = [], [os.path.abspath(folder)], time.monotonic() + SEARCH_S
    for each in queue:
        with contextlib.suppress(OSError), os.scandir(each) as entries:
            for entry in itertools.takewhile(lambda _: time.monotonic() < end, entries):
                if entry.is_file(follow_symlinks=False):
                    found.append((entry.stat().st_mtime, entry.path))
                elif entry.is_dir(follow_symlinks=False) and entry.name[0] != "." and not os.path.ismount(entry):
                    queue.append(entry.path)
    return sorted(found, reverse=True)


def _strangers(
    vendor: str, ranks: Sequence[RankPlan], pids: Mapping[int | str, int], source: Source
) -> Iterator[Evidence]:
    ask, devices = BY_NAME[vendor].users, _devices(ranks)
    uses = list(ask(source)) if ask else []
    alive = [process.pid for pid in pids.values() if (process := processes.describe(pid)) and process.state != "Z"]
    ours = {*pids.values(), *(each.pid for each in processes.descendants(os.getppid()))}
    # In a container the driver gives the host's pids, so a living rank would pass for a stranger.
    if alive and ours.isdisjoint(pid for pid, _, _ in uses):
        return
    for pid, address, memory in uses:
        if pid not in ours and address in devices and (memory or 0) >= GIB:
            text = f"has {(memory or 0) / GIB:.1f} GiB held by process {pid}, which is not of this job"
            yield _about(devices[address], "device-held", text, ranks)


def _memory_errors(vendor: str, ranks: Sequence[RankPlan], source: Source) -> Iterator[Evidence]:
    ask = BY_NAME[vendor].counters
    counters = ask(source) if ask else {}
    for address, device in _devices(ranks).items():
        if count := counters.get(address, {}).get("uncorrected"):
            yield _about(device, "ecc-count", f"has had {count} uncorrected ECC errors since its last reset", ranks)
        elif address not in counters and any(each.get("lost") for each in counters.values()):
            yield _about(device, "device-lost", "no longer answers its driver", ranks)
