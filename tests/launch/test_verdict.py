"""The verdict on plain records. tests/real/test_broken_jobs.py has it on real jobs."""

import json

import pytest

from bindlaunch.control.verdict import judge, lacks_culprit
from bindlaunch.job.cause import Ending
from bindlaunch.launch.output.text import last_lines
from tests.support.running import run, write

GLOO = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:4242"
NO_ID = "DistBackendError: [1] is setting up NCCL communicator, but store->get('0') got error: Socket Timeout"
BAD = "ValueError: bad batch"
HANDLING = "During handling of the above exception, another exception occurred:"
STOPPED = {"status": 143, "signal": "SIGTERM", "stopped": True}


def traceback(message):
    lines = ["Traceback (most recent call last):", '  File "t.py", line 3, in f', "    f()", *message.split("\n")]
    return [f"[rank7]: {line}" for line in lines]


def raised(message, **more):
    return {"status": 1, "last_lines": traceback(message), **more}


def endings(*ranks):
    """They end in this order."""
    return [Ending(rank, f"n{rank}", ended=10.0 + rank, **fields) for rank, fields in enumerate(ranks)]


def verdict(*ranks):
    stored = json.dumps([each._asdict() for each in reversed(endings(*ranks))])
    cause = judge(Ending(**fields) for fields in json.loads(stored))
    return cause and (cause.rank, cause.kind, cause.certain)


@pytest.mark.parametrize(
    "victim",
    [
        raised(GLOO),
        raised("RuntimeError: [gloo/transport/tcp/pair.cc:535] Read error [10.0.0.1]:7: Connection reset by peer"),
        raised("torch.distributed.DistBackendError: NCCL error\nncclRemoteError: remote process exited"),
        raised(NO_ID),
        raised("DistBackendError: NCCL error\nLast error:\nNet : Call to recv from 10.0.0.1<7> failed : Broken pipe"),
        raised("torch.distributed.DistNetworkError: Failed to send, sent 0 bytes."),
        raised(
            "RuntimeError: HcclAllreduce\n[PID: 7] Communication_Error_Get_Socket(EI0006): Getting socket times out"
        ),
        raised("RuntimeError: ACL stream synchronize failed\n[ERROR] ERR00100\nEI0002: The wait execution timed out"),
        {"status": 134, "signal": "SIGABRT", "last_lines": ["[Rank 0] Watchdog caught collective operation timeout"]},
        {"status": 1, "exception": GLOO},
        {"status": 1, "last_lines": [*traceback(GLOO), HANDLING, *traceback("RuntimeError: the step failed")]},
    ],
)
def test_a_victim_that_exits_first_is_not_the_cause(victim):
    assert judge(endings(victim, raised(BAD)))[:5] == (1, "n1", "exception", f"raised {BAD}", True)


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([{"status": 0}, STOPPED], None),
        ([raised(BAD), raised("KeyError: 3")], (0, "exception", True)),
        ([raised("ConnectionResetError: Connection reset by peer"), {"status": 0}], (0, "exception", True)),
        ([{"status": 1, "last_lines": [*traceback(BAD), HANDLING, *traceback(GLOO)]}, STOPPED], (0, "exception", True)),
        ([raised(GLOO), raised(BAD, **STOPPED), STOPPED], (1, "exception", True)),
        ([raised(GLOO), {"status": 137, "signal": "SIGKILL", "oom": True, "stopped": True}], (1, "oom", True)),
        ([raised(GLOO), {"status": 139, "signal": "SIGSEGV"}], (1, "signal", True)),
        ([raised(GLOO), {"status": 3, "last_lines": []}], (1, "exit", True)),
        ([raised(GLOO), {"status": 0}, raised(GLOO)], (1, "early-exit", True)),
        ([{"status": 0}, {"status": 0}, raised(GLOO)], (0, "early-exit", False)),
        ([raised(GLOO), {"status": 0, "stopped": True}], (1, "unresponsive", False)),
        ([raised(GLOO), raised("KeyboardInterrupt", stopped=True)], (1, "unresponsive", False)),
        ([raised(GLOO), {**STOPPED, "last_lines": traceback(BAD) + ["step"] * 9}], (1, "unresponsive", False)),
        ([raised(GLOO), STOPPED, STOPPED], (0, "victim", False)),
        ([raised(GLOO)], (0, "victim", False)),
    ],
)
def test_what_the_ranks_said_decides(ranks, expected):
    assert verdict(*ranks) == expected


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([{"status": 1}], (0, "exit", True)),
        ([{"status": 7}, STOPPED], (0, "exit", True)),
        ([{"status": 1}, STOPPED], (0, "exit", False)),
        ([{"status": 0}, {"status": 1}], (1, "exit", False)),
        ([{"status": 1}, {"status": 139, "signal": "SIGSEGV", "stopped": True}], (1, "signal", False)),
        ([{"status": 1}, {"status": 137, "signal": "SIGKILL", "stopped": True}], (0, "exit", False)),
    ],
)
def test_without_their_words_signals_and_order_decide(ranks, expected):
    assert verdict(*ranks) == expected


def test_only_a_victim_without_a_culprit_is_worth_a_wait():
    assert lacks_culprit(endings(raised(GLOO), {}))
    assert not lacks_culprit(endings(raised(GLOO), raised(BAD, status=None)))
    assert not lacks_culprit(endings({"status": 1}, {}))


def test_last_lines_are_what_a_terminal_would_show():
    assert last_lines(b"1%\r99%\r\n\n\x1b[1;35mError\x1b[0m: \xff\n") == ["99%", "Error: \ufffd"]


def report_on(script):
    """Rank 0 fails so, when rank 1 has left."""
    script = f"[ $RANK = 0 ] || exit 0; {script}; exit 1"
    return run("--nproc-per-node", 2, "--cpu", "off", "--local-ranks-filter", 1, "sh", "-c", script).stderr


def test_a_victims_words_are_found_above_its_cpp_frames():
    frames = [f"[rank0]: frame #{number}: <unknown function> in {'/lib' * 70}" for number in range(64)]
    write("said", "\n".join([*traceback(NO_ID), *frames]))
    assert "rank 0 exited with status 1 first, having lost a peer" in report_on("cat said >&2")


def test_a_victims_words_are_found_far_down_in_its_error_file():
    message = "RuntimeError: HcclAllreduce\n" + ("advice " * 30 + "\n") * 3 + "EI0006: Getting socket times out"
    write("said", json.dumps({"message": {"message": message}}))
    assert "having lost a peer" in report_on("cp said $TORCHELASTIC_ERROR_FILE")
