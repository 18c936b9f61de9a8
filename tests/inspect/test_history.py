"""`history`, and `why` on the jobs that it lists."""

import json
import os
import shutil
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bindlaunch.inspect.why.finding import accounts
from bindlaunch.inspect.why.rendering import as_json, as_text
from bindlaunch.job import events, history
from bindlaunch.job.cause import Cause, Ending
from bindlaunch.job.codec import encode
from bindlaunch.job.journal import history_folder
from tests.support import needs
from tests.support.damage import result_or_refusal, with_one_value_replaced
from tests.support.journals import job_start, stored
from tests.support.running import BINDLAUNCH, PATIENCE_S, call, output, read, refusal, run, wait_for, write

OFFER = events.Offer(events.Terms(), "n1")
CHECKPOINTING = """
import os, sys, time
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 2 * int(os.environ["SLURM_RESTART_COUNT"])
time.sleep(0.4)
for step in range(int(open("saved").read()) + 1, 61):
    began = time.time()
    time.sleep(0.04)
    print(f"done {step}", flush=True)
    print(attempt, step, began, time.time(), file=open("stamps", "a"))
    if step % 20 == 0:
        open("saved", "w").write(str(step))
    if (attempt, step) == (0, 33):
        sys.exit(3)
    if (attempt, step) == (1, 52):
        time.sleep(1000)
"""


@pytest.fixture(autouse=True)
def _no_slurm(monkeypatch):
    monkeypatch.setattr("bindlaunch.slurm.client.is_configured", lambda: False)


def why(job):
    return json.loads(as_json(accounts(job, 0)))


def listed():
    return json.loads(output(run("history", "--format", "json")))["jobs"]


def failing(status, *options, **variables):
    assert run(*options, "sh", "-c", f"exit {status}", env=variables).returncode == status


def test_jobs_are_listed_newest_first_and_each_can_be_explained():
    assert listed() == [] and "there is no job in" in refusal(run("why", "last"))
    began = time.time()
    output(run("true", "a\nb\x1b"))
    assert run(write("t.py", "raise KeyError('x')")).returncode == 1
    new, old = listed()
    assert [(each["state"], each["status"], each["slurm_job"]) for each in (new, old)] == [
        ("failed", 1, None),
        ("succeeded", 0, None),
    ]
    assert began < old["started"] < old["ended"] < new["started"] < new["ended"] < time.time()
    assert (old["command"], old["folder"]) == (["true", "a\nb\x1b"], os.getcwd())
    head, *rows = output(run("history")).splitlines()
    assert [row.split()[0] for row in rows] == [new["id"], old["id"]] and rows[1].endswith(r"true 'a\nb\x1b'")
    assert head.split() == ["ID", "STARTED", "TOOK", "STATE", "STATUS", "COMMAND"]
    assert "cause: rank 0 on" in output(run("why", "last")) and why("last") == why(new["id"])
    assert (why("last")["cause"]["text"], why(old["id"])["state"]) == ("raised KeyError: 'x'", "succeeded")
    assert "there is no job 20200101-000000-abcdef in" in refusal(run("why", "20200101-000000-abcdef"))


@needs.namespaces
def test_with_no_live_job_why_tells_of_the_last():
    failing(7)
    alone = ("unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc")
    assert "failed with status 7" in output(call(*alone, *BINDLAUNCH, "why"))


def test_the_last_job_is_the_one_that_ended_last():
    long = stored(job_start(), (10, events.Start(0)), (50, events.JobEnded(3, "failed")))
    stored(job_start(), (20, events.Start(0)), (30, events.JobEnded(0, "succeeded")))
    stored(job_start(), (time.time(), events.Start(0)))
    assert why("last")["id"] == long


