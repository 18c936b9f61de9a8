"""Real programs under the restart policy, and the command of --on-event."""

import http.server
import json
import os
import shlex
import sys
import threading
from pathlib import Path

import pytest

from tests.support.running import EXAMPLES, output, read, refusal, run, wait_for, write

TWO = ("--nproc-per-node", 2, "--cpu", "off")
TRAINING = """
    import os, sys
    first = int(open("saved").read()) if os.path.exists("saved") else 0
    print(first, file=open("starts", "a"))
    for step in range(first, 50):
        if step > first and step in map(int, sys.argv[1:]):
            raise ValueError("loss is nan")
        print("step", step, flush=True)
        if step % 10 == 0:
            print(step, file=open("saved", "w"), flush=True)
        if step + 1 in map(int, sys.argv[1:]) and os.environ.get("SKIPS"):
            print(step + 1, file=open("saved", "w"), flush=True)
"""


def test_an_error_that_recurs_at_one_step_ends_the_job_and_one_that_moves_on_does_not():
    done = run("--max-restarts", 5, write("t.py", TRAINING), 15)
    assert (done.returncode, read("starts").split()) == (1, ["0", "10"])
    assert "giving up: the same error came again after step 14, with no progress in between; lower the" in done.stderr
    output(run("--max-restarts", 5, "t.py", 15, 30, env={"SKIPS": "1"}))


@pytest.mark.parametrize(("rule", "said"), [("7,42", "rank 1 ended with status 42"), ("^bad c.nfig", "'bad config'")])
def test_give_up_on_a_status_or_a_line(rule, said):
    script = "[ $RANK = 1 ] || exec sleep 60; echo >> ran; echo bad config; echo more; exit 42"
    done = run(*TWO, "--max-restarts", 3, "--give-up-on", rule, "--give-up-on", 9, "sh", "-c", script)
    assert (done.returncode, read("ran")) == (42, "\n") and f"{said}, which --give-up-on names" in done.stderr


def test_a_bad_rule_is_refused():
    assert "not a regular expression" in refusal(run("--give-up-on", "(", "true"))
    assert "255" in refusal(run("--give-up-on", 300, "true"))


@pytest.mark.long
def test_a_costly_pattern_is_named_and_ends_no_job():
    script = f"echo {'a' * 60}b; [ $TORCHELASTIC_RESTART_COUNT = 1 ]"
    done = run("--max-restarts", 1, "--give-up-on", "(a+)+$", "sh", "-c", script)
    assert done.returncode == 0 and "too costly" in done.stderr


def test_a_sweeps_retries_follow_the_same_policy_and_stay_unused_when_it_is_resumed():
    write("t.py", "import sys\nprint(sys.argv[2], file=open('ran', 'a'))\nmodle if sys.argv[2] == '1' else sys.exit(3)")
    line = ("sweep", write("g.yaml", "command: t.py\nhyperparameters: {x: [1, 2]}"), "--retries", 3)
    assert "giving up: the same error came again" in run(*line).stderr
    assert run(*line).returncode == 1 and sorted(read("ran").split()) == list("112222")
    run(*line, "--retry-failed", "--restart-on", "any")
    assert read("ran").count("1") == 6


def test_the_hook_gets_each_event_once_and_in_order_and_a_ranks_text_stays_text():
    write("t.py", "import os\nassert os.environ['RANK'] == '0', '$(touch owned) `touch owned`'")
    done = run(*TWO, "--max-restarts", 3, "--log-dir", "logs", "--on-event", "cat >> events # s3cret-word", "t.py")
    wait_for(lambda: '"end"' in read("events"))
    events = list(map(json.loads, read("events").splitlines()))
    assert [(each["event"], each["status"]) for each in events] == [
        (name, 1) for name in ("failure", "restart", "failure", "end")
    ]
    assert {(each["format"], each["cause"]["rank"], each["cause"]["fault"]) for each in events} == {(1, 1, "program")}
    assert "$(touch owned)" in events[0]["text"] and "giving up" in events[-1]["text"] and not os.path.exists("owned")
    (journal,) = Path(os.environ["XDG_STATE_HOME"]).rglob("*.journal")
    kept = [done.stderr, read(journal), *(read(path) for path in Path("logs").rglob("*") if path.is_file())]
    assert events[0]["job"] == journal.stem and "s3cret" not in "".join(kept)


def test_a_failing_hook_changes_nothing_and_leaves_nothing(jobs):
    script = "[ $TORCHELASTIC_RESTART_COUNT = 1 ]"
    assert jobs.run("--max-restarts", 1, "--on-event", "echo noise; setsid sleep 99 & exit 9", "sh", "-c", script) == 0
    assert read("out") == "" and read("err").count("--on-event failed with status 9") == 1


@pytest.mark.long
def test_a_slow_hook_holds_up_neither_a_restart_nor_the_end_and_is_ended(jobs):
    script = "[ $TORCHELASTIC_RESTART_COUNT = 1 ]"
    assert jobs.run("--max-restarts", 1, "--on-event", "cat >> events; sleep 1000", "sh", "-c", script) == 0
    assert jobs.alive()
    wait_for(lambda: not jobs.alive())
    assert read("events").count("\n") == 3


def test_the_example_posts_to_a_chat():
    posts = []

    class Chat(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Chat) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hook = shlex.join([sys.executable, str(EXAMPLES / "post_to_chat.py")])
        env = {"CHAT_WEBHOOK": f"http://127.0.0.1:{server.server_port}/hook", "no_proxy": "*"}
        run("--on-event", hook, write("t.py", "raise KeyError('<!channel>')"), env=env)
        wait_for(lambda: len(posts) == 2)
        server.shutdown()
    assert all("&lt;!channel&gt;" in each for each in posts) and "ended with status 1" in "".join(posts)


@pytest.mark.long
def test_the_hook_hears_of_a_stall(jobs):
    impatient = "from bindlaunch.control import pace; pace.STALL_S = 1; from bindlaunch.cli.main import main; main()"
    script = "exec sleep 1000"
    launcher = jobs.popen(sys.executable, "-c", impatient, "--on-event", "cat >> events", "sh", "-c", script)
    assert json.loads(wait_for(lambda: read("events")))["event"] == "stall"
    launcher.terminate()
    wait_for(lambda: '"status": 143' in read("events"))
