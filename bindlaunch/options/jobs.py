"""The options of `sweep` and `submit`, which a job file may hold too."""

from __future__ import annotations

import re

from bindlaunch.errors import InputError, excerpt
from bindlaunch.options import values as v
from bindlaunch.options.launch import MACHINE, OPTIONS, PLACEMENT, PROGRAM, Option

MAX_TRIALS = 1_000_000


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(v.nonempty(text))
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(f"{excerpt(text)} is not a regular expression: {error}") from None


def _named_pattern(text: str) -> tuple[str, re.Pattern[str]]:
    name, equals, rest = text.partition("=")
    if not equals or not name:
        raise InputError(f"{excerpt(text)} is not NAME=PATTERN, such as 'loss=loss: (\\S+)'")
    return name, pattern(rest)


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


def _gpus(text: str) -> str | None:
    if not re.fullmatch(r"0|([\w.+-]+:)?[1-9][0-9]{0,3}", text, re.ASCII):
        raise InputError(f"{excerpt(text)} is not a count such as 4, or a100:4")
    return None if text == "0" else f"gpu:{text}"


def _signal(text: str) -> str:
    name, _, lead = text.partition("@")
    name = v.one_of("USR1", "USR2", "TERM", "INT")(name.upper().removeprefix("SIG"))
    return f"{name}@{round(v.seconds(lead or '60'))}"


def _sbatch_option(text: str) -> str:
    if not re.match(r"--[a-z][a-z-]*(=|$)", text):
        raise InputError(f"{excerpt(text)} is not a long option of sbatch", remedy="write it as --sbatch=--qos=high")
    return text


COUNT = v.integer(1, MAX_TRIALS)
GRID = (
    Option("search_type", "TYPE", v.one_of("grid", "random"), "grid, random", ("--search",)),
    Option("trials", "N", COUNT, "how many to draw in a random search"),
    Option("seed", "N", v.integer(0, 2**63), "of the random search (0)"),
    Option("style", "STYLE", v.one_of("space", "equals", "hydra"), "space (--k v), equals (--k=v), hydra (k=v)"),
    Option("booleans", "STYLE", v.one_of("flag", "value"), "flag (--k, or nothing), value (--k true)"),
)
RUNNING = (
    Option("dir", "DIR", help="where everything is kept (FILE's name with .sweep)"),
    Option("parallel", "N", v.integer(1, 4096), "trials at once (one a device, or one a core)"),
    Option("trials_per_device", "N", v.integer(1, 4096), "let this many share a device"),
    Option("retries", "N", v.integer(0, 1000), "further attempts after a trial fails"),
    Option("retry_failed", help="run the trials that failed before again"),
    Option("max_failures", "N", COUNT, "start no more trials once this many have failed"),
)
RESULTS = (
    Option("metric", "NAME=PATTERN", _named_pattern, "take a metric from each log: the last match", repeats=True),
    Option("metrics_file", "NAME", help="the JSON file in each trial's folder (metrics.json)"),
    Option("sort", "COLUMN", help="rising; write --sort=-COLUMN for falling"),
)
SWEEP_OPTIONS = {option.name: option for option in (*GRID, *RUNNING, *RESULTS)}
# The launch options that make sense for a trial, which has one node and a log of its own.
_OTHERS_OF_A_TRIAL = (
    "grace", "failure_grace", "on_failure", "timeout", "hang_timeout", "signals_to_handle", "ulimit", "label",
    "no_membind", "cluster",
)  # fmt: skip
TRIAL_OPTIONS = {
    option.name: option for option in (*PLACEMENT, *MACHINE, *PROGRAM, *(OPTIONS[name] for name in _OTHERS_OF_A_TRIAL))
}
SLURM = (
    Option("nodes", "N", v.integer(1, 100_000), "how many (1)", ("-N",)),
    Option("gpus", "[TYPE:]N", _gpus, "GPUs on each node"),
    Option("gres", "NAME:N", _gres, "other devices on each node, such as dcu:4"),
    Option("cores", "N", v.integer(1, 65535), "cores on each node"),
    Option("memory", "SIZE", _size, "memory on each node, such as 64G"),
    Option("time", "TIME", _wall_time, "with a unit: 48h, 90m, 2d, or H:MM:SS"),
    Option("partition", "NAME", help="the queue", aliases=("-p",)),
    Option("account", "NAME", help="who pays", aliases=("-A",)),
    Option("job_name", "NAME", help="what squeue shows", aliases=("-J",)),
    Option("modules", "LIST", v.names, "environment modules to load", repeats=True),
    Option("container_image", "IMAGE", help="run in this image, through pyxis"),
    Option("container_mounts", "LIST", help="SOURCE:TARGET[:ro],...", repeats=True),
    Option("launcher", "COMMAND", help="how bindlaunch is called there, if otherwise than here"),
    Option("signal", "NAME@TIME", _signal, "warn the ranks this long before the end: USR1@2m"),
    Option("mpi", "TYPE", help="a task for each rank, started with srun --mpi=TYPE"),
    Option("requeue", help="let Slurm run the job again after preemption"),
    Option("sbatch", "OPTION", _sbatch_option, "any other, as --sbatch=--qos=high", repeats=True),
)
ARRAY = (
    Option("trials_per_job", "N", COUNT, "trials in each element of the array (1)"),
    Option("max_running", "N", COUNT, "elements at once"),
    Option("max_array_size", "N", COUNT, "the site's MaxArraySize (1000)"),
)
SLURM_OPTIONS = {option.name: option for option in (*SLURM, *ARRAY)}
