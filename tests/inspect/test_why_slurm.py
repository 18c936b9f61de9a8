"""`why` with a Slurm job id, on stand-ins for Slurm's clients. tests/real/test_slurm.py has it on a real cluster."""

import json
import os

import pytest

from tests.support.running import output, read, refusal, run, write

FORGOTTEN = "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1"


@pytest.fixture
def slurm(monkeypatch):
    """Each client notes its arguments, and then runs the script that it is given."""
    monkeypatch.setenv("SLURM_CONF", str(write("slurm.conf", "")))
    monkeypatch.setenv("PATH", f"{os.path.abspath('bin')}:{os.environ['PATH']}")

    def install(squeue=FORGOTTEN, sacct="", srun="exit 1"):
        for name, script in {"squeue": squeue, "sacct": sacct, "srun": srun}.items():
            write(f"bin/{name}", f'#!/bin/sh\necho "$@" >{name}.asked\n{script}\n', 0o755)

    return install


def test_a_job_that_has_left_the_queue_is_found_through_sacct(slurm):
    for number, status in (("90000007", 3), ("90000008", 4)):
        run("--log-dir", "a|b c/runs/logs", "sh", "-c", f"exit {status}", env={"SLURM_JOB_ID": number})
    elements = [f"echo '{number}|CANCELLED by 1000|1|'$PWD'/a|b c'" for number in (90000008, 90000007)]
    slurm(sacct=f"{elements[0]}; case $2 in *_1) ;; *) {elements[1]};; esac")
    for job, status in (("90000007_1", 4), ("90000007", 3)):
        assert json.loads(output(run("why", "--format", "json", job)))["status"] == status
    assert read("sacct.asked").split() == [
        *("--noheader", "--jobs=90000007", f"--user={os.getuid()}", "--allocations", "--parsable2"),
        "--format=JobIDRaw,State,NNodes,WorkDir",
    ]


@pytest.mark.parametrize(
    ("clients", "message"),
    [
        ({"sacct": "echo '90000007|CANCELLED by 1000|2|'$PWD"}, "90000007 (CANCELLED) has no ranks now, and no record"),
        (
            {"sacct": "echo 'Slurm accounting storage is disabled' >&2; exit 1"},
            "and Slurm shows no job 90000007 of yours (squeue: slurm_load_jobs error: Invalid job id specified; "
            "sacct: Slurm accounting storage is disabled)",
        ),
        (
            {"squeue": "echo '90000007|RUNNING|2|'$PWD", "srun": "echo 'srun: error: Access denied' >&2; exit 1"},
            "no rank of Slurm job 90000007 answers (srun: error: Access denied)",
        ),
    ],
)
def test_a_job_that_cannot_be_read_gets_one_message_with_slurms_own_words(slurm, clients, message):
    slurm(**clients)
    assert message in refusal(run("why", 90000007))
