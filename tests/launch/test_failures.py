import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from bindlaunch.launch.workers import oom_counter, oom_kills
from tests.support import needs
from tests.support.machines import Machine, four_gpus
from tests.support.running import (
    BINDLAUNCH,
    PATIENCE_S,
    RANK,
    call,
    lines,
    read,
    refusal,
    run,
    wait_for,
    wait_for_files,
    write,
)

TWO = ("--nproc-per-node", 2)
HANGING = """
    import os, time
    def stuck_in_all_reduce():
        print("ready"); open("ready." + os.environ["RANK"], "w"); time.sleep(1000)
    stuck_in_all_reduce()
"""


def test_the_report_names_the_first_failing_rank_its_place_its_log_and_its_last_words():
    machine = ("--topology", four_gpus().write(), "--cpu", "off")
    steps = ("ready", "meet", "1:say=ValueError: bad batch", "1:die=SEGV", "forever")
    done = run(*TWO, *machine, "--log-dir", "logs", "--local-ranks-filter", 0, RANK, *steps)
    first, *_, log, last = done.stderr.splitlines()
    assert done.returncode == 139
    assert f"rank 1 was killed by SIGSEGV after printing ValueError: bad batch (host {os.uname().nodename}," in first
    assert "device 1 at 0000:20:00.0" in first
    assert (read(log.removeprefix("  log: ")), last) == ("ValueError: bad batch\n", "  | ValueError: bad batch")


def test_of_ranks_that_fail_while_we_are_not_looking_the_earliest_counts(jobs):
    launcher = jobs.start(
        *TWO, RANK, "ready", "1:wait=first", "1:exit=7", "wait=second", "exit=3", env={"BINDLAUNCH_HISTORY": "off"}
    )
    wait_for_files("ready.*", 2)
    (supervisor,) = psutil.Process(launcher.pid).children()
    supervisor.suspend()
    for count, gate in enumerate(("first", "second"), 1):
        write(gate, "")
        wait_for(
            lambda count=count: [rank.status() for rank in supervisor.children()].count(psutil.STATUS_ZOMBIE) == count
        )
    supervisor.resume()
    assert launcher.wait(PATIENCE_S) == 7


def test_a_bare_sigkill_is_not_called_out_of_memory():
    done = run(RANK, "die=KILL")
    assert done.returncode == 137 and "SIGKILL" in done.stderr and "out of memory" not in done.stderr.lower()


def test_the_counter_of_either_cgroup_version_is_found():
    two = {"proc/self/cgroup": "0::/job/task", "sys/fs/cgroup/job/memory.events": "oom 9\noom_kill 2"}
    one = {
        "proc/self/cgroup": "4:memory:/job",
        "sys/fs/cgroup/memory/job/memory.oom_control": "oom_kill_disable 0\noom_kill 3",
    }
    sources = [Machine().having(files).source() for files in (two, one, {})]
    assert [oom_kills(source, oom_counter(source)) for source in sources] == [2, 3, None]


@needs.module("torch")
def test_torchs_error_file_is_shown_and_nothing_is_left_in_tmpdir(tmp_path):
    write("train.py", "from torch.distributed.elastic.multiprocessing.errors import record\nrecord(lambda: 1 / 0)()\n")
    done = run("train.py", env={"TMPDIR": str(tmp_path)})
    assert done.returncode == 1 and "it raised ZeroDivisionError: division by zero" in done.stderr
    assert not list(tmp_path.glob("bindlaunch*"))


def test_restarts_count_as_torchruns_do_and_back_off():
    script = "echo $RANK $TORCHELASTIC_RESTART_COUNT/$TORCHELASTIC_MAX_RESTARTS; [ $TORCHELASTIC_RESTART_COUNT = 2 ]"
    done = run("--max-restarts", 3, "sh", "-c", script)
    assert lines(done) == ["0 0/3", "0 1/3", "0 2/3"]
    assert "restart 1 of 3 in 0.5 s" in done.stderr and "restart 2 of 3 in 1 s" in done.stderr
    assert run("--max-restarts", 1, "sh", "-c", "exit 4").returncode == 4


def test_a_signal_ends_the_restarts(jobs):
    launcher = jobs.start("--max-restarts", 1000, "false")
    wait_for(lambda: "restart 2" in read("err"))
    launcher.send_signal(signal.SIGTERM)
    assert launcher.wait(PATIENCE_S) in (143, 1)


def test_restarts_on_nodes_that_are_not_joined_are_refused_with_what_works():
    second = ("--nnodes", 2, "--node-rank", 1, "--master-addr", "localhost", "--join", "off")
    message = refusal(run(*second, "--max-restarts", 1, "true"))
    assert "joined nodes" in message and "torchrun" in message and "bindlaunch exec" in message


def test_the_time_limit_covers_the_whole_job(jobs):
    assert jobs.run(*TWO, "--timeout", "0.3", "--max-restarts", 5, "sleep", 1000) == 124
    assert read("err") == "bindlaunch: the job reached its --timeout of 0.3 s\n"


