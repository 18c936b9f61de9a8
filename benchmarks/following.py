"""What --follow adds to the start of a worker."""

from __future__ import annotations

import subprocess
import sys

from benchmarks.measuring import BINDLAUNCH, show

STARTS = """
import os, statistics, subprocess, sys, time

def seconds(env):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "pass"], env=env, check=True)
    return time.perf_counter() - began

worker = {**os.environ, "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
plain = {name: value for name, value in worker.items() if name != "PYTHONPATH"}
print(*map(statistics.median, zip(*[(seconds(worker), seconds(plain)) for _ in range(100)])))
"""


def following() -> None:
    printed = subprocess.check_output([*BINDLAUNCH, "--follow", sys.executable, "-c", STARTS])
    followed, plain = map(float, printed.split())
    show("start of a Python worker", {"followed": followed, "not followed": plain, "added": followed - plain})
