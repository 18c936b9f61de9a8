"""This node's ranks in one attempt: start them through a spawner, and gather what is known of their ends."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial

from bindlaunch.environment.supervision import RESTART_COUNT, attempt_variables
from bindlaunch.errors import LaunchError, system_limits
from bindlaunch.idlist import whole_number
from bindlaunch.job import local
from bindlaunch.job.cause import Ending
from bindlaunch.job.events import RankProcess, exit_status, signal_name
from bindlaunch.job.spec import JobSpec
from bindlaunch.launch.command import RankCommand, inherited_environment
from bindlaunch.launch.loop import Loop
from bindlaunch.launch.output.debugger import with_debugger
from bindlaunch.launch.output.relay import OUTPUT_DESCRIPTORS, Output
from bindlaunch.launch.output.text import last_lines, recorded_exception
from bindlaunch.launch.spawn import Spawner
from bindlaunch.launch.tree import ProcessTree
from bindlaunch.masking import masked_text, secret_values
from bindlaunch.policies.plan import RankPlan
from bindlaunch.system import kernel
from bindlaunch.topology.grant import Cgroups
from bindlaunch.topology.source import LiveSource, Source
from bindlaunch.userfile import absolute

KEPT_LINES = 5
AT_ONCE = 8  # ranks that are started between two turns of the loop
Variables = Callable[[RankPlan], Mapping[str, str]]


class Worker:
    """The process of one rank in one attempt."""

    def __init__(self, rank: RankPlan, pid: int, error_file: str = "") -> None:
        self.rank, self.pid, self.error_file = rank, pid, error_file
        self.id = rank.helper or rank.rank
        self.started = time.time()
        self.ended: float | None = None
        self.returncode: int | None = None  # negative for a signal
        self.peak_memory_bytes: int | None = None

    @property
    def status(self) -> int | None:
        return None if self.returncode is None else exit_status(self.returncode)


class Workers:
    def __init__(
        self, spec: JobSpec, loop: Loop, tree: ProcessTree, output: Output, hear: Callable[[local.Event], None]
    ) -> None:
        self._supervision, self._loop, self._tree, self._output, self._hear = spec.supervision, loop, tree, output, hear
        self.inherited = inherited_environment()
        self.plan = spec.plan  # with the numbers of the latest attempt
        self.all: list[Worker] = []  # of that attempt
        self.followed: Callable[[], list[Worker]] = list  # those that a followed target has started
        self._scratch: str | None = None
        self._kill_on_close: list[int] = []
        self._oom_counter = oom_counter(LiveSource())
        self._oom_kills_before: int | None = None

    async def start(
        self,
        spawner: Spawner,
        attempt: int,
        is_last: bool,
        variables: Variables,
        is_wanted: Callable[[], bool],
    ) -> None:
        """`variables` are further ones for a rank."""
        self._oom_kills_before = oom_kills(LiveSource(), self._oom_counter)
        while self._kill_on_close:
            os.close(self._kill_on_close.pop())
        with system_limits("cannot start the ranks"):
            try:
                await spawner.begin(self.plan, is_last)
                ranks = (*self.plan.helpers, *self.plan.ranks)
                for first in range(0, len(ranks), AT_ONCE):
                    if is_wanted():
                        await self._start(spawner, ranks[first : first + AT_ONCE], attempt, variables)
                        await self._loop.sleep(0)
                await spawner.confirm()
            finally:
                spawner.end()

    async def _start(self, spawner: Spawner, ranks: Sequence[RankPlan], attempt: int, variables: Variables) -> None:
        """After each fork we pay again for every page that we touch, so all else is done before the forks or after."""
        prepared = [self._command(rank, attempt, variables(rank)) for rank in ranks]
        chosen, before = self._supervision.output.stdin_rank, len(self.all)
        readers = [self.plan.ranks[0]] if chosen is None else [r for r in self.plan.ranks if r.local_rank == chosen]
        try:
            with contextlib.ExitStack() as ends:
                pipes = [ends.enter_context(self._output.pipes(each.rank, attempt, each.env)) for each, _ in prepared]
                for rank, (command, error_file), streams in zip(ranks, prepared, pipes):
                    pid = await spawner.spawn(command, any(rank is each for each in readers), streams)
                    self.all.append(worker := Worker(rank, pid, error_file))
                    self._tree.add(pid, partial(self._exited, worker))
                    self._hear(local.Started(rank.name, bool(rank.helper)))
                    self._kill_with_us(pid)
        except OSError as error:
            text = f"cannot start {ranks[len(self.all) - before].name}: {error.strerror}"
            raise LaunchError(text, remedy="start fewer, or see --ulimit") from error

    def _kill_with_us(self, group: int) -> None:
        """If the launcher is killed along with us, only the kernel is left to end the rank's children."""
        if self._output.descriptors_per_rank >= OUTPUT_DESCRIPTORS + 2:
            with contextlib.suppress(OSError):
                self._kill_on_close += kernel.kill_group_on_close(group)

    def _command(self, rank: RankPlan, attempt: int, variables: Mapping[str, str]) -> tuple[RankCommand, str]:
        """Return it with the file in which torch's @record saves the rank's exception."""
        log_folder = self._output.routes.log_folder(rank, attempt)
        if log_folder:
            error_file = absolute(os.path.join(log_folder, "error.json"))
        else:  # without a file, torch's @record prints the exception
            error_file = self.scratch_folder() and f"{self.scratch_folder()}/{attempt}.{rank.helper or rank.rank}.json"
        own = attempt_variables(rank, self._supervision, attempt if RESTART_COUNT in rank.env else None, error_file)
        env = with_debugger({**self.inherited, **rank.env, **own, **variables})
        return RankCommand(rank, self.plan.binder, env), error_file

    def _exited(self, worker: Worker, returncode: int, usage: resource.struct_rusage) -> None:
        worker.returncode, worker.ended, worker.peak_memory_bytes = returncode, time.time(), usage.ru_maxrss * 1024
        may_be_slurms_doing = worker.status == 128 + signal.SIGTERM and "SLURM_JOB_ID" in os.environ
        self._hear(local.Exited(worker.rank.name, exit_status(returncode), may_be_slurms_doing))

    def processes(self) -> list[RankProcess]:
        return [RankProcess(each.id, each.pid, each.started, self._output.log_paths(each.rank)) for each in self.all]

    def ending(self, worker: Worker, is_stopped: bool = False, with_error: bool = True) -> Ending:
        """What the rank has printed is masked, as it goes into records and to other nodes."""
        returncode, host = worker.returncode or 0, os.uname().nodename
        name = signal_name(-returncode) if returncode < 0 else None
        ending = Ending(worker.id, host, worker.status, name, worker.ended, is_stopped)
        if not with_error:
            return ending
        before = self._oom_kills_before
        ending = ending._replace(oom=before is not None and (oom_kills(LiveSource(), self._oom_counter) or 0) > before)
        exception, tails = recorded_exception(worker.error_file), self._output.tails(worker.rank)
        if not (tails or exception):
            return ending
        from bindlaunch.control.rank_errors import read_error  # its table takes a while to load

        # A wrapper may have sent standard error to standard output.
        errors = [(read_error(tail.decode(errors="replace"), exception), tail) for tail in tails or [b""]]
        error, tail = next((each for each in errors if each[0].role != "none"), errors[0])
        rank = worker.rank
        mask = partial(masked_text, secrets={*self.secrets, *secret_values(rank.env, rank.own, rank.argv)})
        return ending._replace(
            exception=exception and mask(exception),
            last_lines=[mask(line) for line in last_lines(tail, KEPT_LINES)],
            error=error._replace(text=mask(error.text), fingerprint=mask(error.fingerprint)),
        )

    @cached_property
    def secrets(self) -> tuple[str, ...]:
        """Those of the first rank. Another's may differ where a placeholder was filled in."""
        first = self.plan.ranks[0]
        return secret_values({**self.inherited, **first.env}, first.own, first.argv)

    def scratch_folder(self) -> str:
        """Return a private folder that lasts as long as the job, or nothing if there can be none."""
        if self._scratch is None:
            try:
                self._scratch = os.path.abspath(
                    f"{os.environ.get('TMPDIR') or '/tmp'}/bindlaunch-{os.urandom(8).hex()}"
                )
                os.mkdir(self._scratch, 0o700)
            except OSError:
                self._scratch = ""
        return self._scratch

    def discard_scratch_folder(self) -> None:
        if self._scratch:
            with contextlib.suppress(OSError):
                for name in os.listdir(self._scratch):
                    os.unlink(os.path.join(self._scratch, name))
                os.rmdir(self._scratch)


def oom_counter(source: Source) -> str | None:
    """Return the file that counts the processes of our cgroup which the kernel has killed for lack of memory."""
    names = ("memory.events", "memory.oom_control")
    paths = (f"{folder}/{name}" for folder in Cgroups(source).folders("memory") for name in names)
    return next((path for path in paths if oom_kills(source, path) is not None), None)


def oom_kills(source: Source, counter: str | None) -> int | None:
    text = counter and source.read(counter)
    return whole_number((text or "").partition("oom_kill ")[2].partition("\n")[0])
