"""`why FILE`: the logs of other launchers. tests/real/test_broken_jobs.py reads those of real ones."""

import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given

from bindlaunch.control.mixed_output import worker_endings
from bindlaunch.control.verdict import judge
from bindlaunch.inspect.why import logs
from tests.support.damage import damaged
from tests.support.errors import BAD, GLOO
from tests.support.running import output, refusal, run


def raised(label, message):
    lines = ["Traceback (most recent call last):", '  File "/w/t.py", line 9, in <module>', "    main()", message]
    return [label + line for line in lines]


def torchrun(*ends, label="", agent=50):
    """Each end is a rank and its exit code. The first is its "Root Cause"."""
    (first, code), *others = ends
    stamp = f"0703 21:52:01.551000 {agent} torch/distributed/elastic/multiprocessing/api.py:988]"
    lines = [f"W{stamp} Sending process {100 + rank} closing signal SIGTERM" for rank, end in others if end == -15]
    lines += [f"E{stamp} failed (exitcode: {code}) local_rank: {first % 2} (pid: {100 + first}) of binary: python"]
    lines += raised("", "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
    for rank, end in [*others, ends[0]]:
        lines += ["[0]:", f"  host      : n{rank // 2}", f"  rank      : {rank} (local_rank: {rank % 2})"]
        lines += [f"  exitcode  : {end} (pid: {100 + rank}) ", "  traceback : To enable traceback see: https://"]
    return [label + line for line in lines]


def interleaved(*writers):
    return [line for lines in zip(*writers) for line in lines]


VICTIM, CULPRIT = raised("[rank0]: ", GLOO), raised("[rank1]: ", BAD)
TIMEOUT = "[rank{0}]:[E703 21:51:54.1 ProcessGroupNCCL.cpp:6] [Rank {0}] Watchdog caught collective operation timeout"
CANCELLED = "slurmstepd: error: *** STEP 7.0 ON n0 CANCELLED AT 2025-01-02T10:00:01 DUE TO TIME LIMIT ***"
VLLM = "({} pid=7{}) ERROR 08-26 04:05:22 [multiproc_executor.py:559] "
LOGS = {
    "torchrun": ([*interleaved(VICTIM, CULPRIT), *torchrun((0, 1), (1, 1))], (1, "n0", "bug", True)),
    "torchrun, killed": ([*VICTIM, *torchrun((0, 1), (1, -9))], (1, "n0", "killed", True)),
    "torchrun, no prefix": ([*raised("", BAD), *torchrun((1, 1), (0, -15))], (1, "n0", "bug", True)),
    "torchrun, no prefix, two errors": (
        [*raised("", GLOO), *raised("", BAD), *torchrun((0, 1), (1, 1))],
        ("a rank", None, "bug", True),
    ),
    "torchrun, all alike": (
        [*interleaved(raised("", BAD), raised("", BAD)), *torchrun((1, 1), (0, 1))],
        (0, None, "bug", True),
    ),
    "torchrun, restarted": (
        [*CULPRIT, *torchrun((1, 1))[:1], *torchrun((0, -11), (1, -15))],
        (0, "n0", "crash", True),
    ),
    "torchrun under srun": (
        [
            *raised("0: [rank0]: ", GLOO),
            *torchrun((0, 1), (1, -15), label="0: "),
            *raised("1: ", BAD),
            *torchrun((3, 1), (2, -15), label="1: "),
            "srun: error: n0: task 0: Exited with exit code 1",
        ],
        (3, "n1", "bug", True),
    ),
    "numbers that are no labels": (["9: 0.5", *raised("[rank0]: ", BAD), *CULPRIT], (0, None, "bug", True)),
    "a victim alone": (raised("", GLOO), ("a rank", None, "peer-gone", False)),
    "a hang": ([TIMEOUT.format(rank) for rank in (0, 1, 3)], (2, None, "unresponsive", False)),
    "srun": (
        [*interleaved(raised(" 0: ", GLOO), raised("11: ", BAD)), "srun: error: n5: tasks 10-11: Terminated"],
        (11, "n5", "bug", True),
    ),
    "srun, out of memory": (
        [*raised("0: ", GLOO), "slurmstepd: error: Detected 1 oom_kill event", "srun: error: n1: task 1: Killed"],
        (1, "n1", "oom-kill", True),
    ),
    "time limit": (["step 7", CANCELLED, *VICTIM], ("the job", None, "time-limit", True)),
    "an error, then the time limit": ([*CULPRIT, CANCELLED], (1, None, "bug", True)),
    "mpirun, tagged": (raised("[1,0]<stderr>:", GLOO) + raised("[1,1]<stderr>:", BAD), (1, None, "bug", True)),
    "mpirun": (
        [*VICTIM, "mpirun noticed that process rank 1 with PID 0 on node n3 exited on signal 11 (Segmentation fault)."],
        (1, "n3", "crash", True),
    ),
    "DeepSpeed": (
        [
            *raised("n-0: [rank0]: ", GLOO),
            *raised("n-1: [rank1]: ", BAD),
            "n-0: [ERROR] [launch.py:325] ['python', 't.py', '--local_rank=0'] exits with return code = 1",
        ],
        (1, "n-1", "bug", True),
    ),
    "DeepSpeed, killed": (
        [*VICTIM, "[ERROR] [launch.py:325] ['python', 't.py', '--local_rank=7'] exits with return code = -9"],
        ("a rank", None, "killed", True),
    ),
    "Lightning": (
        ["[rank: 1] Child process with PID 7 terminated with code -11. Forcefully terminating", *VICTIM],
        (1, None, "crash", True),
    ),
    "spawn": (
        [
            *raised("", "torch.multiprocessing.spawn.ProcessRaisedException: "),
            "-- Process 2 terminated with the following error:",
            *raised("", BAD),
        ],
        (2, None, "bug", True),
    ),
    "vLLM": (
        raised(VLLM.format("Worker_TP1", 1), BAD)
        + raised(VLLM.format("EngineCore_DP0", 2), "Exception: WorkerProc initialization failed"),
        (1, None, "bug", True),
    ),
}


def named(lines):
    cause = judge(worker_endings("\n".join(lines), ""))
    return cause and (cause.rank, cause.host or None, cause.failure, cause.certain)


@pytest.mark.parametrize("name", LOGS)
def test_the_rank_that_broke_is_told_from_its_victims(name):
    lines, expected = LOGS[name]
    assert named(["step 1", *lines]) == expected


def test_a_traceback_that_the_job_outlived_is_no_failure():
    handled = [line.replace("<module>", "load") for line in raised("", BAD)]
    assert named([*handled, *(f"step {step}" for step in range(20))]) is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_log_is_read_however_it_was_saved(encoding):
    Path("slurm-815.out").write_text("\r\n".join(LOGS["srun"][0]), encoding)
    account = json.loads(output(run("why", "--format", "json", "slurm-815.out")))
    assert account["culprits"] == [account["cause"]]
    assert (account["cause"]["rank"], account["cause"]["fault"]) == (11, "program")


def test_an_error_is_found_far_from_both_ends_of_a_log_full_of_warnings(monkeypatch):
    monkeypatch.setattr(logs, "PIECE_BYTES", 256)
    noise = [f"ValueError {number}: trying again" for number in range(3000)]
    Path("log").write_text("\n".join([*noise, *CULPRIT, *noise, *VICTIM]))
    assert logs.read_log("log").cause.rank == 1


OUR_CRASH = [
    *VICTIM,
    "bindlaunch: cause: rank 9 on n2 was killed by SIGSEGV",
    "bindlaunch: restart 1 of 3 in 0.5 s: the failure may pass",
    "bindlaunch: rank 9 was killed by SIGSEGV (host n2, pid 7)",
]
CANCELLED = "slurmstepd-n1: error: *** JOB 1 ON n1 CANCELLED AT 2026-12-29T16:11:15 ***"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([*OUR_CRASH[:-2], "srun: error: n1: task 0: Exited with exit code 139"], (9, "n2", "crash", True)),
        ([*VICTIM, "bindlaunch: rank 3 was killed by SIGKILL (host n1, pid 7); stopped 3"], (3, "n1", "killed", True)),
        (
            [*OUR_CRASH, *raised("", BAD), f"bindlaunch: cause: rank 12 on n2 raised {BAD}", *raised("  | ", BAD)],
            (12, "n2", "bug", True),
        ),
    ],
)
def test_in_our_own_log_the_last_attempt_counts_and_sruns_tasks_are_no_ranks(lines, expected):
    assert named(lines) == expected


