"""--hosts, with a real sshd on each of the nodes n0 to n2. The user sits on n3, and knows them as a, b and c."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import needs
from tests.support.nodes import DESK, RANK, Launcher, attempt
from tests.support.running import (
    BINDLAUNCH,
    PATIENCE_S,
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

pytestmark = [needs.namespaces, needs.programs("ip", "nsenter", "ssh", "sshd", "tcsh")]
SAVING = """
    import os, signal, sys, time
    def save(number, _):
        time.sleep(0.3)
        open(f"saved.{os.environ['RANK']}", "w").write(signal.Signals(number).name)
        sys.exit()
    signal.signal(signal.Signals[[*sys.argv, "SIGTERM"][1]], save)
    signal.signal(signal.SIGUSR1, lambda *_: print("USR1 in", os.environ["RANK"]))
    open(f"up.{os.environ['RANK']}", "w").write(str(os.getpid()))
    time.sleep(600)
"""


@pytest.fixture
def start(servers, network, jobs):
    def start(hosts, *words, on=DESK, ssh="ssh", python=BINDLAUNCH, **options):
        command = (*python, "--hosts", hosts, "--ssh", f"{ssh} -F {servers}/config", "--cpu", "off", *words)
        return Launcher(jobs.popen(*network.on(on), *command, **options), "err")

    network.mend()
    return start


def on_host(jobs, node):
    """Return the launcher there, and its parent."""
    found = []
    for process in jobs.alive():
        with contextlib.suppress(psutil.Error):
            found += [process] * (f"--node-rank={node}" in process.cmdline())
    top = wait_for(lambda: [each for each in found if each.is_running() and each.parent() not in found])[0]
    return top.children()[0], top


def test_ranks_get_the_folder_the_python_the_variables_and_their_arguments_byte_for_byte(start, servers):
    odd = [
        "",
        "a b",
        "it's",
        '"$HOME" `id` $(id) !! \\ * ~ ;',
        "two\nlines",
        "--hosts",
        os.fsdecode(bytes(range(1, 256))),
    ]
    os.mkdir(folder := "a 'folder' $x!")
    write(f"{folder}/.env", "FROM_FILE=1")
    code = (
        "import json, os, socket, sys; names = 'RANK WORLD_SIZE ODD FROM_FILE NCCL_DEBUG BINDLAUNCH_KEY'.split(); "
        "print(json.dumps([socket.gethostname(), os.getcwd(), sys.prefix, *map(os.getenv, names), *sys.argv[1:]]))"
    )
    hostfile = write("hostfile", "root@a slots=2\nb slots=1\n")
    words = ("--env", f"ODD={odd[3]}", "--env-file", ".env", "python", "-c", code, *odd)
    job = start(hostfile, *words, cwd=folder, env={"NCCL_DEBUG": "WARN"})
    assert (job.status(), job.said) == (0, "bindlaunch: node 1 (n1) has 1 rank, where the others have 2\n")
    assert sorted(map(json.loads, read("out").splitlines())) == [
        [host, os.path.abspath(folder), sys.prefix, str(rank), "3", odd[3], "1", "WARN", None, *odd]
        for rank, host in enumerate(("n0", "n0", "n1"))
    ]
    assert not list(servers.glob("home*/.config"))


def test_the_status_is_the_jobs_the_verdict_is_said_once_and_the_journal_is_here(start, jobs):
    job = start("a,b,c", "--env", "TOKEN=a-long-secret", *RANK)
    assert attempt(0, 3) == ["n0", "n1", "n2"]
    key = on_host(jobs, 1)[0].environ()["BINDLAUNCH_KEY"]
    lines = [read(f"/proc/{each.pid}/cmdline") for each in jobs.alive() if each.pid != job.process.pid]
    assert lines and not [line for line in lines if key in line or "a-long-secret" in line]
    write("exit.0.1", "7")
    assert (job.status(), job.cause) == (7, ["cause: rank 1 on n1 exited with status 7"])
    assert json.loads(output(run("why", "last", "--format", "json")))["cause"]["host"] == "n1"
    assert [each["status"] for each in json.loads(output(run("history", "--format", "json")))["jobs"]] == [7]


@pytest.mark.long
def test_lines_stay_whole_and_a_slow_reader_loses_neither_them_nor_the_job(start):
    job = start("a,b", "--node-timeout", 2, "--label", "seq", 100_000, stdout=subprocess.PIPE)
    job.process.stdout.peek()
    with pytest.raises(subprocess.TimeoutExpired):
        job.process.wait(3)
    assert sorted(job.process.stdout) == sorted(
        b"[n%d:%d] %d\n" % (n, n, k + 1) for n in (0, 1) for k in range(100_000)
    )
    assert (job.status(), job.said) == (0, "")


@pytest.mark.long
def test_a_reader_that_goes_away_ends_the_job_as_on_one_node(start):
    job = start("a,b", "yes", stdout=subprocess.PIPE)
    job.process.stdout.readline(), job.process.stdout.close()
    assert job.status() == 141


def test_ranks_have_a_terminal_where_the_user_has_one(start):
    ours, theirs = os.openpty()
    assert start("a", "sh", "-c", "[ -t 1 -a ! -t 2 ] && echo yes", stdout=theirs).status() == 0
    assert os.read(ours, 100) == b"yes\r\n"
    os.close(ours), os.close(theirs)


def test_signals_reach_each_rank_once_and_ctrl_c_lets_all_save(start):
    job = start("a,b", "--max-restarts", 2, write("saving.py", SAVING), "SIGINT")
    ranks = [psutil.Process(int(wait_for(lambda: read(f"up.{rank}")))) for rank in (0, 1)]  # noqa: B023
    job.process.send_signal(signal.SIGUSR1)
    wait_for(lambda: read("out").count("\n") == 2)
    os.killpg(job.process.pid, signal.SIGINT)
    assert (job.status(), read("saved.0"), read("saved.1")) == (130, "SIGINT", "SIGINT")
    assert sorted(read("out").splitlines()) == ["USR1 in 0", "USR1 in 1"]
    assert not any(rank.is_running() for rank in ranks)


@pytest.mark.long
def test_ctrl_z_stops_all_ranks_for_longer_than_the_node_timeout(start):
    job = start("a,b", "--node-timeout", 2, write("saving.py", SAVING), start_new_session=False, preexec_fn=os.setpgrp)
    ranks = [psutil.Process(int(wait_for(lambda: read(f"up.{rank}")))) for rank in (0, 1)]  # noqa: B023
    job.process.send_signal(signal.SIGTSTP)
    wait_for(lambda: all(rank.status() == psutil.STATUS_STOPPED for rank in ranks))
    assert psutil.wait_procs(ranks, 3)[1]
    job.process.send_signal(signal.SIGCONT)
    wait_for(lambda: all(rank.status() != psutil.STATUS_STOPPED for rank in ranks))
    job.process.terminate()
    assert (job.status(), read("saved.0"), read("saved.1")) == (143, "SIGTERM", "SIGTERM")


@pytest.mark.parametrize("fault", ["killed", pytest.param("cut off", marks=pytest.mark.long)])
def test_nothing_is_left_when_the_users_command_is_lost(start, network, jobs, fault):
    job = start("a,b", "--max-restarts", 3, "--node-timeout", 2, write("saving.py", SAVING))
    wait_for_files("up.*", 2)
    job.process.kill() if fault == "killed" else network.link(DESK, "down")
    assert job.status() == (-9 if fault == "killed" else 125)
    wait_for(lambda: not jobs.alive())
    assert [read("saved.0"), read("saved.1")] == ["" if fault == "killed" else "SIGTERM"] * 2


@pytest.mark.parametrize(
    "fault", ["killed", *(pytest.param(each, marks=pytest.mark.long) for each in ("stopped", "cut off"))]
)
def test_a_lost_node_is_started_again_while_restarts_are_left(start, network, jobs, fault):
    def lose():
        if fault == "cut off":
            return network.link(1, "down")
        return on_host(jobs, 1)[0].send_signal(signal.SIGKILL if fault == "killed" else signal.SIGTERM)

    job = start("a,b", "--max-restarts", 1, "--node-timeout", 3, *RANK)
    attempt(0, 2), lose(), job.says("restart 1 of 1")
    if fault == "cut off":
        job.says("lost b: it has not answered for 3 s"), network.mend()
    assert attempt(1, 2) == ["n0", "n1"]
    lose()
    assert job.status() == (143 if fault == "stopped" else 125) and job.said.count("node 1 (n1) was") == 2


@pytest.mark.long
@needs.module("torch")
def test_ddp_trains_and_resumes_with_nothing_but_the_hosts_names(start):
    job = start("a,b", "--max-restarts", 1, "--label", ROOT / "tests/support/resuming_job.py")
    assert (job.status(), job.cause) == (0, ["cause: rank 1 on n1 was killed by SIGKILL"]), job.said
    assert read("out").count("resumed at step 10") == read("out").count("final weights") == 2


@pytest.mark.long
def test_a_range_goes_on_without_a_node_and_ends_with_the_jobs_status(start, jobs):
    job = start("a,b,c", "--nnodes", "2:8", *RANK)
    assert attempt(0, 3) == ["n0", "n1", "n2"]
    on_host(jobs, 1)[1].kill()
    assert attempt(1, 2) == ["n0", "n2"]
    write("done", "")
    assert job.status() == 0, job.said


def test_the_job_ends_with_its_first_node(start, jobs):
    job = start("a,b", "--max-restarts", 3, write("saving.py", SAVING))
    wait_for_files("up.*", 2)
    wait_for(lambda: any('"Start"' in read(path) for path in Path(os.environ["XDG_STATE_HOME"]).glob("*/*")))
    launcher, parent = on_host(jobs, 0)
    for process in (*launcher.children(), parent):
        process.kill()
    assert (job.status(), read("saved.1")) == (125, "SIGTERM") and "the job cannot go on without a" in job.said


def test_the_user_may_sit_on_the_first_host_and_call_it_localhost(start):
    job = start("localhost,b", *RANK, on=0)
    assert attempt(0, 2) == ["n0", "n1"] and read("up.0.1").split()[2] == "10.77.0.1"
    write("done", "")
    assert (job.status(), job.said) == (0, "")


def test_each_host_that_cannot_be_used_is_named_before_any_rank_starts(start, servers):
    (folder := servers / "not on c/job").mkdir()
    job = start("a,locked,closed,c", "touch", os.path.abspath("ran"), cwd=folder)
    assert job.status() == 125 and not os.path.exists("ran")
    assert "cannot start on locked: it wants a password" in job.said
    assert "cannot start on closed: ssh: connect to host 10.77.0.2 port 23: Connection refused" in job.said
    assert f"cannot start on c: it lacks the folder {folder};" in job.said
    assert "Failed password" not in read(servers / "log1")


def test_a_host_without_this_python_or_without_bindlaunch_is_named(start, servers):
    output(call(sys.executable, "-m", "venv", "--without-pip", venv := servers / "not on c/venv"))
    paths = f"import sys; sys.path[1:1] = {sys.path}; from bindlaunch.cli.main import main; main()"
    job = start("b,c", "true", python=(venv / "bin/python", "-c", paths))
    assert job.status() == 125 and f"on b: its {venv}/bin/python lacks this release of bindlaunch" in job.said
    assert f"on c: it lacks {venv}/bin/python" in job.said


@pytest.mark.parametrize("hosts", ["a,c", "c,a"])
@pytest.mark.long
def test_a_launcher_that_is_refused_ends_the_wait_of_the_others(start, servers, hosts):
    job = start(hosts, "--max-restarts", 3, write(servers / "not on c/train.py", "open('ran', 'w')"))
    assert job.status() == 127 and "cannot find the script" in job.said and not os.path.exists("ran")
    assert job.said.endswith("the job did not begin, because of c: its launcher ended with status 127\n"), job.said


def test_any_command_may_stand_for_ssh():
    own = write("own", '#!/bin/sh\necho "$@" >> calls; shift 2; exec "$@"', 0o755)
    words = ("--ssh", shlex.join([str(own), "-x"]), "--cpu", "off", "sh", "-c", "echo $RANK of $WORLD_SIZE")
    assert sorted(output(run("--hosts", "127.0.0.[1-2]", *words)).splitlines()) == ["0 of 2", "1 of 2"]
    assert sorted(read("calls").splitlines()) == ["-x 127.0.0.1 sh", "-x 127.0.0.2 sh"]
    assert [path.suffix for path in Path(os.environ["XDG_STATE_HOME"]).glob("*/*")] == [".journal"]


@pytest.mark.long
def test_a_host_that_never_answers_is_named_and_ctrl_c_ends_the_wait(jobs):
    own = write("own", '#!/bin/sh\ntouch called.$1; [ $1 = a ] || sleep 600; exec "$2"', 0o755)
    waiting = jobs.start("--hosts", "a,b", "--ssh", own, "touch", "ran")
    wait_for_files("called.*", 2)
    waiting.send_signal(signal.SIGINT)
    assert (waiting.wait(PATIENCE_S), read("err")) == (130, "")
    assert "on b: it has not answered for 30 s" in refusal(run("--hosts", "a,b", "--ssh", own, "touch", "ran"))
    assert not os.path.exists("ran")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (("--hosts=-oProxyCommand=x",), "'-oProxyCommand=x' is not a host"),
        (("--hosts", ","), "',' is not a host"),
        (("--hosts", "./missing"), "./missing"),
        (("--hosts", "n[1-2000]"), "more than 1024 hosts"),
        (("--hosts", "a,b", "--nnodes", 3), "--hosts names 2 hosts"),
        (("--hosts", "a,b", "--node-rank", 0), "--node-rank does not apply"),
        (("--hosts", "a,b", "--progress", "x"), "add --hang-timeout"),
        (("--hosts", "a,b"), "cannot run ./no-ssh (--ssh)"),
        ((), "--ssh says how to reach"),
    ],
)
def test_a_wrong_line_is_refused_before_any_login(words, said):
    assert said in refusal(run(*words, "--ssh", "./no-ssh", "true"))


LATE_SSH = """
    import os, subprocess, sys, time
    from concurrent.futures import ThreadPoolExecutor
    def pass_on(data, at):
        time.sleep(max(0, at - time.monotonic()))
        os.write(1, data)
    ssh = subprocess.Popen(["ssh", *sys.argv[1:]], stdout=subprocess.PIPE)
    with ThreadPoolExecutor(1) as writer:
        while data := ssh.stdout.read1():
            writer.submit(pass_on, data, time.monotonic() + 0.4 * ("a" in sys.argv))
"""


def test_nodes_that_have_ended_with_the_job_are_not_started_again_because_its_journal_is_late(start):
    ssh = f"{sys.executable} {write('late.py', LATE_SSH)}"
    job = start("a,b,c", "--max-restarts", 1, "sh", "-c", "exit 3", ssh=ssh)
    assert job.status() == 3 and "again on" not in job.said and "waiting up to" not in job.said, job.said


def test_what_all_hosts_say_before_the_job_begins_is_shown_once(start):
    job = start("a,b,c", "trian.py")
    assert (job.status(), job.said.count("cannot find the script trian.py")) == (127, 1)


def test_the_loss_of_the_first_node_is_told_to_the_hook_and_by_why(start, jobs):
    job = start("a,b", "--on-event", "cat >> events", *RANK)
    attempt(0, 2)
    wait_for(lambda: "running" in run("history").stdout)
    launcher, parent = on_host(jobs, 0)
    for process in (*launcher.children(), parent):
        process.kill()
    assert job.status() == 125
    last = json.loads(read("events").splitlines()[-1])
    assert (last["event"], last["status"]) == ("end", 125) and "cannot go on without a" in last["text"]
    assert "cannot go on without a" in output(run("why", "last"))
