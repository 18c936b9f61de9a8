"""`why`."""

import gc
import shutil
import sys
import time
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from bindlaunch.cli.command import Command, exactly
from bindlaunch.errors import InputError
from bindlaunch.inspect.why import finding
from bindlaunch.inspect.why.account import Account
from bindlaunch.inspect.why.live import NoSuchJob
from bindlaunch.inspect.why.rendering import as_json, as_text
from bindlaunch.job.stacks import SPAN_S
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
    JOB is `last`, an id from `history`, a launcher's or rank's PID, a Slurm job id, a log folder, a
    trial's folder, any launcher's log, or a folder of flight recorder dumps. With none, it is your
    jobs here, or else the last."""
    options = read(WhyOptions, given)
    exactly(min(len(words), 1), words, "why [OPTIONS] [JOB]")
    if options.interval > LONGEST_INTERVAL_S:
        raise InputError("--interval is longer than an hour, the limit", remedy="--watch goes on for any time")
    gc.enable()
    job = words[0] if words else None
    accounts = finding.accounts(job, options.interval)
    _show(accounts, options)
    while options.watch and _any_runs(accounts):
        time.sleep(PAUSE_S)
        try:
            accounts = finding.accounts(job, options.interval)
        except NoSuchJob as error:
            say(f"the job seems to have ended: {error.message.text}")
            break
        _show(accounts, options)
    return 0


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
    "bindlaunch why\nbindlaunch why slurm:815\nbindlaunch why --watch 4711\nbindlaunch why --format json logs",
    runs_target=False,
)
