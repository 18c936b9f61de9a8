"""Which ranks hold up a job's collectives, by PyTorch's flight recorder.

A rank that waits in one group falls behind in its others, so most late ranks are victims. The culprits are the ranks
that others wait for and that wait for nobody, and those whose record stopped while their peers went on.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Optional

from bindlaunch.errors import InputError, counted
from bindlaunch.idlist import parse_ids
from bindlaunch.job.cause import Cause
from bindlaunch.job.codec import typed

# A rank can finish one of these only once every member's device has begun it.
NEEDS_ALL = re.compile(r"_?(all_?(reduce|gather|to_?all)|reduce_scatter|barrier)")
REMEDIES = {
    "mismatch": "make all ranks call the same collectives, in one order and with equal shapes",
    "missing-collective": "look at its stack and its log: it is stuck elsewhere, or has skipped the call",
    "stalled": "look at its log and its device: an error there ends the record",
    "unresponsive": "look at its log and its node: it has died or is frozen, or its dump was not copied",
}


class Call(NamedTuple):
    number: int  # within its group
    name: str
    state: str  # scheduled, started or completed


class Progress(NamedTuple):
    """How far a rank has come in one process group."""

    group: str
    members: str  # as "0-3,8"; empty if the dump does not say
    enqueued: int = 0
    completed: int = 0
    calls: Sequence[Call] = ()  # those around the first unfinished one; without any, the two numbers may count sends


class Dump(NamedTuple):
    """What the verdict needs of one rank's dump."""

    groups: Sequence[Progress]
    peers: Sequence[int] = ()  # the other ends of its unfinished sends and receives
    oldest: Optional[str] = None  # the group of its oldest unfinished call
    is_moving: bool = False  # the rank made a call while the dumps were taken


_Groups = Mapping[str, Mapping[int, Progress]]
_Found = dict[int, tuple[str, str]]  # each rank's kind and text


def typed_dumps(plain: object) -> Mapping[int, Dump]:
    """Return the dumps that a node has sent, or none if they are of another form."""
    try:
        dumps: Mapping[int, Dump] = typed(plain or {}, Mapping[int, Dump])
        for members in {each.members for dump in dumps.values() for each in dump.groups}:
            parse_ids(members)
    except (ValueError, InputError):
        return {}
    return dumps


def recorded_culprits(dumps: Mapping[int, Dump], hosts: Mapping[int, str]) -> list[Cause]:
    """`hosts` has the job's ranks, as far as they are known."""
    if any(dump.is_moving for dump in dumps.values()):
        return []
    groups: dict[str, dict[int, Progress]] = {}
    for rank, dump in sorted(dumps.items()):
        for progress in dump.groups:
            groups.setdefault(progress.group, {})[rank] = progress
    for rank in dumps if "0" in groups else ():  # the default group
        groups["0"].setdefault(rank, Progress("0", ""))
    stalled, overtaken = _overtaken(groups)
    late, waiting = _late(dumps, groups, stalled)
    idle = {rank: found for rank, found in late.items() if dumps[rank].oldest is None}
    found = (
        _mismatched(groups)
        or {**_without_dump(dumps, groups, hosts, late, stalled), **idle, **stalled}
        or {rank: each for rank, each in late.items() if not waiting[rank]}
        or _not_started(groups)
        or overtaken
        or _in_a_cycle(late, groups, waiting)
    )
    return [
        Cause(rank, hosts.get(rank), kind, f"{text}, by the flight recorder", False, remedy=REMEDIES[kind])
        for rank, (kind, text) in sorted(found.items(), key=lambda item: (item[1][0] == "unresponsive", item[0]))
    ]


def _unfinished(progress: Progress) -> list[Call]:
    return [call for call in progress.calls if call.number > progress.completed]


def _mismatched(groups: _Groups) -> _Found:
    found = _Found()
    for group, members in groups.items():
        names: dict[int, dict[int, str]] = {}
        for rank, progress in members.items():
            for call in progress.calls:
                names.setdefault(call.number, {})[rank] = call.name
        for number, by_rank in sorted(names.items()):
            (usual, count), *rarer = Counter(by_rank.values()).most_common()
            for rank in (rank for rank, name in by_rank.items() if name != usual):
                where = f"collective {number} of group {group}"
                found[rank] = "mismatch", f"called {by_rank[rank]} as {where}, and {counted(count, 'other')} {usual}"
            if rarer:
                break
    return found


def _overtaken(groups: _Groups) -> tuple[_Found, _Found]:
    """Return the ranks that lack the end of a collective which a peer has finished: the sure ones, and all.

    After an error on the device, the watchdog notes no more ends. But a peer that dies within a collective can also
    leave it finished on some ranks only, so one such collective is not enough.
    """
    counts, found = Counter[int](), _Found()
    for group, members in groups.items():
        most = max((each.enqueued for each in members.values() if each.calls), default=0)
        done = max((each.completed for each in members.values() if each.completed <= most), default=0)
        lacked = {
            rank: calls
            for rank, each in members.items()
            if (calls := [call for call in _unfinished(each) if call.number <= done and NEEDS_ALL.match(call.name)])
        }
        for rank, calls in lacked.items():
            if len(lacked) <= len(members) / 2:
                counts[rank] += len(calls) + (calls[0].number > members[rank].completed + 1)
                what = f"collective {calls[0].number} of group {group} ({calls[0].name})"
                found.setdefault(rank, ("stalled", f"never saw the end of {what}, which its peers have finished"))
    return {rank: each for rank, each in found.items() if counts[rank] > 1}, found


