"""Bind a rank before it execs, so that every thread and page that it will ever have inherits the binding."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Sequence
from functools import partial

from bindlaunch import processes
from bindlaunch.errors import LaunchError
from bindlaunch.idlist import format_ids
from bindlaunch.notes import warning
from bindlaunch.options.placement import Binder
from bindlaunch.policies.binders import binder_words
from bindlaunch.policies.plan import Memory, Plan, RankPlan
from bindlaunch.system import kernel
from bindlaunch.system.programs import find_program


def binding_calls(rank: RankPlan, binder: Binder) -> list[Callable[[], object]]:
    """Return the calls that bind a process, as far as the binder's own program will not."""
    calls: list[Callable[[], object]] = []
    if binder == "native" and os.sched_getaffinity(0) != set(rank.cpus):
        calls.append(partial(os.sched_setaffinity, 0, rank.cpus))
    if binder != "numactl" and rank.memory.policy != "off":
        calls.append(kernel.memory_policy_setter(*rank.memory))
    return calls


def bind_threads(pid: int, cpus: Sequence[int]) -> None:
    """Bind a process that runs already. Go on until no new thread turns up: an unbound one may be starting another."""
    done: set[int] = set()
    for _ in range(100):
        found = {pid, *(processes.threads(pid) if processes.proc_is_ours() else ())} - done
        if not found:
            return
        for thread in found:
            try:
                os.sched_setaffinity(thread, cpus)
            except ProcessLookupError:
                continue
            except OSError as error:
                raise LaunchError(
                    f"cannot bind to CPUs {format_ids(cpus)}: {error.strerror}", remedy="is it forbidden here?"
                ) from error
        done |= found


def feasible(plan: Plan, memory_was_asked_for: bool) -> Plan:
    """Return the plan as far as this kernel and container allow it, having tried its memory policy on ourselves."""
    if plan.binder != "native" and not find_program(plan.binder):
        raise LaunchError(f"--binder {plan.binder}: that program is not installed", remedy="use --binder native")
    widest = max(plan.ranks, key=lambda rank: len(rank.memory.nodes))
    if widest.memory.policy == "off":
        return plan
    try:
        _try(widest, plan.binder)
        return plan
    except OSError as error:
        refusal = error
    if refusal.errno == errno.EINVAL and widest.memory.policy == "preferred" and len(widest.memory.nodes) > 1:
        ranks = [
            rank._replace(memory=Memory("local", rank.memory.nodes)) if len(rank.memory.nodes) > 1 else rank
            for rank in plan.ranks
        ]
        note = warning(
            f"this {'system' if plan.binder == 'numactl' else 'kernel'} cannot prefer several NUMA nodes at once, "
            "so each page goes to the node of the core that first touches it"
        )
        return plan._replace(ranks=tuple(ranks), messages=(*plan.messages, note))
    if memory_was_asked_for:
        raise LaunchError(
            f"--mem {widest.memory.policy}: a memory policy for node {format_ids(widest.memory.nodes)} is refused here "
            f"({refusal.strerror})",
            remedy="give the container the SYS_NICE capability, or use --mem off",
        )
    plan = plan._replace(ranks=tuple(rank._replace(memory=Memory()) for rank in plan.ranks))
    if refusal.errno == errno.ENOSYS and not os.path.isdir("/sys/devices/system/node"):
        return plan  # a kernel without NUMA has nothing to bind
    note = warning(
        f"memory policy is refused here ({refusal.strerror}), so CPUs are bound and memory is not",
        remedy="give the container the SYS_NICE capability, or use --mem off",
    )
    return plan._replace(messages=(*plan.messages, note))


def _try(rank: RankPlan, binder: Binder) -> None:
    kernel.try_memory_policy(*rank.memory)
    if binder == "numactl" and rank.memory.policy == "preferred" and len(rank.memory.nodes) > 1:
        import subprocess

        if subprocess.run([*binder_words(rank, binder), "true"], capture_output=True).returncode:
            raise OSError(errno.EINVAL, "numactl is older than 2.0.15")
