"""`why` on real gloo jobs of three ranks, of which rank 1 breaks, and in a real kernel with Yama."""

import json
import shlex
import sys

import pytest

from tests.support import blame, needs
from tests.support.running import OTHER_USER, PATIENT, ROOT, call, output, read, wait_for_files, write

TORCH, LONG = needs.module("torch"), pytest.mark.long
GUEST = needs.programs("qemu-system-x86_64", "busybox", "cpio", "kmod")


@TORCH
@pytest.mark.parametrize(
    ("kind", "causes"),
    [
        ("stuck-loader", "loader"),
        pytest.param("mismatch", "mismatch", marks=LONG),
        pytest.param("stopped", "stopped", marks=LONG),
        pytest.param("straggler", "straggler stuck", marks=LONG),
        pytest.param("warning-loop", "straggler stuck", marks=LONG),
    ],
)
def test_the_rank_that_broke_is_named(kind, causes):
    account = blame.by_bindlaunch(blame.Case(kind, is_live=True))
    assert account["cause"]["rank"] == 1 and account["cause"]["kind"] in causes.split(), account
    if kind == "stuck-loader":
        assert [group["ranks"] for group in account["groups"]] == [[1], [0, 2]]
        assert any("read_from_a_dead_server" in line for line in account["groups"][0]["stack"])


@TORCH
@LONG
@GUEST
@needs.x86
def test_the_rank_that_the_kernel_killed_is_named():
    cause = blame.out_of_memory("bindlaunch")["cause"]
    assert (cause["rank"], cause["kind"]) == (1, "oom")


@TORCH
@pytest.mark.long
def test_torchs_own_flight_recorder_dumps_are_read(jobs):
    script = """
        import os, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        dist.all_reduce(torch.ones(4))
        if rank == 0:
            dist.all_reduce(torch.ones(4), async_op=True)
        with open(os.environ["TORCH_FR_DUMP_TEMP_FILE"] + str(rank), "wb") as dump:
            dump.write(torch._C._distributed_c10d._dump_fr_trace())
        open(f"ready.{rank}", "w").close()
        time.sleep(1000)
    """
    launcher = jobs.start("--nproc-per-node", 2, write("t.py", script), env={"TORCH_FR_DUMP_TEMP_FILE": "dump_"})
    wait_for_files("ready.*", 2)
    cause = blame.why(launcher.pid)["cause"]
    launcher.terminate()
    assert cause["rank"] == 1 and "never began collective 2 of group 0 (all_reduce of [[4]])" in cause["text"]


@LONG
@GUEST
@needs.x86
def test_under_yama_a_user_sees_all_stacks_or_is_told_what_to_do():
    python = shlex.quote(sys.executable)
    script = f"""
        user="{OTHER_USER}"
        echo 1 >/proc/sys/kernel/yama/ptrace_scope; cd /tmp
        $user {python} -c "{PATIENT}" --nproc-per-node 3 --cpu off sh -c '"$0" "$1"; true' {python} "$1" & job=$!
        until [ $(ls | grep -c ^ready) = 4 ]; do kill -0 $job; sleep 3; done
        py-spy dump --nonblocking --pid $(pgrep -n -f stuck_job)  # as root, which fills the guest's slow file cache
        $user py-spy dump --nonblocking --pid $(pgrep -n -f stuck_job) >"$OLDPWD/direct" 2>&1 || true
        $user {python} -c "{PATIENT}" why --format json >"$OLDPWD/scope1"
        echo 2 >/proc/sys/kernel/yama/ptrace_scope
        $user {python} -c "{PATIENT}" why >"$OLDPWD/scope2"
        touch go; wait $job
    """
    output(
        call(
            ROOT / "tests/lab/numa-guest",
            "sh",
            "-ec",
            script,
            "-",
            ROOT / "tests/support/stuck_job.py",
            env={"NUMA_GUEST_TIMEOUT": "900"},
            timeout=1000,
        )
    )
    assert "Permission Denied" in read("direct")
    account = json.loads(read("scope1"))
    assert account["cause"]["rank"] == 1 and "read_sample" in str(account["groups"][0]["stack"])
    assert "attaching is forbidden; kernel.yama.ptrace_scope is 2" in read("scope2")