def _late(dumps: Mapping[int, Dump], groups: _Groups, stalled: _Found) -> tuple[_Found, "Counter[int]"]:
    """Return the ranks that others wait for, and for each rank how many it waits for."""
    late, waiting = _Found(), Counter[int]()
    for group, ahead, behind in _gaps(groups, stalled):
        leader = max(ahead, key=lambda rank: groups[group][rank].enqueued)
        waiting.update(dict.fromkeys(ahead, len(behind)))
        for rank, enqueued in behind.items():
            number = max(enqueued, groups[group][leader].completed) + 1
            name = next((f" ({call.name})" for call in groups[group][leader].calls if call.number == number), "")
            text = f"never began collective {number} of group {group}{name}, as {counted(len(ahead), 'other')} did"
            late.setdefault(rank, ("missing-collective", text))
    for rank, dump in dumps.items():
        for peer in dump.peers if rank not in stalled else ():
            waiting[rank] += 1
            if peer in dumps and rank not in dumps[peer].peers:
                late.setdefault(peer, ("missing-collective", f"never answered a send or receive of rank {rank}"))
    return late, waiting


def _gaps(groups: _Groups, stalled: _Found) -> Iterator[tuple[str, list[int], dict[int, int]]]:
    """Yield the groups in which some members wait in a collective that the others have not begun."""
    for group, members in groups.items():
        waiters = {rank: each.enqueued for rank, each in members.items() if _unfinished(each) and rank not in stalled}
        most = max(waiters.values(), default=0)
        counts = {rank: each.enqueued if each.calls or each.enqueued <= most else 0 for rank, each in members.items()}
        if behind := {rank: count for rank, count in counts.items() if count < most}:
            fewest = min(behind.values())
            yield group, [rank for rank, count in waiters.items() if count > fewest], behind


def _without_dump(
    dumps: Mapping[int, Dump], groups: _Groups, hosts: Mapping[int, str], late: _Found, stalled: _Found
) -> _Found:
    """Return the ranks without a dump that alone can explain a wait, unless most dumps are lacking."""
    lacking, needed = dict[Optional[str], set[int]](), set[int]()
    for group, members in groups.items():
        listed = next((each.members for each in members.values() if each.members), "")
        lacking[group] = {rank for rank in (parse_ids(listed) or (hosts if group == "0" else ())) if rank not in dumps}
    explained = {group for group, _, _ in _gaps(groups, stalled)}
    for group, members in groups.items():
        if group not in explained and stalled.keys().isdisjoint(members):
            # A call that is only queued behind one in another group tells nothing.
            for oldest in {dumps[rank].oldest for rank, each in members.items() if _unfinished(each)}:
                needed |= lacking[group] & lacking.get(oldest, set())
    if not (needed or late or stalled):  # in a pipeline, most ranks that a neighbour waits for are victims themselves
        needed = {peer for dump in dumps.values() for peer in dump.peers if peer not in dumps}
    absent = (hosts.keys() - dumps.keys()).union(*lacking.values())
    if len(absent) == 1 and dumps and not (late or stalled):
        return dict.fromkeys(absent, ("unresponsive", "alone wrote no dump"))
    is_minority = len(absent) <= len(dumps) / 3
    return dict.fromkeys(needed if is_minority else (), ("unresponsive", "wrote no dump, and others wait for it"))


def _not_started(groups: _Groups) -> _Found:
    """With TORCH_NCCL_ENABLE_TIMING, a dump tells whether the device has started a call."""
    found, started = _Found(), set[int]()
    for group, members in groups.items():
        states = {rank: calls[0] for rank, each in members.items() if (calls := _unfinished(each))}
        running = {rank for rank, call in states.items() if call.state == "started"}
        started |= running
        for rank, call in states.items() if running else ():
            text = f"has a device that never started collective {call.number} of group {group} ({call.name})"
            found.setdefault(rank, ("stalled", text))
    return {rank: each for rank, each in found.items() if rank not in started}


def _in_a_cycle(late: _Found, groups: _Groups, waiting: "Counter[int]") -> _Found:
    """Every late rank waits for another. Return those that the most ranks wait for, if they are the fewer."""
    awaited = Counter[int]()
    for _, ahead, behind in _gaps(groups, {}):
        awaited.update(dict.fromkeys(behind, len(ahead)))
    most = max(awaited.values(), default=0)
    named = {rank: late[rank] for rank, count in awaited.items() if count == most}
    return named if len(named) <= len(waiting) / 2 else {}
