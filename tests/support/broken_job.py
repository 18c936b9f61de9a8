"""A gloo job in which one rank, by default 1, breaks after a few steps: `broken_job.py KIND [CULPRIT [TIMEOUT]]`."""

import ctypes
import os
import resource
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

RANK = int(os.environ["RANK"])
HEALTHY_STEPS = 3


def exception():
    raise ValueError("bad batch")


def slow_death():
    """Its peers lose it, and exit, before it says why."""
    try:
        exception()
    finally:
        dist.destroy_process_group()
        time.sleep(2)


def oom():
    """Needs a cgroup with a limit. The kernel picks this rank, which grows no further than 2 GB."""
    with open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    hoard = [b"x" * (16 << 20) for _ in range(128)]
    sys.exit(f"no limit stopped {len(hoard)} blocks")


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def early_exit():
    dist.destroy_process_group()
    time.sleep(1)
    sys.exit(0)


def warning_loop():
    announce()
    while True:
        print("warning: the data server is busy, trying again", file=sys.stderr, flush=True)
        time.sleep(0.1)


def read_from_a_dead_server():
    announce()
    time.sleep(1000)


class Samples(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield read_from_a_dead_server()


def stuck_loader():
    next(iter(torch.utils.data.DataLoader(Samples(), num_workers=1)))


def mismatch():
    announce()
    dist.barrier()


def stopped():
    announce()
    os.kill(os.getpid(), signal.SIGSTOP)


def straggler():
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
    "oom": oom,
    "segfault": segfault,
    "early-exit": early_exit,
    "warning-loop": warning_loop,
    "stuck-loader": stuck_loader,
    "mismatch": mismatch,
    "stopped": stopped,
    "straggler": straggler,
}


def train(kind, culprit="1", timeout_s="1800"):
    dist.init_process_group("gloo", timeout=timedelta(seconds=int(timeout_s)))
    for step in range(1_000_000):
        if step >= HEALTHY_STEPS and int(culprit) == RANK:
            KINDS[kind]()
        dist.all_reduce(torch.ones(4))
        print(f"step {step}", flush=True)


if __name__ == "__main__":
    train(*sys.argv[1:])
