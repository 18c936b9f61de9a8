"""Which silent jobs are alive, and that no save is cut."""

import os
import sys

import pytest

from bindlaunch import processes
from bindlaunch.launch.progress import life
from bindlaunch.launch.progress.signs import Look
from tests.support import needs
from tests.support.running import ROOT, call, output, read, wait_for, write

PRELUDE = """
import os, queue, signal, subprocess, threading, time

def in_background(work):
    def loop():
        while True:
            work()
            time.sleep(0.05)
    threading.Thread(target=loop, daemon=True).start()

def ready():
    open("ready", "w").close()

def train():
    for step in range(10**6):
        threading.Event().wait(0.02)

def save(*_):
    with open("last.pt", "wb", 0) as file:
        for _ in range(20):
            file.write(b"x")
            time.sleep(0.1)
"""
LOGGER = "log = open('metrics', 'w', 1)\nin_background(lambda: log.write('beat\\n'))\n"
WRITER = "['sh', '-c', 'while echo >> out; do sleep 0.05; done']"


def script(text):
    return write("job.py", PRELUDE + text)


def looker(jobs, *command):
    """Return what takes a look at the program, once it is ready."""
    pid, seen = jobs.popen(*command, env={"PYTHONPATH": str(ROOT), "RANK": "0", "WORLD_SIZE": "2"}).pid, Look()
    wait_for(lambda: os.path.exists("ready"))

    def look():
        nonlocal seen
        with open(f"/proc/{pid}/mem", "rb") as memory:
            pids = [pid, *(each.pid for each in processes.descendants(pid))]
            seen = life.look(seen, pids, life.Watch([pid], {pid: memory.fileno()}, False, False))
        return seen

    return look


@pytest.fixture
def looking(jobs):
    yield lambda *command: looker(jobs, *command)
    wait_for(lambda: not jobs.kill_all())


@needs.programs("py-spy")
@pytest.mark.parametrize(
    "text",
    [
        "ready(); train()",
        "ready()\nfor _ in range(10**6):\n    time.sleep(0.02)",
        "ready()\nwhile True: sum(n * n for n in range(10**5))",
        "worker = threading.Thread(target=train)\nworker.start(); ready(); worker.join()",
        f"ready(); subprocess.run({WRITER})",
    ],
    ids=["only a counter changes", "a loop that sleeps", "computes", "waits for a thread", "waits for a child"],
)
def test_a_main_thread_that_moves_on_is_alive(looking, text):
    look = looking(sys.executable, script(text))
    for _ in range(3):
        wait_for(lambda: look().moves, 20)


@needs.programs("py-spy")
@pytest.mark.parametrize(
    "text",
    [
        LOGGER + "ready(); time.sleep(1000)",
        LOGGER + "from tests.support.standin import Result\nresult = Result('all_reduce')\nready(); result.item()",
        "done = threading.Event(); ready()\nwhile not done.is_set():\n    pass",
        "ready()\nwhile not os.path.exists('never'):\n    time.sleep(0.01)",
        f"subprocess.Popen({WRITER}); ready(); time.sleep(1000)",
    ],
    ids=["a logger's thread", "spins as NCCL does", "spins in Python", "polls", "a logger's process"],
)
def test_a_main_thread_that_waits_is_not(looking, text):
    look = looking(sys.executable, script(text))
    wait_for(lambda: not look().moves, 20)
    assert not any(seen.moves or seen.is_saving for seen in (look(), look()))


@needs.programs("gcc")
@pytest.mark.parametrize(("body", "moves"), [('printf("%d", n); usleep(20000);', True), ("", False)])
def test_a_c_program_is_alive_if_its_memory_changes(looking, body, moves):
    source = (
        f'#include <stdio.h>\n#include <unistd.h>\nint main() {{ fopen("ready", "w"); for (int n;; n++) {{{body}}} }}'
    )
    output(call("gcc", "-O1", write("job.c", source), "-o", "job"))
    look = looking("./job")
    for _ in range(3):
        wait_for(lambda: look().moves == moves, 20)


@pytest.mark.parametrize(
    ("loop", "waits"),
    [
        ("while True:\n try: q.get_nowait()\n except Empty: continue", True),
        ("while not server_is_up(): time.sleep(1)", True),
        ("for _ in range(99):\n if fetch(): break\n time.sleep(1)", True),
        ("while trainer.step(): pass", False),
        ("while step < 9: time.sleep(1); step += 1", False),
        ("while True: run.log(work()); time.sleep(1)", False),
        ("for _ in range(99): time.sleep(1)", False),
    ],
)
def test_a_loop_that_only_waits_is_told_from_one_that_works(loop, waits):
    assert bool(life.waiting_loops(loop)) == waits


def test_a_job_that_logs_to_a_file_goes_on_until_only_a_background_thread_prints(jobs):
    text = """
with open("train.log", "a", 1) as log:
    for _ in range(30):
        log.write("step\\n")
        time.sleep(0.05)
ready()
in_background(lambda: print("beat"))
time.sleep(1000)
"""
    assert jobs.run("--hang-timeout", 1, script(text)) == 124
    assert os.path.exists("ready") and "no rank has made progress for 1 s" in read("err")


def test_a_save_outlasts_the_limit_of_a_pattern_and_a_log_does_not(jobs):
    text = "print('step 1'); save()\nlog = open('retries', 'w', 1)\nwhile log.write('again\\n'): time.sleep(0.05)"
    limits = ("--start-timeout", 60, "--hang-timeout", 1.5)
    assert jobs.run("--progress", "step", *limits, script(text)) == 124 and read("last.pt") == "x" * 20


def test_where_stacks_cannot_be_read_a_hung_rank_saves_first_and_past_its_grace(jobs):
    broken = {"PATH": f"{write('bin/py-spy', '#!/bin/false', 0o755).parent}:{os.environ['PATH']}"}
    text = "signal.signal(signal.SIGTERM, lambda *_: (save(), os._exit(1))); print('up'); time.sleep(1000)"
    assert jobs.run("--start-timeout", 60, "--hang-timeout", 0.3, "--grace", 1, script(text), env=broken) == 124
    assert read("last.pt") == "x" * 20 and "waiting for a save" in read("err")


@needs.programs("py-spy")
def test_with_no_option_a_stall_is_named_and_the_job_goes_on(jobs):
    soon = "from bindlaunch.control import pace; pace.STALL_S = 0.6; from bindlaunch.cli.main import main; main()"
    text = "while not os.path.exists('go'): time.sleep(0.05)"
    job = jobs.popen(sys.executable, "-c", soon, script(text))
    wait_for(lambda: "stood still" in read("err"))
    write("go", "")
    assert job.wait(60) == 0 and read("err").count("bindlaunch:") == 1
