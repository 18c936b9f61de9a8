"""Ranks that wait for the file `go`, without torch. Rank 1 waits elsewhere than the others, for a child."""

import os
import time

RANK = os.environ["RANK"]


def idle(name):
    os.close(os.open(f"ready.{name}", os.O_CREAT))
    while not os.access("go", os.F_OK) and not time.sleep(0.5): pass  # noqa: E701  # fmt: skip


def meet_the_others():
    idle(RANK)


def read_sample():
    idle("loader")
    os._exit(0)


def wait_for_data():
    if os.fork() == 0:
        read_sample()
    os.close(os.open("ready.1", os.O_CREAT))
    os.wait()


print(f"rank {RANK} is at \astep 7", flush=True)
wait_for_data() if RANK == "1" else meet_the_others()
