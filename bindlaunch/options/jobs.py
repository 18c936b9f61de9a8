"""The options of `sweep` and `submit`, which a job file may hold too."""

import re
from typing import Annotated, Literal, NamedTuple, Optional

from bindlaunch.errors import InputError, excerpt
from bindlaunch.options import values as v
from bindlaunch.options.declaration import Option, options_of
from bindlaunch.options.launch import Program
from bindlaunch.options.placement import Machine, Placement
from bindlaunch.options.supervision import Supervision

MAX_TRIALS = 1_000_000
NUMBER = r"[+-]?([0-9]{1,18}\.?[0-9]{0,18}|\.[0-9]{1,18})([eE][+-]?[0-9]{1,2})?"


class EndSignal(NamedTuple):
    name: str
    lead_s: int


def _named_pattern(text: str) -> tuple[str, re.Pattern[str]]:
    name, equals, rest = text.partition("=")
    if not equals or not name:
        raise InputError(f"{excerpt(text)} is not NAME=PATTERN, such as 'loss=loss: (\\S+)'")
    return name, v.pattern(rest)


def _goal(text: str) -> tuple[str, int]:
    """Return the metric's name, and the sign that makes it a cost."""
    name, _, direction = text.rpartition("=")
    if not name or direction not in ("min", "max"):
        raise InputError(f"{excerpt(text)} is not NAME=min or NAME=max")
    return name, 1 if direction == "min" else -1


def _number(text: str) -> float:
    if not re.fullmatch(NUMBER, text):
        raise InputError(f"{excerpt(text)} is not a number such as 0.95")
    return float(text)


def _counts(text: str) -> tuple[int, ...]:
    return tuple(sorted(map(v.integer(1, 10**9), text.split(",", 64))))


def _wall_time(text: str) -> str:
    if not re.search(r"[a-z]|:.*:", text):
        raise InputError(
            f"{excerpt(text)} has no unit, and Slurm would take it for minutes", remedy="write 48h, 90m, 2d or H:MM:SS"
        )
    minutes, seconds = divmod(round(v.seconds(text)), 60)
    if not minutes and not seconds:
        raise InputError("a time of zero means no limit to Slurm", remedy="leave the option out for the site's default")
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def _size(text: str) -> str:
    found = re.fullmatch(r"([0-9]{1,9}) ?([KMGT])(?:I?B)?", text.strip().upper())
    if not found and text != "0":
        raise InputError(f"{excerpt(text)} is not a size such as 512M or 64G, or 0 for all of a node's memory")
    return found[1] + found[2] if found else text


def _gres(text: str) -> str:
    if not re.fullmatch(r"[\w.:+-]+(,[\w.:+-]+)*", text, re.ASCII):
        raise InputError(f"{excerpt(text)} is not of the form dcu:4 or gpu:a100:8")
    return text


def _gpus(text: str) -> Optional[str]:
    if not re.fullmatch(r"0|([\w.+-]+:)?[1-9][0-9]{0,3}", text, re.ASCII):
        raise InputError(f"{excerpt(text)} is not a count such as 4, or a100:4")
    return None if text == "0" else f"gpu:{text}"


def _signal(text: str) -> EndSignal:
    name, _, lead = text.partition("@")
    name = v.one_of("USR1", "USR2", "TERM", "INT")(name.upper().removeprefix("SIG"))
    return EndSignal(name, round(v.seconds(lead or "60")))


def _sbatch_option(text: str) -> str:
    if not re.match(r"--[a-z][a-z-]*(=|$)", text):
        raise InputError(f"{excerpt(text)} is not a long option of sbatch", remedy="write it as --sbatch=--qos=high")
    return text


COUNT = v.integer(1, MAX_TRIALS)
Style = Literal["space", "equals", "hydra"]
Booleans = Literal["flag", "value"]


