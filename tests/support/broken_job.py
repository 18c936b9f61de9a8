"""A job in which one rank, by default 1, breaks after a few steps: `broken_job.py KIND [CULPRIT [TIMEOUT [BACKEND]]]`.

BACKEND is gloo, or standin for one that behaves as NCCL does. CULPRIT may be `all`.
"""

import ctypes
import os
import resource
import signal
import sys
import time
from datetime import timedelta

RANK = int(os.environ["RANK"])
HEALTHY_STEPS = 3


class Gloo:
    def __init__(self, timeout_s):
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo", timeout=timedelta(seconds=timeout_s))
        self.barrier, self.destroy = dist.barrier, dist.destroy_process_group
        self._reduce, self._ones = dist.all_reduce, torch.ones

    def all_reduce(self):
        self._reduce(loss := self._ones(1))
        return loss


def exception(_):
    raise ValueError("bad batch")


def slow_death(backend):
    """Its peers lose it, and exit, before it says why."""
    try:
        exception(backend)
    finally:
        backend.destroy()
        time.sleep(4)


class Untidy:
    def __del__(self):
        raise AttributeError("'NoneType' object has no attribute 'close'")


def noisy_exit(backend):
    """Every rank also prints another traceback as it exits."""
    exception(backend)


def boxed(backend):
    import rich.traceback

    rich.traceback.install()
    exception(backend)


def cpp_exception(_):
    ctypes.CDLL("libstdc++.so.6")._ZSt20__throw_out_of_rangePKc(b"bad index")


def oom(_):
    """Needs a cgroup with a limit. The kernel picks this rank, which grows no further than 2 GB."""
    with open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    hoard = [b"x" * (16 << 20) for _ in range(128)]
    sys.exit(f"no limit stopped {len(hoard)} blocks")


def segfault(_):
    ctypes.string_at(0)


def killed(_):
    os.kill(os.getpid(), signal.SIGKILL)


def early_exit(backend):
    backend.destroy()
    time.sleep(1)
    sys.exit(0)


def warning_loop(_):
    announce()
    while True:
        print("warning: the data server is busy, trying again", file=sys.stderr, flush=True)
        time.sleep(0.1)


def read_from_a_dead_server(_=None):
    announce()
    time.sleep(1000)


def load(read):
    import torch

    class Samples(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield read(None)

    next(iter(torch.utils.data.DataLoader(Samples(), num_workers=1)))


def mismatch(backend):
    announce()
    backend.barrier()


def skips(_):
    """It needs a result that its device never gives, so its stack looks like a victim's."""
    from standin import Result

    announce()
    Result("all_reduce").to("cpu")


def stopped(_):
    announce()
    os.kill(os.getpid(), signal.SIGSTOP)


def straggler(_):
    announce()
    end = time.monotonic() + 0.3
    while time.monotonic() < end:
        sum(range(1000))


def announce():
    """A job that hangs does not end, so this file says when it is worth asking."""
    open("broken", "a").close()


KINDS = {
    "exception": exception,
    "slow-death": slow_death,
    "noisy-exit": noisy_exit,
    "boxed": boxed,
    "cpp-exception": cpp_exception,
    "loader-exception": lambda _: load(exception),
    "oom": oom,
    "segfault": segfault,
    "killed": killed,
    "early-exit": early_exit,
    "never-joins": read_from_a_dead_server,
    "stuck": read_from_a_dead_server,
    "warning-loop": warning_loop,
    "stuck-loader": lambda _: load(read_from_a_dead_server),
    "mismatch": mismatch,
    "skips": skips,
    "stopped": stopped,
    "straggler": straggler,
}


def train(kind, culprit="1", timeout_s="1800", backend_name="gloo"):
    is_culprit = culprit in ("all", str(RANK))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if kind == "noisy-exit":
        globals()["untidy"] = Untidy()
    if kind == "never-joins" and is_culprit:
        KINDS[kind](None)
    if backend_name == "gloo":
        backend = Gloo(int(timeout_s))
    else:
        from standin import Backend

        backend = Backend(int(timeout_s))
    for step in range(1_000_000):
        if step >= HEALTHY_STEPS and is_culprit:
            KINDS[kind](backend)
        loss = backend.all_reduce()
        if RANK == 0:  # as in most scripts, it waits at another line than the others
            loss.item()
        else:
            loss.to("cpu")
        print(f"step {step}", flush=True)


if __name__ == "__main__":
    train(*sys.argv[1:])
