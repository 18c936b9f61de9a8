"""--follow on AMD and Hygon, whose runtime reads three variables, and jobs whose workers are out of reach."""

import sys

import pytest

from tests.support import needs
from tests.support.machines import Machine
from tests.support.running import lines, read, run, write

pytestmark = needs.two_cpus
SHOW = "import os; print(*os.sched_getaffinity(0), os.environ.get('CPU_AFFINITY_CONF', '-'))"


def followed(machine, script, **env):
    options = ("--follow", "--mem", "off", "--topology", machine.write())
    return run(*options, "sh", "-c", script, "-", sys.executable, "-c", SHOW, env=env)


@pytest.mark.parametrize(
    ("ids", "inherited", "own", "cpu"),
    [
        ("1002:740f", {}, "CUDA_VISIBLE_DEVICES=1", 1),
        ("1d94:6210", {}, "CUDA_VISIBLE_DEVICES=1 LOCAL_RANK=0", 1),
        ("1002:740f", {}, "CUDA_VISIBLE_DEVICES=1 HIP_VISIBLE_DEVICES=0", 0),
        ("1002:740f", {}, "ROCR_VISIBLE_DEVICES=1 CUDA_VISIBLE_DEVICES=0", 1),
        ("1002:740f", {"ROCR_VISIBLE_DEVICES": "1,0"}, "CUDA_VISIBLE_DEVICES=0", 1),
        ("1002:740f", {"ROCR_VISIBLE_DEVICES": "1,0"}, "ROCR_VISIBLE_DEVICES=0", 0),
    ],
)
def test_a_worker_gets_the_cores_of_the_device_that_hip_would_show_it(ids, inherited, own, cpu):
    machine = Machine(cores=1, threads=1).kfd(0x10, 0, ids).kfd(0x20, 1, ids)
    done = followed(machine, f'{own} "$@"', **inherited)
    assert (lines(done), done.stderr) == ([f"{cpu} -"], "")


def test_a_worker_gets_torch_npus_ranges_for_its_own_cores():
    machine = Machine(cores=1, threads=1).ascend([(0x10, 0), (0x20, 1)])
    assert lines(followed(machine, 'LOCAL_RANK=1 "$@"', CPU_AFFINITY_CONF="2")) == ["1 2,force:1,npu0:1,npu1:1"]


def test_a_job_that_ends_with_no_worker_found_says_so():
    done = run("--follow", "true")
    assert done.returncode == 0 and done.stderr.count("found no worker") == 1


def test_pdsh_is_named_while_the_job_runs(jobs):
    write("pdsh", "#!/bin/sh\nuntil grep -q no_ssh err; do sleep 0.05; done", 0o755)
    assert jobs.start("--follow", "sh", "-c", "./pdsh; true").wait(60) == 0
    assert read("err").count("bindlaunch:") == 1