class Grid(NamedTuple):
    search_type: Annotated[Literal["grid", "random", "bayes"], Option("TYPE", "{choices}", aliases=("--search",))] = (
        "grid"
    )
    trials: Annotated[Optional[int], Option("N", "how many a random or bayes search runs", COUNT)] = None
    seed: Annotated[int, Option("N", "of the search (0)", v.integer(0, 2**63))] = 0
    random_starts: Annotated[
        Optional[int], Option("N", "random trials before bayes learns (a third, at most 10)", v.integer(0, MAX_TRIALS))
    ] = None
    style: Annotated[Style, Option("STYLE", "space (--k v), equals (--k=v), hydra (k=v)")] = "space"
    booleans: Annotated[Booleans, Option("STYLE", "how true and false are passed: flag (--k, or nothing), value")] = (
        "flag"
    )


class Running(NamedTuple):
    dir: Annotated[str, Option("DIR", "where everything is kept (FILE's name with .sweep)")] = ""
    parallel: Annotated[
        Optional[int], Option("N", "trials at once (one a device, or one a core)", v.integer(1, 4096))
    ] = None
    trials_per_device: Annotated[Optional[int], Option("N", "let this many share a device", v.integer(1, 4096))] = None
    retries: Annotated[int, Option("N", "further attempts after a trial fails", v.integer(0, 1000))] = 0
    retry_failed: Annotated[bool, Option(help="run the trials that failed before again")] = False
    rerun: Annotated[bool, Option(help="run finished trials again too, and keep their earlier logs")] = False
    keep_results: Annotated[bool, Option(help="accept that finished trials ran with other code or settings")] = False
    max_failures: Annotated[Optional[int], Option("N", "start no more trials once this many have failed", COUNT)] = None


ResultsFormat = Literal["table", "csv", "json"]


class Results(NamedTuple):
    metric: Annotated[
        tuple[tuple[str, re.Pattern[str]], ...],
        Option("NAME=PATTERN", "take a metric from each log: the last match", _named_pattern, repeats=True),
    ] = ()
    metrics_file: Annotated[str, Option("NAME", "the JSON file in each trial's folder (metrics.json)")] = "metrics.json"
    sort: Annotated[str, Option("COLUMN", "rising; write --sort=-COLUMN for falling")] = ""
    goal: Annotated[
        tuple[tuple[str, int], ...],
        Option("NAME=min|max", "which way a metric is better; the first is the sweep's aim", _goal, repeats=True),
    ] = ()
    reduce: Annotated[Literal["last", "best", "mean"], Option("WHICH", "of a metric's values in a log: {choices}")] = (
        "last"
    )
    over: Annotated[
        tuple[str, ...], Option("LIST", "show mean and spread over these axes, such as seed", v.unless_empty(v.names))
    ] = ()


class Stopping(NamedTuple):
    early_stop: Annotated[
        tuple[int, ...], Option("N[,N...]", "stop trials that lag after N values of the goal, then 3N, 9N...", _counts)
    ] = ()
    early_stop_factor: Annotated[int, Option("N", "one trial in N goes on each time (3)", v.integer(2, 1000))] = 3
    early_stop_strict: Annotated[bool, Option(help="judge the latest value, and not the best so far")] = False
    target: Annotated[Optional[float], Option("VALUE", "start no more trials once one is this good", _number)] = None


class SweepOptions(NamedTuple):
    grid: Grid = Grid()
    running: Running = Running()
    results: Results = Results()
    stopping: Stopping = Stopping()


class Source(NamedTuple):
    """Where a sweep comes from."""

    set: Annotated[
        tuple[tuple[str, str], ...],
        Option("NAME=VALUE", "change a variable of the job file", v.assignment, repeats=True),
    ] = ()
    multirun: Annotated[bool, Option(help="no FILE: the grid is in Hydra's overrides after TARGET")] = False
    param_file: Annotated[Optional[str], Option("FILE", "a grid that gets --current_run_id and --job_name")] = None
    init_cmd: Annotated[Optional[str], Option("TEXT", "the command, as one text")] = None


