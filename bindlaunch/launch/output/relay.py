"""Everything that the supervisor writes: its own messages, and the ranks' output, which passes through it."""

from __future__ import annotations

import contextlib
import errno
import os
import resource
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Optional

from bindlaunch.job.spec import JobSpec
from bindlaunch.launch.forks import Forks
from bindlaunch.launch.loop import Loop
from bindlaunch.launch.output.console import Console, Sink, Verbatim
from bindlaunch.launch.output.routes import STREAM_NAMES, Routes
from bindlaunch.launch.output.stream import LogFile, Stream
from bindlaunch.messages import message
from bindlaunch.notes import Message
from bindlaunch.options.supervision import STDERR, STDOUT
from bindlaunch.policies.plan import RankPlan

if TYPE_CHECKING:
    from bindlaunch.launch.output.lines import Lines

SPARE_DESCRIPTORS = 64
OUTPUT_DESCRIPTORS = 6  # the most that one rank's pipes and logs take
HURRIED_FLUSH_S = 1.0


class Output:
    def __init__(self, loop: Loop, spec: JobSpec) -> None:
        plan = spec.plan
        self._loop, self._supervision, self._console = loop, spec.supervision, Console(loop, self.say)
        self._is_verbatim = not (spec.supervision.wants_lines or plan.ranks[0].folder)
        self.routes = Routes(plan, spec.supervision, spec.run_folder)
        self._listener: Callable[[str, int, bytes, float], None] | None = None
        self._streams: dict[str, dict[int, Stream]] = {}  # by the rank's name
        self._attempt, self._has_ended = 0, False
        self._said: set[object] = set()
        self._file_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        allowed = self._file_limits[1]
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, allowed))
        except (OSError, ValueError):
            allowed = self._file_limits[0]
        self.descriptors_per_rank = (allowed - SPARE_DESCRIPTORS) // (len(plan.ranks) + len(plan.helpers))

    def say(self, text: Message | str) -> None:
        self._console.stderr.put(self, message(text))

    def restore_limits(self) -> None:
        """Give a rank the limit that we were started with: programs that use select() depend on it."""
        resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limits)

    @contextlib.contextmanager
    def pipes(self, rank: RankPlan, attempt: int, env: Mapping[str, str]) -> Iterator[Mapping[int, int]]:
        """Lend the descriptors that become the rank's standard output and error."""
        if attempt != self._attempt or self._has_ended:
            self._streams, self._attempt, self._has_ended = {}, attempt, False
        out, err = (self.routes.route(rank, stream, attempt) for stream in (STDOUT, STDERR))
        try:
            if folder := self.routes.log_folder(rank, attempt):
                os.makedirs(folder, exist_ok=True)
            if rank.folder and not rank.helper:
                from bindlaunch.system.rankdir import write_environment  # it brings shutil

                write_environment(rank.folder, env)
        except OSError as error:
            self._cannot_write(error.filename or rank.name, error)
        # Streams that go to the same places share a pipe, which keeps their order.
        merged = out == err and (not out.on_console or self._console.stdout is self._console.stderr)
        if self.descriptors_per_rank < 2 - merged and self._is_verbatim:
            yield {}  # the rank writes to our streams itself, and its errors go unseen
            return
        if self.descriptors_per_rank < 2 and not merged:
            merged = True
            self._say_once("too few open files are allowed to keep each rank's standard error apart from its output")
        keep_open = self.descriptors_per_rank >= OUTPUT_DESCRIPTORS
        logs = {path: LogFile(path, keep_open, self._cannot_write) for path in {*out.paths, *err.paths}}
        streams = self._streams[rank.name] = {}
        ends: dict[int, int] = {}
        try:
            for number, route, sink in ((STDOUT, out, self._console.stdout), (STDERR, err, self._console.stderr)):
                console = self._way_to(sink, route.label) if route.on_console else None
                if number == STDERR and merged and ends:
                    streams[number], ends[number] = streams[STDOUT], ends[STDOUT]
                elif channel := self._open_channel(console):
                    source, ends[number] = channel
                    files = [logs[path] for path in route.paths]
                    streams[number] = Stream(self._loop, source, console, files, partial(self._pass, rank.name, number))
            yield ends
        finally:
            for end in set(ends.values()):
                os.close(end)

    def listen(self, listener: Callable[[str, int, bytes, float], None]) -> None:
        """Give it each piece of output, with the rank's name, the stream and the time. It gets the tails at once."""
        self._listener = listener
        for name, streams in self._streams.items():
            for stream, number in {stream: number for number, stream in reversed(streams.items())}.items():
                if stream.tail:
                    listener(name, number, bytes(stream.tail), stream.last_read)

    def _pass(self, rank: str, stream: int, data: bytes, now: float) -> None:
        if self._listener:
            self._listener(rank, stream, data, now)

    def _way_to(self, sink: Sink, label: bytes) -> Lines | Verbatim:
        if self._is_verbatim:
            return Verbatim(sink)
        from bindlaunch.launch.output.lines import Lines

        return Lines(self._loop, sink, label, self._say_once)

    def _open_channel(self, console: Lines | Verbatim | None) -> tuple[int, int] | None:
        """Return the ends to read and to write, or nothing if the rank is better off writing to our terminal itself."""
        if console and console.sink.is_terminal:
            from bindlaunch.launch.output.terminals import open_terminal

            try:
                return open_terminal(console.sink.descriptor, console.label)
            except OSError as error:
                if self._is_verbatim:
                    return None
                reason = "the system has none left" if error.errno == errno.ENOSPC else error.strerror
                self._say_once(
                    f"cannot open a pseudo-terminal for every rank ({reason}); "
                    "the rest write to pipes, and may show no bars or colours"
                )
        return os.pipe()

    def resize(self) -> None:
        """Give the ranks' terminals the size that ours has now."""
        for stream in self.streams():
            if stream.console and stream.descriptor is not None and os.isatty(stream.descriptor):
                from bindlaunch.launch.output.terminals import copy_size

                copy_size(stream.console.sink.descriptor, stream.console.label, stream.descriptor)

    def streams(self) -> Iterator[Stream]:
        return (stream for streams in self._streams.values() for stream in dict.fromkeys(streams.values()))

    def streams_of(self, rank: RankPlan) -> list[Stream]:
        """Return the rank's output and then its errors, or the one stream that has both; none before its start."""
        return list(dict.fromkeys(self._streams.get(rank.name, {}).values()))

    def tails(self, rank: RankPlan) -> list[bytes]:
        """Return the end of the rank's standard error, and then that of its output if the two are apart."""
        return [bytes(stream.tail) for stream in reversed(self.streams_of(rank))]

    def show_errors(self, rank: RankPlan) -> None:
        if stream := self._streams.get(rank.name, {}).get(STDERR):
            label = self.routes.route(rank, STDERR, self._attempt).label
            stream.console = stream.console or self._way_to(self._console.stderr, label)

    def log_paths(self, rank: RankPlan) -> list[str]:
        return list(dict.fromkeys(log.path for stream in self.streams_of(rank) for log in stream.logs))

    def catch_up(self) -> None:
        """A rank's last words may still be in its pipe."""
        for stream in self.streams():
            stream.catch_up()

    async def end_attempt(self, forks: Forks) -> None:
        for stream in self.streams():
            stream.finish()
        self._has_ended, options = True, self._supervision.output
        for number, words in ((STDOUT, options.duplicate_stdout_filters), (STDERR, options.duplicate_stderr_filters)):
            if words and (folder := self.routes.attempt_folder(self._attempt)):
                target = os.path.join(folder, f"filtered_{STREAM_NAMES[number]}.log")
                if failure := await forks.call(partial(self._copy_matches, number, words, target), Optional[int]):
                    self._cannot_write(target, OSError(failure, os.strerror(failure)))

    async def flush(self, is_hurried: Callable[[], bool]) -> bool:
        """Wait for the reader, however slow. Once the job is to be over, wait only while it goes on reading.

        Return False if output was lost and that could not be said, or a rank would have failed of it.
        """
        console = self._console
        await self._loop.until(lambda: not console.backlog_bytes or is_hurried())
        deadline = time.monotonic() + self._supervision.grace_s
        while before := console.backlog_bytes:
            is_read = await self._loop.until(lambda: console.backlog_bytes < before, HURRIED_FLUSH_S)
            if console.backlog_bytes and (not is_read or time.monotonic() > deadline + HURRIED_FLUSH_S):
                self.say(f"dropped the last {console.backlog_bytes} bytes of output, which nobody was reading")
                return False
        return not (console.stderr.has_failed or (console.stdout.has_failed and self._is_verbatim))

    def _copy_matches(self, number: int, filters: tuple[str, ...], target: str) -> int | None:
        """Return the number of an error."""
        words = [os.fsencode(word) for word in filters]
        try:
            with open(target, "wb") as matches:
                for name, streams in self._streams.items():
                    if number in streams and streams[number].logs:
                        with open(streams[number].logs[-1].path, "rb") as lines:
                            pieces = iter(partial(lines.readline, 1 << 20), b"")
                            found = (line for line in pieces if any(word in line for word in words))
                            matches.writelines(f"[{name}] ".encode() + line.rstrip(b"\n") + b"\n" for line in found)
        except OSError as error:
            return error.errno
        return None

    def _cannot_write(self, path: str, error: OSError) -> None:
        self._say_once(f"cannot write {path}: {error.strerror}; the job goes on, and its logs have gaps", error.errno)

    def _say_once(self, text: str, key: object = None) -> None:
        if (key or text) not in self._said:
            self._said.add(key or text)
            self.say(text)
