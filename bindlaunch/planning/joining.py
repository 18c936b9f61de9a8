"""The third step for a node that joins others: find PyTorch, and say what the node brings to the meeting."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import re
import subprocess
import sys
from functools import partial

from bindlaunch.context.model import Master
from bindlaunch.environment.commands import renumbered
from bindlaunch.errors import InputError, excerpt
from bindlaunch.launch.join.letters import ADDRESS, Ready, Start, Terms
from bindlaunch.launch.join.meeting import Meeting, Patience
from bindlaunch.notes import warning
from bindlaunch.options import values
from bindlaunch.options.launch import Nodes
from bindlaunch.planning.launch import Launch
from bindlaunch.planning.network import claim_port, resolved
from bindlaunch.planning.observe import Observed
from bindlaunch.planning.plan import plan
from bindlaunch.planning.reserve import reserve
from bindlaunch.planning.target import interpreter
from bindlaunch.policies.plan import Plan

COMMAND_DIGITS = 4  # of its digest: too few to give away a secret among the arguments
FIND_TORCH = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"


def reserve_joined(launch: Launch) -> tuple[Launch, Meeting | None]:
    """Without PyTorch there is no meeting, and the launch is what can be done alone."""
    observed, job = launch.observed, launch.job
    nodes, task, python = observed.options.nodes, observed.host.task, _ranks_python(observed)
    patience = _patience(nodes)
    observed.target.require()
    for what, address in (("the master", job.master.address), ("--local-addr", nodes.local_addr)):
        if address and (not ADDRESS.fullmatch(address) or address.count(":") == 1):
            text = f"{what} {excerpt(address)} is not a host's name or address"
            raise InputError(text, remedy="give the host alone, and any port with --master-port")
    if lack := _lack_of_torch(python):
        return reserve(_alone(observed._replace(messages=tuple(launch.warnings)), lack)), None
    launch = reserve(launch._replace(job=job._replace(master=job.master._replace(claim="none"))))
    master, topology = launch.job.master, observed.host.topology
    fewest = nodes.nnodes.fewest if nodes.nnodes else job.nnodes
    launchers = task.size if task and (task.size or 0) >= max(fewest, 2) else None
    has_spares = (launchers or 0) > job.nnodes
    offer = Ready(
        Terms(fewest, job.nnodes, observed.options.supervision.restarts, nodes.is_numbered and not has_spares),
        host=os.uname().nodename,
        number=job.node_rank if nodes.is_numbered or launchers or job.table else nodes.node_rank,
        ranks=len(job.ranks),
        devices=len(job.devices),
        active_ports=sum(nic.active for nic in topology.nics),
        command=_digest(*observed.target.program[1:], *observed.target.arguments)[:COMMAND_DIGITS],
        address=nodes.local_addr or "",
    )
    identity = _digest(nodes.rdzv_id or (task.job_key if task and launchers else None) or "")
    free_port, plan_for = lambda: claim_port() or 0, partial(_plan_for, launch)
    return launch, Meeting(
        python, master.address or "", master.port, identity, offer, launchers, patience, free_port, plan_for
    )


def _plan_for(launch: Launch, start: Start) -> Plan:
    job, master = launch.job, Master(start.address, start.port)
    if launch.observed.options.ascend.msrun:
        master = master._replace(ip=resolved(start.address))
    if not job.table:
        ranks = tuple(range(start.first_rank, start.first_rank + len(job.ranks)))
        job = job._replace(ranks=ranks, world_size=start.world_size, nnodes=start.nnodes, node_rank=start.node_rank)
    assert launch.plan.recipe
    return renumbered(launch.plan, launch.plan.recipe, job._replace(master=master), launch.observed.env)


def _alone(observed: Observed, lack: str) -> Launch:
    options = observed.options
    way_out = "install torch there (a CPU build will do), or name a Python that has it in PYTHON_EXEC"
    if options.nodes.join == "on":
        raise InputError(f"--join on: {lack}", remedy=way_out)
    lost = ["each node counts on the others having as many ranks", "a failure stops only its own"]
    if options.supervision.shortest_silence_s:
        lost.append("--hang-timeout is off, as is --start-timeout, since a quiet node may be healthy")
    note = warning(f"{lack}, so this one goes on alone: {', '.join(lost)}", remedy=way_out)
    options = options._replace(
        nodes=options.nodes._replace(join="off"),
        supervision=options.supervision._replace(hang_timeout=None, start_timeout=None, progress=None),
    )
    try:
        return plan(observed._replace(options=options, messages=(*observed.messages, note)))
    except InputError as error:
        raise InputError(f"{error.message.text}, and {lack}", remedy=way_out) from None


def _ranks_python(observed: Observed) -> str:
    program = observed.target.program[0]
    is_python = re.fullmatch(r"python[0-9.]*", os.path.basename(program))
    return program if is_python and not observed.env.get("PYTHON_EXEC") else interpreter(observed.env)


def _lack_of_torch(python: str) -> str | None:
    lack = f"{python} has no PyTorch, whose store joins the nodes"
    if python == sys.executable and not sys.flags.ignore_environment:
        return None if importlib.util.find_spec("torch") else lack
    try:
        done = subprocess.run([python, "-c", FIND_TORCH], stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        return f"{python}, whose PyTorch would join the nodes, cannot be run ({error.strerror})"
    return lack if done.returncode else None


def _patience(nodes: Nodes) -> Patience:
    default = Patience()
    return Patience(
        nodes.join_timeout or _configured_s(nodes.rdzv_conf, "join_timeout", default.join_s),
        nodes.node_timeout or default.node_s,
        _configured_s(nodes.rdzv_conf, "last_call_timeout", default.last_call_s),
    )


def _configured_s(rdzv_conf: str, name: str, default_s: float) -> float:
    """Read one time from torchrun's KEY=VALUE,KEY=VALUE."""
    given = {key.strip(): value for key, _, value in (item.partition("=") for item in rdzv_conf.split(","))}
    try:
        return values.seconds(given[name]) if name in given else default_s
    except InputError as error:
        raise error.about(f"--rdzv-conf {name}") from None


def _digest(*words: str) -> str:
    return hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()
