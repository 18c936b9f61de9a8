import json
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from bindlaunch.launch.stacks import spy
from bindlaunch.launch.stacks.observer import address
from tests.support import needs
from tests.support.running import (
    BINDLAUNCH,
    OTHER_USER,
    PATIENCE_S,
    RANK,
    ROOT,
    call,
    output,
    read,
    refusal,
    run,
    wait_for,
    wait_for_files,
    write,
)

STUCK = ROOT / "tests/support/stuck_job.py"
RELEASED = ROOT / "tests/stored/0.1.0/logs"
THREE = ("--nproc-per-node", 3, "--cpu", "off")
ALONE = ("unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-ec")


def why(*arguments, **options):
    return json.loads(output(run("why", "--format", "json", *arguments, **options)))


def named(account):
    return account["cause"] and (account["cause"]["rank"], account["cause"]["kind"])


def stuck(jobs, *options, wrapper=()):
    launcher = jobs.start(*THREE, *options, *wrapper, STUCK)
    wait_for_files("ready.*", 4)
    return launcher


def finish(launcher):
    write("go", "")
    assert launcher.wait(PATIENCE_S) == 0


def test_a_live_job_shows_its_ranks_its_folded_stacks_and_its_suspect_and_comes_to_no_harm(jobs):
    launcher = stuck(jobs, "--log-dir", "logs", wrapper=("sh", "-c", '"$0" "$1"; true', sys.executable))
    account = why(launcher.pid)
    assert (account["format"], account["state"], named(account)) == (1, "running", (1, "stuck"))
    assert [group["ranks"] for group in account["groups"]] == [[1], [0, 2]]
    assert any("read_sample (" in line for line in account["groups"][0]["stack"])
    assert [rank["last_line"] for rank in account["ranks"]] == [f"rank {rank} is at \x07step 7" for rank in range(3)]
    assert all(rank["silent_s"] >= 0 and rank["cpu_percent"] >= 0 for rank in account["ranks"])
    for job in (account["ranks"][2]["processes"][0]["pid"], "logs"):
        text = output(run("why", job))
        assert "suspect: rank 1 on" in text and text.index("\nrank 1 on") < text.index("\nranks 0,2 on")
        assert text.count("  meet_the_others (") == 1 and r"is at \x07step 7" in text
    finish(launcher)
    assert read("err") == "" and (why("logs")["state"], why("logs")["cause"]) == ("succeeded", None)


def test_a_stopped_rank_and_a_busy_one_are_seen_even_if_they_are_not_python(jobs):
    script = "touch ready.$RANK; [ $RANK != 1 ] || kill -STOP $$; [ $RANK = 2 ] || exec sleep 1000; while :; do :; done"
    launcher = jobs.start(*THREE, "sh", "-c", script)
    wait_for_files("ready.*", 3)
    account = wait_for(lambda: (seen := why(launcher.pid))["cause"] and seen["ranks"][2]["cpu_percent"] and seen)
    assert named(account) == (1, "stopped")
    assert [rank["state"] for rank in account["ranks"]] == ["sleeping", "stopped", "running"]
    launcher.terminate()


def test_a_live_job_tells_of_its_earlier_attempts(jobs):
    script = "[ $TORCHELASTIC_RESTART_COUNT$RANK != 01 ] || exit 7; touch up.$TORCHELASTIC_RESTART_COUNT; sleep 1000"
    launcher = jobs.start(*THREE, "--max-restarts", 1, "sh", "-c", script)
    wait_for_files("up.1", 1)
    attempts = why(launcher.pid)["attempts"]
    assert [(each["state"], named(each)) for each in attempts] == [("failed", (1, "exit")), ("running", None)]
    launcher.terminate()


def test_a_question_does_not_hold_up_the_end_of_a_job(jobs):
    launcher = stuck(jobs)
    (supervisor,) = psutil.Process(launcher.pid).children()
    asker = jobs.start("why", "--interval", "10m", launcher.pid, stderr=subprocess.DEVNULL)
    wait_for(lambda: len(supervisor.children()) == 4)
    finish(launcher)
    asker.wait(PATIENCE_S)
    assert read("err") == ""


