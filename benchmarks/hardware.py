"""Looking at a DGX A100: the plan with each source of locality, and `doctor`."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import bindlaunch
from benchmarks.measuring import BINDLAUNCH, medians, seconds_to_call, show
from tests.support.machines import Machine, dgx_a100


def locating() -> None:
    real, hidden, cpus = dgx_a100(), Machine(sockets=2, nodes=4, cores=16, threads=2, l3=4), []
    for device, nic in zip(real.probe().devices, real.probe().nics):
        hidden.nvidia(device.location.pci, -1).nic(nic.name, nic.location.pci, -1)
        leaves = f'<pci busid="{device.location.pci}"/><pci busid="{nic.location.pci}"/>'
        cpus.append(f'<cpu numaid="{device.location.node}"><pci busid="ffff:ff:0{device.index}.0">{leaves}</pci></cpu>')
    Path("topo.xml").write_text(f"<system>{''.join(cpus)}</system>")
    plan = partial(bindlaunch.make_plan, topology=real.write("real"), nproc_per_node="auto", ib="single")
    plans = {
        "from sysfs": plan,
        "from NCCL's XML": partial(plan, topology=hidden.write("hidden"), locality="topo.xml"),
        "best:4": partial(plan, devices="best:4"),
    }
    show("probe and plan of a DGX A100, in process", {name: seconds_to_call(each, 31) for name, each in plans.items()})


def doctoring() -> None:
    """NVML's own time is not in it."""
    command = [*BINDLAUNCH, "doctor", "--topology", str(dgx_a100().write("examined"))]
    show("doctor of a DGX A100's files, with Python's start", medians({"bindlaunch": command}, 15))
