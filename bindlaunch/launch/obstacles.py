"""What the system can deny a launch at any step, as errors that name the cause."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator

from bindlaunch.errors import LaunchError


def absolute(path: str) -> str:
    try:
        return os.path.abspath(path)
    except FileNotFoundError as error:
        raise LaunchError("the working folder has been deleted", remedy="change to one that exists") from error


@contextlib.contextmanager
def system_limits(attempt: str) -> Iterator[None]:
    """Any call can run out of descriptors, processes or memory."""
    try:
        yield
    except OSError as error:
        is_limit = error.errno in (errno.EMFILE, errno.EAGAIN, errno.ENOMEM)
        raise LaunchError(f"{attempt}: {error.strerror}", remedy="see `ulimit -a`" if is_limit else "") from error
