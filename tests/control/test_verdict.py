"""The verdict on plain records. tests/real/test_broken_jobs.py has it on real jobs."""

import json
import re

import pytest

from bindlaunch.control.verdict import culprits, judge, lacks_culprit
from bindlaunch.job.cause import Ending, Evidence
from bindlaunch.launch.output.text import last_lines
from tests.support.errors import BAD, GLOO, traceback
from tests.support.running import run, write

NO_ID = "DistBackendError: [1] is setting up NCCL communicator, but store->get('0') got error: Socket Timeout"
HANDLING = "During handling of the above exception, another exception occurred:"
STOPPED = {"status": 143, "signal": "SIGTERM", "stopped": True}


def raised(message, **more):
    return {"status": 1, "last_lines": traceback(message), **more}


def aborted(line):
    return {"status": 134, "signal": "SIGABRT", "last_lines": [line]}


HANDLED = [line.removeprefix("[rank7]: ") for line in traceback(BAD)]
TIMEOUT = "[Rank 0] Watchdog caught collective operation timeout"
STUCK = "ProcessGroupNCCL's watchdog got stuck for 480 seconds"
TOLD_TO_DUMP = "Received a dump signal due to a collective timeout from rank 1"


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
        ([raised(GLOO), {**STOPPED, "last_lines": HANDLED + ["step"] * 9}], (1, "unresponsive", False)),
        ([raised(GLOO), {**STOPPED, "last_lines": HANDLED}], (1, "exception", False)),
        ([raised(GLOO), {**STOPPED, "last_lines": traceback(BAD) + ["Syncing"] * 9}], (1, "exception", True)),
        ([{"status": 3, "last_lines": HANDLED + ["step"] * 9}, STOPPED], (0, "exit", True)),
        ([{"status": 1, "last_lines": []}, raised(BAD, **STOPPED)], (1, "exception", False)),
        ([raised(BAD, status=139, signal="SIGSEGV"), raised(GLOO)], (0, "exception", True)),
        ([aborted(STUCK), STOPPED], (1, "unresponsive", False)),
        ([aborted(TIMEOUT), aborted(STUCK), aborted(TIMEOUT)], (1, "signal", False)),
        ([aborted(TOLD_TO_DUMP), aborted(TIMEOUT), aborted(TIMEOUT)], (0, "unresponsive", False)),
        (
            [raised("RuntimeError: Ranks 2 failed to pass monitoredBarrier"), STOPPED, STOPPED],
            (2, "unresponsive", False),
        ),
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


@pytest.mark.parametrize(
    "words",
    [
        "DistStoreError: Timed out after 4 seconds waiting for clients. 2/3 clients joined.",
        "DistStoreError: wait timeout after 3000ms, keys: /default_pg/0//cpu//0/2",
        "DistNetworkError: The client socket has timed out after 3000ms while trying to connect to (n0, 29500).",
        "RuntimeError: Socket Timeout",
        "RuntimeError: Gloo connectFullMesh failed with [pair.cc:152] timed out connecting",
        "RuntimeError: ACL stream synchronize failed\nEI9999: hccl fftsplus task timeout occurred",
    ],
)
def test_ranks_that_waited_in_vain_point_at_the_one_that_never_came(words):
    assert verdict(raised(words), raised(words), STOPPED) == (2, "unresponsive", False)


def facts(cause):
    return cause.rank, cause.host, cause.fault, cause.advice, cause.all_ranks


def test_no_host_is_blamed_for_what_all_ranks_raise():
    ranks = endings(*[raised(BAD)] * 4)
    for order in (ranks, [each._replace(ended=-each.ended) for each in ranks]):
        assert [facts(cause) for cause in culprits(order)] == [(n, None, "program", "once", True) for n in range(4)]


def test_what_one_nodes_ranks_alone_lack_is_that_nodes_fault():
    lacking = raised("ModuleNotFoundError: No module named 'apex'")

    def on_two_nodes(*ranks):
        return facts(judge(each._replace(host=f"n{each.rank // 2}") for each in endings(*ranks)))

    assert on_two_nodes(lacking, lacking, raised(NO_ID), STOPPED) == (0, "n0", "node", "swap", False)
    assert on_two_nodes(lacking, lacking, STOPPED, STOPPED) == (0, "n0", "program", "once", False)


def test_every_rank_with_a_fault_of_its_own_is_a_culprit():
    ranks = endings(raised(GLOO), raised(BAD), {"status": 139, "signal": "SIGSEGV"}, STOPPED)
    assert [(cause.rank, cause.failure) for cause in culprits(ranks)] == [(1, "bug"), (2, "crash")]


UNWRITTEN = raised("RuntimeError: [enforce fail at inline_container.cc:664] . unexpected pos 6784 vs 6676")
NO_ROOM = raised("torch.OutOfMemoryError: CUDA out of memory.")


@pytest.mark.parametrize(
    ("ranks", "failure", "expected"),
    [
        ([raised(GLOO), UNWRITTEN], "disk-full", (1, "disk-full", "stop", True)),
        ([raised(GLOO), UNWRITTEN], "local-disk-full", (1, "local-disk-full", "swap", True)),
        ([UNWRITTEN, STOPPED], "local-disk-full", (0, "write-failed", "once", True)),
        ([STOPPED, raised(BAD)], "disk-full", (1, "bug", "once", True)),
        ([STOPPED, NO_ROOM], "device-held", (1, "device-held", "swap", True)),
        ([NO_ROOM, STOPPED], "device-held", (0, "device-oom", "once", True)),
        ([aborted(TIMEOUT), STOPPED, STOPPED], "device-lost", (1, "device-lost", "swap", True)),
        ([aborted(TIMEOUT), STOPPED, STOPPED], "port-down", (1, "port-down", "swap", False)),
        ([aborted(TIMEOUT), STOPPED, STOPPED], "ecc-count", (0, "collective-timeout", "retry", False)),
        ([STOPPED, raised("RuntimeError: CUDA error: an illegal memory access")], "ecc", (1, "ecc", "swap", True)),
        ([raised(BAD), STOPPED], "ecc", (0, "bug", "once", True)),
    ],
)
def test_evidence_against_the_second_rank_counts_where_it_explains_the_failure(ranks, failure, expected):
    cause = judge(endings(*ranks), [Evidence("n1", failure, "it is broken", [1])])
    assert (cause.rank, cause.failure, cause.advice, cause.certain) == expected
    assert ("it is broken" in cause.text) == (cause.failure == failure)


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


def test_a_crash_names_the_line_that_faulthandler_shows():
    write("t.py", "import ctypes\ndef load(): ctypes.string_at(0)\nload()")
    said = run("--env", "PYTHONFAULTHANDLER=1", "t.py").stderr
    assert re.search(r"was killed by SIGSEGV at __init__.py:\d+ in string_at ", said), said
