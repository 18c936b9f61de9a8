"""Tell the ranks' errors apart in output that they share: the log of any launcher, or that of a followed program.

A line's labels say who wrote it, and the launcher's own reports say how the ranks ended.
"""

import re
import signal
from collections.abc import Sequence
from typing import NamedTuple, Optional, Union

from bindlaunch.control.rank_errors import RANK_PREFIX, all_errors, error_in, plain_lines
from bindlaunch.idlist import MAX_ID
from bindlaunch.job.cause import Ending, RankError

UNNAMED, JOB = "a rank", "the job"
Name = Union[int, str]

TIME_STAMP = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-][\d:]+) (std(out|err) [FP] )?")  # of kubectl and CI systems
# srun --label, Open MPI's --tag-output, MPICH's -l and our own --label; then the host's name, from DeepSpeed's pdsh
TASK = re.compile(r" {0,5}(\d{1,6}):(?: |$)|\[[^\s,\]]+,(\d{1,6})\]<std(?:out|err)>: ?|\[(\d{1,6})\](?!:) ?")
HOST = re.compile(r"([a-z][\w.-]*\d[\w.-]*|\d+\.\d+\.\d+\.\d+):(?: |$)")
TEE = re.compile(r"\[(?!rank)[a-z_]+(\d{1,4})\]:")  # torchrun's --tee gives the local rank
# vLLM and Ray name a process in brackets, and vLLM logs each line of a traceback.
PROCESS = re.compile(r"\(([^()]{0,80}?) ?pid=(\d+)[^()]{0,40}\) ?")
LOGGED = re.compile(r"(?:ERROR|CRITICAL) \d\d-\d\d [\d:.]+ \[?[\w./]+:\d+\] ?")
PROCESS_RANK = re.compile(r"rank=(\d{1,6})|^(?:Vllm)?Worker[_ ]TP(\d{1,6})(?:_EP\d+)?$")
GROUP_RANK = re.compile(r"\[(?:PG [^\]]{0,60})?Rank (\d{1,6})\]")

TORCHRUN_FAILED = re.compile(r"(?: (\d+) \S+\] )?failed \(exitcode: (-?\d+)\) local_rank: (\d+) \(pid: (\d+)\)")
TORCHRUN_STOPS = re.compile(r"Sending process (\d+) closing signal")
TORCHRUN_FIELD = re.compile(r" +(host|rank|exitcode|traceback) *: (.*)")
SRUN = re.compile(r"srun: error: (\S+): tasks? ([\d,-]+): (.*)")
SLURM_ENDS = re.compile(r"\*\*\* (?:JOB|STEP) \S+ (?:ON \S+ )?CANCELLED AT \S+( DUE TO)?|srun: Terminating ")
# Our own lines. A job of several nodes tells its cause first, and the culprit's report may follow the restart.
OUR_CAUSE, OUR_RESTART = "bindlaunch: cause: ", re.compile(r"bindlaunch: restart \d")
OURS = re.compile(r"bindlaunch: (cause: |suspect: |restart \d|rank \d+ .*\(host |no rank has|stop(ped|ping) )")
OUR_ENDING = r"(?:was killed by (?P<name>SIG\w+)|exited with status (?P<code>\d+)|raised )"
OUR_REPORTS = (
    re.compile(rf"{OUR_CAUSE}rank (?P<rank>\d+) on (?P<host>\S+) {OUR_ENDING}"),
    re.compile(rf"bindlaunch: rank (?P<rank>\d+) {OUR_ENDING}.*\(host (?P<host>[^\s,]+)"),
)
# Each gives the rank, and its status or signal.
EXITS = tuple(
    map(
        re.compile,
        (
            r"process rank (?P<rank>\d+) with PID \d+ on node (?P<host>\S+) exited on signal (?P<signal>\d+)",
            r"\[rank: (?P<rank>\d+)\] Child process with PID \d+ terminated with code (?P<code>-?\d+)",  # Lightning
            r"process (?P<rank>\d+) terminated with (?:signal (?P<name>SIG\w+)|exit code (?P<code>\d+))",  # mp.spawn
            r"Worker proc VllmWorker-(?P<rank>\d+) died unexpectedly",
            r"\] exits with return code = (?P<code>-?\d+)",  # DeepSpeed shows its last rank's command, whichever failed
        ),
    )
)
SRUN_SIGNALS = {
    "Killed": 9,
    "Out Of Memory": 9,
    "Terminated": 15,
    "Segmentation fault": 11,
    "Aborted": 6,
    "Bus error": 7,
}
OF_A_LAUNCHER = re.compile(r"[\w.]*(ChildFailedError|SignalException|CalledProcessError|Process(Exit|Rais)edException)")