class Array(NamedTuple):
    trials_per_job: Annotated[Optional[int], Option("N", "trials in each element of the array (1)", COUNT)] = None
    max_running: Annotated[Optional[int], Option("N", "elements at once", COUNT)] = None
    max_array_size: Annotated[int, Option("N", "the site's MaxArraySize (1000)", COUNT)] = 1000


class Slurm(NamedTuple):
    nodes: Annotated[Optional[int], Option("N", "how many (1)", v.integer(1, 100_000), ("-N",))] = None
    gpus: Annotated[Optional[str], Option("[TYPE:]N", "GPUs on each node", _gpus)] = None
    gres: Annotated[Optional[str], Option("NAME:N", "other devices on each node, such as dcu:4", _gres)] = None
    cores: Annotated[Optional[int], Option("N", "cores on each node (the devices' share)", v.integer(1, 65535))] = None
    memory: Annotated[Optional[str], Option("SIZE", "memory on each node, such as 64G", _size)] = None
    exclusive: Annotated[bool, Option(help="whole nodes, with all their cores and memory")] = False
    time: Annotated[Optional[str], Option("TIME", "with a unit: 48h, 90m, 2d, or H:MM:SS", _wall_time)] = None
    partition: Annotated[Optional[str], Option("NAME", "the queue", aliases=("-p",))] = None
    account: Annotated[Optional[str], Option("NAME", "who pays", aliases=("-A",))] = None
    job_name: Annotated[Optional[str], Option("NAME", "what squeue shows", aliases=("-J",))] = None
    modules: Annotated[
        tuple[tuple[str, ...], ...], Option("LIST", "environment modules to load", v.names, repeats=True)
    ] = ()
    setup: Annotated[tuple[str, ...], Option("LINE", "a line of shell to run first", repeats=True)] = ()
    container_image: Annotated[Optional[str], Option("IMAGE", "run in this image, through pyxis")] = None
    container_mounts: Annotated[tuple[str, ...], Option("LIST", "SOURCE:TARGET[:ro],...", repeats=True)] = ()
    launcher: Annotated[Optional[str], Option("COMMAND", "how bindlaunch is called there, if otherwise than here")] = (
        None
    )
    signal: Annotated[
        Optional[EndSignal], Option("NAME@TIME", "warn the ranks this long before the end: USR1@2m", _signal)
    ] = None
    mpi: Annotated[Optional[str], Option("TYPE", "a task for each rank, started with srun --mpi=TYPE")] = None
    requeue: Annotated[bool, Option(help="let Slurm run the job again after preemption")] = False
    continue_: Annotated[
        Optional[int], Option("N", "go on past the time limit, for up to N rounds in all", v.integer(1, 10_000))
    ] = None
    avoid_blamed: Annotated[bool, Option(help="continue after a failure too, without the node at fault")] = False
    sbatch: Annotated[
        tuple[str, ...], Option("OPTION", "any other, as --sbatch=--qos=high", _sbatch_option, repeats=True)
    ] = ()
    array: Array = Array()


MOST_ROUNDS = 1000


class Method(NamedTuple):
    """How `tune` measures."""

    repeat: Annotated[
        Optional[int], Option("N", "runs of each setting (as many as a verdict needs)", v.integer(1, MOST_ROUNDS))
    ] = None
    warmup: Annotated[int, Option("N", "runs that are not counted (1)", v.integer(0, 100))] = 1
    metric: Annotated[
        Optional[re.Pattern[str]],
        Option("PATTERN", "compare the last number that matches, not the wall time", v.pattern),
    ] = None
    higher_is_better: Annotated[bool, Option(help="as for a throughput")] = False


SWEEP_OPTIONS, SLURM_OPTIONS = options_of(SweepOptions), options_of(Slurm)
# The launch options that make sense for a trial, which has one node and a log of its own.
TRIAL_OPTIONS = {
    **options_of(Placement, Machine, Program),
    **{name: option for name, option in options_of(Supervision).items() if option.in_trials},
}
