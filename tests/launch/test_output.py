import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest

from tests.support import needs
from tests.support.running import (
    BINDLAUNCH,
    PATIENCE_S,
    call,
    lines,
    output,
    read,
    run,
    wait_for,
    wait_for_files,
    write,
)

TWO = ("--nproc-per-node", 2)
BOTH = ("sh", "-c", "echo out$RANK; echo err$RANK >&2")


@pytest.mark.parametrize("together", [False, True])
def test_by_default_the_console_gets_the_bytes_that_it_would_get_without_us(together):
    code = r"""
        import os, sys
        for number in range(300):
            print(number, end="\r"); os.write(1 + number % 2, bytes(range(number % 256)))
        print("no line end", end="")
    """
    command = sys.executable, write("odd.py", code)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT if together else subprocess.PIPE, "text": False}
    ours, alone = run(*command, **options), call(*command, **options)
    assert (ours.returncode, ours.stdout, ours.stderr) == (0, alone.stdout, alone.stderr)


def test_by_default_ranks_that_take_turns_are_shown_in_that_order():
    code = """
        import os, time
        for turn in range(int(os.environ["RANK"]), 30, 3):
            while open("out").read().count("\\n") < turn: time.sleep(0.001)
            print(turn, flush=True)
    """
    with open("out", "w") as out:
        assert run("--nproc-per-node", 3, "--cpu", "off", write("turns.py", code), stdout=out).returncode == 0
    assert read("out").split() == list(map(str, range(30)))


def test_output_that_a_full_console_has_lost_is_no_success(jobs):
    with open("/dev/full", "wb") as full:
        assert jobs.run("seq", 10, stdout=full) == 141
    assert "No space left" in read("err")


def test_labels_name_the_global_rank_and_on_several_nodes_the_host():
    done = run(*TWO, "--label", *BOTH)
    assert (lines(done), sorted(done.stderr.splitlines())) == (["[0] out0", "[1] out1"], ["[0] err0", "[1] err1"])
    second_node = ("--nnodes", 2, "--node-rank", 1, "--master-addr", "localhost")
    assert lines(run(*TWO, *second_node, "--label", *BOTH)) == [
        f"[{os.uname().nodename}:{rank}] out{rank}" for rank in (2, 3)
    ]


def test_bytes_pass_as_they_are():
    data = b"\xff\xfe\x00 10%\r 99%\r\nno end"
    Path("data").write_bytes(data)
    assert (
        output(run("--log-dir", "logs", "cat", "data", text=False))
        == data
        == next(Path().rglob("output.log")).read_bytes()
    )
    assert output(run("--label", "cat", "data", text=False)) == b"[0] " + data.replace(b"\n", b"\n[0] ")


