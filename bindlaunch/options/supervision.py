"""How a job is to be supervised. The fields are the options of the same names; times are in seconds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

STDOUT, STDERR = 1, 2  # also the bits of --tee and --redirects
TIMED_OUT = 124
FAILURE_FILE = "BINDLAUNCH_FAILURE_FILE"


class Supervision(NamedTuple):
    grace: float | None = None
    failure_grace: float | None = None
    on_failure: str = "stop"
    max_restarts: int = 0
    timeout: float | None = None
    hang_timeout: float | None = None
    signals_to_handle: tuple[int, ...] = ()
    stdin_rank: int | None = None
    label: bool = False
    log_dir: str | None = None
    local_ranks_filter: frozenset[int] | None = None
    tee: Mapping[int | None, int] | None = None  # streams by local rank; None stands for every rank
    redirects: Mapping[int | None, int] | None = None
    log_line_prefix_template: str | None = None
    duplicate_stdout_filters: tuple[str, ...] = ()
    duplicate_stderr_filters: tuple[str, ...] = ()
    stage: tuple[str, ...] = ()
    ulimit: tuple[tuple[str, int | None], ...] = ()
    detach: bool = False

    @property
    def grace_s(self) -> float:
        return 30.0 if self.grace is None else self.grace

    @property
    def keeps_logs(self) -> bool:
        return bool(self.log_dir or any((self.tee or {}).values()) or any((self.redirects or {}).values()))

    @property
    def relays(self) -> bool:
        return bool(self.keeps_logs or self.label or self.hang_timeout or self.local_ranks_filter is not None)

    @property
    def dumps_stacks(self) -> bool:
        return bool(self.hang_timeout) or self.on_failure == "stacks"
