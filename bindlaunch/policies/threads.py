"""How many threads a rank can keep busy, and the inherited settings that would undo its binding."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from bindlaunch.idlist import whole_number
from bindlaunch.notes import Message, remark, warning
from bindlaunch.options.placement import Placement
from bindlaunch.policies.cpus import Seat
from bindlaunch.topology.model import Topology

# Beside an accelerator the cores are for data loaders and communication; idle OpenMP threads spin on them.
THREADS_BESIDE_A_DEVICE = 4
NPU_BINDING = "CPU_AFFINITY_CONF"  # torch_npu's: a mode, then options, such as 2,npu0:0-7
# variable: the starts of its harmless values
REBINDING_VARIABLES = {
    "OMP_PROC_BIND": ("false",),
    "OMP_PLACES": (),
    "GOMP_CPU_AFFINITY": (),
    "KMP_AFFINITY": ("disabled", "none"),
    "ACCELERATE_CPU_AFFINITY": ("0", "false"),
}


def usable_cores(seats: Sequence[Seat], quota_each: float | None) -> list[int]:
    """Divide each core among the ranks that share it, and keep each rank within its part of the quota."""
    users = Counter(core.cpus[0] for seat in seats for core in seat.cores)
    shares = [sum(1 / users[core.cpus[0]] for core in seat.cores) for seat in seats]
    return [max(1, int(min(share, quota_each or share) + 1e-9)) for share in shares]


def thread_count(
    placement: Placement, cores: int, has_device: bool, lone: bool, inherited: Mapping[str, str]
) -> int | None:
    if isinstance(placement.threads, int):
        return placement.threads
    if placement.threads == "off" or lone or inherited.get("OMP_NUM_THREADS"):
        return None
    return min(cores, THREADS_BESIDE_A_DEVICE) if has_device else cores


def npu_binding_mode(env: Mapping[str, str]) -> int:
    """With 1, torch_npu keeps a device's threads on a range of CPUs. With 2, the busiest get one each."""
    modes = (whole_number(option.removeprefix("mode:")) for option in env.get(NPU_BINDING, "").split(","))
    return next((mode for mode in modes if mode is not None), 0)


def nccl_warnings(topology: Topology, inherited: Mapping[str, str]) -> list[Message]:
    name = "NCCL_IGNORE_CPU_AFFINITY"
    if (value := topology.nccl_setting(name, inherited)).strip() in ("", "0"):
        return []
    text = f"{name}={value} lets NCCL's own threads run on all CPUs near their GPU, other ranks' too"
    if name in inherited:
        return [warning(text, remedy="unset it to keep them on the rank's")]
    # It is the site's choice, which is no reason to warn at every launch.
    return [remark(f"in NCCL's configuration file, {text}", remedy=f"export {name}=0 to keep them on the rank's")]


def rebinding_warnings(inherited: Mapping[str, str]) -> list[Message]:
    harmful = [
        f"{name}={inherited[name]}"
        for name, harmless in REBINDING_VARIABLES.items()
        if inherited.get(name) and not inherited[name].lower().startswith(harmless)
        if name != "OMP_PLACES" or inherited.get("OMP_PROC_BIND", "").lower() != "false"
    ]
    text = (
        f"{' '.join(harmful)} makes each rank pin its threads anew, often its main thread and data loaders to one CPU"
    )
    return (
        [warning(text, remedy=f"unset {'it' if len(harmful) == 1 else 'them'} to keep the binding")] if harmful else []
    )
