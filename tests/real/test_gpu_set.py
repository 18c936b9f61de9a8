"""The GPU set itself: on CPUs, and with stand-ins where it compares addresses."""

import getpass
import json
import os
import platform
import sys
import time

import pytest

from tests.gpu import checks
from tests.gpu.__main__ import anonymous, outcome
from tests.support import needs
from tests.support.machines import Machine, gpu_uuid
from tests.support.running import ROOT, call, write

TORCH = """
    import json, os, types
    GPUS = json.loads(os.environ["GPUS"])
    entry = os.environ.get("CUDA_VISIBLE_DEVICES")
    seen = [gpu for index, gpu in enumerate(GPUS) if entry in (None, str(index)) or gpu[0].startswith(entry)]
    __version__, version = "2", types.SimpleNamespace(cuda="13")
    utils = types.SimpleNamespace(data=types.SimpleNamespace(Dataset=object))
    cuda = types.SimpleNamespace(
        device_count=lambda: len(seen),
        get_device_properties=lambda index: types.SimpleNamespace(
            uuid=seen[index][0][4:], pci_domain_id=0, pci_bus_id=seen[index][1], pci_device_id=0
        ),
    )
"""


@needs.two_cpus
@pytest.mark.parametrize(("buses", "state"), [((0x1A, 0x2B), "ok"), ((0x2B, 0x1A), "FAILED")])
def test_the_probe_is_held_against_nvidia_smi_and_pytorch(buses, state):
    gpus = [(gpu_uuid(minor), bus) for minor, bus in enumerate(buses)]
    write("stand-ins/torch.py", TORCH)
    rows = "".join(f"echo {uuid}, 00000000:{bus:02X}:00.0\n" for uuid, bus in gpus)
    folder = os.path.dirname(os.path.abspath(write("stand-ins/nvidia-smi", f"#!/bin/sh\n{rows}", 0o755)))
    env = {**os.environ, "GPUS": json.dumps(gpus), "PYTHONPATH": folder, "PATH": f"{folder}:{os.environ['PATH']}"}
    env.pop("CUDA_VISIBLE_DEVICES", None)
    topology = Machine(cores=1, threads=1).nvidia(0x1A, 0).nvidia(0x2B, 1).write()
    machine = checks.Machine(env, time.monotonic() + 120, ("--topology", topology))
    found = [outcome(check, machine) for check in (checks.launch, checks.probe, checks.visibility)]
    assert [each[0] for each in found] == ["ok", state, state], found


def test_the_report_names_no_host_user_path_address_or_serial_number(monkeypatch):
    monkeypatch.setenv("USER", getpass.getuser())
    private = [
        platform.node(),
        getpass.getuser(),
        gpu_uuid(3),
        "/data/x/run.json",
        "10.1.2.3",
        "fe80::1:2",
        "1324021012345",
    ]
    assert anonymous(" ".join(private)).split() == ["<...>"] * len(private)
    assert anonymous(public := "A100 at 0000:1a:00.0, PyTorch 2.13.0+cu130, 3 steps/s") == public


@needs.two_cpus
@needs.module("torch")
@pytest.mark.long
def test_the_whole_set_runs_from_a_checkout():
    done = call(sys.executable, "-m", "tests.gpu", cwd=ROOT, timeout=600)
    assert done.returncode == 0 and done.stdout.count(" ok ") >= len(checks.CHECKS) - 1, done.stdout + done.stderr
