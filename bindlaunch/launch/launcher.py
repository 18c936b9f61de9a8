"""The process that the user sees. It forks a supervisor for each job and passes signals on.

Each guards the other: if the launcher is killed, the supervisor sees its pipe close and kills the job; if the
supervisor is killed, its orphans come to the launcher, which kills them. A supervisor that blocks is the watchdog's.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, NoReturn

from bindlaunch import processes
from bindlaunch.control.node import RELAYED, STOPPING
from bindlaunch.errors import REFUSED, LaunchError, system_limits
from bindlaunch.job.events import NEVER, JobEnded, exit_status, signal_name
from bindlaunch.job.spec import JobSpec
from bindlaunch.launch.loop import LONGEST_WAIT_S
from bindlaunch.launch.signals import PASSED_ON, heeded
from bindlaunch.launch.supervisor import run_job
from bindlaunch.launch.tree import KILL_WAIT_S, kill_now
from bindlaunch.messages import say
from bindlaunch.notes import Message
from bindlaunch.options.supervision import TIMED_OUT, Supervision
from bindlaunch.system import kernel
from bindlaunch.system.limits import raise_limits

if TYPE_CHECKING:
    from bindlaunch.launch.series import Series
    from bindlaunch.launch.watchdog import Watchdog

LOOK_EVERY_S = 1.0  # at a supervisor whose job is to be over
SUPERVISOR_SLACK_S = 3 * KILL_WAIT_S  # after the grace period, before a supervisor counts as stuck itself


class Launcher:
    """Takes over this process's signals and children for good, so it belongs in a process that exits afterwards."""

    def __init__(self, supervision: Supervision) -> None:
        raise_limits(supervision.ulimit)
        self._grace_s = supervision.longest_grace_s
        self._stopping = heeded(*STOPPING, *supervision.signals_to_handle)
        self._signals = {*self._stopping, *heeded(*RELAYED, signal.SIGTSTP), signal.SIGCHLD, signal.SIGWINCH}
        self._signals |= {signal.SIGURG} if supervision.warn_with else set()
        self._stands_for = {int(signal.SIGURG): each for each in supervision.warn_with if each in self._stopping}
        self._pipes: dict[int, int] = {}  # to each supervisor, by its pid
        self._watch_from: dict[int, float] = {}  # by the same pid: when its job is to be over
        self._watchdogs: dict[int, Watchdog] = {}
        self._give_up_at = NEVER
        self._series: Series | None = None
        self.stop_signal: int | None = None
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
        kernel.adopt_orphans()
        gc.freeze()  # or each collection would copy the pages that we share with our forks
        gc.enable()
        # A shell that execs us leaves us its background jobs.
        self._bystanders = {child.pid for child in processes.children(os.getpid())}

    def warm_up(self, spec: JobSpec) -> Series | None:
        """Have the warm parent ready for a job of a series, if it is to have one. `start` does this if need be."""
        if not spec.supervision.warm.is_on:
            return None
        from bindlaunch.launch.series import Series

        self._series = self._series or Series(spec.supervision, self._stopping, self._bystanders)
        self._series.prepare(spec)
        return self._series

    def start(
        self,
        spec: JobSpec,
        *,
        output: int | None = None,
        on_start: Callable[[], None] | None = None,
        on_end: Callable[[JobEnded], None] | None = None,
    ) -> int:
        """Start a job and return its supervisor's pid. With `output` it is one of a series, which writes there.

        The supervisor makes the two calls, so they happen even if we are killed: one when the ranks are up, and one
        with the journal's last record.
        """
        with system_limits("cannot start a process"):
            series = self.warm_up(spec) if output is not None else None
            listen, tell = os.pipe()
            pid = os.fork()
        if pid == 0:
            for descriptor in (tell, *self._pipes.values()):
                os.close(descriptor)
            os.setsid()
            _supervise(
                lambda: series.run_job(spec, listen) if series else run_job(spec, listen, on_start), output, on_end
            )
        os.close(listen)
        os.set_blocking(tell, False)
        self._pipes[pid] = tell
        self._watch_from[pid] = time.monotonic() + (spec.supervision.timeout or NEVER)
        return pid

    def wait(self, limit_s: float | None = None) -> dict[int, int]:
        """Handle the next signal. Return the statuses of the jobs that have ended, by their supervisors' pids."""
        is_unwatched = len(self._watchdogs) < len(self._pipes)
        if (watch_from := 0.0 if is_unwatched else min(self._watch_from.values(), default=NEVER)) < NEVER:
            longest_s = LONGEST_WAIT_S if limit_s is None else limit_s
            limit_s = min(max(0.0, watch_from - time.monotonic()) + LOOK_EVERY_S, longest_s)
        info = signal.sigwaitinfo(self._signals) if limit_s is None else signal.sigtimedwait(self._signals, limit_s)
        if info is None:
            self._add_watchdogs()
        elif info.si_signo == signal.SIGTSTP:
            self._suspend()
        elif info.si_signo != signal.SIGCHLD:
            self.tell(number := self._stands_for.get(info.si_signo, info.si_signo), info.si_pid)
            if number in self._stopping and self.stop_signal is None:
                self.stop_signal = number
                self._give_up_at = time.monotonic() + self._grace_s + SUPERVISOR_SLACK_S
                self._watch_from = dict.fromkeys(self._pipes, time.monotonic() + LOOK_EVERY_S)
        ended = self._reap()
        return {**ended, **self._abandon(blocked)} if (blocked := self._blocked()) else ended

    def finish(self, pid: int) -> int:
        """Wait for one job, and return its status."""
        while pid not in (ended := self.wait()):
            pass
        return ended[pid]

    def tell(self, number: int, sender: int | None = None) -> None:
        for pipe in self._pipes.values():
            with contextlib.suppress(OSError):
                os.write(pipe, PASSED_ON.pack(number, os.getpid() if sender is None else sender))

    def _suspend(self) -> None:
        began = time.monotonic()
        self.tell(signal.SIGTSTP)
        os.kill(os.getpid(), signal.SIGTSTP)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTSTP])  # we stop here until `fg` or `bg`
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP])
        self.tell(signal.SIGCONT)
        suspended_s = time.monotonic() - began
        self._give_up_at += suspended_s
        self._watch_from = {pid: when + suspended_s for pid, when in self._watch_from.items()}
        self._watchdogs.clear()

    def _reap(self) -> dict[int, int]:
        ended, killed_by = {}, None
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                pid, returncode = reaped[0], os.waitstatus_to_exitcode(reaped[1])
                self._bystanders.discard(pid)
                if pid in self._pipes:
                    self._forget(pid)
                    ended[pid] = exit_status(returncode)
                    killed_by = -returncode if returncode < 0 else killed_by
        if killed_by:
            self._kill_strays()
            say(f"the supervisor was killed by {signal_name(killed_by)}, so its ranks were killed too")
        return ended

    def _forget(self, pid: int) -> None:
        os.close(self._pipes.pop(pid))
        del self._watch_from[pid]
        self._watchdogs.pop(pid, None)

    def _add_watchdogs(self) -> None:
        """A short job needs none. A longer one loads it early, as the disk that hangs may hold our own code."""
        for pid in self._pipes.keys() - self._watchdogs.keys():
            from bindlaunch.launch.watchdog import Watchdog

            self._watchdogs[pid] = Watchdog(pid, self._pipes[pid], self._grace_s)

    def _blocked(self) -> list[int]:
        """Return the supervisors that will not end their jobs, which are to be over."""
        if (now := time.monotonic()) > self._give_up_at:
            return list(self._pipes)
        number = self.stop_signal or signal.SIGTERM
        return [pid for pid, each in self._watchdogs.items() if now >= self._watch_from[pid] and each.gives_up(number)]

    def _abandon(self, supervisors: Collection[int]) -> dict[int, int]:
        from bindlaunch.launch.watchdog import say_if_possible

        for pid in supervisors:
            self._forget(pid)
        self._kill_strays(say_if_possible)
        say_if_possible("the supervisor did not end the job, so it was killed with it; look for a hung file system")
        return dict.fromkeys(supervisors, 128 + self.stop_signal if self.stop_signal else TIMED_OUT)

    def _kill_strays(self, say: Callable[[Message], None] = say) -> None:
        session, spared = os.getsid(0), {*self._bystanders, *self._pipes}
        kill_now(lambda: [each for each in processes.descendants(os.getpid(), spared) if each.session != session], say)


def resume() -> NoReturn:
    """The start of a supervisor that a warm parent has exec'd."""
    from bindlaunch.launch.series import take_over

    run, on_end = take_over()
    _supervise(run, None, on_end)


def _supervise(run: Callable[[], JobEnded], output: int | None, on_end: Callable[[JobEnded], None] | None) -> NoReturn:
    status = REFUSED
    try:
        with system_limits("cannot supervise the job"):
            if output is not None:
                redirect(output)
            ended = run()
        status = ended.status
        if on_end:
            on_end(ended)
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
