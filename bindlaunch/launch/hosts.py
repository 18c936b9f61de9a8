"""`--hosts`: start each node's launcher through ssh, and stand for them all in front of the user.

The launchers join as any others do, and their coordinator decides all. Its journal comes back with the output. It is
kept here, and tells when the job has begun, waits for a lost node, or has ended.
"""

from __future__ import annotations

import contextlib
import gc
import ipaddress
import os
import select
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from queue import Empty, SimpleQueue

from bindlaunch.control.node import RELAYED, STOPPING
from bindlaunch.errors import REFUSED, LaunchError, abridged, system_limits
from bindlaunch.job import events, journal
from bindlaunch.job.events import NEVER, AttemptEnded, JobEnded, JobStarted
from bindlaunch.launch import remote
from bindlaunch.launch.signals import heeded
from bindlaunch.messages import say
from bindlaunch.notes import warning
from bindlaunch.options.supervision import KEY_VARIABLE, STDERR, STDOUT
from bindlaunch.planning.hosts import HostsJob
from bindlaunch.planning.spec import CONSOLE
from bindlaunch.system import kernel
from bindlaunch.system.limits import raise_limits

SSH_OPTIONS = ("-T", "-o", "BatchMode=yes")  # after the user's own, which ssh prefers
NEWS_S = 2.0  # for the journal to tell why a launcher has ended
FIRST_PAUSE_S, LONGEST_PAUSE_S = 1.0, 30.0  # between tries to start a lost node again
ALIKE_S = 30.0  # within which the hosts' equal messages are shown once
HANG_UP_S = 5.0  # for the hosts to kill what is left
SLACK_S = 20.0  # after the grace
NO_FOLDER, NO_PYTHON = 96, 97


def run_on_hosts(job: HostsJob) -> int:
    gc.enable()
    raise_limits([("nofile", 4 * len(job.logins) + 64)])
    return Starter(job).run()