def test_lines_written_in_pieces_never_mix_even_with_both_streams_in_one_pipe():
    write(
        "pieces.py",
        "import os\nfor piece in range(3000):\n    for fd in 1, 2:\n"
        "        os.write(fd, os.environb[b'RANK'] + b'\\n' * (piece % 3 == 2))\n",
    )
    done = run(
        "--nproc-per-node", 4, "--cpu", "off", "--label", "pieces.py", stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert all(set(line[4:]) <= {line[1]} for line in lines(done))
    assert Counter("".join(line[4:] for line in lines(done))) == dict.fromkeys("0123", 6000)


def test_a_line_of_100_mb_stays_whole_holds_nobody_up_and_is_not_kept_in_memory(jobs):
    long_line = "head -c 100000000 /dev/zero; touch half; until [ -e go ]; do sleep 0.01; done; echo"
    other = "until [ -e half ]; do sleep 0.01; done; seq 200000; touch done"
    launcher = jobs.start(*TWO, "--label", "sh", "-c", f"if [ $RANK = 0 ]; then {long_line}; else {other}; fi")
    wait_for_files("done", 1)
    (supervisor,) = psutil.Process(launcher.pid).children()
    assert supervisor.memory_info().rss < 100_000_000
    write("go", "")
    assert launcher.wait(PATIENCE_S) == 0
    written = Path("out").read_bytes().splitlines()
    assert len(written) == 200_001 and b"[0] " + bytes(100_000_000) in written
    os.unlink("out")


def test_unfinished_last_lines_stay_apart():
    assert sorted(output(run(*TWO, "--label", "printf", "end")).split("\n")) == ["[0] end", "[1] end"]


def test_a_prompt_and_a_progress_bar_show_at_once_on_a_terminal(terminal):
    write("bar.sh", "printf 'loading 1\\rloading 2'; read answer")
    terminal.type("bindlaunch --label sh bar.sh\n")
    terminal.expect(r"\[0\] loading 1\r\[0\] loading 2")
    terminal.type("yes\n")
    assert terminal.status() == 0


def test_the_filter_limits_the_console_and_not_the_logs():
    assert lines(run(*TWO, "--local-ranks-filter", 1, "--log-dir", "logs", *BOTH)) == ["out1"]
    assert sorted(read(next(Path().glob("logs/*/attempt_0/0/output.log"))).split()) == ["err0", "out0"]


def test_torchruns_tee_and_redirects():
    done = run(*TWO, "--log-dir", "logs", "--tee", "0:1", "-r", "1:3", "--duplicate-stderr-filters", "r1,x", *BOTH)
    assert (done.stdout, done.stderr) == ("[default0]:out0\n", "err0\n")
    (attempt,) = Path().glob("logs/*/attempt_0")
    assert [read(attempt / name) for name in ("0/stdout.log", "1/stdout.log", "1/stderr.log")] == [
        "out0\n",
        "out1\n",
        "err1\n",
    ]
    assert read(attempt / "filtered_stderr.log") == "[rank 1] err1\n"
    assert run("--log-dir", "logs", "-t3", "--log-line-prefix-template", "<${rank}>", *BOTH).stdout == "<0>out0\n"


@pytest.mark.parametrize(("options", "reader"), [((), 0), (("--stdin-rank", 1), 1)])
def test_one_rank_has_stdin(options, reader):
    assert lines(run(*TWO, *options, "--label", "cat", input="hello\n")) == [f"[{reader}] hello"]


def test_a_reader_that_does_not_read_stalls_the_ranks_and_not_the_signals(jobs):
    launcher = jobs.start(*TWO, "--label", "yes", stdout=subprocess.PIPE)
    ranks = wait_for(lambda: [process for process in jobs.alive() if process.name() == "yes"])

    def stalled():
        written = [rank.io_counters().write_chars for rank in ranks]
        psutil.wait_procs(ranks, timeout=0.3)
        return min(written) > 0 and written == [rank.io_counters().write_chars for rank in ranks] and sum(written)

    assert wait_for(stalled) < 10_000_000
    launcher.terminate()
    assert launcher.wait(PATIENCE_S) == 143


def test_a_slow_reader_gets_everything(jobs):
    launcher = jobs.start(*TWO, "--label", "sh", "-c", "seq 30000; touch done.$RANK", stdout=subprocess.PIPE)
    wait_for_files("done.*", 2)
    assert (len(launcher.stdout.readlines()), launcher.wait(PATIENCE_S)) == (60000, 0)


@pytest.mark.parametrize("options", [(), ("--label",)])
def test_a_reader_that_comes_long_after_the_grace_loses_no_line(jobs, options):
    launcher = jobs.start(*options, "--grace", 0, "sh", "-c", "seq 30000; touch done", stdout=subprocess.PIPE)
    wait_for_files("done", 1)
    with pytest.raises(subprocess.TimeoutExpired):
        launcher.wait(3)
    assert (len(launcher.stdout.read().splitlines()), launcher.wait(PATIENCE_S), read("err")) == (30000, 0, "")


@pytest.mark.parametrize(
    ("options", "command", "status"), [(("--label",), ("yes",), 141), (("--log-dir", "logs"), ("seq", 10**6), 0)]
)
def test_a_closed_reader_ends_the_ranks_unless_their_output_is_kept(jobs, options, command, status):
    launcher = jobs.start(*options, *command, stdout=subprocess.PIPE)
    launcher.stdout.close()
    assert launcher.wait(PATIENCE_S) == status


def test_a_full_console_is_said_once_and_the_job_goes_on(jobs):
    with open("/dev/full", "wb") as full:
        assert jobs.run(*TWO, "--label", "seq", 10**6, stdout=full) == 0
    assert read("err").count("No space left") == 1


@needs.namespaces
def test_a_full_disk_is_said_and_the_job_goes_on():
    os.mkdir("small")
    script = 'mount -t tmpfs -o size=64k none small && exec "$@"'
    done = call("unshare", "--mount", "sh", "-c", script, "-", *BINDLAUNCH, "--log-dir", "small", "seq", 10**5)
    assert len(lines(done)) == 10**5 and done.stderr.count("logs have gaps") == 1


def test_closed_standard_streams_do_no_harm():
    assert (
        call("sh", "-c", 'exec "$@" <&- >&- 2>&-', "-", *BINDLAUNCH, "--label", "sh", "-c", "echo; exit 3").returncode
        == 3
    )


@pytest.mark.parametrize("limit", ["-Sn", "-n"])
def test_512_ranks_start_under_the_usual_limit_of_open_files_and_keep_it(limit):
    launch = (
        *BINDLAUNCH,
        "--nproc-per-node",
        512,
        "--label",
        "--log-dir",
        "logs",
        "sh",
        "-c",
        "ulimit -n; flock -s gate true",
    )
    hold = f"""
        # Keep the ranks waiting until all have started.
        import fcntl, glob, time
        gate, end = open("gate", "w"), time.time() + {PATIENCE_S}
        fcntl.flock(gate, fcntl.LOCK_EX)
        print(flush=True)
        while len(glob.glob("logs/*/*/*/output.log")) < 512 and time.time() < end:
            time.sleep(0.05)
    """
    with subprocess.Popen([sys.executable, write("hold.py", hold)], stdout=subprocess.PIPE) as gate:
        gate.stdout.readline()
        done = call("sh", "-c", f'ulimit {limit} 1024 && exec "$@"', "-", *launch)
    assert lines(done) == sorted(f"[{rank}] 1024" for rank in range(512))


def test_a_reader_that_never_comes_does_not_outlast_the_time_limit_and_is_no_success(jobs):
    assert jobs.run("--timeout", 2, "seq", 30000, stdout=subprocess.PIPE) in (141, 124)
    assert "dropped the last" in read("err")


def test_a_log_dir_of_dev_null_keeps_nothing():
    assert output(run("--log-dir", "/dev/null", "--tee", 3, "echo", "shown")) == "shown\n" and not os.listdir()
