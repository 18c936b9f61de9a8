"""Whatever ranks, records, dumps and Slurm say gives a result or a clear refusal."""

import json
import pickle
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from bindlaunch.inspect.why.account import Account, Period, merged
from bindlaunch.inspect.why.finding import accounts
from bindlaunch.inspect.why.logs import recorded_causes
from bindlaunch.inspect.why.rendering import as_json, as_text
from bindlaunch.inspect.why.slurm import labelled_accounts
from bindlaunch.job.cause import Cause, Ending
from bindlaunch.job.codec import plain
from bindlaunch.job.stacks import to_json
from bindlaunch.launch.flight import _read_once
from bindlaunch.launch.output.text import KEPT_LINES, LINE_WIDTH, last_lines, recorded_exception
from bindlaunch.masking import masked
from bindlaunch.slurm.client import listed_jobs
from tests.support.damage import damaged, result_or_refusal, with_one_value_replaced
from tests.support.errors import GLOO
from tests.support.stacks import job

FEWER = settings(max_examples=settings().max_examples // 2)
VIEWS = job("wwwww", "lllll")
ENDINGS = [Ending(rank, "n", 1, None, 9.0, False, GLOO, ["step"]) for rank in range(2)]
CAUSE = Cause(1, "n", "stuck", "is in f", False)
ATTEMPT = {
    "attempt": 0,
    "state": "hung",
    "status": 124,
    "failed_rank": None,
    "verdict": "v",
    "cause": CAUSE._asdict(),
    "stacks": [to_json(view) for view in VIEWS],
    "ranks": [{**ending._asdict(), "started": 8.0, "logs": []} for ending in ENDINGS],
}
RECORD = {
    "format": 1,
    "host": "n",
    "folder": ".",
    "started": 8.0,
    "status": 124,
    "job": "j",
    "flight_recorder": ["f"],
    "attempts": [ATTEMPT],
    "plan": {"ranks": [{"rank": 0, "argv": ["python"], "env": {"WORLD_SIZE": "4"}}]},
}
ACCOUNT = Account("pid 7", "n", ["python"], "running", None, [Period("running", None, [CAUSE])], ENDINGS, VIEWS, [])
ENTRY = {"process_group": ["0", "x"], "collective_seq_id": 1, "profiling_name": "nccl:all_reduce", "state": "started"}


def encoded(text):
    return text.encode(errors="surrogateescape")


def shown(account):
    assert json.loads(as_json([account]))["state"] == account.state
    assert as_text([account]).replace("\n", "").isprintable()


@FEWER
@given(damaged(json.dumps(RECORD)) | with_one_value_replaced(RECORD).map(json.dumps))
def test_run_records(text):
    other = {**RECORD, "plan": {"ranks": [{**RECORD["plan"]["ranks"][0], "rank": 2}]}}
    for name, content in (("a", text), ("b", json.dumps(other))):
        Path(name).mkdir(exist_ok=True)
        Path(name, "run.json").write_bytes(encoded(content))
    with result_or_refusal():
        shown(accounts("a/run.json", 0)[0])


@FEWER
@given(with_one_value_replaced({"entries": [ENTRY, {**ENTRY, "input_sizes": [[4]]}]}), st.none() | st.integers(0, 200))
def test_flight_recorder_dumps(content, length):
    Path("f0").write_bytes(pickle.dumps({"entries": [ENTRY]}))
    Path("f1").write_bytes(pickle.dumps(content)[:length])
    _read_once.cache_clear()  # the examples may follow each other within a tick of the clock
    notes = []
    cause = next(iter(recorded_causes(["f0", "f1"], ENDINGS, notes)), None)
    assert cause.rank == 1 and "left out" in notes[0] if notes else cause is None or cause.rank in (0, 1)


@FEWER
@given(damaged("7|CANCELLED by 1000|2|/a"), damaged("0: " + json.dumps([plain(ACCOUNT)])))
def test_what_slurm_prints(listing, answer):
    assert all(each.number.isdigit() and each.state.isupper() for each in listed_jobs(listing.split("\n")))
    shown(merged(labelled_accounts([answer, "sound: " + json.dumps([plain(ACCOUNT)])]), "job"))


@FEWER
@given(damaged(json.dumps({"message": {"message": GLOO}})))
def test_error_files(text):
    Path("error.json").write_bytes(encoded(text))
    exception = recorded_exception("error.json")
    assert exception is None or exception.splitlines()[0]


@FEWER
@given(damaged("1%\r99%\r\n\x1b[1mx\x1b[0m\n" * 30 + "y" * 600))
def test_last_lines_are_few_short_and_whole(text):
    lines = last_lines(encoded(text))
    assert len(lines) <= KEPT_LINES and all(0 < len(line) <= LINE_WIDTH and "\r" not in line for line in lines)


@FEWER
@given(damaged("ALL,A=b https://host/x?y=1"), st.sampled_from([",HF_TOKEN=", " --api-key ", ' {"password": "']))
def test_a_secret_within_any_value_is_masked(before, name):
    assert "hunter2" not in masked("OPTIONS", f"{before}{name}hunter2")