def test_the_cause_is_the_coordinators_and_is_not_worked_out_again():
    cause, decision = Cause(1, "n2", "hardware", "lost its GPU", True), events.Decision("replace", "n2 is broken")
    attempt = events.AttemptEnded(0, 10, 20, "failed", 1, "failure", "", [cause], decision=decision)
    ended = events.Ended([Ending(0, "n1", 1, last_lines=["ValueError: misleading"])])
    job = stored(job_start(), (10, events.Start(0)), (19, ended), (20, attempt), (21, events.JobEnded(1, "failed")))
    (told,) = why(job)["attempts"]
    assert [told[key] for key in ("cause", "started", "ended", "decision")] == [cause._asdict(), 10, 20, "replace"]
    assert "for 10.0 s; replace: n2 is broken" in as_text(accounts(job, 0))


def test_a_job_that_never_began_says_why():
    job = stored(job_start(), (10, OFFER), (610, events.JobEnded(125, "failed", "node 1 has not come")))
    assert (why(job)["state"], why(job)["notes"], why(job)["time"]["waiting_s"]) == (
        "failed",
        ["node 1 has not come"],
        600,
    )


def test_a_job_without_an_end_runs_until_its_supervisor_is_gone(jobs):
    launcher = jobs.start("sleep", 1000)
    (job,) = wait_for(lambda: [each.start.id for each in history.journals() if history.read(each).endings])
    assert (listed()[0]["state"], why(job)["ranks"][0]["state"]) == ("running", "sleeping")
    everyone = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]
    for step in (psutil.Process.suspend, psutil.Process.kill):
        list(map(step, everyone[:3]))
    wait_for(lambda: history.journals()[0].state == "stopped")
    assert (why(job)["status"], why(job)["attempts"][0]["state"]) == (None, "stopped")
    assert "the job is gone" in why(job)["notes"][0]


@pytest.mark.parametrize(("quiet_s", "state", "note"), [(70, "running", "on n1 shows"), (900, "stopped", "n1 went")])
def test_on_another_host_only_its_writes_show_that_a_job_runs(quiet_s, state, note):
    job = stored(job_start(), (10, OFFER), (10, events.Start(0)), (time.time() - quiet_s, events.Tick()))
    assert why(job)["state"] == why(job)["attempts"][0]["state"] == state and note in why(job)["notes"][0]


@pytest.mark.parametrize(
    ("leaving", "quiet_s"),
    [(events.Leaving("slurm", 143, "was stopped by Slurm"), 5), (events.Leaving("signal", 143, "was stopped"), 900)],
)
def test_a_job_that_is_killed_within_its_grace_has_lost_no_node(leaving, quiet_s):
    now = time.time() - quiet_s
    job = stored(job_start(), (now - 9, OFFER), (now - 9, events.Start(0)), (now - 2, leaving), (now, events.Tick()))
    account, said = why(job), as_text(accounts(job, 0))
    assert (account["state"], account["costs"]["nodes"]) == ("stopped", [])
    assert f"the job {leaving.text}; " in said and "KillWait" in said and "went down" not in said


def test_why_alone_names_a_job_that_runs_on_another_host(monkeypatch):
    monkeypatch.setattr("bindlaunch.inspect.why.live.all_jobs", lambda _: [])
    stored(job_start(), (10, events.Start(0)), (20, events.JobEnded(0, "succeeded")))
    running = stored(job_start(), (time.time(), events.Start(0)))
    assert f"one still runs on n1: `bindlaunch why {running}`" in as_text(accounts(None, 0))