class _Exit(NamedTuple):
    """A launcher's word on how a rank ended."""

    line: int
    code: int  # a signal is negative
    host: Optional[str] = None
    stopped: bool = False


class _Source:
    """What came under one outer label, which stands for a rank or for a node with a launcher."""

    def __init__(self, label: Optional[Name]) -> None:
        self.label = label
        self.lines: dict[Optional[Name], list[tuple[int, str]]] = {}  # by writer; None if they do not say
        self.exits: dict[Name, _Exit] = {}
        self.ranks_by_local: dict[int, int] = {}
        self.stopped_pids: set[str] = set()
        self.spawned: Optional[int] = None  # whose traceback torch.multiprocessing is quoting
        self.summary: dict[str, str] = {}  # the entry of torchrun's summary that is being read
        self.failed_local: Optional[tuple[int, _Exit]] = None

    @property
    def is_one_rank(self) -> bool:
        writers = {*self.lines, *self.exits} - {None, self.label}
        return isinstance(self.label, int) and not writers and not self.failed_local


def worker_endings(output: str, host: str) -> list[Ending]:
    """Return an ending for each rank that the output tells of. `host` is for those whose own it does not give."""
    lines = _last_attempt(plain_lines(output))
    is_ours, our_report = is_our_log(output), OUR_REPORTS[OUR_CAUSE not in output]
    sources: dict[Optional[Name], _Source] = {}
    tasks: dict[Name, _Exit] = {}
    is_ending = is_out_of_memory = False
    job: Optional[Ending] = None
    for number, whole in enumerate(lines):
        label, line = _outer_label(whole)
        source = sources.get(label) or sources.setdefault(label, _Source(label))
        if "oom_kill event" in line or "oom-kill event" in line:
            is_out_of_memory = True
        elif ends := SLURM_ENDS.search(line):
            is_ending = True
            job = job or (Ending(JOB, host, 143, "SIGTERM", number + 1.0, error=error_in([line])) if ends[1] else None)
        elif report := SRUN.match(line):
            is_out_of_memory |= report[3] == "Out Of Memory"
            tasks.update({} if is_ours else _srun_exits(report, number, is_ending))  # our tasks are launchers
        elif is_ours and ("bindlaunch: " in line or line.startswith("  | ")):
            if found := _exit_in(line, number, [our_report]):
                source.exits.setdefault(*found)
        elif not _read_report(source, number, line, lines):
            writer, text = _writer(line, source)
            source.lines.setdefault(writer, []).append((number, text))
    endings = _endings(list(sources.values()), tasks, host, is_out_of_memory)
    if job and not any(each.status and (each.ended or 0) < (job.ended or 0) for each in endings):
        return [job]
    return endings


def is_our_log(output: str) -> bool:
    return bool(OURS.search(output))


def _last_attempt(lines: list[str]) -> list[str]:
    """We announce a restart. torchrun only reports a failure for each attempt."""
    seen: dict[object, int] = {}
    start = 0
    for number, line in enumerate(lines):
        if "bindlaunch: " in line and OUR_RESTART.search(line):
            start = number + 1
        elif "failed (exitcode" in line and (report := TORCHRUN_FAILED.search(line)) and report[1]:
            agent = _outer_label(line)[0], report[1]
            start, seen[agent] = max(start, seen.get(agent, -1) + 1), number
    return lines[start:]


def _outer_label(line: str) -> tuple[Optional[Name], str]:
    if stamp := TIME_STAMP.match(line):
        line = line[stamp.end() :]
    if task := TASK.match(line):
        return int(task[task.lastindex or 1]), line[task.end() :]
    if host := HOST.match(line):
        return host[1], line[host.end() :]
    return None, line


def _writer(line: str, source: _Source) -> tuple[Optional[Name], str]:
    """Return who wrote the line, and the line with no label but torch's own."""
    writer: Optional[Name] = None
    if tee := TEE.match(line):
        writer, line = f"local rank {tee[1]}", line[tee.end() :]
    if process := PROCESS.match(line):
        rank = PROCESS_RANK.search(process[1])
        writer = int(rank[1] or rank[2]) if rank else f"{process[1]} (pid {process[2]})".lstrip()
        line = line[process.end() :]
    if logged := LOGGED.match(line):
        line = line[logged.end() :]
    if prefix := RANK_PREFIX.search(line, 0, 1000):  # it may follow a progress bar
        if tee:
            source.ranks_by_local[int(tee[1])] = int(prefix[1])
        return (writer if process else int(prefix[1])), line[prefix.start() :]
    if writer is None and line.startswith("[E") and (old := GROUP_RANK.search(line)):  # before torch 2.2
        return int(old[1]), line
    return (source.spawned if writer is None else writer), line


