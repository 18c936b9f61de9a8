"""Follow a submitted job through its rounds."""

import re
import time
from pathlib import Path

from tests.support.running import PATIENCE_S, call, output, read, run


def submitted(*arguments, **options):
    return output(run("submit", *arguments, **options)).strip()


def logs():
    return "".join(read(path) for pattern in ("slurm-*.out", "attempt-*.log") for path in Path().rglob(pattern))


def hurry(job, until=bool):
    """Wait for the job's end, or the condition. Spare it the two minutes that Slurm would add to each requeue."""
    deadline = time.monotonic() + 6 * PATIENCE_S
    while not until() and (states := output(call("squeue", "--noheader", "--format=%T %r", f"--jobs={job}"))):
        assert time.monotonic() < deadline, logs()
        time.sleep(0.3)
        if "PENDING BeginTime" in states:
            time.sleep(2)  # Slurm revokes a job that comes back within the second in which it was ended
            call("scontrol", "update", f"job={job}", "StartTime=now")


def ended(job):
    """Return the job's exit code."""
    hurry(job)
    return int(re.search(r"ExitCode=(\d+)", output(call("scontrol", "-o", "show", "job", job)))[1])


def warn(job, when=lambda: True):
    """As Slurm does before the time limit."""
    hurry(job, when)
    assert when(), logs()
    output(call("scancel", "--batch", "--signal=USR1", job))