def test_a_requeue_keeps_the_round_whose_node_died():
    began = time.time() - 300
    progress = events.Progress(step=50, first_step=1, first_step_s=49)
    stored(job_start(slurm_job="4"), (began, OFFER), (began, events.Start(0)), (began + 60, progress))
    stored(job_start(slurm_job="4", command=["prepare"], round=1), (began + 90, events.JobEnded(0, "succeeded")))
    pace = events.Pace(began + 170, 41, began + 111, 100, began + 170)
    attempt = events.AttemptEnded(0, began + 100, began + 170, "succeeded", 0, pace=pace)
    ends = (began + 170, attempt), (began + 170, events.JobEnded(0, "succeeded"))
    stored(job_start(slurm_job="4", round=1), (began + 100, events.Start(0)), *ends)
    account = why("slurm:4")
    assert [(each["round"], each["state"]) for each in account["attempts"]] == [(1, "stopped"), (2, "succeeded")]
    assert (
        list(account["time"].values()) == [170, 100, 20, 0, 10, 40] and account["attempts"] == why("last")["attempts"]
    )
    assert account["costs"]["nodes"] == [{"name": "n1", "lost_s": 60, "attempts": 1}]
    assert [each["command"] for each in account["other_jobs"]] == [["prepare"]]
    assert "round 1, attempt 0 stopped, the journal breaks off: n1 went down" in as_text(accounts("slurm:4", 0))
    assert [(each.trouble, each.node) for each in history.slurm_attempts("4")] == [("lost", "n1"), (None, None)]
    assert [each.state for each in history.journals()] == ["succeeded", "succeeded", "stopped"]


def test_a_stall_is_noted_and_counts_as_hung():
    stall = events.Stall(0, "the job has stood still for 600 s", Cause(1, "n1", "stuck", "is in f", False))
    timed = [(10, events.Start(0)), (20, events.Progress()), (620, stall), (725, events.Progress(5))]
    ends = (800, events.AttemptEnded(0, 10, 800, "succeeded", 0)), (800, events.JobEnded(0, "succeeded"))
    account = why(stored(job_start(), *timed, *ends))
    assert account["time"]["hung_s"] == 700 and account["notes"][0].endswith("600 s; suspect: rank 1 on n1 is in f")


CAUSE = Cause(0, "n1", "exit", "exited", True)
WHOLE = [
    *(job_start(slurm_job="4", round=1), OFFER, events.Start(0), events.Progress(1, True, 9, 1, 2, 5, 2, 10)),
    events.Stall(0, "still", CAUSE),
    events.AttemptEnded(0, 1, 8, "failed", 1, "failure", "", [CAUSE], pace=events.Pace(7, 1, 2, 5, 6), node="0"),
    *(events.Start(1), events.Ended([Ending(0, "n1", 1)]), events.Progress(step=3, first_step=1), events.JobEnded(1)),
]


@given(st.data(), st.integers(0, len(WHOLE) - 1))
def test_a_damaged_journal_gives_an_account_or_one_message(data, damaged):
    lines = [json.loads(encode(each, time=number)) for number, each in enumerate(WHOLE)]
    lines[damaged] = data.draw(with_one_value_replaced(lines[damaged]))
    Path("a.journal").write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))
    with result_or_refusal():
        assert why("a.journal")["state"] in as_text(accounts("a.journal", 0))


def test_an_array_and_its_elements_are_found_without_slurm():
    for index, number in ((0, 90000008), (1, 90000007)):
        array = {"SLURM_ARRAY_JOB_ID": "90000007", "SLURM_ARRAY_TASK_ID": str(index)}
        failing(3 + index, SLURM_JOB_ID=str(number), **array)
    assert [why(job)["status"] for job in ("slurm:90000007_0", "90000007_1", "90000008")] == [3, 4, 3]
    assert [each["status"] for each in (why("90000007"), *why("90000007")["other_jobs"])] == [4, 3]


def test_a_trials_folder_tells_of_all_its_runs_and_the_history_lists_them():
    write("g.yaml", "command: t.py\nhyperparameters: {a: [1]}")
    write("t.py", "import os\nif os.path.exists('once'): raise KeyError(2)\nopen('once', 'w'); os._exit(5)")
    run("sweep", "--retries", 1, "g.yaml")
    (trial,) = (str(path.parent) for path in Path("g.sweep").glob("*/status.json"))
    assert [(each["round"], each["status"]) for each in why(trial)["attempts"]] == [(1, 5), (2, 1)]
    assert why("last")["attempts"] == why(trial)["attempts"] and len(history.journals()) == 2
    assert [each.status for each in history.trial_attempts(trial)] == [5, 1]
    for path in Path(trial).glob("*.journal"):
        path.unlink()
    assert "KeyError: 2" in why(trial)["cause"]["text"] and history.journals() == []


