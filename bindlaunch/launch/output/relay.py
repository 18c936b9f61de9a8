"""Pass the ranks' output through pipes or pseudo-terminals, to label, filter, keep or watch it."""

from __future__ import annotations

import contextlib
import errno
import os
import resource
import time
from collections.abc import Iterator, Mapping
from functools import partial

from bindlaunch.launch.loop import Loop
from bindlaunch.launch.output.console import Console
from bindlaunch.launch.output.lines import Lines
from bindlaunch.launch.output.routes import STREAM_NAMES, Routes
from bindlaunch.launch.output.stream import LogFile, Stream
from bindlaunch.launch.output.terminals import copy_size, is_at_a_prompt, open_terminal
from bindlaunch.options.supervision import STDERR, STDOUT, Supervision
from bindlaunch.policies.plan import Plan, RankPlan

SPARE_DESCRIPTORS = 64


class Relay:
    def __init__(
        self, loop: Loop, console: Console, plan: Plan, supervision: Supervision, run_folder: str | None
    ) -> None:
        self._loop, self._console, self._supervision = loop, console, supervision
        self.routes = Routes(plan, supervision, run_folder)
        self.last_heard = time.monotonic()
        self._streams: dict[str, dict[int, Stream]] = {}  # by the rank's name
        self._attempt = 0
        self._was_at_a_prompt = self._has_begun = False
        self._said: set[object] = set()
        self._file_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        allowed = self._file_limits[1]
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, allowed))
        except (OSError, ValueError):
            allowed = self._file_limits[0]
        per_rank = (allowed - SPARE_DESCRIPTORS) // (len(plan.ranks) + len(plan.helpers))
        self._keeps_logs_open, self._is_short_of_pipes = per_rank >= 6, per_rank < 2

    def restore_limits(self) -> None:
        """Give a rank the limit that we were started with: programs that use select() depend on it."""
        resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limits)

    @contextlib.contextmanager
    def pipes(self, rank: RankPlan, attempt: int, env: Mapping[str, str]) -> Iterator[Mapping[int, int]]:
        if attempt != self._attempt:
            self._streams.clear()
            self._attempt, self._has_begun, self.last_heard = attempt, False, time.monotonic()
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
        if self._is_short_of_pipes and not merged:
            merged = True
            self._say_once("too few open files are allowed to keep each rank's standard error apart from its output")
        logs = {path: LogFile(path, self._keeps_logs_open, self._cannot_write) for path in {*out.paths, *err.paths}}
        streams = self._streams[rank.name] = {}
        listener = self._match if self._supervision.progress else None
        ends: dict[int, int] = {}
        try:
            for number, route, sink in ((STDOUT, out, self._console.stdout), (STDERR, err, self._console.stderr)):
                if number == STDERR and merged:
                    streams[number], ends[number] = streams[STDOUT], ends[STDOUT]
                else:
                    console = Lines(self._loop, sink, route.label, self._say_once) if route.on_console else None
                    source, ends[number] = self._open_channel(console)
                    files = [logs[path] for path in route.paths]
                    streams[number] = Stream(self._loop, source, console, files, listener)
            yield ends
        finally:
            for end in set(ends.values()):
                os.close(end)

    def _open_channel(self, console: Lines | None) -> tuple[int, int]:
        if console and console.sink.is_terminal:
            try:
                return open_terminal(console)
            except OSError as error:
                reason = "the system has none left" if error.errno == errno.ENOSPC else error.strerror
                self._say_once(
                    f"cannot open a pseudo-terminal for every rank ({reason}); "
                    "the rest write to pipes, and may show no bars or colours"
                )
        return os.pipe()

    def resize(self) -> None:
        for stream in self._all():
            if stream.console and stream.descriptor is not None and os.isatty(stream.descriptor):
                copy_size(stream.console, stream.descriptor)

    def silent_for_s(self) -> float:
        """Return for how long no rank has written. Looking at every stream is put off until it might matter."""
        if time.monotonic() - self.last_heard >= (self._supervision.shortest_silence_s or float("inf")):
            counted = [stream for stream in self._all() if stream.is_held_up or not self._supervision.progress]
            self.last_heard = max([self.last_heard, *(stream.last_heard for stream in counted)])
            # A prompt does not pass through us, and may have been left only just now.
            was_at_a_prompt, self._was_at_a_prompt = self._was_at_a_prompt, is_at_a_prompt()
            if was_at_a_prompt or self._was_at_a_prompt:
                self.last_heard = time.monotonic()
        return time.monotonic() - self.last_heard

    def is_starting(self) -> bool:
        """Say whether --start-timeout still waits for this attempt's first progress."""
        if self._has_begun or not self._supervision.start_timeout:
            return False
        self._has_begun = not self._supervision.progress and any(stream.tail for stream in self._all())
        return not self._has_begun

    def _match(self, lines: list[str]) -> None:
        if self._supervision.progress and any(map(self._supervision.progress.search, lines)):
            self._has_begun, self.last_heard = True, time.monotonic()

    def streams_of(self, rank: RankPlan) -> list[Stream]:
        """Return the rank's output and then its errors, or the one stream that has both; none before its start."""
        return list(dict.fromkeys(self._streams.get(rank.name, {}).values()))

    def show_errors(self, rank: RankPlan) -> None:
        stream, label = self._streams[rank.name][STDERR], self.routes.route(rank, STDERR, self._attempt).label
        stream.console = stream.console or Lines(self._loop, self._console.stderr, label, self._say_once)

    def log_paths(self, rank: RankPlan) -> list[str]:
        return list(dict.fromkeys(log.path for stream in self._streams[rank.name].values() for log in stream.logs))

    def end_attempt(self) -> None:
        for stream in self._all():
            stream.finish()
        supervision = self._supervision
        for number, words in (
            (STDOUT, supervision.output.duplicate_stdout_filters),
            (STDERR, supervision.output.duplicate_stderr_filters),
        ):
            if words and (folder := self.routes.attempt_folder(self._attempt)):
                self._copy_matches(number, [os.fsencode(word) for word in words], folder)

    def _copy_matches(self, number: int, words: list[bytes], folder: str) -> None:
        target = os.path.join(folder, f"filtered_{STREAM_NAMES[number]}.log")
        try:
            with open(target, "wb") as matches:
                for name, streams in self._streams.items():
                    if number in streams and streams[number].logs:
                        with open(streams[number].logs[-1].path, "rb") as lines:
                            pieces = iter(partial(lines.readline, 1 << 20), b"")
                            found = (line for line in pieces if any(word in line for word in words))
                            matches.writelines(f"[{name}] ".encode() + line.rstrip(b"\n") + b"\n" for line in found)
        except OSError as error:
            self._cannot_write(target, error)

    def _all(self) -> Iterator[Stream]:
        return (stream for streams in self._streams.values() for stream in dict.fromkeys(streams.values()))

    def _cannot_write(self, path: str, error: OSError) -> None:
        self._say_once(f"cannot write {path}: {error.strerror}; the job goes on, and its logs have gaps", error.errno)

    def _say_once(self, text: str, key: object = None) -> None:
        if (key or text) not in self._said:
            self._said.add(key or text)
            self._console.say(text)
