"""A rank of torchrun, or of anything else that sets LOCAL_RANK."""

from __future__ import annotations

from bindlaunch.context.model import Process, Task

MARKERS = ("LOCAL_RANK", "RANK", "TORCHELASTIC_RUN_ID")


def read(process: Process) -> Task | None:
    local_rank = process.number("LOCAL_RANK")
    if local_rank is None:
        return None
    rank, size, local_size = process.number("RANK"), process.number("WORLD_SIZE"), process.number("LOCAL_WORLD_SIZE")
    nnodes = process.number("GROUP_WORLD_SIZE")
    if nnodes is None and size and local_size:
        nnodes = -(-size // local_size)
    _, launcher = process.lineage(MARKERS)
    return Task(
        "torchrun" if "TORCHELASTIC_RUN_ID" in process.env else "LOCAL_RANK",
        MARKERS,
        local_rank if rank is None else rank,
        local_rank,
        size,
        local_size,
        nnodes,
        process.number("GROUP_RANK"),
        pinned=launcher is not None and len(process.cpus) * (local_size or 1) <= len(launcher.cpus) > len(process.cpus),
    )
