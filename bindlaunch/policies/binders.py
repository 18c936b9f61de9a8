"""A rank's binding in the words of numactl and taskset."""

from __future__ import annotations

from bindlaunch.idlist import format_ids
from bindlaunch.options.placement import Binder
from bindlaunch.policies.plan import RankPlan


def binder_words(rank: RankPlan, binder: Binder) -> list[str]:
    """Return what goes before the rank's command."""
    cpus, nodes = format_ids(rank.cpus), format_ids(rank.memory.nodes)
    if binder == "native":
        return []
    if binder == "taskset":
        return ["taskset", "--cpu-list", cpus]
    memory = {
        "off": [],
        "local": ["--localalloc"],
        "node": [f"--membind={nodes}"],
        "interleave": [f"--interleave={nodes}"],
        "preferred": [f"--preferred{'-many' if len(rank.memory.nodes) > 1 else ''}={nodes}"],
    }
    # Without --all, numactl refuses CPUs outside the slice that srun or mpirun pinned it to.
    return ["numactl", "--all", f"--physcpubind={cpus}", *memory[rank.memory.policy], "--"]
