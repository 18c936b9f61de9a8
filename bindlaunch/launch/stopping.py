"""Stop a job from the top down, so that the ranks can save and what they leave at work can finish.

A signal is for a rank's program, which is below its shells and wrappers and above its helpers. A process that has been
asked to end keeps its helpers for as long as it lives.
"""

from __future__ import annotations

import os
from collections.abc import Collection
from signal import SIGCONT, SIGINT, SIGTERM, SIGUSR1, SIGUSR2

from bindlaunch import processes
from bindlaunch.job.local import AskToEnd
from bindlaunch.launch.leftovers import IDLE_S, LOOK_EVERY_S, WorkWatch
from bindlaunch.launch.loop import Loop
from bindlaunch.launch.tree import ProcessTree, signal_each
from bindlaunch.processes import Process

SHELLS = ("sh", "ash", "bash", "busybox", "csh", "dash", "fish", "ksh", "mksh", "tcsh", "zsh")
BROADCASTERS = ("timeout",)  # they pass a signal on to their whole process group, helpers included


class Stopper:
    def __init__(
        self, loop: Loop, tree: ProcessTree, order: AskToEnd, followed: Collection[int], schedulers: Collection[int]
    ) -> None:
        """Ask the ranks to end, or the workers that a followed target has started.

        MindSpore's scheduler waits in native code, where Python does not act on INT.
        """
        self._loop, self._tree, self._spares_work = loop, tree, order.spares_work
        ranks, everyone = set(tree.running), tree.everyone()
        if followed:  # a target without a handler comes last: its death would interrupt the workers of mp.spawn
            ranks = {*followed, *(each.pid for each in everyone if each.pid in ranks and catches(each, SIGTERM))}
        self._groups, self._are_our_children = frozenset(ranks), not followed
        self._asked: set[tuple[int, int]] = set()
        self._earlier = {each.pid for each in everyone}
        self._has_handler = False  # one that was asked can have started a process to save
        self._watches: dict[int, WorkWatch] = {}
        for process in everyone:
            if process.pid in ranks:
                self._ask(process, SIGTERM if order.number == SIGINT and process.pid in schedulers else order.number)
        signal_each([each for each in everyone if each.state == "T"], SIGCONT)  # or it would never see its signal
        tree.on_reaped = self._go_on
        self._go_on()

    def _go_on(self) -> None:
        """Ask the orphans whose rank has gone. One that has left its rank's group may serve any, and comes last."""
        if self._tree.on_reaped != self._go_on:
            return
        everyone = self._tree.everyone()
        orphans = [each for each in everyone if each.parent == os.getpid() and not self._was_asked(each)]
        # One that ignores TERM, as multiprocessing's resource tracker does, may be waiting for the rest to end.
        busy = {each.group for each in self._still_ending() if each.pid in self._groups or not ignores(each, SIGTERM)}
        free = [each for each in orphans if each.group in self._groups and each.group not in busy]
        due = free or ([] if busy else orphans)
        asked = [orphan for orphan in due if not self._is_spared(orphan)]
        for orphan in asked:
            self._ask(orphan, SIGTERM)
        if asked != due or not self._are_our_children:  # no signal tells of the end of a followed worker
            self._loop.call_later(self._go_on, LOOK_EVERY_S)
        elif free and all(ignores(each, SIGTERM) for each in free):
            self._go_on()

    def _is_spared(self, orphan: Process) -> bool:
        """A saver that was started on the signal, or a filter of the rank's output, may pause. Others may not."""
        if not self._spares_work or orphan.pid in self._tree.running:
            return False
        may_pause = (self._has_handler and orphan.pid not in self._earlier) or _reads_a_pipe(orphan, os.getpid())
        if not may_pause and (catches(orphan, SIGTERM) or ignores(orphan, SIGTERM)):
            return False
        watch = self._watches.setdefault(orphan.pid, WorkWatch())
        return watch.idle_s([orphan, *processes.descendants(orphan.pid)]) < (IDLE_S if may_pause else LOOK_EVERY_S)

    def _still_ending(self) -> list[Process]:
        """Each is looked up by itself: a walk down the tree misses a process whose parent dies meanwhile."""
        found = filter(None, (processes.describe(pid) for pid, _ in self._asked))
        return [each for each in found if self._was_asked(each) and processes.is_alive(each)]

    def _ask(self, top: Process, number: int) -> None:
        for process, chosen in first_to_stop(top, number).items():
            self._has_handler |= catches(process, chosen)
            if number != SIGCONT and not self._was_asked(process):
                signal_each([process], chosen)
            self._asked.add((process.pid, process.start_ticks))
        self._asked.add((top.pid, top.start_ticks))

    def _was_asked(self, process: Process) -> bool:
        return (process.pid, process.start_ticks) in self._asked