def test_a_job_that_was_cancelled_has_no_culprit():
    ending = [CANCELLED, "srun: error: n2: task 1: Exited with exit code 143"]
    assert named(ending) is None
    Path("log").write_text("\n".join([*OUR_CRASH, *ending]))
    assert "`bindlaunch history`" in refusal(run("why", "log"))


def test_what_is_no_log_of_a_failure_is_refused():
    for content, words in ((b"", "no failure"), (bytes(range(256)), "no failure"), (gzip.compress(b"x"), "gunzip")):
        Path("log").write_bytes(content)
        assert words in refusal(run("why", "log"))


@given(damaged(*("\n".join(lines) for lines, _ in LOGS.values())))
def test_any_log_gives_a_verdict_or_none(text):
    endings = worker_endings(text, "n")
    assert (judge(endings) is None) == all(not each.status or each.stopped for each in endings)


def test_the_log_of_a_real_job_of_ours_names_its_culprit():
    script = "import ctypes, os, time; ctypes.string_at(0) if os.environ['RANK'] == '1' else time.sleep(600)"
    Path("log").write_text(run("--nproc-per-node", 2, "python", "-X", "faulthandler", "-c", script).stderr)
    cause = logs.read_log("log").cause
    assert (cause.rank, cause.failure) == (1, "crash") and "in string_at" in cause.text
