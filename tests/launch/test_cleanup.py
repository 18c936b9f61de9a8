"""No descendant outlives the job. Each rank has a plain child, one that called setsid and one that was forked twice."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import needs
from tests.support.running import BINDLAUNCH, OTHER_USER, PATIENCE_S, RANK, ROOT, read, wait_for, wait_for_files, write

TWO = ("--nproc-per-node", 2)


def started(jobs, *steps, options=()):
    launcher = jobs.start(*TWO, *options, RANK, *steps, "family", "ready", "forever")
    wait_for_files("ready.*", 2)
    return launcher


def test_after_success(jobs):
    assert jobs.run(*TWO, "--grace", 1, RANK, "family") == 0
    assert not jobs.alive() and "left running" in read("err")


@pytest.mark.parametrize(("step", "status"), [("1:exit=7", 7), ("1:die=SEGV", 139)])
def test_after_a_failure_whose_status_is_the_jobs(jobs, step, status):
    assert jobs.run(*TWO, RANK, "family", "ready", "meet", step, "forever") == status
    assert not jobs.alive()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT])
def test_after_a_stopping_signal(jobs, number):
    launcher = started(jobs)
    launcher.send_signal(number)
    assert launcher.wait(PATIENCE_S) == 128 + number
    assert not jobs.alive() and not re.search("bindlaunch: .*rank", read("err"))


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_after_sigkill_of_the_launcher_or_its_group(jobs, kill):
    kill(started(jobs, "deaf").pid, signal.SIGKILL)
    wait_for(lambda: not jobs.alive(), 10)


def test_after_sigkill_of_the_supervisor(jobs):
    launcher = started(jobs, "deaf")
    psutil.Process(launcher.pid).children()[0].kill()
    assert launcher.wait(PATIENCE_S) == 137
    assert not jobs.alive() and "supervisor was killed" in read("err")


def test_ranks_and_their_children_die_even_if_both_of_our_processes_are_killed_at_once(jobs):
    launcher = jobs.start(*TWO, "sh", "-c", "trap '' TERM IO; (sleep 1000 &); sleep 1000 & touch ready.$RANK; wait")
    wait_for_files("ready.*", 2)
    both = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children()]
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for process in both:
            action(process)
    wait_for(lambda: not jobs.alive(), 10)


def test_after_a_spawn_that_fails_halfway(jobs):
    few_files = ("sh", "-c", 'ulimit -n 32 && exec "$@"', "-")
    assert jobs.popen(*few_files, *BINDLAUNCH, "--nproc-per-node", 40, "--label", "sleep", 1000).wait(PATIENCE_S) == 125
    assert not jobs.alive() and "cannot start rank" in read("err")


def test_a_trainer_below_a_shell_wrapper_gets_the_stop_signal(jobs):
    write("gate", "")
    script = f'"$0" {RANK} save-on-term=gate ready meet 1:exit=3 forever; exit $?'
    assert jobs.run(*TWO, "sh", "-c", script, sys.executable) == 3
    assert os.path.exists("saved.0")


def test_children_that_ignore_term_are_killed_at_the_deadline(jobs):
    assert jobs.run(*TWO, "--grace", "0.2", RANK, "deaf", "family") == 0
    assert not jobs.alive()


@needs.x86
def test_on_a_kernel_without_pidfd(jobs):
    without = (sys.executable, ROOT / "tests/support/seccomp.py", "pidfd_open", "ENOSYS")
    assert jobs.popen(*without, *BINDLAUNCH, "--grace", 1, RANK, "family").wait(PATIENCE_S) == 0
    assert not jobs.alive()


@pytest.mark.parametrize("victim", ["rank", "supervisor"])
def test_a_bystander_that_the_shell_left_us_is_never_signalled(jobs, victim):
    launcher = jobs.popen(
        "sh", "-c", 'setsid sleep 1000 & echo $! > bystander; exec "$@"', "-", *BINDLAUNCH, RANK, "ready", "forever"
    )
    wait_for_files("ready.*", 1)
    bystander = psutil.Process(int(read("bystander")))
    (supervisor,) = (child for child in psutil.Process(launcher.pid).children() if child != bystander)
    (supervisor if victim == "supervisor" else supervisor.children()[0]).kill()
    assert launcher.wait(PATIENCE_S) == 137
    assert jobs.alive() == [bystander]
    bystander.kill()


@needs.namespaces
@pytest.mark.parametrize("own_proc", [["--mount-proc"], []])
def test_as_pid_1_of_a_container(jobs, own_proc):
    outer = jobs.popen(
        "unshare", "--pid", "--fork", *own_proc, *BINDLAUNCH, "--grace", 1, RANK, "count=TERM", "ready", "forever"
    )
    wait_for_files("ready.*", 1)
    (init,) = psutil.Process(outer.pid).children()
    subprocess.run(["nsenter", "--target", str(init.pid), "--pid", "sh", "-c", "true & exit"], check=True)
    wait_for(lambda: len(init.children()) == 1)  # the orphan is reaped
    init.terminate()
    assert (outer.wait(PATIENCE_S), read("got.0")) == (143, "TERM\n")


def test_a_process_that_sigkill_does_not_end_is_named_and_left(jobs):
    # A killed process stays until its tracer has seen it die, which stands in for a sleep in a driver.
    launcher = jobs.start(
        *TWO,
        "--grace",
        0,
        "--max-restarts",
        3,
        "sh",
        "-c",
        f'echo $$ > pid.$RANK; exec "$0" {RANK} ready 1:wait=go 1:exit=7 forever',
        sys.executable,
    )
    wait_for_files("ready.*", 2)
    stuck = int(read("pid.0"))
    seize = (
        f"import ctypes, signal; assert ctypes.CDLL(None).ptrace(0x4206, {stuck}, "
        "0, 0x40) == 0; open('held', 'w'); signal.pause()"
    )
    tracer = jobs.popen(sys.executable, "-c", seize)
    wait_for(lambda: os.path.exists("held") or tracer.poll())
    if tracer.poll():
        launcher.kill()
        pytest.skip("needs permission to trace a process")
    write("go", "")
    assert launcher.wait(PATIENCE_S) == 7
    assert f"SIGKILL did not end pid {stuck}" in read("err") and "restart" not in read("err")
    tracer.kill()


def test_a_filter_behind_a_successful_rank_gets_to_finish(jobs):
    assert jobs.run("bash", "-c", "exec > >(sleep 0.1; cat > kept); echo last words") == 0
    assert (read("kept"), read("err")) == ("last words\n", "")


@needs.namespaces
@pytest.mark.skipif(not os.path.exists("/dev/fuse"), reason=f"needs FUSE {needs.EXCUSED}")
def test_a_disk_that_never_answers_leaves_the_time_limit_and_the_grace_in_force(jobs):
    """Nobody serves this FUSE mount, so the supervisor blocks when it looks for a failed rank's error file."""
    rank = f"""
        [ $RANK = 0 ] && exec "$0" {RANK} save-on-term=gate ready forever
        until [ -e ready.0 ]; do sleep 0.01; done
        mount -i -t fuse -o fd=9,rootmode=40000,user_id=0,group_id=0 hung logs
        exit 1
    """
    write("gate", "")
    words = (*TWO, "--log-dir", "logs", "--timeout", 3, "sh", "-c", rank, sys.executable)
    with_fuse = ("unshare", "--mount", "sh", "-c", 'exec "$@" 9<>/dev/fuse', "-")
    assert jobs.popen(*with_fuse, *BINDLAUNCH, *words).wait(PATIENCE_S) == 124
    assert os.path.exists("saved.0") and "hung file system" in read("err")


@needs.namespaces
def test_a_launch_that_may_fork_only_its_supervisor_says_what_it_could_not_do(jobs):
    limited = ("prlimit", "--nproc=2", *OTHER_USER.replace("54321", "54377").split())
    assert (
        jobs.popen(*limited, *BINDLAUNCH, "--log-dir", "logs", "--rank-dir", "R{rank}", "true").wait(PATIENCE_S) == 125
    )
    assert "writes run.json cannot start" in read("err") and "folders cannot start" in read("err")
