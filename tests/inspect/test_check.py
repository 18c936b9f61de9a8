"""Each finding with a real process that has the fault, and one that has not. The NUMA guest has the rest."""

import json
import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from bindlaunch.inspect.check.discovery import Rank
from bindlaunch.inspect.check.observation import observe
from bindlaunch.inspect.check.waiting import Throttling, waiting
from bindlaunch.system.family import Member
from tests.support import needs
from tests.support.machines import Machine
from tests.support.running import BINDLAUNCH, RANK, call, output, read, refusal, run, wait_for_files, write

pytestmark = needs.two_cpus
CPUS = sorted(os.sched_getaffinity(0))
ONE = ("--cpu-list", CPUS[0])
PRELUDE = (
    "import ctypes, os, signal, threading\ndef spin(count):\n    for _ in range(count):\n"
    "        if not os.fork():\n            while True: pass\n"
)


def audited(jobs, code, *options, ranks=1, env=None, check=()):
    script = write("rank.py", f"{PRELUDE}{code}\nopen('ready.' + os.environ['RANK'], 'w')\nsignal.pause()\n")
    launcher = jobs.start("--nproc-per-node", ranks, "--grace", 0.1, *options, script, env=env)
    wait_for_files("ready.*", ranks)
    done = run("check", "--format", "json", *(check or ("--vendor", "none")), launcher.pid)
    launcher.terminate()
    audit = json.loads(done.stdout)
    assert done.returncode == bool(audit["findings"]) and all(finding["remedy"] for finding in audit["findings"])
    return audit


def kinds(audit):
    return [finding["kind"] for finding in audit["findings"]]


@pytest.mark.parametrize(("cpus", "expected"), [(CPUS[:1], []), (CPUS, ["left-the-plan"])])
def test_a_thread_that_leaves_the_plan(jobs, cpus, expected):
    code = (
        "thread = threading.Thread(target=signal.pause); thread.start(); "
        f"os.sched_setaffinity(thread.native_id, {cpus})"
    )
    assert kinds(audited(jobs, code, *ONE)) == expected


@pytest.mark.parametrize(("binding", "expected"), [("false", []), ("true", ["main-thread-pinned"])])
def test_a_main_thread_that_openmp_pinned(jobs, binding, expected):
    if call(sys.executable, "-c", "import ctypes; ctypes.CDLL('libgomp.so.1')").returncode:
        pytest.skip("needs GCC's OpenMP library")
    assert kinds(audited(jobs, "ctypes.CDLL('libgomp.so.1')", env={"OMP_PROC_BIND": binding})) == expected


@pytest.mark.parametrize(("policy", "expected"), [("exclusive", []), ("off", ["shared-cores"])])
def test_ranks_that_share_cores(jobs, policy, expected):
    audit = audited(jobs, "", "--cpu", policy, ranks=2)
    assert kinds(audit) == expected and [rank["rank"] for rank in audit["ranks"]] == [0, 1]


@pytest.mark.parametrize(("children", "expected"), [(1, []), (3, ["too-many-threads"])])
def test_more_busy_threads_than_cpus_counting_children(jobs, children, expected):
    audit = audited(jobs, f"spin({children})", *ONE)
    assert kinds(audit) == expected and len(audit["ranks"][0]["threads"]) == 1 + children


def waited_for(audit):
    (rank,) = audit["ranks"]
    (finding,) = (finding for finding in audit["findings"] if finding["kind"] == "cpu-wait")
    return rank, finding


BUSY = "open('ready.0', 'w')\nwhile True: pass"


def test_a_main_thread_below_a_wrapper_that_waits_for_its_loaders(jobs):
    script = write("rank.py", f"{PRELUDE}spin(6)\n{BUSY}")
    launcher = jobs.start(*ONE, "--grace", 0.1, "sh", "-c", f"{sys.executable} {script}; true")
    wait_for_files("ready.*", 1)
    rank, finding = waited_for(json.loads(run("check", "--format", "json", "--interval", 2, launcher.pid).stdout))
    assert rank["main_pid"] == psutil.Process(rank["pid"]).children()[0].pid
    launcher.terminate()
    taken = rank["cpu_taken_by"]
    assert 0.5 < rank["cpu_wait"] <= 1 and taken["loaders"] > taken["threads"]
    # On a busy machine, other tests may take more of this CPU than the loaders do.
    if taken["loaders"] != taken["others"]:
        assert ("--shield-cores" in finding["remedy"]) == (taken["loaders"] > taken["others"])


def test_a_main_thread_that_waits_for_another_job_and_one_that_sleeps_beside_it(jobs):
    rival = jobs.popen("taskset", "-c", CPUS[0], "sh", "-c", "while :; do :; done")
    asleep = audited(jobs, "", *ONE)
    os.remove("ready.0")
    rank, finding = waited_for(audited(jobs, BUSY, *ONE))
    rival.kill()
    assert asleep["ranks"][0]["cpu_wait"] < 0.25 and not kinds(asleep)
    assert (
        rank["cpu_wait"] > 0.3 and "other processes, such as " in finding["text"] and "--cpu-list" in finding["remedy"]
    )


