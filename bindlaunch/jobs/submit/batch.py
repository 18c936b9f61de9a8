"""A batch job that has passed its checks: show its script, or save it and submit it."""

from __future__ import annotations

import os
import re
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from bindlaunch import userfile
from bindlaunch.errors import InputError
from bindlaunch.jobs.metrics import last_match
from bindlaunch.jobs.submit.queue import JOB_ID_FILE
from bindlaunch.jobs.submit.resources import Directives
from bindlaunch.jobs.submit.script import Commands, script_text
from bindlaunch.masking import MASKED_SCRIPT_EXIT, masked_arguments, masked_text, secret_values
from bindlaunch.messages import say
from bindlaunch.options.jobs import Slurm
from bindlaunch.slurm import client

ENDED_EARLY = ("CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "DEADLINE", "BOOT_FAIL", "OUT_OF_MEMORY")
STOPPED_BY_SRUN = (128 + signal.SIGTERM, 128 + signal.SIGKILL)
FAILED_TASK = re.compile(r"^srun: error: .*: Exited with exit code (?!143$|137$)([0-9]+)$")


class Batch(NamedTuple):
    slurm: Slurm
    asked: Directives
    name: str
    parent: str  # of the job's own folder, which has its script and its logs
    commands: Callable[[str], Commands]  # given that folder
    reserve: Callable[[str], str] = userfile.new_folder  # makes a folder of about this name, and all else that it needs

    def directives(self, folder: str) -> Directives:
        # Slurm reads % in a log's name as a pattern.
        log = f"{folder.replace('%', '%%')}/slurm-{'%A_%a' if 'array' in self.asked else '%j'}.out"
        return {"job-name": self.slurm.job_name or self.name, "output": log, **self.asked}

    def script(self, folder: str) -> str:
        return script_text(self.directives(folder), self.slurm, self.commands(folder), folder)

    def masked(self, folder: str) -> Batch | None:
        """Return the job with the secrets that it names masked, if it names any."""
        secrets, commands = secret_values(os.environ), self.commands(folder)
        variables = dict(zip(commands.variables, masked_arguments(list(commands.variables.values()), secrets)))
        decides = commands.decides and masked_arguments(commands.decides, secrets)
        shown = commands._replace(main=masked_arguments(commands.main, secrets), variables=variables, decides=decides)
        setup = tuple(masked_text(line, secrets) for line in self.slurm.setup)
        asked = dict(self.asked)
        if exported := asked.get("export"):
            asked["export"] = masked_text(exported, secrets)
        if (shown, setup, asked) == (commands, self.slurm.setup, self.asked):
            return None
        slurm = self.slurm._replace(setup=(MASKED_SCRIPT_EXIT, *setup))
        return self._replace(slurm=slurm, asked=asked, commands=lambda _: shown)

    def new_folder(self) -> str:
        name = re.sub(r"[^A-Za-z0-9_.-]", "_", self.slurm.job_name or self.name)[:40]
        stem = os.path.join(self.parent, f"{time.strftime('%Y%m%d-%H%M%S')}-{name}")
        if "\\" in (parent := os.path.abspath(self.parent)):
            raise InputError(
                f"Slurm cannot write a log below {parent}, which has a backslash", remedy="choose another --dir"
            )
        self.script(os.path.abspath(stem))  # whatever cannot be written is refused before a folder is left behind
        return self.reserve(stem)


def submit_batch(batch: Batch, folder: str, wait: bool) -> int:
    """Save the script, submit it and print the job's id. Return 0, or with `wait` the job's status."""
    home = os.path.abspath(folder)
    path, directives = os.path.join(home, "job.sbatch"), batch.directives(home)
    userfile.replace(path, batch.script(home), private=True)
    _make_log_folders(directives)
    options = [f"--{name}" if value is None else f"--{name}={value}" for name, value in directives.items()]
    with client.submitted(path, options, wait) as (job, cluster, sbatch):
        userfile.replace(os.path.join(folder, JOB_ID_FILE), job + "\n")
        print(job, flush=True)
        say(f"submitted job {job}; its folder is {folder}")
        try:
            status = sbatch.wait()
        except KeyboardInterrupt:
            sbatch.terminate()
            say(f"job {job} goes on; `scancel {job}` ends it")
            raise
    # sbatch --wait gives 0 for a job that never began.
    if wait and not status and (early := client.states(job, cluster).intersection(ENDED_EARLY)):
        say(f"job {job} ended as {min(early, key=ENDED_EARLY.index)}")
        return 1
    return _first_failure(directives, job) or status if status in STOPPED_BY_SRUN else status


def _make_log_folders(directives: Directives) -> None:
    """Slurm does not create a log's folder, and fails the job without a word."""
    for log in filter(None, map(directives.get, ("output", "error"))):
        if "%" not in (folder := os.path.dirname(log)):
            with userfile.os_errors(f"cannot create {folder}"):
                os.makedirs(folder or ".", exist_ok=True)


def _first_failure(directives: Directives, job: str) -> int:
    """srun returns its tasks' highest status, which is that of one that it stopped. Its log has the other."""
    log = directives.get("error") or directives["output"] or ""
    return int(last_match(FAILED_TASK, re.sub("%[%j]", lambda found: job if "j" in found[0] else "%", log)) or 0)
