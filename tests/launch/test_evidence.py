"""What a node shows beyond its ranks' words. NVML and sysfs are stand-ins, and the full disk is real."""

import json
import os
import sys
import time

import pytest

from bindlaunch.launch.evidence import gather, kernel_reports
from bindlaunch.policies.plan import Memory, RankPlan
from bindlaunch.topology.model import Device, Location, Nic
from bindlaunch.topology.source import FolderSource, LiveSource
from tests.support import needs
from tests.support.machines import stand_in_nvml
from tests.support.running import ROOT, call, output, write

ADDRESSES = ("0000:3b:00.0", "0000:af:00.0")
RANKS = [
    RankPlan(
        rank=rank,
        local_rank=rank,
        cpus=(),
        memory=Memory(),
        devices=(Device(rank, "nvidia", Location(address), str(rank)),),
        device_ids=(rank,),
        nics=(Nic(f"mlx5_{rank}", 1, "infiniband", True, None, Location()),),
        cores=1,
        reason="",
    )
    for rank, address in enumerate(ADDRESSES)
]


class Node(FolderSource):
    """Files in a folder, and real programs."""

    output = LiveSource.output

    def __init__(self, devices=ADDRESSES, states=("4: ACTIVE", "4: ACTIVE")):
        for address in devices:
            write(f"node/sys/bus/pci/devices/{address}/vendor", "0x10de")
        for number, state in enumerate(states):
            write(f"node/sys/class/infiniband/mlx5_{number}/ports/1/state", state)
        super().__init__("node")


def found(evidence):
    return [(each.failure, *each.ranks) for each in evidence if each.ranks]


def gpus(**second):
    quiet = {"ComputeRunningProcesses": [], "TotalEccErrors": 0}
    return [{"PciInfo": ADDRESSES[0], **quiet}, {"PciInfo": ADDRESSES[1], **quiet, **second}]


def users(*pids):
    return {"ComputeRunningProcesses": [{"pid": pid, "usedGpuMemory": 70 << 30} for pid in pids]}


@pytest.mark.parametrize(
    ("node", "driver", "pids", "expected"),
    [
        ({}, gpus(), {}, []),
        ({"devices": ADDRESSES[:1]}, gpus(), {}, [("device-lost", 1)]),
        ({"devices": ()}, [gpus()[0], 15], {}, [("device-lost", 1)]),
        ({"states": ("1: DOWN", "4: ACTIVE")}, gpus(), {}, [("port-down", 0)]),
        ({}, gpus(TotalEccErrors=2), {}, [("ecc-count", 1)]),
        ({}, gpus(**users(1)), {}, [("device-held", 1)]),
        ({}, gpus(**users(1)), {1: 1}, []),
        ({}, gpus(**users(1 << 23)), {1: 1}, []),  # in a container, that may be the living rank
    ],
)
def test_what_is_wrong_with_a_device_or_a_port_is_laid_to_its_ranks(monkeypatch, node, driver, pids, expected):
    stand_in_nvml(monkeypatch, driver)
    assert found(gather(RANKS, pids, [], time.time(), Node(**node))) == expected


def test_the_kernels_log_tells_of_xids_and_kills():
    lines = [
        "NVRM: Xid (PCI:0000:af:00): 79, pid='<unknown>', GPU has fallen off the bus.",
        "NVRM: Xid (PCI:0000:3b:00): 45, pid=7, Ch 00000008",
        "NVRM: Xid (PCI:0000:01:00): 48, pid=9",
        "Memory cgroup out of memory: Killed process 7 (python)",
        "Out of memory: Killed process 9 (python)",
    ]
    assert found(kernel_reports(lines, RANKS, {0: 7, 1: 8})) == [("device-lost", 1), ("oom-kill", 0)]


def test_xids_are_reported_as_they_come():
    library = """
        import ctypes, os, runpy
        globals().update(runpy.run_path(os.environ["REAL"]))
        CARDS, events = {}, [NVML_ERROR_TIMEOUT, (0, 45), (1, 95), NVML_ERROR_GPU_IS_LOST]
        def pointer(address): return ctypes.cast(CARDS.setdefault(address, 8 + 8 * len(CARDS)), c_nvmlDevice_t)
        def nvmlInit(): pass
        def nvmlEventSetCreate(): return []
        nvmlDeviceGetHandleByPciBusId = pointer
        def nvmlDeviceRegisterEvents(gpu, kinds, registered): registered.append(kinds)
        def nvmlEventSetWait(registered, timeout_ms):
            assert registered == [nvmlEventTypeXidCriticalError] * 2
            if isinstance(event := events.pop(0), int): raise NVMLError(event)
            return c_nvmlEventData_t(device=pointer(list(CARDS)[event[0]]), eventData=event[1])
    """
    import pynvml

    write("pynvml.py", library)
    code = "from tests.launch.test_evidence import RANKS; from bindlaunch.launch.evidence import watch_devices; "
    code += "watch_devices(RANKS, lambda evidence: print(*evidence[1:]))"
    printed = output(call(sys.executable, "-c", code, env={"REAL": pynvml.__file__, "PYTHONPATH": str(ROOT)}))
    assert printed == f"uncontained-memory-error nvidia device 1 at {ADDRESSES[1]} reported Xid 95 [1]\n"


@needs.namespaces
def test_a_full_disk_is_found_though_nobody_named_it():
    os.mkdir("small disk")
    code = "import json; from bindlaunch.launch.evidence import gather; print(json.dumps(list(gather([], {}, [], 0))))"
    script = 'mount -t tmpfs -o size=1m none "small disk"; "$@"; head -c 2000000 /dev/zero >"small disk/x"; "$@"'
    printed = output(call("unshare", "--mount", "sh", "-c", script, "-", sys.executable, "-c", code))
    before, after = ([each[1:3] for each in json.loads(line) if "small" in each[2]] for line in printed.splitlines())
    disk = os.path.realpath("small disk")
    assert (before, after) == (
        [],
        [["local-disk-full", f"the disk at {disk} is full, and the job's last file there is {disk}/x"]],
    )