@pytest.mark.parametrize(
    ("change", "taker"),
    [
        ({"ticks": 80}, "threads"),
        ({"interrupts": 50}, "interrupts"),
        ({"paused": 0.4, "busy": 80}, "quota"),
        ({"busy": 80}, "others"),
    ],
)
def test_the_wait_is_put_down_to_who_had_the_cpus_longest(change, taker):
    def counters(time, ran=0.0, waited=0.0, ticks=0, busy=0, interrupts=0, paused=0.0):
        pid = os.getpid()
        return SimpleNamespace(
            time=time,
            table={pid: Member(pid, 1, "python", 0, ticks, 0, 1, False)},
            schedules={pid: (ran, waited)},
            cpus={CPUS[0]: (max(busy, ticks), interrupts), 1 << 20: (1000 * time, 1000 * time)},
            throttling={pid: Throttling(0, paused)},
        )

    found = waiting(os.getpid(), (), counters(0), counters(1, **{"ran": 0.3, "waited": 0.6, "ticks": 30, **change}))
    assert (found.waited, found.taker) == (0.6, taker)


def test_a_main_thread_that_torch_npu_was_asked_to_pin_is_no_finding(jobs):
    pin = f"os.sched_setaffinity(0, [{CPUS[0]}])"
    assert kinds(audited(jobs, pin, env={"CPU_AFFINITY_CONF": "2"})) == []


@pytest.mark.parametrize(("node", "expected"), [(0, []), (1, ["far-from-device"])])
def test_a_rank_far_from_its_device(jobs, node, expected):
    machine = Machine(cores=CPUS[0] + 1, threads=1).nvidia(1, node).write()
    assert kinds(audited(jobs, "", "--vendor", "none", *ONE, check=("--topology", machine))) == expected


def test_with_no_pid_it_finds_the_ranks_and_not_their_launchers_or_loaders(jobs):
    launcher = jobs.start("--nproc-per-node", 2, RANK, "ready", "wait=go")
    wait_for_files("ready.*", 2)
    ours = {process.pid: "RANK" in process.environ() for process in jobs.alive()}
    found = {rank["pid"] for rank in json.loads(run("check", "--format", "json").stdout)["ranks"]}
    table = output(run("check", "--vendor", "none", launcher.pid))
    write("go", "")
    assert {pid: pid in found for pid in ours} == ours and table.startswith("RANK") and table.endswith("no findings\n")


@needs.module("setproctitle")
def test_ranks_that_have_changed_their_title_are_found(jobs):
    audit = audited(jobs, "import setproctitle; setproctitle.setproctitle('trainer')", ranks=2)
    assert [rank["rank"] for rank in audit["ranks"]] == [0, 1] and kinds(audit) == []


def test_processes_that_vanish_are_no_crash(jobs):
    assert observe([Rank(2**22 + 1, 0, 0, {}, (2**22 + 1,))], 0) == []
    assert "no process" in refusal(run("check", 2**22 + 1))
    launcher = jobs.start("sh", "-c", "touch ready; while :; do sh -c 'true & true & wait'; done")
    wait_for_files("ready", 1)
    assert "Traceback" not in run("check", launcher.pid).stderr
    launcher.terminate()


@needs.namespaces
def test_a_process_that_we_may_not_read_is_shown_as_far_as_it_can_be():
    done = call("unshare", "--user", *BINDLAUNCH, "check", "--vendor", "none", os.getpid())
    assert "cannot be read" in done.stdout and (done.returncode, done.stderr) == (1, "")


def test_processes_that_bound_themselves_are_found_through_their_parent(jobs):
    code = """
        import bindlaunch, os, signal
        for child in (0, 1):
            if not os.fork():
                bindlaunch.bind(0, 2), open(f"ready.{child}", "w"), signal.pause()
        signal.pause()
    """
    parent = jobs.popen(sys.executable, write("spawn.py", code))
    wait_for_files("ready.*", 2)
    done = run("check", "--format", "json", "--vendor", "none", parent.pid)
    os.killpg(parent.pid, 9)
    assert kinds(json.loads(done.stdout)) == ["shared-cores"]


@pytest.mark.parametrize("change", ["os.environ['MASTER_PORT'] = '12355'", "import bindlaunch; bindlaunch.bind()"])
def test_a_loader_that_inherits_the_scripts_own_variables_is_not_taken_for_the_rank(jobs, change):
    code = f"{change}\nimport subprocess; subprocess.Popen(['sleep', '1000']); open('pid', 'w').write(str(os.getpid()))"
    (rank,) = audited(jobs, code, *ONE)["ranks"]
    assert (rank["pid"], len(rank["threads"])) == (int(read("pid")), 2)


@needs.namespaces
def test_checks_that_run_side_by_side_are_no_ranks():
    alone = ("unshare", "--pid", "--fork", "--mount-proc")
    done = call(*alone, *BINDLAUNCH, "--nproc-per-node", 2, "--on-failure", "wait", *BINDLAUNCH, "check")
    said = [line for line in done.stderr.splitlines() if line.startswith("bindlaunch: no rank of yours")]
    assert done.stdout == "" and len(said) == 2


def test_a_rank_is_told_from_the_shell_that_wraps_its_exec(jobs):
    wrapped = f"bindlaunch exec --cpu-list {CPUS[0]} sh -c 'echo $$ > pid; touch ready; exec sleep 1000'; :"
    launcher = jobs.start("--cpu", "off", "sh", "-c", wrapped)
    wait_for_files("ready", 1)
    done = run("check", "--format", "json", "--vendor", "none", launcher.pid)
    launcher.terminate()
    assert [rank["pid"] for rank in json.loads(done.stdout)["ranks"]] == [int(read("pid"))]
