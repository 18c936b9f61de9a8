"""`--rank-dir` and `--stage` as an observer: the ranks' folders are made ready before they first run in them."""

from __future__ import annotations

import os
from functools import partial

from bindlaunch.errors import LaunchError
from bindlaunch.job.events import Ended, Start
from bindlaunch.job.local import Action
from bindlaunch.launch.observer import Context, Observer, Seen
from bindlaunch.system.rankdir import fill_folders, lock_folders


class RankFolders(Observer):
    def __init__(self, context: Context) -> None:
        self._context = context
        self._locks: list[int] | None = None

    def see(self, record: Seen) -> None:
        # Where the nodes have no numbers of their own, another may get these ranks next, and so their folders.
        if isinstance(record, Ended) and not self._context.spec.rules.terms.is_numbered:
            self._release()

    async def before(self, action: Action) -> None:
        if not isinstance(action, Start) or self._locks is not None:
            return
        context, plan = self._context, self._context.workers.plan
        folders = [rank.folder or "" for rank in plan.ranks]
        self._locks = lock_folders(folders)
        fill = partial(fill_folders, folders, plan.stage)
        if (notes := await context.forks.call(fill, list[str], unless=context.is_stopping)) is None:
            self._release()
            if not context.is_stopping():
                raise LaunchError(
                    "the process that prepares the ranks' folders cannot start, or has died", remedy="see `ulimit -a`"
                )
        for note in notes or ():
            context.output.say(note)

    def _release(self) -> None:
        for lock in self._locks or ():
            os.close(lock)
        self._locks = None
