"""`why`."""

import gc
import os
import shutil
import sys
import time
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from bindlaunch.cli.command import Command, exactly
from bindlaunch.errors import InputError, excerpt
from bindlaunch.idlist import whole_number
from bindlaunch.inspect.why.account import Account
from bindlaunch.inspect.why.live import NoSuchJob, all_jobs, jobs_of
from bindlaunch.inspect.why.nodes import is_a_slurm_job, read_job, slurm_jobs
from bindlaunch.inspect.why.rendering import as_json, as_text
from bindlaunch.inspect.why.stored import newest_record
from bindlaunch.launch.stacks.model import SPAN_S
from bindlaunch.messages import encoded, say
from bindlaunch.options import values
from bindlaunch.options.declaration import FORMAT, Given, Option, TableOrJson, options_of, read

PAUSE_S = 2.0
LONGEST_INTERVAL_S = 3600
CLEAR_SCREEN = "\x1b[H\x1b[2J"


class WhyOptions(NamedTuple):
    format: Annotated[TableOrJson, FORMAT] = "table"
    interval: Annotated[float, Option("TIME", "how long to sample the stacks (0.4s)", values.seconds)] = SPAN_S
    watch: Annotated[bool, Option(help="look again every 2 s, until the job ends")] = False


def why(given: Given, words: Sequence[str]) -> int:
    """Show what a job is doing, or why it ended, and name the rank that holds it up or broke it.
    JOB is a launcher's or rank's PID, a log folder or a Slurm job id. With none, yours here are found."""
    options = read(WhyOptions, given)
    exactly(min(len(words), 1), words, "why [OPTIONS] [JOB]")
    if options.interval > LONGEST_INTERVAL_S:
        raise InputError("--interval is longer than an hour, the limit", remedy="--watch goes on for any time")
    gc.enable()
    accounts = _accounts(words, options.interval)
    _show(accounts, options)
    while options.watch and _any_runs(accounts):
        time.sleep(PAUSE_S)
        try:
            accounts = _accounts(words, options.interval)
        except NoSuchJob:
            say("the job has ended")
            break
        _show(accounts, options)
    return 0


def _accounts(words: Sequence[str], span_s: float) -> list[Account]:
    if not words:
        return all_jobs(span_s)
    if os.path.lexists(words[0]):
        return [read_job(newest_record(words[0]), span_s)]
    if number := whole_number(words[0].removeprefix("slurm:")):
        if words[0].startswith("slurm:"):
            return slurm_jobs(number, span_s)
        try:
            return jobs_of(number, span_s)
        except InputError:
            if not is_a_slurm_job(number):
                raise
        return slurm_jobs(number, span_s)
    raise NoSuchJob(
        f"{excerpt(words[0], 200)} is neither a PID nor a folder that you can reach",
        remedy="leave it out to find your jobs",
    )


def _any_runs(accounts: Sequence[Account]) -> bool:
    return any(account.state == "running" for account in accounts)


def _show(accounts: Sequence[Account], options: WhyOptions) -> None:
    text = as_json(accounts) if options.format == "json" else as_text(accounts)
    if options.watch and options.format == "table" and sys.stdout.isatty():
        width, height = shutil.get_terminal_size()
        # What matters most is at the top, and must not scroll away.
        screenful = "".join(line[:width] + "\n" for line in text.splitlines()[: height - 1])
        text = CLEAR_SCREEN + (screenful if _any_runs(accounts) else text)
    sys.stdout.buffer.write(encoded(text))
    sys.stdout.flush()


why_command = Command(
    why,
    "[OPTIONS] [JOB]",
    {"Options": options_of(WhyOptions)},
    "bindlaunch why\nbindlaunch why --watch 4711\nbindlaunch why --format json logs",
    runs_target=False,
)
