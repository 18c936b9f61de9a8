"""Which rank holds up the others, by their stacks."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from bindlaunch.errors import counted
from bindlaunch.job.cause import Cause
from bindlaunch.job.stacks import RankView, Stack

COLLECTIVE = re.compile(
    r"\(torch/distributed/(distributed_c10d|_functional_collectives|rendezvous)\.py|\(deepspeed/comm/"
    r"|\(mindspore/communication/|\(horovod/"
)
# With NCCL and HCCL a collective returns at once. The rank waits later, where it needs a result from its device.
DEVICE_WAIT = re.compile(r"(_engine_run_backward|(\w+\.)?synchronize) \(|(\w+\.)?backward \(torch/autograd/__init__")
SYNC_MARK = re.compile(r"\) at \.\w+\(\)$")
REMEDIES = {
    "stopped": "let it go on, or end the debugger",
    "early-exit": "give all ranks the same number of steps, and let them leave together",
    "loader": "look at the stacks of its loader's workers, and at the storage that they read",
    "mismatch": "make all ranks call the same collectives, in one order",
    "stuck": "look at its stack for a lock, a file or a server that it waits for",
    "straggler": "see what it does that the others do not; `bindlaunch check` shows whether it lacks CPUs",
}
LOADER = "(torch/utils/data/dataloader.py:"
FEWEST_SIGHTINGS = 4


def suspect(views: Sequence[RankView]) -> Cause | None:
    return next(iter(suspects(views)), None)


def suspects(views: Sequence[RankView]) -> list[Cause]:
    """Return the ranks that are stopped, have left, or are time and again not where the others wait."""
    ranks = [view for view in views if isinstance(view.rank, int)]
    running = [view for view in ranks if view.processes]
    stopped = [view for view in running if view.state == "stopped"]
    if 0 < len(stopped) < len(running):  # Ctrl-Z stops them all
        return [_stopped(view) for view in stopped]
    left = [view for view in ranks if view.status == 0]
    # One rank often works on alone at the end, to save the model.
    is_needed = (_always_waits(view) or (_spins(view) and len(left) <= len(running)) for view in running)
    if left and running and all(is_needed):
        return [_cause(view, "early-exit", "left with status 0, and the others wait") for view in left]
    return _odd_ones([view for view in running if view.usual_stack])


def _cause(view: RankView, kind: str, text: str) -> Cause:
    return Cause(view.rank, view.host, kind, text, kind == "stopped", remedy=REMEDIES[kind])


def _stopped(view: RankView) -> Cause:
    pid = next(process.pid for process in view.processes if process.state == "stopped")
    text = f"has a process that a signal or a debugger has stopped; `kill -CONT {pid}` lets it go on"
    return _cause(view, "stopped", text)


def _odd_ones(ranks: list[RankView]) -> list[Cause]:
    rounds = list(zip(*(view.samples for view in ranks)))
    spinning = {index for index, view in enumerate(ranks) if _spins(view)}
    sightings = Counter(
        index
        for stacks in rounds
        for index in _odd({n: tuple(stack) for n, stack in enumerate(stacks) if stack}, spinning)
    )
    most = max(sightings.values(), default=0)
    # In a sound job each rank is the last now and then.
    named = {index: count for index, count in sightings.most_common() if count > most / 3}
    if most < FEWEST_SIGHTINGS or len(named) > len(ranks) / 2:
        return []
    theirs = Counter(tuple(view.usual_stack) for index, view in enumerate(ranks) if index not in named)
    common, waiting = theirs.most_common(1)[0]
    others = f"with {counted(waiting, 'other')} waiting in {_place(common)}"
    causes = []
    for index, count in named.items():
        kind, doing = _doing(ranks[index])
        text = f"{doing} {_place(ranks[index].usual_stack)}, {others} ({count} of {len(rounds)} samples)"
        causes.append(_cause(ranks[index], kind, text))
    causes.sort(key=lambda cause: cause.kind != "loader")
    alike = f"; {counted(len(named) - 1, 'more rank')} stood apart too" if causes[1:] else ""
    return [causes[0]._replace(text=causes[0].text + alike), *causes[1:]]


def _doing(view: RankView) -> tuple[str, str]:
    if _loads(view.usual_stack):
        return "loader", "waits for its data loader in"
    if len({tuple(each) for each in view.samples if each}) > 1:
        return "straggler", "is still at work in"
    return ("mismatch", "waits elsewhere, in") if _waits(view.usual_stack) else ("stuck", "is in")


def _odd(stacks: Mapping[int, tuple[str, ...]], spinning: Collection[int]) -> list[int]:
    """Return the ranks that, at one moment, are not where the others wait."""
    busy = [index for index, stack in stacks.items() if not _waits(stack)]
    for ranks in ([index for index in busy if index not in spinning], busy):
        if 0 < len(ranks) <= len(stacks) / 2:
            return ranks
    for common, count in Counter(stacks.values()).most_common(1):
        if count > len(stacks) / 2 and not _loads(common):
            # Which line is the next to need a result from the device depends on the rank, as when one alone logs.
            apart = [index for index, stack in stacks.items() if stack != common and not SYNC_MARK.search(stack[0])]
            return [index for index in apart if index not in spinning or not DEVICE_WAIT.match(stacks[index][0])]
    return []


def _spins(view: RankView) -> bool:
    """A thread that waits for its device uses a whole CPU, and stays in one call."""
    stacks = {(stack[0].rpartition(":")[0], *stack[1:]) for stack in view.samples if stack}
    is_awake = view.state == "running" or (not view.processes[1:] and (view.cpu_percent or 0) >= 50)
    return len(stacks) == 1 and is_awake and not _loads(view.usual_stack)


def _always_waits(view: RankView) -> bool:
    return bool(view.samples) and all(map(_waits, view.samples))


def _waits(stack: Stack) -> bool:
    is_in_a_collective = any(COLLECTIVE.search(frame) or DEVICE_WAIT.match(frame) for frame in stack)
    return is_in_a_collective or bool(stack and SYNC_MARK.search(stack[0]) and not _loads(stack))


def _loads(stack: Stack) -> bool:
    return any(LOADER in frame for frame in stack)


def _place(stack: Stack) -> str:
    """Name the call into torch, if there is one, rather than a line within it."""
    outer = max((number for number, frame in enumerate(stack) if "(torch/" in frame), default=-1)
    if not 0 <= outer < len(stack) - 1:
        return stack[0]
    called = next(frame for frame in reversed(stack[: outer + 1]) if "c10d_logger" not in frame or frame == stack[0])
    return stack[outer + 1] if _loads(stack) else f"{called.partition(' (')[0]} from {stack[outer + 1]}"
