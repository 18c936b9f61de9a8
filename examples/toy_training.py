"""A stand-in for a training that needs nothing but Python, and can be told to break.

Each rank takes ten steps and saves after each. A restart goes on from there.
"""

import argparse
import os
import time
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--crash", type=int, metavar="RANK", help="this rank raises an exception, in the first attempt")
parser.add_argument("--hang", type=int, metavar="RANK", help="this rank gets stuck, and the others wait for it")
arguments = parser.parse_args()
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
checkpoint = Path(f"toy-checkpoint.{rank}")


def load_batch(step):
    if step == 5 and rank == arguments.crash and attempt == 0:
        raise ValueError("bad batch")
    if step == 5 and rank == arguments.hang:
        time.sleep(1000)


def wait_for_the_others(step):
    time.sleep(1000 if step == 5 and arguments.hang is not None else 0.02)


first = int(checkpoint.read_text() or 0) if attempt and checkpoint.exists() else 0
for step in range(first, 10):
    load_batch(step)
    wait_for_the_others(step)
    checkpoint.write_text(str(step + 1))
checkpoint.unlink(missing_ok=True)
print(f"rank {rank} went from step {first} to 10")