@pytest.mark.parametrize(
    ("spy", "marker"),
    [pytest.param(True, "(train.py:3)", marks=needs.programs("py-spy")), (False, 'train.py", line 3')],
)
def test_a_hang_prints_every_ranks_stack_with_no_change_to_the_script(jobs, spy, marker):
    write("train.py", HANGING)
    broken = {} if spy else {"PATH": f"{write('bin/py-spy', '#!/bin/false', 0o755).parent}:{os.environ['PATH']}"}
    command = ("sh", "-c", '"$0" train.py; true', sys.executable)
    assert jobs.run(*TWO, "--hang-timeout", 2, "--local-ranks-filter", 0, *command, env=broken) == 124
    assert read("err").count("stuck_in_all_reduce") == read("err").count(marker) == (1 if spy else 2)
    assert "ranks 0-1 on " in read("err")
    assert not list(Path().glob("core*"))


def test_one_rank_that_keeps_writing_is_no_hang():
    assert (
        run(
            *TWO, "--hang-timeout", 2, "sh", "-c", "for i in $(seq 30); do [ $RANK = 0 ] || echo .; sleep 0.1; done"
        ).returncode
        == 0
    )


def test_a_hang_is_restarted():
    assert (
        run(
            "--hang-timeout", 1, "--max-restarts", 1, "sh", "-c", "[ $TORCHELASTIC_RESTART_COUNT = 1 ] || sleep 1000"
        ).returncode
        == 0
    )


def test_the_survivors_of_a_failure_can_show_their_stacks(jobs):
    write("train.py", HANGING)
    script = '[ $RANK = 0 ] && exec "$0" train.py; until [ -e ready.0 ]; do sleep 0.01; done; exit 5'
    assert jobs.run(*TWO, "--on-failure", "stacks", "sh", "-c", script, sys.executable) == 5
    assert "stuck_in_all_reduce" in read("err")


def test_the_survivors_of_a_failure_can_be_left_running(jobs):
    launcher = jobs.start(*TWO, "--on-failure", "wait", RANK, "1:exit=5", "wait=go", "say=finished")
    wait_for(lambda: "leaves the others running" in read("err"))
    write("go", "")
    assert launcher.wait(PATIENCE_S) == 5 and "finished" in read("err")


def test_the_record_has_plan_times_statuses_and_peak_memory_of_each_attempt():
    write(
        "train.py",
        "import os, sys\nblock = b'x' * (80 << 20)\nprint('try')\n"
        "sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')\n",
    )
    for _ in range(2):
        assert run("--log-dir", "logs", "--max-restarts", 1, "train.py").returncode == 0
    first, second = sorted(Path("logs").iterdir())
    record = json.loads(read(first / "run.json"))
    assert (record["format"], record["status"], record["plan"]["ranks"][0]["argv"][-1]) == (1, 0, "train.py")
    assert [(attempt["status"], attempt["failed_rank"]) for attempt in record["attempts"]] == [(1, 0), (0, None)]
    for attempt in record["attempts"]:
        (rank,) = attempt["ranks"]
        assert record["started"] <= rank["started"] <= rank["ended"] <= record["ended"]
        assert rank["peak_memory_bytes"] > 80 << 20
        assert read(first / rank["logs"][0]) == read(second / rank["logs"][0]) == "try\n"


def test_a_hang_below_a_python_wrapper_shows_the_inner_stack(jobs):
    write("train.py", HANGING)
    write("wrapper.py", "import subprocess, sys\nsubprocess.run([sys.executable, 'train.py'])")
    assert jobs.run("--hang-timeout", 2, "wrapper.py") == 124 and "stuck_in_all_reduce" in read("err")


def test_a_time_limit_that_ends_the_restarts_is_named():
    done = run("--max-restarts", 9, "--timeout", 1, "false")
    assert (done.returncode, done.stderr.count("the job reached its --timeout of 1 s")) == (124, 1)


@pytest.mark.parametrize("options", [(), ("--log-dir", "logs")])
def test_too_few_open_files_are_named_at_whichever_step_they_run_out(options):
    statuses = set()
    for limit in range(5, 15):
        done = call("sh", "-c", f'ulimit -n {limit} && exec "$@"', "-", *BINDLAUNCH, *options, "true")
        assert "Traceback" not in done.stderr and (done.returncode == 0 or "Too many open files" in done.stderr), limit
        statuses.add(done.returncode)
    assert statuses == {0, 125}


def test_a_deleted_working_folder_is_named_where_it_is_needed_and_no_obstacle_elsewhere(tmp_path):
    script = f"""
        import os, subprocess, bindlaunch
        os.mkdir("gone"); os.chdir("gone")
        plain, with_folders = bindlaunch.make_plan(["true"]), bindlaunch.make_plan(["true"], rank_dir="R{{rank}}")
        os.rmdir("../gone")
        print(bindlaunch.run(plain), subprocess.call({[*BINDLAUNCH, "true"]}), bindlaunch.run(with_folders))
        print(bindlaunch.run(plain, log_dir="logs"), bindlaunch.run(plain, log_dir={str(tmp_path / "logs")!r}))
    """
    done = call(sys.executable, write("deleted.py", script))
    assert done.stdout == "0 0 125\n125 125\n"
    assert done.stderr == "bindlaunch: the working folder has been deleted; change to one that exists\n" * 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--rank-dir", "R{rank}"), "R0 has been deleted"),
        (("--log-dir", "logs"), "the working folder has been deleted"),
    ],
)
def test_a_folder_that_is_deleted_before_a_restart_is_named(options, cause):
    os.mkdir("work")
    done = run(*options, "--max-restarts", 3, "sh", "-c", 'rm -r "$(pwd -P)"; exit 1', cwd="work")
    assert done.returncode == 125 and cause in done.stderr and "--cpu off" not in done.stderr
