"""A rank's error is found in what real runtimes print, and the table knows it."""

import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bindlaunch.control.failures import ANY, BY_NAME, FAILURES
from bindlaunch.control.rank_errors import read_error
from tests.support import needs
from tests.support.damage import damaged
from tests.support.errors import BAD, GLOO, traceback
from tests.support.running import ROOT, call, read, write

PRELUDE = """
import atexit, ctypes, faulthandler, logging, os, resource, sys, threading, traceback
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
def fail(error=ValueError("bad batch")): raise error
def handled():
    try: fail(KeyError("handled"))
    except KeyError: traceback.print_exc()
class Untidy:
    def __del__(self, fail=fail): fail(OSError("noise"))
"""
WATCHDOG = "[rank3]:[E703 21:51:54.1 ProcessGroupNCCL.cpp:6] [Rank 3] Watchdog caught collective operation timeout: x"
GROUPS = pytest.mark.skipif(sys.version_info < (3, 11), reason=f"needs exception groups {needs.EXCUSED}")


def printed_by(code):
    return call(sys.executable, write("t.py", PRELUDE + code), env={"FORCE_COLOR": "1"}).stderr


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("fail()", BAD),
        ("untidy = Untidy(); fail()", BAD),
        ("atexit.register(fail, OSError('noise')); fail()", BAD),
        ("atexit.register(logging.error, '%d', 'noise'); fail()", BAD),
        ("threading.Timer(0.05, fail, [OSError('noise')]).start(); fail()", BAD),
        ("atexit.register(os.write, 2, b'Syncing\\n' * 500); fail()", BAD),
        ("handled(); fail()", BAD),
        ("os.write(2, b'\\r 1%|#  | 1/9\\r 2%|## | 2/9'); fail()", BAD),
        ("try: fail(KeyError(1))\nexcept KeyError as error: raise ValueError('bad batch') from error", BAD),
        (f"try: fail()\nfinally: fail(RuntimeError({GLOO!r}))", BAD),
        ("import rich.traceback; rich.traceback.install(); fail()", BAD),
        ("import rich.traceback; rich.traceback.install()\ntry: fail(KeyError(1))\nfinally: fail()", BAD),
        pytest.param("try: fail()\nexcept Exception as e: raise ExceptionGroup('all', [e])", BAD, marks=GROUPS),
        pytest.param("raise ExceptionGroup('a', [ExceptionGroup('b', [ValueError('bad batch')])])", BAD, marks=GROUPS),
        ("assert False", "AssertionError"),
        ("def f(:", "SyntaxError: invalid syntax"),
        ("ctypes.CDLL('libstdc++.so.6')._ZSt20__throw_out_of_rangePKc(b'bad index')", "std::out_of_range: bad index"),
        ("faulthandler.enable(); ctypes.string_at(0)", "Fatal Python error: Segmentation fault"),
        ("import argparse; argparse.ArgumentParser().parse_args(['-x'])", "t.py: error: unrecognized arguments: -x"),
    ],
)
def test_the_real_error_is_found(code, text):
    error = read_error(printed_by(code))
    assert (error.role, error.text) == ("own", text)


def test_what_a_destructor_prints_is_no_error():
    assert read_error(printed_by("untidy = Untidy(); sys.exit(3)")).role == "none"
    assert read_error(printed_by(f"untidy = Untidy(); fail(RuntimeError({GLOO!r}))")).role == "victim"


def test_a_handled_exception_does_not_hide_that_the_rank_was_a_victim_later():
    handled = printed_by("handled()")
    assert not read_error(handled).is_uncaught
    assert read_error(handled + WATCHDOG).role == "victim"
    assert read_error("\n".join([*traceback(BAD), WATCHDOG])).text == BAD


def test_the_watchdogs_words_are_found_above_the_stacks_of_many_loaders():
    stacks = printed_by("for _ in range(90): faulthandler.dump_traceback()\nfaulthandler.enable(); os.abort()")
    assert read_error(f"{WATCHDOG}\n{stacks}").failure == "collective-timeout"


