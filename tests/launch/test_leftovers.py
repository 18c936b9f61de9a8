"""What the ranks leave at work has the grace, and what only idles does not hold the job."""

import lzma
import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.support import needs
from tests.support.running import PATIENCE_S, read, wait_for_files, write

LONG_GRACE = ("--grace", "1h")
# Each lasts longer than an idle process is given.
WORK = {
    "writes": "for _ in range(12): open('part', 'a').write('x'); time.sleep(0.5)",
    "computes": "end = time.time() + 6\nwhile time.time() < end: pass",
}


def leaving(code):
    """Return the command of a rank that starts this code, and ends when that is under way."""
    write("left.py", f"import time\nopen('begun', 'w').close()\n{code}\nopen('finished', 'w').close()")
    return f"{sys.executable} left.py & until [ -e begun ]; do sleep 0.01; done"


def test_a_short_pause_is_no_idling(jobs):
    assert jobs.run("sh", "-c", "(sleep 2; echo done > uploaded) &") == 0
    assert read("uploaded") == "done\n" and "waiting, within the --grace, for what the ranks left" in read("err")


@pytest.mark.parametrize("work", WORK)
def test_what_a_success_leaves_at_work_finishes(jobs, work):
    assert jobs.run("sh", "-c", leaving(WORK[work])) == 0
    assert os.path.exists("finished") and "stopping" not in read("err")


def test_an_upload_that_the_other_end_is_slow_to_take_finishes(jobs):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket; socket.create_connection({server.getsockname()}).sendall(bytes(50_000_000))"
        launcher = jobs.start("sh", "-c", leaving(code))
        with server.accept()[0] as link:
            with pytest.raises(Exception, match="timed out"):
                launcher.wait(6)
            assert sum(map(len, iter(lambda: link.recv(1 << 20), b""))) == 50_000_000
    assert launcher.wait(PATIENCE_S) == 0


@pytest.mark.parametrize("left", ["sleep 1000", "trap '' TERM; while :; do sleep 0.2; done"])
def test_what_idles_is_named_and_stopped_long_before_the_grace_ends(jobs, left):
    assert jobs.run(*LONG_GRACE, "sh", "-c", f"({left}) &") == 0
    assert "stopping what the ranks left running: s" in read("err")


@needs.programs("xz")
@pytest.mark.parametrize("status", [0, 3])
def test_a_compressor_behind_the_rank_writes_the_whole_log(jobs, status):
    assert jobs.run("bash", "-c", f"exec > >(xz -9e > log.xz); seq 400000; exit {status}") == status
    with lzma.open("log.xz") as log:
        assert log.read().split()[-1] == b"400000"


def test_a_saver_that_a_handler_starts_has_the_rest_of_the_grace(jobs):
    script = "trap '(sleep 2; echo done > saved) & exit' TERM; sleep 1000 & touch ready.0; wait"
    launcher = jobs.start(*LONG_GRACE, "sh", "-c", script)
    wait_for_files("ready.*", 1)
    launcher.send_signal(signal.SIGTERM)
    assert (launcher.wait(PATIENCE_S), read("saved")) == (143, "done\n")


def test_what_is_at_work_for_ever_is_stopped_when_the_grace_ends(jobs):
    assert jobs.run("--grace", 1, "sh", "-c", leaving("while True: pass")) == 0
    assert "stopping what the ranks left running" in read("err")


def test_a_filter_that_waits_for_a_slow_reader_loses_no_line(jobs):
    launcher = jobs.start("--grace", 1, "sh", "-c", "seq 400000 & touch done", stdout=subprocess.PIPE)
    wait_for_files("done", 1)
    with pytest.raises(subprocess.TimeoutExpired):
        launcher.wait(2.5)
    assert (len(launcher.stdout.read().splitlines()), launcher.wait(PATIENCE_S)) == (400000, 0)
