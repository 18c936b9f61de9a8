"""Which rank holds up the others. Pure."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from bindlaunch.errors import counted
from bindlaunch.job.cause import Cause
from bindlaunch.job.stacks import RankView, Stack

# A device runs its collectives later than Python asks for them, so a rank also waits in backward and in synchronize.
WAITING = re.compile(
    r"\(torch/distributed/(distributed_c10d|_functional_collectives|rendezvous)\.py|\(deepspeed/comm/"
    r"|\(mindspore/communication/|\(horovod/|^_engine_run_backward |^(\w+\.)?synchronize \("
)
LOADER = "(torch/utils/data/dataloader.py:"
FEWEST_SIGHTINGS = 4


def suspect(views: Sequence[RankView]) -> Cause | None:
    """Return the rank that is stopped, has left, or is time and again not where the others wait."""
    ranks = [view for view in views if isinstance(view.rank, int)]
    running = [view for view in ranks if view.processes]
    stopped = [view for view in running if view.state == "stopped"]
    if 0 < len(stopped) < len(running):  # Ctrl-Z stops them all
        pid = next(process.pid for process in stopped[0].processes if process.state == "stopped")
        text = f"has a process that a signal or a debugger has stopped; `kill -CONT {pid}` lets it go on"
        return Cause(stopped[0].rank, stopped[0].host, "stopped", text, True)
    left = [view for view in ranks if view.status == 0]
    if left and running and all(view.samples and all(map(_waits, view.samples)) for view in running):
        return Cause(left[0].rank, left[0].host, "early-exit", "left with status 0, and the others wait", False)
    return _odd_one([view for view in running if view.usual_stack])


def _odd_one(ranks: list[RankView]) -> Cause | None:
    rounds = list(zip(*(view.samples for view in ranks)))
    sightings = Counter(
        index for stacks in rounds for index in _odd({n: tuple(stack) for n, stack in enumerate(stacks) if stack})
    )
    most = max(sightings.values(), default=0)
    # In a sound job each rank is the last now and then.
    named = [index for index, count in sightings.most_common() if count > most / 3]
    if most < FEWEST_SIGHTINGS or len(named) > len(ranks) / 2:
        return None
    odd, apart = ranks[named[0]], set(named)
    theirs = Counter(tuple(view.usual_stack) for index, view in enumerate(ranks) if index not in apart)
    stack, (common, waiting) = odd.usual_stack, theirs.most_common(1)[0]
    if len({tuple(each) for each in odd.samples if each}) > 1 and not _loads(stack):
        kind, doing = "straggler", "is still at work in"
    elif _loads(stack):
        kind, doing = "loader", "waits for its data loader in"
    else:
        kind, doing = ("mismatch", "waits elsewhere, in") if _waits(stack) else ("stuck", "is in")
    text = f"{doing} {_place(stack)}, with {counted(waiting, 'other')} waiting in {_place(common)}"
    alike = f"; {counted(len(named) - 1, 'more rank')} stood apart too" if named[1:] else ""
    return Cause(odd.rank, odd.host, kind, f"{text} ({most} of {len(rounds)} samples){alike}", False)


def _odd(stacks: Mapping[int, tuple[str, ...]]) -> list[int]:
    """Return the ranks that, at one moment, are not where the others wait."""
    busy = [index for index, stack in stacks.items() if not _waits(stack)]
    if 0 < len(busy) <= len(stacks) / 2:
        return busy
    for common, count in Counter(stacks.values()).most_common(1):
        if count > len(stacks) / 2 and not _loads(common):
            return [index for index, stack in stacks.items() if stack != common]
    return []


def _waits(stack: Stack) -> bool:
    return any(map(WAITING.search, stack))


def _loads(stack: Stack) -> bool:
    return any(LOADER in frame for frame in stack)


def _place(stack: Stack) -> str:
    """Name the call into torch, if there is one, rather than a line within it."""
    outer = max((number for number, frame in enumerate(stack) if "(torch/" in frame), default=-1)
    if not 0 <= outer < len(stack) - 1:
        return stack[0]
    called = next(frame for frame in reversed(stack[: outer + 1]) if "c10d_logger" not in frame or frame == stack[0])
    return stack[outer + 1] if _loads(stack) else f"{called.partition(' (')[0]} from {stack[outer + 1]}"
