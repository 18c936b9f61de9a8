import os
import sys

import pytest

from tests.support import needs
from tests.support.running import BINDLAUNCH, EXAMPLES, ROOT, call, lines, output, planned, refusal, run, write

SHOW = EXAMPLES / "show_binding.py"
CPUS = sorted(os.sched_getaffinity(0))
MASKS = (
    "import os, threading\n"
    "threading.Thread(target=lambda: print(os.environ['RANK'], sorted(os.sched_getaffinity(0)))).start()"
)


def failing(call_name, error, *arguments):
    return call(sys.executable, ROOT / "tests/support/seccomp.py", call_name, error, *BINDLAUNCH, *arguments)


@needs.two_cpus
@pytest.mark.parametrize(
    "binder", ["native", *(pytest.param(name, marks=needs.programs(name)) for name in ("taskset", "numactl"))]
)
def test_every_thread_of_a_rank_has_the_planned_cpus(binder):
    expected = [f"[{rank['rank']}] {rank['rank']} {rank['cpus']}" for rank in planned("--nproc-per-node", 2)["ranks"]]
    assert lines(run("--nproc-per-node", 2, "--label", "--binder", binder, write("masks.py", MASKS))) == expected


def test_the_native_binder_needs_no_other_program():
    assert "rank 0 of 1" in output(run(SHOW, env={"PATH": "/nowhere"}))
    assert "--binder native" in refusal(run("--binder", "numactl", SHOW, env={"PATH": "/nowhere"}))


def test_a_users_taskset_is_never_widened():
    done = call("taskset", "-c", CPUS[-1], *BINDLAUNCH, "--nproc-per-node", 8, SHOW)
    assert [f"CPUs {CPUS[-1]}," in line for line in lines(done)] == [True] * 8
    assert done.stderr.count("\n") == 1 and "8 ranks must share cores" in done.stderr


@needs.numa_kernel
@pytest.mark.parametrize(
    ("policy", "shown"), [("preferred", "prefer"), ("node", "bind"), ("interleave", "interleave"), ("off", "default")]
)
def test_the_kernel_confirms_the_memory_policy(policy, shown):
    assert f"memory {shown}" in output(run("--mem", policy, SHOW))


@needs.x86
@needs.two_cpus
@needs.numa_kernel
def test_where_memory_policy_is_forbidden_the_default_keeps_the_cpus_and_says_so_once():
    done = failing("set_mempolicy", "EPERM", "--nproc-per-node", 2, "--cpu-list", f"{CPUS[0]},{CPUS[-1]}", SHOW)
    assert [line.split(", ")[1] for line in lines(done)] == ["memory default"] * 2
    assert f"CPUs {CPUS[0]}," in done.stdout and done.stderr.count("SYS_NICE") == done.stderr.count("\n") == 1
    assert "--mem node" in refusal(failing("set_mempolicy", "EPERM", "--mem", "node", "touch", "started"))
    assert not os.path.exists("started")


@needs.x86
@needs.two_cpus
def test_where_affinity_is_forbidden_the_way_out_works():
    assert "--cpu off" in refusal(failing("sched_setaffinity", "EPERM", "--cpu-list", CPUS[0], "true"))
    assert failing("sched_setaffinity", "EPERM", "--cpu", "off", "true").returncode == 0


@needs.programs("numactl")
def test_the_shell_form_of_a_plan_does_what_run_does():
    arguments = (
        "--nproc-per-node",
        2,
        "sh",
        "-c",
        'echo "$1" $(head -c 200 /proc/self/numa_maps | cut -d" " -f2 | head -1) '
        "$RANK $(grep Cpus_allowed_list /proc/self/status)",
        "-",
        "a 'b' $(c)",
    )
    assert lines(call("sh", write("plan.sh", output(run("plan", "--format", "shell", *arguments))))) == lines(
        run(*arguments)
    )
