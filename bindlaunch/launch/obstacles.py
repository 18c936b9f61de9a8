"""What the system can deny a launch at any step, as errors that name the cause."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator

from bindlaunch.errors import LaunchError


@contextlib.contextmanager
def system_limits(attempt: str) -> Iterator[None]:
    """Any call can run out of descriptors, processes or memory."""
    try:
        yield
    except OSError as error:
        is_limit = error.errno in (errno.EMFILE, errno.EAGAIN, errno.ENOMEM)
        raise LaunchError(f"{attempt}: {error.strerror}", remedy="see `ulimit -a`" if is_limit else "") from error