def _read_report(source: _Source, number: int, line: str, lines: Sequence[str]) -> bool:
    """Note what a launcher says of a rank's end, and return whether the line is used up."""
    if stops := TORCHRUN_STOPS.search(line):
        source.stopped_pids.add(stops[1])
    elif "failed (exitcode" in line and (failed := TORCHRUN_FAILED.search(line)):
        source.failed_local = int(failed[3][:6]), _Exit(number, int(failed[2][:4]))
    elif field := TORCHRUN_FIELD.match(line):
        source.summary[field[1]] = field[2]
        ranks = re.match(r"(\d{1,6}) \(local_rank: (\d{1,6})\)", source.summary.get("rank", ""))
        if ranks and field[1] == "exitcode" and (end := re.match(r"(-?\d{1,3}) \(pid: (\d+)\)", field[2])):
            source.ranks_by_local[int(ranks[2])] = int(ranks[1])
            is_first = source.failed_local is not None and source.failed_local[0] == int(ranks[2])
            stopped = end[2] in source.stopped_pids or (end[1] == "-15" and not is_first)
            place = source.failed_local[1].line if source.failed_local and is_first else number
            source.exits[int(ranks[1])] = _Exit(place, int(end[1]), source.summary.get("host"), stopped)
        return field[1] != "traceback"
    elif spawned := re.match(r"-- Process (\d{1,6}) terminated with the following error", line):
        source.spawned = int(spawned[1])
        source.exits[source.spawned] = _Exit(number, 1)
    elif name := re.match(r" +Process name: \[.*,(\d{1,6})\](?: +Exit code: +(\d{1,3}))?", line):  # Open MPI
        code = name[2] or "".join(re.findall(r"Exit code: +(\d{1,3})", "".join(lines[number + 1 : number + 2])))
        source.exits[int(name[1])] = _Exit(number, int(code or 1))
    elif ("exit" in line or "terminated" in line or "died" in line) and (found := _exit_in(line, number)):
        source.exits.setdefault(*found)
        return False
    else:
        return False
    return True


def _exit_in(line: str, number: int, patterns: Sequence["re.Pattern[str]"] = EXITS) -> Optional[tuple[Name, _Exit]]:
    for pattern in patterns:
        if found := pattern.search(line):
            facts = {key: value for key, value in found.groupdict().items() if value}
            killer = int(facts.get("signal", "0")[:3]) or getattr(signal.Signals, facts.get("name", "-"), 0)
            code = -killer or int(facts.get("code", "1")[:4])
            return int(facts["rank"][:6]) if "rank" in facts else UNNAMED, _Exit(number, code, facts.get("host"))
    return None


def _srun_exits(report: "re.Match[str]", number: int, is_ending: bool) -> dict[Name, _Exit]:
    status = re.match(r"Exited with exit code (\d{1,3})", report[3])
    code = int(status[1]) if status else -SRUN_SIGNALS.get(report[3].removesuffix(" (core dumped)"), 0)
    stopped = code == -15 or (is_ending and code in (-9, 143) and report[3] != "Out Of Memory")
    spans = [(int(low), int(high or low)) for low, high in re.findall(r"(\d{1,5})(?:-(\d{1,5}))?", report[2])]
    end = _Exit(number, code or 1, report[1], stopped)
    return {task: end for low, high in spans for task in range(low, min(high, MAX_ID) + 1)}


