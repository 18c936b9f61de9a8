"""Who a rank is: the variables that say so, and the placeholders in its arguments."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from bindlaunch.context.model import Job
from bindlaunch.policies.plan import RankPlan

PLANNED_CPUS, PLANNED_DEVICES = "BINDLAUNCH_CPUS", "BINDLAUNCH_DEVICES"  # what `check` holds a rank to
BEFORE_BINDING = "BINDLAUNCH_BEFORE_BINDING"  # set by a process that has bound itself
JOB_SIZES = ("WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE", "RANK_SIZE")


def identity_variables(job: Job, local_rank: int, device_id: int, inherited: Mapping[str, str]) -> dict[str, str]:
    rank = job.ranks[local_rank]
    env: dict[str, object] = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "WORLD_SIZE": job.world_size,
        "LOCAL_WORLD_SIZE": len(job.ranks),
        "GROUP_RANK": job.node_rank,
        "GROUP_WORLD_SIZE": job.nnodes,
        "RANK_ID": rank,
        "RANK_SIZE": job.world_size,
        "DEVICE_ID": device_id,
    }
    if job.master_addr:
        env.update(MASTER_ADDR=job.master_addr, MASTER_PORT=job.master_port)
    if not job.under_torchrun:
        env.update(
            ROLE_NAME=job.role,
            ROLE_RANK=rank,
            ROLE_WORLD_SIZE=job.world_size,
            TORCHELASTIC_RUN_ID=job.run_id,
            TORCHELASTIC_RESTART_COUNT=0,
            TORCHELASTIC_MAX_RESTARTS=0,
            TORCHELASTIC_USE_AGENT_STORE=False,  # we serve no store, so rank 0 must
        )
        if "TORCH_NCCL_ASYNC_ERROR_HANDLING" not in inherited:
            env["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = 1
    if not job.size_is_known:
        env = {name: value for name, value in env.items() if name not in JOB_SIZES}
    env.update(job.env)
    return {name: str(value) for name, value in env.items()}


def placeholders(rank: RankPlan, world_size: int) -> dict[str, list[str]]:
    return {
        "rank": [str(rank.rank)],
        "local_rank": [str(rank.local_rank)],
        "world_size": [str(world_size)],
        "device_id": [str(rank.device_ids[0])],
        "device_ids": [str(number) for number in rank.device_ids],
        "cores": [str(rank.cores)],
    }


def fill(text: str, values: Mapping[str, list[str]]) -> str:
    """Fill in the placeholders and leave other braces. `${local_rank}` is torchrun's spelling."""
    if "{" not in text:
        return text
    return re.sub(
        r"(?:\$(?=\{local_rank\}))?\{(\w+)\}",
        lambda found: ",".join(values[found[1]]) if found[1] in values else found[0],
        text,
    )


def fill_words(words: Iterable[str], values: Mapping[str, list[str]]) -> list[str]:
    """As `fill`, but a word that is nothing but a placeholder becomes one word for each of its values."""
    whole = {f"{{{name}}}": value for name, value in values.items()}
    return [filled for word in words for filled in whole.get(word) or [fill(word, values)]]
