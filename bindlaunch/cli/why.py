"""`why`."""

import gc
import os
import re
import shutil
import sys
import time
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from bindlaunch.cli.command import Command, exactly
from bindlaunch.errors import InputError, excerpt
from bindlaunch.inspect.why import logs
from bindlaunch.inspect.why.account import Account
from bindlaunch.inspect.why.live import NoSuchJob, all_jobs, jobs_of
from bindlaunch.inspect.why.nodes import read_job, slurm_jobs
from bindlaunch.inspect.why.rendering import as_json, as_text
from bindlaunch.inspect.why.slurm import find_job
from bindlaunch.inspect.why.stored import newest_record
from bindlaunch.job.stacks import SPAN_S
from bindlaunch.messages import encoded, say
from bindlaunch.options import values
from bindlaunch.options.declaration import FORMAT, Given, Option, TableOrJson, options_of, read
from bindlaunch.slurm.client import JOB_ID, is_configured

PAUSE_S = 2.0
LONGEST_INTERVAL_S = 3600
CLEAR_SCREEN = "\x1b[H\x1b[2J"


class WhyOptions(NamedTuple):
    format: Annotated[TableOrJson, FORMAT] = "table"
    interval: Annotated[float, Option("TIME", "how long to sample the stacks (0.4s)", values.seconds)] = SPAN_S
    watch: Annotated[bool, Option(help="look again every 2 s, until the job ends")] = False


def why(given: Given, words: Sequence[str]) -> int:
    """Show what a job is doing, or why it ended, and name the rank that holds it up or broke it.
    JOB is a launcher's or rank's PID, a log folder, a Slurm job id, any launcher's log, or a folder
    of flight recorder dumps. With none, yours here are found."""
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
        except NoSuchJob as error:
            say(f"the job seems to have ended: {error.message.text}")
            break
        _show(accounts, options)
    return 0


def _accounts(words: Sequence[str], span_s: float) -> list[Account]:
    if not words:
        return all_jobs(span_s)
    job = words[0]
    if os.path.isfile(job) and not logs.is_record(job):
        return [logs.read_log(job)]
    if os.path.isdir(job) and (dumps := logs.dumps_in(job)):
        return [logs.read_dump_folder(job, dumps)]
    if os.path.lexists(job):
        return [read_job(newest_record(job), span_s)]
    if not re.fullmatch(f"(slurm:)?{JOB_ID}", job):
        raise NoSuchJob(
            f"{excerpt(job, 200)} is no PID, Slurm job id or folder that you can reach",
            remedy="leave it out to find your jobs",
        )
    if job.isdigit():
        return _by_pid_or_slurm_id(job, span_s)
    return slurm_jobs(find_job(job.removeprefix("slurm:")), span_s)


def _by_pid_or_slurm_id(number: str, span_s: float) -> list[Account]:
    try:
        return jobs_of(int(number), span_s)
    except InputError as no_pid:
        if not is_configured():
            raise
        try:
            job = find_job(number)
        except NoSuchJob as no_id:
            text = f"{no_pid.message.text}, and {no_id.message.text}"
            raise type(no_pid)(text, remedy=no_pid.message.remedy) from no_id
    return slurm_jobs(job, span_s)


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
