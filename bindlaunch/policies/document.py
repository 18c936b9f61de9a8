"""The plan as JSON values."""

from __future__ import annotations

from typing import Any

from bindlaunch.policies.plan import Plan, RankPlan
from bindlaunch.topology.document import device_document, nic_document

FORMAT = 1


def plan_document(plan: Plan) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "notes": list(plan.notes),
        "world_size": plan.world_size,
        "binder": plan.binder,
        "ranks": [_rank_document(rank) for rank in plan.ranks],
        "workers": [_rank_document(worker) for worker in plan.following.workers] if plan.following else [],
        "helpers": [
            {"name": helper.name, "env": dict(helper.env), "argv": list(helper.argv)} for helper in plan.helpers
        ],
    }


def _rank_document(rank: RankPlan) -> dict[str, Any]:
    return {
        "rank": rank.rank,
        "local_rank": rank.local_rank,
        "cpus": list(rank.cpus),
        "shielded_cpus": list(rank.shielded),
        "cores": rank.cores,
        "memory": {"policy": rank.memory.policy, "nodes": list(rank.memory.nodes)},
        "devices": [device_document(device) for device in rank.devices],
        "nics": [nic_document(nic) for nic in rank.nics],
        "reason": rank.reason,
        "folder": rank.folder,
        "env": dict(rank.env),
        "argv": list(rank.argv),
    }