class Login:
    """One ssh to a host. A thread of its own reads it, since the user's terminal or pipe may make that wait."""

    def __init__(self, job: HostsJob, node: int, script: bytes, on_frame: Callable[[Login, int, bytes], None]) -> None:
        self.node, self.name, self._job = node, job.logins[node], job
        self.port_and_addresses: Sequence[str] = ()  # once the host is ready
        self.returncode: int | None = None  # of the launcher
        self.is_started = self.is_closed = self.is_dropped = False
        self.silent_since = time.monotonic()
        options = SSH_OPTIONS if os.path.basename(job.ssh[0]) == "ssh" else ()
        env = {name: value for name, value in os.environ.items() if name != "SSH_CONNECTION"}
        with system_limits(f"cannot run {job.ssh[0]} (--ssh)"):
            self._errors = tempfile.TemporaryFile()  # noqa: SIM115
            # In a session of its own, it gets no Ctrl-C and has no terminal on which to ask for a password.
            self.process = subprocess.Popen(
                [*job.ssh, *options, self.name, "sh"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env={**env, "SSH_ASKPASS_REQUIRE": "never"},
                start_new_session=True,
                preexec_fn=kernel.die_with_parent,
            )
        assert self.process.stdin and self.process.stdout
        self._input, self._output = self.process.stdin, self.process.stdout
        threading.Thread(target=self._read, args=(script, partial(on_frame, self)), daemon=True).start()

    def send(self, data: bytes) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._input.write(data)
            self._input.flush()

    def drop(self) -> None:
        """Have the host kill its launcher, and show no more of its output."""
        self.is_dropped = True
        if not self.port_and_addresses:
            self.kill()
        with contextlib.suppress(OSError):
            self._input.close()

    def kill(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def close(self) -> None:
        self.drop()
        self.kill()
        self._errors.close()

    def obstacle(self) -> str:
        """Say why the connection has closed without a status."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - 500))
        said = os.fsdecode(self._errors.read()).strip().rpartition("\n")[2].rstrip(".")
        if self.process.returncode == NO_FOLDER:
            return f"it lacks the folder {self._job.folder}"
        if self.process.returncode == NO_PYTHON:
            return f"it lacks {sys.executable}, the Python that has bindlaunch here"
        if said.endswith(("No module named bindlaunch", "there is no option --remote")):
            return f"its {sys.executable} lacks this release of bindlaunch"
        if "Permission denied (" in said:
            return f"it wants a password, or another key ({said})"
        return said or "the connection has closed"

    def _read(self, script: bytes, on_frame: Callable[[int, bytes], None]) -> None:
        self.send(script)
        lines = iter(partial(self._output.readline, remote.CHUNK_BYTES), b"")  # a shell's profile may print some
        ready = next((line for line in map(os.fsdecode, lines) if line.startswith(remote.READY)), "")
        self.port_and_addresses = ready.removeprefix(remote.READY).split()
        on_frame(remote.JOURNAL, b"")
        while self.returncode is None and len(header := self._output.read(remote.FRAME.size)) == remote.FRAME.size:
            kind, size = remote.FRAME.unpack(header)
            data, self.silent_since = self._output.read(size), NEVER
            if kind == remote.EXIT and data:
                self.returncode = int(data)
            elif data and not self.is_dropped:
                on_frame(kind, data)
            self.silent_since = time.monotonic()
        self._output.close()
        self.is_closed = True
        on_frame(remote.JOURNAL, b"")


class Starter:
    def __init__(self, job: HostsJob) -> None:
        self._job, self._secrets = job, {KEY_VARIABLE: os.urandom(32).hex(), CONSOLE: os.urandom(8).hex()}
        self._news: SimpleQueue[int] = SimpleQueue()  # a signal, or 0 from a thread
        self._writing, self._journal = threading.Lock(), JournalCopy()
        self._logins: dict[int, Login] = {}
        self._master = b""  # the options that name it, once all hosts are ready
        self._statuses: dict[int, int] = {}  # of the nodes that have no launcher now, in the order of their ends
        self._gone_since: dict[int, float] = {}
        self._pauses_s: dict[int, float] = {}
        self._attempts_before: dict[int, int] = {}  # each node's latest launcher
        self._joins_before: dict[int, int] = {}
        self._obstacles: dict[int, str] = {}
        self._messages: deque[tuple[bytes, int, float]] = deque(maxlen=20)  # each with its node and its time
        self._loss = ""  # of the first node
        self._first: int | None = None  # the node whose launcher runs the coordinator
        self._stop_signal, self._give_up_at, self._has_lost_output = 0, NEVER, False

    def run(self) -> int:
        stopping = heeded(*STOPPING, *self._job.supervision.signals_to_handle)
        for number in stopping | heeded(*RELAYED, signal.SIGTSTP):
            signal.signal(number, lambda number, _: self._news.put(number))
        try:
            for node in range(len(self._job.logins)):
                self._log_in(node)
            next_beat = 0.0
            while (status := self._step()) is None:
                if time.monotonic() >= next_beat:
                    next_beat = time.monotonic() + remote.BEAT_S
                    self._tell_all(remote.HEARTBEAT)
                with contextlib.suppress(Empty):
                    if (number := self._news.get(timeout=remote.BEAT_S)) in stopping:
                        self._stop(number)
                    elif number == signal.SIGTSTP:
                        self._suspend()
                    elif number and (first := self._logins.get(self._first or 0)) and first.is_started:
                        first.send(bytes([number]))  # the coordinator passes it on
        finally:
            self._hang_up()
        if not self._journal.end:
            self._end_for_coordinator(status)
        return status or (128 + signal.SIGPIPE) * self._has_lost_output

    def _end_for_coordinator(self, status: int) -> None:
        """It has not lived to end the journal, or to run the command of --on-event."""
        state: events.State = "stopped" if self._stop_signal and not self._loss else "failed"
        self._journal.close(JobEnded(status, state, self._loss, was_interrupted=True))
        if (command := self._job.supervision.on_event) and self._journal.id:
            from bindlaunch.launch.hook import end_text, event, run_hook

            text = "; ".join(filter(None, (end_text(status), self._loss)))
            if complaint := run_hook(command, event("end", self._journal.id, text, None, status)):
                say(complaint)

    def _log_in(self, node: int) -> None:
        """The login shell sees only the word `sh`. All else, the key too, is a script on its standard input."""
        job, python = self._job, shlex.quote(sys.executable)
        merged = os.path.sameopenfile(STDOUT, STDERR)
        settings = f"{job.node_timeout_s},{_kind_of(STDOUT)},{remote.SAME if merged else _kind_of(STDERR)}"
        lines = [
            f"cd {shlex.quote(job.folder)} || exit {NO_FOLDER}",
            f"umask {job.umask:o}",
            f"test -x {python} || exit {NO_PYTHON}",
            *(f"export {name}={shlex.quote(value)}" for name, value in {**job.variables, **self._secrets}.items()),
            f"exec {python} -m bindlaunch run --remote={settings} {shlex.join(job.arguments(node))}\n",
        ]
        self._logins[node] = Login(job, node, os.fsencode("; ".join(lines)), self._on_frame)
        self._attempts_before[node] = self._journal.attempts
        self._joins_before[node] = len(self._journal.launchers[node])

    def _on_frame(self, login: Login, kind: int, data: bytes) -> None:
        """In the login's thread."""
        if kind == remote.JOURNAL:
            if data and self._first in (None, login.node):
                self._first = login.node
                self._journal.add(data)
            return self._news.put(0)
        try:
            with self._writing:
                data = b"" if self._repeats_another(login.node, data) else data
                while data:
                    select.select([], [kind], [])
                    with contextlib.suppress(BlockingIOError):
                        data = data[os.write(kind, data) :]
        except BrokenPipeError:
            login.send(bytes([remote.READER_GONE + kind]))
        except OSError as error:
            if not self._has_lost_output:
                say(f"cannot write the ranks' output ({error.strerror}); the job goes on")
            self._has_lost_output = True
        return None

    def _repeats_another(self, node: int, data: bytes) -> bool:
        """What one launcher has to say, all the others often have too."""
        if not (data.startswith(b"bindlaunch: ") and data.count(b"\n") == 1):
            return False
        now = time.monotonic()
        if any(data == said and node != other and now < when + ALIKE_S for said, other, when in self._messages):
            return True
        self._messages.append((data, node, now))
        return False

    def _step(self) -> int | None:
        """Return the status once the job is over."""
        now, copy = time.monotonic(), self._journal
        for login in list(self._logins.values()):
            self._check(login, now)
        if not self._master:
            return self._gather()
        for login in self._logins.values():
            if login.port_and_addresses and not login.is_started:
                login.is_started, login.silent_since = True, now
                login.send(self._master)
        if self._first is not None and self._first in self._statuses:
            return self._wind_up(self._first)
        is_held_up = any(login.silent_since == NEVER for login in self._logins.values())  # by our own reader
        for node, since in [] if copy.end or self._stop_signal else list(self._gone_since.items()):
            if not (copy.attempts or is_held_up) and (now > since + NEWS_S or not self._logins):
                self._say(f"the job did not begin, because of {self._fate_of(node)}")
                return self._statuses[node]
            # A launcher that has exited may have done so with the job, whose end is still on its way.
            is_awaited = copy.is_waiting and (node in self._obstacles or now > since + NEWS_S)
            if copy.attempts and self._job.supervision.restarts and (is_awaited or now > since + 2 * NEWS_S):
                self._start_again(node, now - since)
        if self._logins and now < self._give_up_at:
            return None
        return self._stop_signal and 128 + self._stop_signal

    def _check(self, login: Login, now: float) -> None:
        limit_s = max(self._job.node_timeout_s, 0 if login.is_started else remote.LOGIN_S)
        is_waiting_for_us = login.port_and_addresses and not login.is_started
        if not (login.is_closed or (now > login.silent_since + limit_s and not is_waiting_for_us)):
            return
        node, returncode = login.node, login.returncode
        if returncode is None:
            obstacle = login.obstacle() if login.is_closed else f"it has not answered for {limit_s:g} s"
            is_news = not login.is_dropped and obstacle != self._obstacles.get(node)
            if self._journal.attempts and node != self._first and is_news:
                self._say(f"{'lost' if login.is_started else 'cannot start again on'} {login.name}: {obstacle}")
            self._obstacles[node] = obstacle
        elif returncode < 0:
            self._obstacles[node] = f"its launcher was killed by {events.signal_name(-returncode)}"
        else:
            self._obstacles.pop(node, None)
        login.close()
        del self._logins[node]
        self._statuses[node] = REFUSED if returncode is None or returncode < 0 else returncode
        if self._statuses[node]:
            self._gone_since[node] = now

    def _gather(self) -> int | None:
        """No launcher starts until every host has answered."""
        if self._stop_signal:
            return 128 + self._stop_signal
        if not all(login.port_and_addresses for login in self._logins.values()):
            return None
        if self._obstacles:
            raise _unusable(self._job, self._obstacles)
        port, _, server = self._logins[0].port_and_addresses
        clients = (login.port_and_addresses[1] for login in self._logins.values())
        # A name may be an alias that only ssh knows. If the first host is this one, the others have seen its address.
        address = next(filter(_is_routed, [server, *(clients if server != "-" else ())]), None)
        name = self._job.logins[0].rpartition("@")[2]
        self._master = f"master_addr={address or name} master_port={port}\n".encode()
        return self._step()

    def _start_again(self, node: int, gone_s: float) -> None:
        has_run = self._attempts_before[node] < self._journal.attempts and not self._journal.is_waiting
        pause_s = 0.0 if has_run else self._pauses_s.get(node, 0.0)
        if gone_s >= pause_s:
            self._pauses_s[node] = min(max(2 * pause_s, FIRST_PAUSE_S), LONGEST_PAUSE_S)
            del self._gone_since[node], self._statuses[node]
            self._log_in(node)

    def _wind_up(self, first: int) -> int | None:
        """The coordinator has gone. The nodes that it has not sent away would wait for it to come back."""
        copy, nodes = self._journal, list(self._statuses)
        for login in self._logins.values():
            if login.node in self._pauses_s and self._joins_before[login.node] == len(copy.launchers[login.node]):
                login.drop()
        if not (copy.end or self._stop_signal):
            self._loss = f"the job cannot go on without {self._fate_of(first)}"
            self._say(self._loss)
            self._stop(signal.SIGTERM)
        if not all(login.is_dropped for login in self._logins.values()) and time.monotonic() < self._give_up_at:
            return None
        has_left_early = copy.end and not copy.end.status and copy.end.text
        counting = nodes[nodes.index(first) :] if has_left_early else [first]
        return next(filter(None, (self._statuses[node] for node in counting)), 0)

    def _fate_of(self, node: int) -> str:
        reason = self._obstacles.get(node) or f"its launcher ended with status {self._statuses[node]}"
        return f"{self._job.logins[node]}: {reason}"

    def _stop(self, number: int) -> None:
        self._stop_signal = self._stop_signal or number
        self._give_up_at = min(self._give_up_at, time.monotonic() + self._job.supervision.longest_grace_s + SLACK_S)
        self._tell_all(number)
        for login in self._logins.values():
            if not login.is_started:
                login.drop()

    def _suspend(self) -> None:
        began = time.monotonic()
        self._tell_all(signal.SIGTSTP)
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTSTP)  # we stop here until `fg` or `bg`
        signal.signal(signal.SIGTSTP, handler)
        self._tell_all(signal.SIGCONT)
        self._give_up_at += time.monotonic() - began
        for login in self._logins.values():
            login.silent_since = max(login.silent_since, time.monotonic())

    def _tell_all(self, order: int) -> None:
        for login in self._logins.values():
            if login.is_started:
                login.send(bytes([order]))

    def _say(self, text: str) -> None:
        """A reader that takes nothing must not hold up the heartbeats."""
        if select.select([], [STDERR], [], remote.BEAT_S)[1]:
            say(warning(text))

    def _hang_up(self) -> None:
        for login in self._logins.values():
            login.drop()
        deadline = time.monotonic() + HANG_UP_S
        for login in self._logins.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                login.process.wait(max(0.0, deadline - time.monotonic()))
            login.close()


class JournalCopy:
    """The coordinator's journal as it arrives, and what it says of the job."""

    def __init__(self) -> None:
        self.start: journal.Entry | None = None
        self.id = ""
        self.end: JobEnded | None = None
        self.attempts, self.is_waiting = 0, False  # for the next one
        self.launchers: dict[int | None, set[str]] = defaultdict(set)  # that have joined, by their node's number
        self._rest, self._size = b"", 0

    def add(self, data: bytes) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        entries = list(journal.entries_in(lines))
        for entry in entries:
            if isinstance(record := entry.record, JobStarted):
                self.start, self.id = entry, record.id
            elif isinstance(record, events.Offer):
                self.launchers[record.number].add(entry.node)
            elif isinstance(record, events.Start):
                self.attempts, self.is_waiting = self.attempts + 1, False
            elif isinstance(record, AttemptEnded):
                self.is_waiting = bool(record.decision and record.decision.action != "give-up")
            elif isinstance(record, JobEnded):
                self.end = record
        self._keep([entry for entry in entries if entry is not self.start])

    def close(self, end: JobEnded) -> None:
        self._keep([journal.Entry(time.time(), "", end)])

    def _keep(self, entries: Sequence[journal.Entry]) -> None:
        if self.start:
            with contextlib.suppress(OSError):
                self._size = journal.append_in_history(self.id, self._size, [self.start, *entries])


def _unusable(job: HostsJob, obstacles: Mapping[int, str]) -> LaunchError:
    alike: dict[str, list[str]] = {}
    for node, obstacle in sorted(obstacles.items()):
        alike.setdefault(obstacle, []).append(job.logins[node])
    lines = [f"cannot start on {abridged(names)}: {obstacle}" for obstacle, names in alike.items()]
    trial = shlex.join([*job.ssh, job.logins[min(obstacles)], "true"])
    needs = f"each host needs this folder and this Python, and `{trial}` must work without asking anything"
    return LaunchError("\n  ".join(lines), remedy=needs)


def _kind_of(stream: int) -> str:
    return "{1}x{0}".format(*os.get_terminal_size(stream)) if os.isatty(stream) else remote.PIPE


def _is_routed(address: str) -> bool:
    with contextlib.suppress(ValueError):
        parsed = ipaddress.ip_address(address)
        return not (parsed.is_loopback or parsed.is_link_local)
    return False