def programs(top: Process) -> tuple[list[Process], list[Process]]:
    """Return the wrappers from `top` down, and the programs that they run."""
    wrappers, found, waiting = [], [], [top]
    for process in waiting:
        children = [child for child in processes.children(process.pid) if child.state != "Z"]
        if children and _is_wrapper(process):
            wrappers.append(process)
            waiting += children
        else:
            found.append(process)
    return wrappers, found


def first_to_stop(top: Process, number: int) -> dict[Process, int]:
    """Return who is to hear that the job stops on this signal, and by which one."""
    wrappers, found = programs(top)
    # A `tee` behind the trainer, or a server that its shell put in the background, is a helper too.
    found = [each for each in found if not _is_filter(each, top)] or found
    saving = [each for each in found if catches(each, SIGTERM) and not ignores(each, SIGINT)]
    # A wrapper ends too, or it would run its next command. On INT, Python's would kill its child.
    for_wrappers = SIGTERM if number == SIGINT else number
    return {
        **{each: _stop_signal(each, for_wrappers) for each in wrappers if each.name not in BROADCASTERS},
        **{each: _stop_signal(each, for_wrappers if _is_shell(each) else number) for each in saving or found},
    }


def ready_for(top: Process, number: int) -> list[Process]:
    """Return who would handle this signal, and not die of it."""
    if processes.read(top.pid, "cmdline") == processes.read(os.getpid(), "cmdline"):
        return []  # forked, and not yet a rank
    wrappers, found = programs(top)
    return [each for each in wrappers if catches(each, number)][:1] or [each for each in found if catches(each, number)]


def catches(process: Process, number: int) -> bool:
    """A signal that is blocked, or awaited with sigwait, is handled as well."""
    is_blocked = _in_mask(process, "SigBlk", number) and not _is_shell(process)  # a shell blocks all around a fork
    return _in_mask(process, "SigCgt", number) or is_blocked or "sigtimedwait" in processes.read(process.pid, "wchan")


def ignores(process: Process, number: int) -> bool:
    return _in_mask(process, "SigIgn", number)


def _in_mask(process: Process, name: str, number: int) -> bool:
    mask = processes.read(process.pid, "status").partition(f"\n{name}:")[2].split(maxsplit=1)
    return bool(mask and int(mask[0], 16) >> (number - 1) & 1)


def _stop_signal(process: Process, number: int) -> int:
    prefers_it = number in (SIGUSR1, SIGUSR2) or not catches(process, SIGTERM)
    return number if prefers_it and catches(process, number) else SIGTERM


def _is_shell(process: Process) -> bool:
    return os.path.basename(processes.link(process.pid, "exe")) in SHELLS  # a script's process has the script's name


def _is_wrapper(process: Process) -> bool:
    """Any other wrapper is known by doing nothing but wait for a child, with no plan of its own for TERM."""
    if _is_shell(process) or process.name in BROADCASTERS:
        return True
    return processes.read(process.pid, "wchan") in ("do_wait", "kernel_wait4") and not catches(process, SIGTERM)


def _is_filter(process: Process, top: Process) -> bool:
    return _reads_a_pipe(process, top.pid) and not (catches(process, SIGTERM) or catches(process, SIGINT))


def _reads_a_pipe(process: Process, above: int) -> bool:
    source = processes.link(process.pid, "fd/0")
    return source.startswith("pipe:") and source != processes.link(above, "fd/0")