def test_watch_redraws_the_screen_until_the_job_ends(jobs, terminal):
    launcher = stuck(jobs, "--log-dir", "logs")
    terminal.type("bindlaunch why --watch logs\n")
    for _ in range(2):
        terminal.expect(r"\x1b\[2Jlogs/.*\nsuspect: rank 1")
    finish(launcher)
    terminal.expect("succeeded")
    assert terminal.status() == 0


@needs.namespaces
def test_with_no_job_named_the_users_jobs_are_found_and_nobody_elses():
    script = f"""
        bindlaunch why 2>none || true
        {OTHER_USER} bindlaunch sh -c 'touch up.other; sleep 1000' &
        bindlaunch sh -c 'touch up.old; sleep 1000' & until [ -e up.old ]; do sleep 0.05; done
        bindlaunch sh -c 'touch up.new; sleep 1000' & until [ -e up.new -a -e up.other ]; do sleep 0.05; done
        bindlaunch why --format json
    """
    account = json.loads(output(call(*ALONE, script)))
    commands = [job["command"][-1].partition(";")[0] for job in (account, *account["other_jobs"])]
    assert commands == ["touch up.new", "touch up.old"] and "no job of yours runs on" in read("none")


@needs.namespaces
def test_only_the_owner_can_ask_and_needs_no_root(jobs):
    launcher = jobs.popen(*OTHER_USER.split(), *BINDLAUNCH, *THREE, "--log-dir", "logs", STUCK)
    wait_for_files("ready.*", 4)
    own = json.loads(output(call(*OTHER_USER.split(), *BINDLAUNCH, "why", "--format", "json", launcher.pid)))
    assert named(own) == (1, "stuck")
    for job in (launcher.pid, "logs"):
        assert "belongs to user 54321" in refusal(run("why", job))
    with socket.socket(socket.AF_UNIX) as line:
        line.settimeout(PATIENCE_S)
        line.connect("\0" + address(54321, psutil.Process(launcher.pid).children()[0].pid))
        assert line.recv(1) == b""
    finish(launcher)


@needs.namespaces
def test_ranks_of_another_launcher_are_read_directly(jobs):
    ranks = 'for r in 0 1 2; do RANK=$r LOCAL_RANK=$r WORLD_SIZE=3 TORCHELASTIC_RUN_ID=x "$@" & done; wait'
    shell = jobs.popen("bash", "-mc", ranks, "-", sys.executable, STUCK)
    wait_for_files("ready.*", 4)
    assert named(why(shell.pid)) == (1, "stuck")
    finish(shell)


def test_py_spy_can_read_through_a_descriptor_that_an_ancestor_has_opened(jobs, monkeypatch):
    """As under Yama, which tests/real/test_why.py meets in a real kernel."""
    rank = jobs.popen(sys.executable, STUCK, env={"RANK": "0"})
    wait_for_files("ready.0", 1)
    monkeypatch.setattr(spy, "_is_closed_to_us", lambda pid: True)

    def threads(memory):
        with ThreadPoolExecutor() as own_thread, open(memory, "rb") as lent:
            return own_thread.submit(spy.read_threads, spy.find_spy(), rank.pid, lent.fileno()).result()

    assert "meet_the_others" in str(threads(f"/proc/{rank.pid}/mem"))
    with pytest.raises(spy.InputError, match="py-spy failed"):
        threads(os.devnull)
    with pytest.raises(spy.InputError, match=r"attaching is forbidden; .*ptrace_scope"):
        spy.read_threads("py-spy", rank.pid, None)
    finish(rank)


