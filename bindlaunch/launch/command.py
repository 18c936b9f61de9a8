"""Turn a process into a rank: this one for `exec`, or a forked one for `run`."""

from __future__ import annotations

import errno
import os
import signal
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import NoReturn

from bindlaunch import processes
from bindlaunch.errors import LaunchError
from bindlaunch.messages import encoded
from bindlaunch.options.placement import Binder
from bindlaunch.options.supervision import KEY_VARIABLE, Supervision
from bindlaunch.policies.binders import binder_words
from bindlaunch.policies.plan import Plan, RankPlan
from bindlaunch.system.binding import binding_calls
from bindlaunch.system.limits import lowering_calls, raise_limits
from bindlaunch.system.programs import NOT_EXECUTABLE, NOT_FOUND, find_program
from bindlaunch.userfile import absolute


def inherited_environment() -> dict[str, str]:
    """Return our variables without the job's key, and the one that Python adds for itself under the C locale."""
    env = dict(os.environ)
    env.pop(KEY_VARIABLE, None)
    env.pop("BINDLAUNCH_FOLLOW", None)  # within a followed job, our ranks are ours to bind
    if env.get("LC_CTYPE") in ("C.UTF-8", "C.utf8", "UTF-8") and (at_start := processes.environment(os.getpid())):
        del env["LC_CTYPE"]
        env.update({name: at_start[name] for name in at_start.keys() & {"LC_CTYPE"}})
    return env


def restore_signals() -> None:
    """Undo what Python did at its start. A signal that was ignored before that stays ignored."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


class RankCommand:
    """All that a process needs to become a rank, worked out before the fork."""

    def __init__(self, rank: RankPlan, binder: Binder, env: Mapping[str, str]) -> None:
        self.rank, self._binding = rank, binding_calls(rank, binder)
        words = [*binder_words(rank, binder), *rank.argv]
        self._program = program = words[0]
        self._argv = list(map(encoded, words))
        self._path = _located(program)
        self.env = {**env, "PWD": absolute(rank.folder)} if rank.folder else env
        self._env = {_encoded(name): _encoded(value) for name, value in self.env.items()}
        if rank.folder and not os.path.isdir(rank.folder):
            raise LaunchError(
                f"cannot start {rank.name}: its folder {rank.folder} has been deleted",
                remedy="leave it in place while the job runs",
            )

    def become(self) -> NoReturn:
        rank = self.rank
        try:
            for call in self._binding:
                call()
        except OSError as error:
            raise LaunchError(
                f"cannot put {rank.name} in its place: {error.strerror}",
                remedy="if this container forbids binding, use --cpu off --mem off",
            ) from error
        try:
            if rank.folder:
                os.chdir(rank.folder)
        except OSError as error:
            raise LaunchError(f"cannot enter {rank.folder}, the folder of {rank.name}: {error.strerror}") from error
        try:
            self._exec()
        except OSError as error:
            missing = error.errno == errno.ENOENT
            hint = "; check its #! line and its line ends" if missing and os.path.exists(self._path) else ""
            status = NOT_FOUND if missing else NOT_EXECUTABLE
            raise LaunchError(f"cannot run {self._program}: {error.strerror}{hint}", status) from error

    def _exec(self) -> NoReturn:
        try:
            os.execve(self._path, self._argv, self._env)
        except OSError as error:
            if error.errno != errno.ENOEXEC or _is_binary(self._path):
                raise
        # As in a shell, a script without a #! line is the shell's.
        os.execve("/bin/sh", [b"sh", encoded(self._path), *self._argv[1:]], self._env)


_encoded = lru_cache(4096)(encoded)  # the ranks have most of their variables in common


@cache
def _located(program: str) -> str:
    return program if "/" in program else absolute(find_program(program) or program)


def _is_binary(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" in file.read(80)


def become(plan: Plan, supervision: Supervision) -> NoReturn:
    """Exec the plan's one rank. Its pid, its open descriptors (PMI_FD) and its signals are ours."""
    (rank,) = plan.ranks
    raise_limits(supervision.ulimit)
    for lower in lowering_calls(supervision.ulimit):
        lower()
    restore_signals()
    RankCommand(rank, plan.binder, {**inherited_environment(), **rank.env}).become()
