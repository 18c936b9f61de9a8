"""Hand a saved script to Slurm."""

from __future__ import annotations

import os
import re
import signal
import subprocess
from collections.abc import Mapping

from bindlaunch import userfile
from bindlaunch.errors import LaunchError
from bindlaunch.jobs.metrics import last_match
from bindlaunch.jobs.submit.batch import Batch
from bindlaunch.jobs.submit.queue import JOB_ID_FILE, early_end
from bindlaunch.jobs.submit.resources import Directives
from bindlaunch.jobs.submit.script import option_words
from bindlaunch.launch.process.programs import find_program
from bindlaunch.messages import say

# These would add to what the script asks for. The others can only replace a directive, and our options outrank them.
SHAPING_VARIABLES = ("SBATCH_ARRAY_INX", "SBATCH_GRES", "SBATCH_GPUS", "SBATCH_WAIT")
# Within a job, Slurm's other variables describe that job, and the new job's srun would take them for options.
SITE_VARIABLES = (
    "SLURM_CONF", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_MPI_TYPE", "SLURM_EXPORT_ENV", "SLURM_EXIT_",
    "SLURM_TIME_FORMAT",
)  # fmt: skip
STOPPED_BY_SRUN = (128 + signal.SIGTERM, 128 + signal.SIGKILL)
FAILED_TASK = re.compile(r"^srun: error: .*: Exited with exit code (?!143$|137$)([0-9]+)$")


def passed_on(env: Mapping[str, str]) -> dict[str, str]:
    dropped = (*SHAPING_VARIABLES, *(("SLURM_", "SLURMD_") if "SLURM_JOB_ID" in env else ()))
    return {
        name: value for name, value in env.items() if name.startswith(SITE_VARIABLES) or not name.startswith(dropped)
    }


def submit(batch: Batch, folder: str, wait: bool) -> int:
    """Save the script, submit it and print the job's id. Return 0, or with `wait` the job's status."""
    home = os.path.abspath(folder)
    path, directives = os.path.join(home, "job.sbatch"), batch.directives(home)
    userfile.replace(path, batch.script(home))
    if not find_program("sbatch"):
        raise LaunchError(
            "sbatch is not on PATH", remedy=f"the script is saved as {path}, to be submitted from a login node"
        )
    _make_log_folders(directives)
    env = passed_on(os.environ)
    command = ["sbatch", "--parsable", *(["--wait"] if wait else []), *option_words(directives), path]
    if wait and find_program("stdbuf"):  # sbatch would keep the id in its buffer until the job ends
        command = ["stdbuf", "-oL", *command]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=env, text=True, errors="replace"
    ) as sbatch:
        # Submit plugins may print lines of their own first.
        job, _, cluster = next(
            (line.strip() for line in sbatch.stdout or () if line.partition(";")[0].strip().isdigit()), ""
        ).partition(";")
        if not job:
            raise LaunchError(f"sbatch did not accept {path}", remedy="correct what it says above")
        userfile.replace(os.path.join(folder, JOB_ID_FILE), job + "\n")
        print(job, flush=True)
        say(f"submitted job {job}; its folder is {folder}")
        try:
            status = sbatch.wait()
        except KeyboardInterrupt:
            sbatch.terminate()
            say(f"job {job} goes on; `scancel {job}` ends it")
            raise
    if wait and not status and (state := early_end(job, cluster)):
        say(f"job {job} ended as {state}")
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
