"""MindSpore's start without a rank table: workers meet at a scheduler, which is the same command in another role."""

from __future__ import annotations

from collections.abc import Mapping

from bindlaunch.context.model import Job
from bindlaunch.idlist import format_ids
from bindlaunch.policies.environment import PLANNED_CPUS
from bindlaunch.policies.plan import Memory, Plan, Variables

TOPOLOGY_TIMEOUT_S = 600


def with_scheduler(plan: Plan, job: Job, scheduler_ip: str, inherited: Mapping[str, str]) -> Plan:
    common = {
        "MS_SCHED_HOST": scheduler_ip,
        "MS_SCHED_PORT": str(job.master_port),
        "MS_WORKER_NUM": str(job.world_size),
    }
    if "MS_TOPO_TIMEOUT" not in inherited:
        common["MS_TOPO_TIMEOUT"] = str(TOPOLOGY_TIMEOUT_S)
    workers = tuple(
        rank._replace(env=Variables({**rank.env, **common, "MS_ROLE": "MS_WORKER", "MS_NODE_ID": str(rank.rank)}))
        for rank in plan.ranks
    )
    first = plan.ranks[0]
    if first.rank != 0:
        return plan._replace(ranks=workers)
    # It mostly sleeps, so it gets no CPUs of its own.
    cpus = tuple(sorted({cpu for rank in plan.ranks for cpu in rank.cpus}))
    env = Variables({**first.env, **common, "MS_ROLE": "MS_SCHED", PLANNED_CPUS: format_ids(cpus)})
    scheduler = first._replace(helper="scheduler", cpus=cpus, memory=Memory(), env=env)
    return plan._replace(ranks=workers, helpers=(scheduler,))
