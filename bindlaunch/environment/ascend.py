"""What HCCL and MindSpore read."""

from __future__ import annotations

import re

from bindlaunch.ascend.hccl import base_port_variable, npu_ids, npus, timeout_variable
from bindlaunch.environment.subject import Subject, Values
from bindlaunch.idlist import format_ids, parse_ids
from bindlaunch.policies.plan import PLANNED_CPUS
from bindlaunch.policies.threads import NPU_BINDING, npu_binding_mode
from bindlaunch.topology.vendors.ascend import RUNTIME

TOPOLOGY_TIMEOUT_S = 600


def rank_table(subject: Subject) -> Values:
    names = ["RANK_TABLE_FILE", *({"MINDSPORE_HCCL_CONFIG_PATH"} & subject.inherited.keys())]
    return dict.fromkeys(names, subject.job.table.path) if subject.job.table else {}


def rank_in_table(subject: Subject) -> Values:
    """A table's ranks are on NPUs, even where none can be seen from here."""
    return {theirs: subject.rank.env[ours] for theirs, ours in RUNTIME.synonyms} if subject.job.table else {}


def hccl(subject: Subject) -> Values:
    job, timeout_s = subject.job, subject.options.ascend.hccl_connect_timeout
    if not job.table and not npus(job.devices):
        return timeout_variable(timeout_s, {})
    port_range = _port_range(subject)
    ports = {} if port_range is None else base_port_variable(port_range, subject.inherited)
    return {**timeout_variable(timeout_s, subject.inherited), **ports}


def _port_range(subject: Subject) -> int | None:
    """Left alone, HCCL looks for a free port. A base is for jobs that share a host, and all ranks need the same."""
    job, own = subject.job, npus(subject.job.devices)
    if job.table:
        return job.table.port_range
    has_whole_node = len(own) >= len(subject.topology.cards) * own[0].parts
    # A task that sees fewer devices than there are ranks may have been shown only its own.
    return None if job.nnodes > 1 or has_whole_node or len(own) < len(job.ranks) else min(npu_ids(own))


def thread_binding(subject: Subject) -> Values:
    """Give torch_npu the rank's CPUs for every NPU that it sees, since it does nothing if one has a CPU outside them.

    `force:1` turns that test off, but only in newer releases.
    """
    rank, typed = subject.rank, dict(subject.options.program.env)
    asked = {**subject.inherited, **typed}
    if not npu_binding_mode(asked) or subject.options.placement.cpu == "off":
        return {}
    options = asked[NPU_BINDING].split(",")
    kept = [option for option in options if not re.match(r"npu[0-9]+:|npu_affine:|force:", option)]
    if any(option.startswith("npu") for option in options) and PLANNED_CPUS not in subject.inherited:
        subject.notes.warn(
            f"the CPUs that {NPU_BINDING} chooses are replaced by each rank's own", remedy="--cpu off keeps them"
        )
    seen = max(len(rank.visible_devices or subject.topology.devices), *(number + 1 for number in (0, *rank.device_ids)))
    # Older releases keep only an NPU's last range, so the longest comes last.
    ranges = sorted(format_ids(rank.cpus).split(","), key=lambda span: len(parse_ids(span)), reverse=True)[::-1]
    ours = [f"npu{number}:{span}" for number in range(seen) for span in ranges]
    return {NPU_BINDING: ",".join([*kept, "force:1", *ours])}


def msrun(subject: Subject) -> Values:
    """Without a rank table, MindSpore's workers meet at a scheduler, which is the same command in another role."""
    if not subject.options.ascend.msrun:
        return {}
    rank, master = subject.rank, subject.job.master
    return {
        "MS_SCHED_HOST": master.ip or master.address or "",
        "MS_SCHED_PORT": master.port,
        "MS_WORKER_NUM": subject.job.world_size,
        **subject.unless_inherited({"MS_TOPO_TIMEOUT": TOPOLOGY_TIMEOUT_S}),
        **({"MS_ROLE": "MS_SCHED"} if rank.helper else {"MS_ROLE": "MS_WORKER", "MS_NODE_ID": rank.rank}),
    }
