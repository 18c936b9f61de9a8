"""Who a rank is, and where it meets the others."""

from __future__ import annotations

from bindlaunch.context.model import CHOSEN_MASTER, LOOPBACK
from bindlaunch.environment.subject import Subject, Values


def identity(subject: Subject) -> Values:
    rank, job = subject.rank, subject.job
    sizes = {"WORLD_SIZE": job.world_size, "GROUP_WORLD_SIZE": job.nnodes, "RANK_SIZE": job.world_size}
    told_zero = job.under_torchrun and subject.inherited.get("LOCAL_RANK") == "0"  # its --virtual-local-rank
    return {
        "RANK": rank.rank,
        "LOCAL_RANK": 0 if subject.options.placement.virtual_local_rank or told_zero else rank.local_rank,
        "LOCAL_WORLD_SIZE": len(job.ranks),
        "GROUP_RANK": job.node_rank,
        "RANK_ID": rank.rank,
        "DEVICE_ID": rank.device_ids[0],
        **(sizes if job.size_is_known else {}),
    }


def master(subject: Subject) -> Values:
    address, port = subject.job.master.address, subject.job.master.port
    if not address:
        return {}
    is_our_choice = address not in (LOOPBACK, subject.inherited.get("MASTER_ADDR"))
    return {"MASTER_ADDR": address, "MASTER_PORT": port, **({CHOSEN_MASTER: address} if is_our_choice else {})}


def torchrun_agent(subject: Subject) -> Values:
    """What torchrun's agent tells its ranks. Below a real one, its own values stand."""
    job, nodes = subject.job, subject.options.nodes
    if job.under_torchrun:
        return {}
    return {
        "ROLE_NAME": nodes.role,
        "ROLE_RANK": subject.rank.rank,
        **({"ROLE_WORLD_SIZE": job.world_size} if job.size_is_known else {}),
        "TORCHELASTIC_RUN_ID": job.trial.id if job.trial else nodes.rdzv_id or "none",
        "TORCHELASTIC_USE_AGENT_STORE": False,  # we serve no store, so rank 0 must
        **subject.unless_inherited({"TORCH_NCCL_ASYNC_ERROR_HANDLING": 1}),
    }


def trial(subject: Subject) -> Values:
    if not (own := subject.job.trial):
        return {}
    return {"BINDLAUNCH_TRIAL_ID": own.id, "BINDLAUNCH_TRIAL_DIR": own.folder, "BINDLAUNCH_METRICS": own.metrics_file}


def python_path(subject: Subject) -> Values:
    return {"PYTHONPATH": subject.job.python_path} if subject.job.python_path else {}
