"""The process that the user sees. It forks a supervisor for each job and passes signals on.

Each guards the other: if the launcher is killed, the supervisor sees its pipe close and kills the job; if the
supervisor is killed, its orphans come to the launcher, which kills them.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from bindlaunch import processes
from bindlaunch.errors import REFUSED, LaunchError
from bindlaunch.launch.obstacles import system_limits
from bindlaunch.launch.process.limits import raise_limits
from bindlaunch.launch.process.signalling import KILL_ROUND_S, KILL_WAIT_S, signal_each, stuck_report
from bindlaunch.launch.process.status import exit_status, signal_name
from bindlaunch.launch.supervise.oom import OomWatch
from bindlaunch.launch.supervise.signals import heeded
from bindlaunch.launch.supervise.state import RELAYED, STOPPING
from bindlaunch.launch.supervise.supervisor import Supervisor
from bindlaunch.messages import say
from bindlaunch.options.supervision import Supervision
from bindlaunch.policies.plan import Plan
from bindlaunch.system import kernel

if TYPE_CHECKING:
    from bindlaunch.launch.output.record import Record
    from bindlaunch.launch.supervise.series import Series, StandIn
    from bindlaunch.launch.warm.parents import Parents

SUPERVISOR_SLACK_S = 3 * KILL_WAIT_S  # after the grace period, before a supervisor counts as stuck itself


class Launcher:
    """Takes over this process's signals and children for good, so it belongs in a process that exits afterwards."""

    def __init__(self, supervision: Supervision, verbose: bool = False) -> None:
        raise_limits(supervision.ulimit)
        self._grace_s = max(supervision.grace_s, supervision.failure_grace or 0)
        self._stopping = heeded(*STOPPING, *supervision.signals_to_handle)
        self._signals = {*self._stopping, *heeded(*RELAYED, signal.SIGTSTP), signal.SIGCHLD, signal.SIGWINCH}
        self._pipes: dict[int, int] = {}  # to each supervisor, by its pid
        self._give_up_at: float | None = None
        self._oom, self._verbose = OomWatch(), verbose
        self._series: Series | None = None
        self.stop_signal: int | None = None
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
        kernel.adopt_orphans()
        gc.freeze()  # or each collection would copy the pages that we share with our forks
        gc.enable()
        # A shell that execs us leaves us its background jobs.
        self._bystanders = {child.pid for child in processes.children(os.getpid())}

    def warm_up(self, plan: Plan, supervision: Supervision) -> Series | None:
        """Have the warm parent ready for a job of a series, if it is to have one. `start` does this if need be."""
        if not supervision.warm.is_on:
            return None
        from bindlaunch.launch.supervise.series import Series

        self._series = self._series or Series(supervision, self._stopping, self._bystanders)
        self._series.prepare(plan, supervision)
        return self._series

    def start(
        self,
        plan: Plan,
        supervision: Supervision,
        *,
        output: int | None = None,
        record: Record | None = None,
        on_start: Callable[[], None] | None = None,
        on_end: Callable[[int, bool], None] | None = None,
        supervisor: Callable[..., Supervisor] = Supervisor,
    ) -> int:
        """Start a job and return its supervisor's pid. With `output` it is one of a series, which writes there.

        The supervisor makes the two calls, so they happen even if we are killed: one when the ranks are up, and one
        with the status and whether the job was stopped from outside.
        """
        with system_limits("cannot start a process"):
            series = self.warm_up(plan, supervision) if output is not None else None
            listen, tell = os.pipe()
            pid = os.fork()
        if pid == 0:
            for descriptor in (tell, *self._pipes.values()):
                os.close(descriptor)
            os.setsid()

            def create() -> Supervisor | StandIn:
                if series:
                    return series.stand_in(plan, supervision, listen, self._oom)
                return supervisor(plan, supervision, listen, self._oom, record, on_start, self._parents(supervision))

            _supervise(create, output, on_end)
        os.close(listen)
        os.set_blocking(tell, False)
        self._pipes[pid] = tell
        return pid

    def wait(self, limit_s: float | None = None) -> dict[int, int]:
        """Handle the next signal. Return the statuses of the jobs that have ended, by their supervisors' pids."""
        if self._give_up_at is not None:
            limit_s = min(max(0.0, self._give_up_at - time.monotonic()), 1.0 if limit_s is None else limit_s)
        info = signal.sigwaitinfo(self._signals) if limit_s is None else signal.sigtimedwait(self._signals, limit_s)
        if info and info.si_signo == signal.SIGTSTP:
            self._suspend()
        elif info and info.si_signo != signal.SIGCHLD:
            self.tell(info.si_signo)
            if info.si_signo in self._stopping and self.stop_signal is None:
                self.stop_signal = info.si_signo
                self._give_up_at = time.monotonic() + self._grace_s + SUPERVISOR_SLACK_S
        if self._give_up_at is not None and time.monotonic() > self._give_up_at:
            return self._abandon()
        return self._reap()

    def finish(self, pid: int) -> int:
        """Wait for one job, and return its status."""
        while pid not in (ended := self.wait()):
            pass
        return ended[pid]

    def tell(self, number: int) -> None:
        for pipe in self._pipes.values():
            with contextlib.suppress(OSError):
                os.write(pipe, bytes([number]))

    def _parents(self, supervision: Supervision) -> Parents | None:
        if not supervision.warm.is_on:
            return None
        from bindlaunch.launch.warm.parents import Parents

        return Parents(supervision, self._verbose)

    def _suspend(self) -> None:
        began = time.monotonic()
        self.tell(signal.SIGTSTP)
        os.kill(os.getpid(), signal.SIGTSTP)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTSTP])  # we stop here until `fg` or `bg`
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP])
        self.tell(signal.SIGCONT)
        if self._give_up_at is not None:
            self._give_up_at += time.monotonic() - began

    def _reap(self) -> dict[int, int]:
        ended, killed_by = {}, None
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                pid, returncode = reaped[0], os.waitstatus_to_exitcode(reaped[1])
                self._bystanders.discard(pid)
                if pid in self._pipes:
                    os.close(self._pipes.pop(pid))
                    ended[pid] = exit_status(returncode)
                    killed_by = -returncode if returncode < 0 else killed_by
        if killed_by:
            self._kill_strays()
            say(f"the supervisor was killed by {signal_name(killed_by)}, so its ranks were killed too")
        return ended

    def _abandon(self) -> dict[int, int]:
        ended = dict.fromkeys(self._pipes, 128 + (self.stop_signal or signal.SIGKILL))
        while self._pipes:
            os.close(self._pipes.popitem()[1])
        self._kill_strays()
        return ended

    def _kill_strays(self) -> None:
        deadline, session = time.monotonic() + KILL_WAIT_S, os.getsid(0)
        spared = {*self._bystanders, *self._pipes}
        while strays := [each for each in processes.descendants(os.getpid(), spared) if each.session != session]:
            if time.monotonic() > deadline:
                say(stuck_report(strays))
                return
            signal_each(strays, signal.SIGKILL)
            time.sleep(KILL_ROUND_S)


def resume() -> NoReturn:
    """The start of a supervisor that a warm parent has exec'd."""
    from bindlaunch.launch.supervise.series import take_over

    create, on_end = take_over()
    _supervise(create, None, on_end)


def _supervise(
    create: Callable[[], Supervisor | StandIn], output: int | None, on_end: Callable[[int, bool], None] | None
) -> NoReturn:
    status = REFUSED
    try:
        with system_limits("cannot supervise the job"):
            if output is not None:
                redirect(output)
            supervisor = create()
            status = supervisor.run()
        if on_end:
            on_end(status, supervisor.was_interrupted(status))
    except LaunchError as error:
        say(error.message)
    except BaseException:
        import traceback

        traceback.print_exc()
    finally:
        os._exit(status)


def redirect(output: int) -> None:
    """Make this process read nothing and write to `output`."""
    with open(os.devnull, "rb", buffering=0) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