def test_a_hang_is_reported_as_why_reports_it_and_stays_in_the_record(jobs):
    assert jobs.run(*THREE, "--log-dir", "logs", "--hang-timeout", 3, STUCK, env={"RUST_LOG": "info"}) == 124
    account, text = why("logs"), output(run("why", "logs"))
    assert (account["state"], named(account)) == ("hung", (1, "stuck"))
    assert text[text.index("\nrank 1 on") :] in read("err") and text.splitlines()[1] in read("err")
    assert "read_sample (" in read("err")


def test_output_flows_while_stacks_are_taken_and_two_ctrl_c_end_that(jobs):
    slow = write("bin/py-spy", "#!/bin/sh\ntouch spying; sleep 1000; touch gave-up", 0o755)
    steps = (RANK, "deaf", "ready", "meet", "1:exit=5", "wait=spying", "say=heard", "forever")
    path = {"PATH": f"{slow.parent}:{os.environ['PATH']}"}
    launcher = jobs.start(*THREE, "--label", "--grace", "1h", "--on-failure", "stacks", *steps, env=path)
    wait_for(lambda: read("err").count("heard") == 2)
    wait_for(lambda: launcher.send_signal(signal.SIGINT) or launcher.poll() is not None)
    assert launcher.returncode == 5 and "where the ranks stand" not in read("err") and "stack of" not in read("err")


def test_the_newest_run_is_read_with_a_verdict_for_each_attempt():
    assert run("--log-dir", "logs", "true").returncode == 0
    script = "import os, time\nif os.environ['RANK'] != '2': time.sleep(1000)\n"
    write("t.py", script + "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': os._exit(7)\n1 / 0")
    assert run(*THREE, "--log-dir", "logs", "--max-restarts", 1, "t.py").returncode == 1
    newest = max(Path("logs").iterdir())
    shutil.rmtree(newest / "attempt_1")
    account = why("logs")
    assert account["state"] == "failed" and account["cause"]["text"] == "raised ZeroDivisionError: division by zero"
    assert [named(attempt) for attempt in account["attempts"]] == [(2, "exit"), (2, "exception")]
    text = output(run("why", newest))
    assert "attempt 0 failed, cause: rank 2 on" in text and text.count("stopped by bindlaunch") == 2


def test_a_time_limit_is_no_hang():
    assert run("--log-dir", "logs", "--timeout", 0.2, "sleep", 1000).returncode == 124
    assert (why("logs")["state"], why("logs")["cause"]) == ("stopped", None)


def released(**changes):
    """Copy the stored run, as if it had ended with its first attempt."""
    (path,) = Path(shutil.copytree(RELEASED, "logs")).glob("*/run.json")
    record = json.loads(read(path))
    write(path, json.dumps({**record, "status": 7, "attempts": record["attempts"][:1], **changes}))
    return path


def test_a_record_of_the_first_release_is_judged_by_its_logs():
    account = why(RELEASED)
    assert (account["state"], [named(each) for each in account["attempts"]]) == ("succeeded", [(1, "exit"), None])
    victim = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:9"
    write(released().parent / "attempt_0/1/output.log", f'Traceback:\n  File "t.py", line 1\n{victim}\n')
    assert (why("logs")["cause"]["host"], named(why("logs"))) == ("node1", (0, "early-exit"))


@pytest.mark.parametrize(("host", "state", "note"), [("n9", "running", "on n9"), (os.uname()[1], "stopped", "gone")])
def test_a_record_with_no_end_says_so(host, state, note):
    released(status=None, host=host)
    assert why("logs")["state"] == state and note in why("logs")["notes"][0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:500], "half written"),
        (lambda text: "", "half written"),
        (lambda text: "[" * 100_000, "half written"),
        (lambda text: text.replace('"attempts"', '"tries"'), "no run record"),
        (lambda text: text.replace('"format": 1', '"format": 2', 1), "later release"),
    ],
)
def test_a_broken_record_gets_one_message(change, message):
    path = released()
    write(path, change(read(path)))
    assert message in refusal(run("why", "logs"))