def test_a_loaders_exception_stands_for_the_one_that_carries_it():
    carrier = traceback("ValueError: Caught ValueError in DataLoader worker process 0.")
    inner = [line.replace("Traceback", "Original Traceback") for line in traceback(BAD)]
    assert read_error("\n".join([*carrier, *inner])).text == BAD


def test_a_loggers_margin_hides_no_traceback():
    lines = printed_by("fail()").splitlines()
    logged = [f"2024-08-22 13:50:{10 + number} ERROR [worker.py:148] {line}" for number, line in enumerate(lines)]
    assert read_error("\n".join(logged)).text == BAD


def test_a_fingerprint_leaves_out_what_differs_between_runs():
    def fingerprint(message):
        return read_error("\n".join(traceback(message))).fingerprint

    text = "RuntimeError: <Model at {}> of pid {} cannot read /tmp/{}/x at {}"
    first = fingerprint(text.format("0x7f3a", 4711, "tmpab_cdxyz", "2025-01-02 10:00:01"))
    assert first == fingerprint(text.format("0x55ee10", 815, "tmpq8zzzzzz", "2025-01-03 23:59:59"))
    assert len({first, fingerprint(BAD), fingerprint("ValueError: bad label")}) == 3


RAISED = {
    "import": "ModuleNotFoundError: No module named 'apex'",
    "bug": "RuntimeError: shape mismatch: value tensor of shape [2] cannot be broadcast",
    "missing-file": "PermissionError: [Errno 13] Permission denied: '/data'",
    "unused-parameters": "RuntimeError: Expected to have finished reduction in the prior iteration",
    "collective-mismatch": "RuntimeError: Detected mismatch between collectives on ranks. Rank 0 is running",
    "device-oom": "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
    "npu-oom": "RuntimeError: call failed\n[ERROR] ERR01100\nEL0004: Failed to allocate memory.",
    "host-oom": "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes",
    "loader-killed": "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed. ",
    "shm-full": "RuntimeError: unable to allocate shared memory(shm) for file </torch_1>: No space left on device",
    "open-files": "OSError: [Errno 24] Too many open files",
    "disk-full": "OSError: [Errno 122] Disk quota exceeded",
    "write-failed": "RuntimeError: [enforce fail at inline_container.cc:664] . unexpected pos 6784 vs 6676",
    "torn-checkpoint": "RuntimeError: PytorchStreamReader failed reading zip archive",
    "file-system": "OSError: [Errno 116] Stale file handle",
    "not-finite": "ValueError: loss is nan at step 7",
    "device-assert": "RuntimeError: CUDA error: device-side assert triggered",
    "illegal-access": "RuntimeError: CUDA error: an illegal memory access was encountered",
    "ecc": "RuntimeError: CUDA error: uncorrectable ECC error encountered",
    "nvlink": "RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution",
    "peer-memory": "RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error",
    "fabric-manager": "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized",
    "port-in-use": "torch.distributed.DistNetworkError: The server socket has failed to listen on any local address",
    "rank-table": "RuntimeError: HCCL error\nEI0004: The ranktable or rank is invalid",
    "npu-held": "RuntimeError: HCCL error\nEJ0001: Failed to initialize the HCCP process.",
    "npu-core": "RuntimeError: ACL stream synchronize failed, error code:507015",
    "npu-memory": "RuntimeError: rtStreamSynchronize execute failed, reason=[hbm Multi-bit ECC error]",
    "npu-link": "RuntimeError: rtStreamSynchronize execute failed, reason=[link error]",
    "collective-timeout": "RuntimeError: ACL stream synchronize failed, error code:507048",
    "peer-late": "torch.distributed.DistStoreError: Timed out after 4 seconds waiting for clients. 3/4 clients joined.",
    "peer-gone": GLOO,
    "worker-died": "RuntimeError: Engine core initialization failed. See root cause above.",
    "wrong-device": "RuntimeError: CUDA error: invalid device ordinal",
    "device-busy": "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable",
    "device-error": "RuntimeError: CUDA error: unspecified launch failure",
    "nccl-system": "RuntimeError: NCCL Error 2: unhandled system error",
    "connection": "requests.exceptions.ReadTimeout: Read timed out.",
}
LOGGED = {
    "usage": "python: can't open file '/w/trian.py': [Errno 2] No such file or directory",
    "device-lost": "NVRM: Xid (PCI:0000:3b:00): 79, pid=7, GPU has fallen off the bus.",
    "contained-memory-error": "NVRM: Xid (PCI:0000:3b:00): 94, pid=7, Contained: SM (0x1)",
    "uncontained-memory-error": "NVRM: Xid (PCI:0000:3b:00): 95, pid=7, Uncontained: FBHUB",
    "device-firmware": "NVRM: Xid (PCI:0000:3b:00): 119, pid=7, Timeout waiting for RPC from GSP",
    "nccl-shm": "n:1:2 [0] NCCL WARN Error: failed to extend /dev/shm/nccl-03v824 to 4194660 bytes",
    "ib-completion": "n:1:2 [0] NCCL WARN NET/IB: Got completion from peer 10.0.0.2<7> with status=12 vendor err 129",
    "ib-fatal-event": "n:1:2 [0] NCCL WARN NET/IB : mlx5_0:1 async fatal event: local catastrophic error",
    "memlock": "n:1:2 [0] NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory",
    "gid-index": "n:1:2 [0] NCCL WARN Call to ibv_modify_qp failed with 22 Invalid argument, on dev mlx5_0:1",
    "no-interface": "n:1:2 [0] NCCL WARN Bootstrap : no socket interface found",
    "watchdog-stuck": "[rank7]:[F1 ProcessGroupNCCL.cpp:9] ProcessGroupNCCL's watchdog got stuck for 480 seconds",
    "amd-access-fault": "Memory access fault by GPU node-2 (Agent handle: 0x5) on address 0x7.",
    "amd-ecc": "HW Exception by GPU node-2 (Agent handle: 0x5) reason :ECC",
    "amd-hang": "HW Exception by GPU node-2 (Agent handle: 0x5) reason :GPU Hang",
    "oom-kill": "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.",
    "preempted": "slurmstepd: error: *** STEP 7.0 ON n CANCELLED AT 2025-01-02T10:00:01 DUE TO PREEMPTION ***",
    "time-limit": "slurmstepd: error: *** STEP 7.0 ON n CANCELLED AT 2025-01-02T10:00:01 DUE TO TIME LIMIT ***",
    "node-failure": "slurmstepd: error: *** JOB 7 ON n CANCELLED AT 2025-01-02T10:00:01 DUE TO NODE FAILURE, SEE",
    "crash": "[n:7:0:7] Caught signal 11 (Segmentation fault: address not mapped to object at address 0x8)",
    "bus-error": "Fatal Python error: Bus error",
}