def _endings(sources: Sequence[_Source], tasks: dict[Name, _Exit], host: str, is_out_of_memory: bool) -> list[Ending]:
    written: dict[Name, list[tuple[int, str]]] = {}
    exits: dict[Name, _Exit] = {}
    hosts: dict[Name, str] = {}
    for source in sources:
        if source.failed_local and not source.exits:  # the summary is cut off
            local, end = source.failed_local
            source.exits[source.ranks_by_local.get(local, local if source.label is None else f"local rank {local}")] = (
                end
            )
        if source.is_one_rank and source.label is not None:
            source.lines = {source.label: sorted(line for lines in source.lines.values() for line in lines)}
        exits.update(source.exits)
        locals_ = {f"local rank {local}": rank for local, rank in source.ranks_by_local.items()}
        own_host = source.label if isinstance(source.label, str) else None
        own_host = tasks[source.label].host if source.label in tasks and source.label is not None else own_host
        for writer, lines in source.lines.items():
            if writer is not None:
                written.setdefault(rank := locals_.get(str(writer), writer), []).extend(lines)
                hosts.update({rank: own_host} if own_host else {})
    # srun's tasks are the ranks, unless each has run a launcher.
    if not any(source.failed_local or (isinstance(source.label, int) and not source.is_one_rank) for source in sources):
        exits = {**tasks, **exits}
    errors = {rank: error_in([line for _, line in sorted(lines)]) for rank, lines in written.items()}
    places = {rank: _place(written[rank], error) for rank, error in errors.items() if error.role != "none"}
    for source in sources:
        _attribute(source, exits, errors, places)
    if UNNAMED in exits and UNNAMED not in errors and exits[UNNAMED].code in (1, -6) and places:
        del exits[UNNAMED]  # it is one of those that have spoken
    if is_out_of_memory and not any(end.code in (-9, 137, 247) for end in exits.values()):
        exits.setdefault(UNNAMED, _Exit(max(places.values(), default=0), -9))
    # A program's own lines may begin with a number too, so such labels count only where they stand before an error.
    labels = {source.label for source in sources if source.is_one_rank}
    known = [*(errors if labels & places.keys() else errors.keys() - labels), *exits]
    numbers = [rank for rank in known if isinstance(rank, int) and rank <= MAX_ID]
    ranks = dict.fromkeys([*range(max(numbers, default=-1) + 1), *places, *exits])
    return [
        _ending(rank, hosts.get(rank, host), errors.get(rank), places.get(rank), exits.get(rank), is_out_of_memory)
        for rank in ranks
    ]


def _place(lines: Sequence[tuple[int, str]], error: RankError) -> int:
    words = error.text.rpartition(": ")[2]
    return min((number for number, line in lines if words in line), default=lines[-1][0])


def _attribute(
    source: _Source, exits: dict[Name, _Exit], errors: dict[Name, RankError], places: dict[Name, int]
) -> None:
    """Give the errors that bear no label to the ranks that failed without a word, if that leaves no doubt."""
    numbered = source.lines.get(None, [])
    lines = [line for _, line in numbered]
    found = [each for each in all_errors(lines) if not OF_A_LAUNCHER.match(each.text) and each.role != "interrupted"]
    found = [each for each in found if each.is_uncaught] or found
    if not found:
        cut = next((n for n, line in enumerate(lines) if line.startswith("Traceback")), len(lines))
        found = [each for each in [error_in(lines[:cut])] if each.role in ("own", "victim")]
    own = [each for each in found if each.role == "own"]
    mine = source.exits or exits
    wordless = [rank for rank, end in mine.items() if rank not in places and end.code not in (-9, -15)]
    wordless.sort(key=lambda rank: mine[rank].line)
    # What a library or a parent prints without a label often repeats a rank's own words.
    known = {each.failure or each.text for each in errors.values()}
    error = (own or found or [RankError()])[-1]
    is_news = bool(own) and (error.failure or error.text) not in known and (error.is_uncaught or not error.is_exception)
    if not found or (places and not wordless and not is_news):
        return
    alike = [each for each in found if (each.failure or each.text) == (error.failure or error.text)]
    is_clear = len(alike) == len(found) or len(wordless) == 1
    for rank in (wordless[: len(alike)] if is_clear else []) or [UNNAMED]:
        is_last = error.is_last or bool(wordless and error.is_uncaught)
        errors[rank], places[rank] = error._replace(is_last=is_last), _place(numbered, error)


def _ending(
    rank: Name, host: str, error: Optional[RankError], place: Optional[int], end: Optional[_Exit], is_oom: bool
) -> Ending:
    if end is None and error and place is not None and (error.is_last or error.is_uncaught):
        end = _Exit(place, 1, stopped=error.role == "interrupted")  # no launcher tells, but it has said so itself
    if end is None:
        return Ending(rank, host, error=error or RankError())
    name = next((each.name for each in signal.Signals if each == -end.code), None) if end.code < 0 else None
    status = 128 - end.code if end.code < 0 else end.code
    ended = 1.0 + (end.line if place is None else min(place, end.line))
    oom = is_oom and not end.stopped
    return Ending(rank, end.host or host, status, name, ended, end.stopped, oom=oom, error=error or RankError())