def test_an_unknown_job_gets_one_message(jobs):
    assert "is no PID, Slurm job id or folder" in refusal(run("why", "no-such"))
    assert "there is no process or folder 99999999" in refusal(run("why", 99999999))
    assert "holds no run.json" in refusal(run("why", "."))
    assert "t.log is no run record" in refusal(run("why", write("t.log", "step 1")))
    assert "too many" in refusal(run("why", 1, 2))
    bystander = jobs.popen("sleep", 1000)
    assert "is no launcher" in refusal(run("why", bystander.pid))
    bystander.kill()


def dump(*calls):
    """Each call is "group:name"."""
    groups = [call.partition(":")[0] for call in calls]
    entries = [
        {
            "process_group": (group, "undefined"),
            "collective_seq_id": groups[: number + 1].count(group),
            "profiling_name": "nccl" + calls[number][len(group) :],
            "state": "scheduled",
        }
        for number, group in enumerate(groups)
    ]
    return pickle.dumps({"version": "2.10", "entries": entries})


def timed_out_with(dumps):
    """The ranks leave these dumps, and rank 0 fails as NCCL's watchdog makes it."""
    for rank, data in enumerate(dumps):
        Path(f"next{rank}").write_bytes(data)
    script = """[ $RANK = 0 ] || exec sleep 1000; for r in 0 1 2; do [ ! -s next$r ] || cp next$r fr_$r; done
        echo Watchdog caught collective operation timeout >&2; exit 1"""
    run(*THREE, "--log-dir", "logs", "--grace", 0, "sh", "-c", script, env={"TORCH_FR_DUMP_TEMP_FILE": "fr_"})
    return why("logs")


A, B = "0:all_reduce", "1:all_gather"


@pytest.mark.parametrize(
    ("dumps", "cause"),
    [
        ([dump(A, A), dump(A, A), dump(A)], (2, "missing-collective")),
        ([dump(A, A), dump(A, B, B), dump(A, B)], (2, "missing-collective")),
        ([dump(A, A), dump(A, "0:broadcast"), dump(A, A)], (1, "mismatch")),
        ([dump(A), dump(A), b""], (2, "unresponsive")),
    ],
)
def test_the_flight_recorder_names_the_rank_that_lacks_a_collective(dumps, cause):
    assert named(timed_out_with(dumps)) == cause


def test_the_dumps_of_an_earlier_job_are_left_out():
    for rank, data in enumerate([dump(A, A), dump(A, A), dump(A)]):
        Path(f"fr_{rank}").write_bytes(data)
        os.utime(f"fr_{rank}", (0, 0))
    assert named(timed_out_with([])) == (0, "victim")


def test_the_dumps_of_several_nodes_name_a_rank_on_its_own_host():
    record = json.loads(read(next(RELEASED.glob("*/run.json"))))
    planned, attempt = record["plan"]["ranks"][0], record["attempts"][0]
    victim = {**attempt["ranks"][1], "started": 1, "ended": None, "last_lines": ["NCCL: remote process exited"]}
    record.update(job="j", status=7, started=1, flight_recorder=[os.path.abspath("fr_")])
    for rank, collective in enumerate((A, "0:broadcast", A)):
        Path(f"fr_{rank}").write_bytes(dump(collective))
        record.update(host=f"n{rank}", plan={"ranks": [{**planned, "rank": rank}]})
        record.update(attempts=[{**attempt, "ranks": [{**victim, "rank": rank}]}])
        write(f"logs/2026-n{rank}/run.json", json.dumps(record))
    account = why("logs")
    assert (named(account), account["cause"]["host"]) == ((1, "mismatch"), "n1")


def test_a_dump_that_holds_code_is_left_out():
    account = timed_out_with([dump(A), b"cos\nmkdir\n(Vran\ntR.", dump(A)[:-9]])
    assert not os.path.exists("ran") and "would run os.mkdir" in str(account["notes"]) and len(account["notes"]) == 2