def test_a_record_whose_journal_is_gone_tells_the_same():
    failing(7, "--log-dir", "logs", "--nproc-per-node", 1)
    whole = why("logs")
    shutil.rmtree(history_folder(os.environ))
    assert whole["id"] and not why("logs")["id"]
    assert all(why("logs")[key] == whole[key] for key in ("state", "status", "cause", "command", "ranks"))


@needs.namespaces
def test_a_job_whose_logs_filled_the_disk_has_still_succeeded():
    script = """
        mkdir logs; mount -t tmpfs -o size=64k none logs
        "$@" --log-dir logs --redirects 3 head -c 100000 /dev/zero 2>err; "$@" why logs
    """
    text = output(call("unshare", "--mount", "sh", "-ec", script, "-", *BINDLAUNCH))
    assert ", succeeded: head" in text and "its disk was probably full" in text and "killed" not in text


def test_nodes_that_were_not_joined_get_one_verdict_and_another_run_is_kept_apart():
    def node(rank, at, line, state="failed"):
        ending = Ending(rank, f"n{rank}", 1, ended=at + rank, last_lines=["Traceback (most recent call last):", line])
        own = Cause(rank, ending.host, "exception" if rank else "victim", "failed", bool(rank))
        attempt = events.AttemptEnded(0, at, at + 5, state, 1, "failure", "", [own], ending)
        timed = (at, events.Start(0)), (at + 5, events.Ended([ending])), (at + 5, attempt)
        return stored(job_start(host=ending.host, unjoined_job="n0:1"), *timed, (at + 5, events.JobEnded(1, state)))

    node(1, 100, "KeyError: of an earlier run")
    node(1, 202, "ValueError: bad batch")
    account = why(node(0, 200, "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer"))
    assert (account["host"], account["cause"]["host"], len(account["ranks"])) == ("n0, n1", "n1", 2)
    assert account["cause"]["text"] == "raised ValueError: bad batch"


@pytest.mark.long
def test_the_account_holds_against_the_stamps_of_a_checkpointing_job(jobs):
    write("saved", "0")
    words = ("--max-restarts", 1, "--hang-timeout", 2, "--start-timeout", "1m", "--progress", r"done (?P<step>\d+)")
    for number, status in enumerate((124, 0)):
        env = {"SLURM_JOB_ID": "4", "SLURM_RESTART_COUNT": str(number)}
        assert jobs.start(*words, write("t.py", CHECKPOINTING), env=env).wait(PATIENCE_S) == status
    account, seen = why("slurm:4"), set()
    own, attempts = dict.fromkeys(("useful_s", "redone_s", "starting_s"), 0.0), account["attempts"]
    assert [(each["first_step"], each["last_step"], each["decision"]) for each in attempts] == [
        *((1, 33, "restart"), (21, 52, "give-up"), (41, 60, None))
    ]
    for number, attempt in enumerate(attempts):
        stamps = [list(map(float, line.split()[1:])) for line in read("stamps").splitlines() if line[0] == str(number)]
        own["starting_s"] += (at := stamps[0][1]) - attempt["started"]
        for step, _, ended in stamps:
            own["redone_s" if step in seen else "useful_s"] += ended - at
            seen, at = seen | {step}, ended
        own["hung_s"] = attempt["ended"] - at if attempt["state"] == "hung" else own.get("hung_s")
    assert {key: account["time"][key] for key in own} == pytest.approx(own, abs=0.05 * account["time"]["total_s"])
