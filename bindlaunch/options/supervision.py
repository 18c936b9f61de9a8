"""The options that say how a job is supervised, and where its output goes. Times are in seconds."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple, Optional, Union

from bindlaunch.context.model import MAX_LOCAL_RANKS
from bindlaunch.options import values as v
from bindlaunch.options.declaration import Option

STDOUT, STDERR = 1, 2  # also the bits of --tee and --redirects
TIMED_OUT = 124
UNLEARNED_S = 1800.0  # --hang-timeout auto, until the job has shown its pace
RANK_LOG = "log.txt"  # in a rank's --rank-dir
FAILURE_FILE = "BINDLAUNCH_FAILURE_FILE"
KEY_VARIABLE = "BINDLAUNCH_KEY"
Streams = Mapping[Optional[int], int]  # by local rank; None stands for every rank


def _hang_limit(text: str) -> Union[float, Literal["auto"], None]:
    return "auto" if text.strip() == "auto" else v.time_limit(text)


def _statuses(text: str) -> list[int]:
    return list(map(v.integer(1, 255), v.names(text))) if re.fullmatch(r"[0-9][0-9, ]*", text) else []


def _give_up_on(text: str) -> str:
    if not _statuses(text):
        v.pattern(text)
    return text


class Output(NamedTuple):
    label: Annotated[bool, Option(help="start each line with its rank", in_trials=True)] = False
    log_dir: Annotated[Optional[str], Option("DIR", "keep each rank's output and a record of the run")] = None
    local_ranks_filter: Annotated[
        Optional[frozenset[int]], Option("LIST", "show only these local ranks", v.unless_empty(v.ids))
    ] = None
    stdin_rank: Annotated[
        Optional[int], Option("N", "the local rank that reads standard input (0)", v.integer(0, MAX_LOCAL_RANKS))
    ] = None
    # torchrun
    tee: Annotated[Optional[Streams], Option("STREAMS", parse=v.streams, aliases=("-t",))] = None
    redirects: Annotated[Optional[Streams], Option("STREAMS", parse=v.streams, aliases=("-r",))] = None
    log_line_prefix_template: Annotated[Optional[str], Option("TEXT")] = None
    duplicate_stdout_filters: Annotated[tuple[str, ...], Option("LIST", parse=v.filters)] = ()
    duplicate_stderr_filters: Annotated[tuple[str, ...], Option("LIST", parse=v.filters)] = ()

    @property
    def keeps_logs(self) -> bool:
        return bool(self.log_dir or self.tee or self.redirects)


class Warm(NamedTuple):
    warm: Annotated[bool, Option(help="import the libraries once, and fork the ranks", in_trials=True)] = False
    preload: Annotated[
        tuple[tuple[str, ...], ...],
        Option("MODULES", "the same, with these modules too", v.modules, repeats=True, in_trials=True),
    ] = ()

    @property
    def is_on(self) -> bool:
        return self.warm or bool(self.preload)

    @property
    def modules(self) -> list[str]:
        return [name for names in self.preload for name in names]


class Supervision(NamedTuple):
    grace: Annotated[
        Optional[float], Option("TIME", "from TERM to KILL (30s)", v.seconds, ("--shutdown-timeout",), in_trials=True)
    ] = None
    failure_grace: Annotated[
        Optional[float], Option("TIME", "the same after a rank has failed", v.seconds, in_trials=True)
    ] = None
    on_failure: Annotated[  # None is `stop`
        Optional[Literal["stop", "stacks", "wait"]],
        Option("WHAT", "the other ranks: stop, stacks (then stop), wait", in_trials=True),
    ] = None
    max_restarts: Annotated[
        Optional[int], Option("N", "start all ranks again after a failure or hang", v.integer(0, 1_000_000))
    ] = None
    restart_on: Annotated[  # None is `auto`
        Optional[Literal["auto", "any"]],
        Option("WHAT", "auto gives up when no retry can help; any does not", in_trials=True),
    ] = None
    give_up_on: Annotated[
        tuple[str, ...],
        Option("STATUS|PATTERN", "no retry after this status or output", _give_up_on, repeats=True, in_trials=True),
    ] = ()
    restart_window: Annotated[
        Optional[float], Option("TIME", "restarts older than this no longer count", v.time_limit)
    ] = None
    on_event: Annotated[
        Optional[str], Option("COMMAND", "run it at each failure, stall, restart and end, with JSON as input")
    ] = None
    timeout: Annotated[
        Optional[float], Option("TIME", "stop the job after this long", v.time_limit, in_trials=True)
    ] = None
    hang_timeout: Annotated[
        Union[float, Literal["auto"], None],
        Option("TIME|auto", "after this long with no progress, print stacks and stop", _hang_limit, in_trials=True),
    ] = None
    progress: Annotated[
        Optional[re.Pattern[str]],
        Option("PATTERN", "only lines that match are progress; (?P<step>...) is the step", v.pattern, in_trials=True),
    ] = None
    start_timeout: Annotated[
        Optional[float], Option("TIME", "a limit of its own for the first such line", v.time_limit, in_trials=True)
    ] = None
    ulimit: Annotated[
        tuple[tuple[str, Optional[int]], ...],
        Option("NAME=VALUE", "set a limit, such as nproc=unlimited", v.limit, repeats=True, in_trials=True),
    ] = ()
    detach: Annotated[bool, Option(help="return once the ranks are up")] = False
    # `submit --continue` sends the launcher SIGURG, which harms no process, and that stands for this signal.
    warn_with: Annotated[tuple[int, ...], Option("SIGNAL", parse=v.signals, in_trials=True)] = ()
    warm: Warm = Warm()
    output: Output = Output()
    # torchrun
    signals_to_handle: Annotated[tuple[int, ...], Option("LIST", parse=v.signals, in_trials=True)] = ()

    @property
    def restarts(self) -> int:
        return self.max_restarts or 0

    @property
    def give_up_statuses(self) -> list[int]:
        return [status for text in self.give_up_on for status in _statuses(text)]

    @property
    def give_up_patterns(self) -> list[re.Pattern[str]]:
        return [re.compile(text) for text in self.give_up_on if not _statuses(text)]

    @property
    def grace_s(self) -> float:
        return 30.0 if self.grace is None else self.grace

    @property
    def failure_grace_s(self) -> float:
        return self.grace_s if self.failure_grace is None else self.failure_grace

    @property
    def longest_grace_s(self) -> float:
        return max(self.grace_s, self.failure_grace_s)

    @property
    def shortest_silence_s(self) -> Optional[float]:
        """The least silence that can stop the job as it starts."""
        hang_s = UNLEARNED_S if self.hang_timeout == "auto" else self.hang_timeout
        return min(filter(None, (hang_s, self.start_timeout)), default=None)

    @property
    def needs_joining(self) -> bool:
        """Say whether the launchers of several nodes could do as asked only together."""
        return bool(self.max_restarts or self.on_event or self.warn_with or self.shortest_silence_s)

    @property
    def wants_lines(self) -> bool:
        """Say whether the ranks' output is taken line by line, and not passed on as it comes."""
        output = self.output
        return bool(
            output.keeps_logs or output.label or self.shortest_silence_s or output.local_ranks_filter is not None
        )

    @property
    def dumps_stacks(self) -> bool:
        return bool(self.shortest_silence_s) or self.on_failure == "stacks"
