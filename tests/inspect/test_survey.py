"""Tasks of plain srun, by their variables."""

from pathlib import Path

from tests.context.test_tasks import STEP
from tests.support.running import refusal, run, write


def test_a_folder_that_cannot_be_made_is_said_by_the_first_task_alone():
    write(f".bindlaunch-survey-{STEP['SLURM_JOB_ID']}.{STEP['SLURM_STEP_ID']}", "in the way")
    first, other = (run("survey", env={**STEP, "SLURM_PROCID": rank}) for rank in "01")
    assert "change to a folder that all nodes share" in refusal(first)
    assert (other.returncode, other.stderr) == (125, "") and len(list(Path().iterdir())) == 1
