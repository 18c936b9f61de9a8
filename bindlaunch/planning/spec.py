"""The last step: from a plan that is ready, to all that the engine is told."""

from __future__ import annotations

import os
import re
import stat
import zlib
from collections.abc import Mapping

from bindlaunch import processes
from bindlaunch.context.model import LOCAL_NAMES, Job, derived_port
from bindlaunch.context.platforms import pod_facts
from bindlaunch.errors import InputError, excerpt
from bindlaunch.job.events import Offer, Rules, Terms
from bindlaunch.job.spec import JobSpec, Joining
from bindlaunch.options import values
from bindlaunch.options.supervision import Supervision
from bindlaunch.policies.plan import Plan, Recipe
from bindlaunch.python_line import python_line

ADDRESS = r"[\w:][\w.:%-]{0,254}"
NODE_TIMEOUT_S = 30.0
LATE_SIGNAL_S = 0.3
CONSOLE = "BINDLAUNCH_CONSOLE"  # set, to one value, for launchers whose messages come together in one place


def job_spec(plan: Plan, supervision: Supervision) -> JobSpec:
    rules = restart_rules(supervision, supervision.restarts)._replace(
        on_failure=supervision.on_failure or "stop",
        culprit_wait_s=min(Rules().culprit_wait_s, supervision.failure_grace_s),
        hang_s=None if supervision.hang_timeout == "auto" else supervision.hang_timeout,
        learns_limit=supervision.hang_timeout == "auto",
        start_s=supervision.start_timeout,
        has_pattern=bool(supervision.progress),
        is_warm=supervision.warm.is_on,
    )
    offer = Offer(rules.terms, os.uname().nodename, 0, len(plan.ranks))
    spec = JobSpec(plan, supervision, rules, offer, is_in_slurm="SLURM_JOB_ID" in os.environ)
    return _joined(spec, plan.recipe, os.environ) if plan.recipe and plan.recipe.job.is_joined else spec


def restart_rules(supervision: Supervision, restarts: int) -> Rules:
    return Rules(
        Terms(max_restarts=restarts),
        restarts_on_any=supervision.restart_on == "any",
        give_up_statuses=supervision.give_up_statuses,
        restart_window_s=supervision.restart_window,
    )


def trial_spec(plan: Plan, supervision: Supervision, journal: str) -> JobSpec:
    return job_spec(plan, supervision)._replace(journal=journal, late_signal_s=LATE_SIGNAL_S)


def _joined(spec: JobSpec, recipe: Recipe, env: Mapping[str, str]) -> JobSpec:
    job, task, nodes = recipe.job, recipe.task, recipe.options.nodes
    for what, address in (("the master", job.master.address), ("--local-addr", nodes.local_addr)):
        if address and (not re.fullmatch(ADDRESS, address) or address.count(":") == 1):
            text = f"{what} {excerpt(address)} is not a host's name or address"
            raise InputError(text, remedy="give the host alone, and any port with --master-port")
    fewest = nodes.nnodes.fewest if nodes.nnodes else job.nnodes
    launchers = task.size if task and (task.size or 0) >= max(fewest, 2) else None
    has_spares = (launchers or 0) > job.nnodes
    terms = Terms(fewest, job.nnodes, spec.supervision.restarts, nodes.is_numbered and not has_spares)
    rules = spec.rules._replace(
        terms=terms,
        launchers=launchers,
        join_s=nodes.join_timeout or _configured_s(nodes.rdzv_conf, "join_timeout", spec.rules.join_s),
        last_call_s=_configured_s(nodes.rdzv_conf, "last_call_timeout", spec.rules.last_call_s),
    )
    command = os.fsencode("\0".join([*recipe.program[1:], *recipe.arguments]))
    console = env.get(CONSOLE) or ("the scheduler's" if launchers else _own_console())
    offer = spec.offer._replace(
        terms=terms,
        number=job.node_rank if nodes.is_numbered or launchers or job.table else nodes.node_rank,
        ranks=len(job.ranks),
        devices=len(job.devices),
        active_ports=sum(nic.active for nic in recipe.topology.nics),
        command=f"{zlib.crc32(command) & 0xFFFF:04x}",  # too short to give away a secret among the arguments
        console="" if spec.supervision.detach else console,  # a detached launcher has a log of its own
        address=nodes.local_addr or "",
    )
    job_key = task.job_key if task and launchers else None
    identity = f"id {nodes.rdzv_id}" if nodes.rdzv_id else f"job {job_key}" if job_key else f"target {_name(recipe)}"
    timeout_s = nodes.node_timeout or NODE_TIMEOUT_S
    # A followed target has a store of its own, most likely at this very port.
    port = derived_port(f"follow {job.master.port}") if spec.plan.following else job.master.port
    joining = Joining(job.master.address or "", port, identity, _pod_secret(job, env), timeout_s)
    return spec._replace(rules=rules, offer=offer, joining=joining)


def _name(recipe: Recipe) -> str:
    """Return the name of the script, module or program. Its folder and its arguments may differ between nodes."""
    line = python_line([*recipe.program, *recipe.arguments])
    return os.path.basename(line.program[-1] if line and line.program[0] != "-c" else recipe.program[-1])


def _own_console() -> str:
    """A file on a shared disk has the same number on every host, and a pipe or a terminal has not."""
    status = os.fstat(2)
    if stat.S_ISREG(status.st_mode):
        return f"{processes.link(os.getpid(), 'fd/2')} {status.st_ino}"
    return f"{os.uname().nodename} {status.st_dev} {status.st_ino}"


def _pod_secret(job: Job, env: Mapping[str, str]) -> str | None:
    """The master's name is the job's own. Some operators tell the master itself `localhost`, and others its domain."""
    host, master = env.get("HOSTNAME") or os.uname().nodename, job.master.address or ""
    master = host if master in LOCAL_NAMES else master
    facts = pod_facts({**env, "HOSTNAME": host})
    return facts and f"{facts} {master if master[-1:].isdigit() and '.' in master else master.partition('.')[0]}"


def _configured_s(rdzv_conf: str, name: str, default_s: float) -> float:
    """Read one time from torchrun's KEY=VALUE,KEY=VALUE."""
    given = {key.strip(): value for key, _, value in (item.partition("=") for item in rdzv_conf.split(","))}
    try:
        return values.seconds(given[name]) if name in given else default_s
    except InputError as error:
        raise error.about(f"--rdzv-conf {name}") from None
