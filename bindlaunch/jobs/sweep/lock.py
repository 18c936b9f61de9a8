"""The lock on a sweep, a trial or a search's journal."""

from __future__ import annotations

import errno
import fcntl
import os
import time
from functools import cache

from bindlaunch import userfile
from bindlaunch.messages import say


class Lock:
    """The kernel drops it when its holders end, however they do, so it is never stale."""

    def __init__(self, path: str) -> None:
        with userfile.os_errors(f"cannot create {path}"):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)

    def take(self, shared: bool = False, patience_s: float = 0.0) -> bool:
        deadline = time.monotonic() + patience_s
        while True:
            try:
                fcntl.flock(self._descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                return True
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    _warn_of_no_locks()
                    return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.02)

    def release(self) -> None:
        """Unlock first: the supervisors of other trials have forked with copies of the descriptor."""
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        except OSError:
            _warn_of_no_locks()
        os.close(self._descriptor)


@cache
def _warn_of_no_locks() -> None:
    say("this file system has no locks, so nothing keeps two sweeps from running the same trial")