def test_each_row_of_the_table_is_reached():
    found = {name: read_error("\n".join(traceback(text))).failure for name, text in RAISED.items()}
    found.update({name: read_error(f"step 7\n{line}\n").failure for name, line in LOGGED.items()})
    assert found == {name: name for name in found}
    assert {row.name for row in FAILURES if row.pattern} <= set(found)
    assert {name for row in FAILURES for name in row.explains} - {ANY} <= set(BY_NAME)


def test_the_manual_lists_the_table_as_it_is():
    listed = re.findall(r"^   (\S+) \| .* \| (\w+).* \| (\w+)$", read(ROOT / "docs/failures.rst"), re.MULTILINE)
    assert listed == [(row.name, row.fault, row.advice) for row in FAILURES]


def test_a_vague_exception_takes_its_kind_from_the_line_that_a_library_logged():
    vague = traceback("torch.distributed.DistBackendError: NCCL error, unhandled system error")
    assert read_error("\n".join([LOGGED["memlock"], *vague])).failure == "memlock"
    assert read_error("\n".join([LOGGED["memlock"], *traceback(BAD)])).failure == "bug"


def test_a_harmless_line_is_no_error():
    lines = ["ls: No such file or directory", "NVRM: Xid (PCI:0000:3b:00): 63, pid=7, Row Remapper", "step 7"]
    assert read_error("\n".join(lines)).role == "none"


@given(damaged("\n".join([*traceback(GLOO), WATCHDOG, *traceback(BAD)])), st.none() | damaged(BAD))
def test_any_output_gives_a_small_record(output, exception):
    assert len(repr(read_error(output, exception))) < 3500
