"""Stop a job from the top down. A process that has been asked to end keeps its helpers for as long as it lives."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from signal import SIGCONT, SIGTERM

from bindlaunch import processes
from bindlaunch.launch.process.listeners import catches, first_to_stop, ignores
from bindlaunch.launch.process.signalling import signal_each
from bindlaunch.processes import Process


class Descent:
    def __init__(
        self,
        ranks: Collection[int],
        number: int,
        descendants: Callable[[], list[Process]],
        followed: Collection[int] = (),
    ) -> None:
        """Ask the ranks, by their pids, to end. With SIGCONT, they have been asked by somebody else."""
        self._descendants, everyone = descendants, descendants()
        if followed:  # a target without a handler comes last: its death would interrupt the workers of mp.spawn
            ranks = {*followed, *(each.pid for each in everyone if each.pid in ranks and catches(each, SIGTERM))}
        self._groups = frozenset(ranks)
        self._asked: set[tuple[int, int]] = set()
        for process in everyone:
            if process.pid in ranks:
                self._ask(process, number)
        signal_each([each for each in everyone if each.state == "T"], SIGCONT)  # or it would never see its signal
        self.go_on()

    def go_on(self) -> None:
        """Ask the orphans whose rank has gone. One that has left its rank's group may serve any, and comes last."""
        everyone = self._descendants()
        orphans = [each for each in everyone if each.parent == os.getpid() and not self._was_asked(each)]
        # One that ignores TERM, as multiprocessing's resource tracker does, may be waiting for the rest to end.
        busy = {each.group for each in self._still_ending() if each.pid in self._groups or not ignores(each, SIGTERM)}
        free = [each for each in orphans if each.group in self._groups and each.group not in busy]
        for orphan in free or (() if busy else orphans):
            self._ask(orphan, SIGTERM)
        if free and all(ignores(each, SIGTERM) for each in free):
            self.go_on()

    def _still_ending(self) -> list[Process]:
        """Each is looked up by itself: a walk down the tree misses a process whose parent dies meanwhile."""
        found = filter(None, (processes.describe(pid) for pid, _ in self._asked))
        return [each for each in found if self._was_asked(each) and processes.is_alive(each)]

    def _ask(self, top: Process, number: int) -> None:
        for process, chosen in first_to_stop(top, number).items():
            if number != SIGCONT and not self._was_asked(process):
                signal_each([process], chosen)
            self._asked.add((process.pid, process.start_ticks))
        self._asked.add((top.pid, top.start_ticks))

    def _was_asked(self, process: Process) -> bool:
        return (process.pid, process.start_ticks) in self._asked
