"""How fast `why` answers, and how often it and torchrun name the rank that broke."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from benchmarks.measuring import BINDLAUNCH, seconds_to_call, seconds_to_run, show
from tests.support import blame
from tests.support.running import PATIENCE_S, Jobs, wait_for

COLLECTIVE_TIMEOUT_S = 8


def asking() -> None:
    os.chdir(tempfile.mkdtemp())
    with Jobs() as jobs:
        launcher = jobs.start("--nproc-per-node", 8, "--label", "--grace", 1, blame.JOB, "stuck-loader")
        wait_for(Path("broken").exists, 3 * PATIENCE_S)
        seconds = seconds_to_call(lambda: seconds_to_run([*BINDLAUNCH, "why", str(launcher.pid)]), 9)
        launcher.terminate()
    os.chdir("..")
    show("why on 8 live ranks of PyTorch", {"bindlaunch": seconds})


def naming() -> None:
    """It takes minutes, so it runs only when it is named."""
    right = {"bindlaunch": 0, "torchrun": 0}
    kinds = (*blame.DYING, *blame.HANGING, "oom")
    for kind in kinds:
        named = {}
        for launcher in right:
            os.chdir(tempfile.mkdtemp())
            if kind == "oom":
                found = blame.out_of_memory(launcher)
            else:
                found = (
                    blame.by_torchrun(kind, COLLECTIVE_TIMEOUT_S)
                    if launcher == "torchrun"
                    else blame.by_bindlaunch(kind)
                )
            os.chdir("..")
            named[launcher] = (found["cause"] or {}).get("rank") if launcher == "bindlaunch" else found
            right[launcher] += named[launcher] == blame.CULPRIT
        print(f"  {kind}: " + ", ".join(f"{name} names rank {rank}" for name, rank in named.items()), flush=True)
    print(f"the right rank, of {len(kinds)} jobs: " + ", ".join(f"{name} {count}" for name, count in right.items()))
