"""What a batch script runs in place of srun when there is something to decide: the job's status, or its next round."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Sequence

from bindlaunch.errors import REFUSED, InputError, abridged, counted
from bindlaunch.idlist import whole_number
from bindlaunch.job import history
from bindlaunch.job.events import NEVER, Terms, exit_status
from bindlaunch.job.journal import history_folder
from bindlaunch.jobs.submit.rounds import Attempts, Sequel, after_end, after_warning, not_resumed, saving_s
from bindlaunch.launch.hook import end_text, event, run_hook
from bindlaunch.messages import say
from bindlaunch.notes import warning
from bindlaunch.options.jobs import EndSignal, Slurm
from bindlaunch.options.supervision import FAILURE_FILE, TIMED_OUT, Supervision
from bindlaunch.planning.spec import restart_rules
from bindlaunch.slurm import client
from bindlaunch.userfile import os_errors

HEAR_EVERY_S, LOOK_EVERY_S = 0.2, 2.0
OUTLIVES_NODES = "--no-kill"  # an option of srun
SRUN_WAIT_S = 10.0
MOST_REQUEUES = 5  # for dead nodes, as Slurm itself allows by default
CLOCK_SLACK_S = 2.0
HOOK_LIMIT_S = 5.0  # the time limit may be near


class Step:
    """The warning comes to us, and we pass it on. So we know why the step ends, whatever its status."""

    def __init__(self, slurm: Slurm, supervision: Supervision, was_warned: bool) -> None:
        self._slurm, self._supervision, self._job = slurm, supervision, client.own_job()
        self._round, self._rounds = 1 + (whole_number(os.environ.get("SLURM_RESTART_COUNT")) or 0), slurm.continue_
        self._began, self._is_array = time.time(), "SLURM_ARRAY_JOB_ID" in os.environ
        self._was_warned, self._is_ended = was_warned, False
        self._signal = slurm.signal or EndSignal("USR1", 0)
        self._journal: history.Journal | None = None  # of this round
        self._search_at, self._over_at, self._dead = 0.0, NEVER, list[str]()
        signal.signal(signal.SIGUSR1, self._hear)
        signal.signal(signal.SIGTERM, self._hear)

    def run(self, command: Sequence[str], folder: str) -> int:
        if (self._rounds or OUTLIVES_NODES in command) and not history_folder(os.environ):
            os.environ["BINDLAUNCH_HISTORY"] = os.path.join(folder, "journals")
        if sequel := self._refusal():
            say(sequel.reason or "no round is left")
        else:
            if self._round == self._rounds:
                client.update(self._job, "Requeue=0")  # Lightning requeues the job itself, with no limit
            status = TIMED_OUT if self._was_warned else self._watch(command)
            sequel = self._sequel(status)
            if self._goes_on(sequel):
                return sequel.status
        if self._rounds and not (self._is_ended and self._was_warned and self._round < self._rounds):
            self._tell("end", end_text(sequel.status), sequel)
        return sequel.status

    def _hear(self, number: int, _: object) -> None:
        """TERM means that Slurm cancels or requeues the job. The step has it too."""
        self._was_warned |= number == signal.SIGUSR1
        self._is_ended |= number == signal.SIGTERM

    def _refusal(self) -> Sequel | None:
        """Somebody else may have requeued the job."""
        if not self._rounds:
            return None
        if self._round > self._rounds:
            return Sequel(TIMED_OUT)
        reason = not_resumed(self._history()[:-1])
        return Sequel(TIMED_OUT, False, reason) if reason else None

    def _watch(self, command: Sequence[str]) -> int:
        with os_errors(f"cannot run {command[0]}"):
            step = subprocess.Popen(command)
        look_at = time.monotonic() + LOOK_EVERY_S
        while not (self._was_warned or self._wait(step, HEAR_EVERY_S)):
            if time.monotonic() >= look_at:
                if (status := self._status_without_srun(OUTLIVES_NODES in command)) is not None:
                    return status
                look_at = time.monotonic() + LOOK_EVERY_S
        if self._was_warned and step.poll() is None:
            say(f"round {self._round} of {self._rounds} is nearly over, so the ranks get {self._signal.name}")
            self._warn(step, is_srun=command[0] == "srun")
            if not self._wait(step, allowed_s := saving_s(self._slurm) or 0) and not self._is_ended:
                client.signal_steps(self._job, "TERM")
                self._wait(step, (self._signal.lead_s - allowed_s) / 2)
        return TIMED_OUT if step.returncode is None else exit_status(step.returncode)

    def _warn(self, step: subprocess.Popen[bytes], is_srun: bool) -> None:
        """Slurm may send a signal to every process of a step, and URG harms none. Under MPI we have no launcher."""
        if is_srun:
            client.signal_steps(self._job, self._signal.name if self._slurm.mpi else "URG")
        else:
            step.send_signal(signal.Signals["SIG" + self._signal.name])

    def _wait(self, step: subprocess.Popen[bytes], limit_s: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            step.wait(limit_s)
        return step.returncode is not None

    def _status_without_srun(self, outlives_nodes: bool) -> int | None:
        """For the task of a dead node srun waits until Slurm gives that up, which takes five minutes."""
        with contextlib.suppress(InputError):
            if self._journal:
                self._journal = history.outline(self._journal.path)
            elif time.time() > self._search_at:
                self._search_at = time.time() + (time.time() - self._began) / 4
                self._history()
        end, first_failure = self._journal and self._journal.end, ""
        with contextlib.suppress(OSError):
            first_failure = os.readlink(os.environ.get(FAILURE_FILE, ""))
        if not end and (outlives_nodes or not first_failure):
            return None
        self._over_at = min(self._over_at, time.monotonic())
        self._dead = client.dead_nodes()
        if not (self._dead or (end and time.monotonic() > self._over_at + SRUN_WAIT_S)):
            return None
        return end.status if end else whole_number(first_failure) or REFUSED

    def _sequel(self, status: int) -> Sequel:
        rounds = self._history()
        if self._journal and self._journal.end:  # srun's is the highest of its tasks', such as that of a lost spare
            status = self._journal.end.status
        if not self._rounds:
            return self._after_only_round(status, rounds[-1])
        if self._is_array:  # a sweep ends with the signal's status if it has trials left
            return (
                Sequel(TIMED_OUT, True)
                if self._was_warned and (status > 128 or status == TIMED_OUT)
                else Sequel(status)
            )
        if self._was_warned and (sequel := after_warning(rounds, self._signal.name)):
            return sequel
        size, avoids = whole_number(os.environ.get("SLURM_JOB_NUM_NODES")) or 1, self._slurm.avoid_blamed
        rules = restart_rules(self._supervision, 0)._replace(terms=Terms(size, size, sum(map(len, rounds))))
        spares = len(client.spare_nodes(self._job)) if status and avoids else 0
        return after_end(rounds, status, rules, size + spares, avoids)

    def _after_only_round(self, status: int, attempts: Attempts) -> Sequel:
        """Slurm would requeue the job too, once it knew of the dead node."""
        is_lost = self._dead or (self._slurm.requeue and attempts and attempts[-1].trouble == "lost")
        if not (status and is_lost):
            return Sequel(status)
        goes_on = self._round <= MOST_REQUEUES and client.fields(self._job).get("Requeue") == "1"
        return Sequel(status, goes_on, warning(f"Slurm has lost {abridged(self._dead)}") if self._dead else None)

    def _goes_on(self, sequel: Sequel) -> bool:
        """Requeue the job, if it is to have another round."""
        if sequel.reason:
            say(sequel.reason)
        if not sequel.goes_on:
            return False
        if self._round == self._rounds:
            say(f"no round is left: --continue allows {counted(self._round, 'round')}")
            return False
        # Slurm would requeue a job that has just been cancelled, too.
        if self._is_ended or client.fields(self._job).get("JobState", "RUNNING") != "RUNNING":
            self._is_ended = True
            return False
        blamed = client.own_nodes(sequel.blamed) if self._slurm.avoid_blamed else []
        left_out = blamed and blamed[: len(client.spare_nodes(self._job))]
        text = f"round {self._round + 1} of {self._rounds} follows" if self._rounds else "the job is requeued"
        text += f", without {abridged(left_out)}" if left_out else ""
        say(text)
        self._tell("restart", text, sequel)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the requeue brings TERM, also to the scontrol that follows it
        if complaint := client.requeue(self._job, left_out):
            say(
                warning(
                    f"cannot requeue the job as planned ({complaint})", remedy="look at it with `scontrol show job`"
                )
            )
        return not complaint

    def _history(self) -> list[Attempts]:
        """Return the attempts of each round so far. Ranks and setup lines may have made launches too, but shorter."""
        chosen: dict[int, history.Journal] = {}
        with contextlib.suppress(InputError):
            for each in [] if self._is_array else history.of_slurm_job(self._job):
                number = each.start.round + 1
                if number > min(chosen, default=self._round):  # another cluster has had this job's number
                    break
                if number < self._round or each.started > self._began - CLOCK_SLACK_S:
                    chosen[number] = max(chosen.get(number, each), each, key=lambda one: one.written - one.started)
            self._journal = chosen.get(self._round)
            return [history.read(chosen[n]).attempts if n in chosen else () for n in range(1, self._round + 1)]
        return [()] * self._round

    def _tell(self, name: str, text: str, sequel: Sequel) -> None:
        if command := self._supervision.on_event:
            attempts = self._history()[-1]
            job, cause = (
                self._journal.start.id if self._journal else self._job,
                attempts[-1].cause if attempts else None,
            )
            text = f"{text}; {sequel.reason}" if sequel.reason else text
            if complaint := run_hook(command, event(name, job, text, cause, sequel.status), HOOK_LIMIT_S):
                say(complaint)
