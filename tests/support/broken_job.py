"""A gloo job in which one rank breaks after a few steps: `broken_job.py KIND [CULPRIT]`. The culprit is rank 1."""

import ctypes
import os
import resource
import sys
import time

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
    while True:
        print("warning: the data server is busy, trying again", file=sys.stderr, flush=True)
        time.sleep(0.1)


KINDS = {
    "exception": exception,
    "slow-death": slow_death,
    "oom": oom,
    "segfault": segfault,
    "early-exit": early_exit,
    "warning-loop": warning_loop,
}


def train(kind, culprit="1"):
    dist.init_process_group("gloo")
    for step in range(1_000_000):
        if step >= HEALTHY_STEPS and int(culprit) == RANK:
            KINDS[kind]()
        dist.all_reduce(torch.ones(4))
        print(f"step {step}", flush=True)


if __name__ == "__main__":
    train(*sys.argv[1:])
