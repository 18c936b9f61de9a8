"""How fast `why` answers, and how often it and torchrun name the rank that broke."""

from __future__ import annotations

import json
import os
import pickle
import subprocess
import tempfile
import time
from collections import Counter
from functools import cache
from pathlib import Path

from benchmarks.measuring import BINDLAUNCH, seconds_to_call, seconds_to_run, show
from tests.support import blame
from tests.support.running import PATIENCE_S, Jobs, wait_for

GB = 10**9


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
    right, wrongly_certain = Counter[str](), 0
    for case in blame.CASES:
        os.chdir(tempfile.mkdtemp())
        cause = (blame.out_of_memory("bindlaunch") if case.kind == "oom" else blame.by_bindlaunch(case))["cause"]
        os.chdir(tempfile.mkdtemp())
        theirs = blame.out_of_memory("torchrun") if case.kind == "oom" else blame.by_torchrun(case)
        os.chdir("..")
        right.update(bindlaunch=int(case.is_named_by(cause)), torchrun=int(theirs == case.culprit))
        wrongly_certain += bool(cause and cause["certain"] and not case.is_named_by(cause))
        ours = cause and ("all" if cause["all_ranks"] else cause["rank"])
        print(f"  {case}: rank {case.culprit} breaks, bindlaunch names {ours}, torchrun {theirs}", flush=True)
    scores = ", ".join(f"{name} {count}" for name, count in right.items())
    print(f"the right rank, of {len(blame.CASES)} jobs: {scores}; certain but wrong: {wrongly_certain}")


def reading_logs() -> None:
    """Each error is in the middle of its log. The second log has the word that starts a search on every line."""
    error = "".join(f"[rank5]: {line}\n" for line in ('  File "t.py", line 9, in f', "KeyError: 3"))
    lines = {
        "1 GB of steps": "[2025-01-02 10:00:01] iteration {} | lm loss: 2.718281E+00 | grad norm: 0.314 | MFU: 41\n",
        "1 GB of warnings": "[2025-01-02 10:00:01] WARNING ConnectionError: the data server is busy, attempt {}\n",
    }
    for name, line in lines.items():
        with tempfile.NamedTemporaryFile("w") as log:
            block = "".join(map(line.format, range(10_000)))
            half = [block] * (GB // 2 // len(block))
            log.writelines([*half, error, *half])
            log.flush()
            _measure(f"why on {name}", log.name, [5])


def reading_dumps() -> None:
    """4,096 ranks in groups of 8, each with a full ring of 2,000 entries and their stacks. Rank 77 is late."""
    frames = [{"name": f"f{depth}", "filename": f"/site-packages/m{depth}.py", "line": depth} for depth in range(20)]

    @cache
    def entries(group: str, count: int) -> list[dict[str, object]]:
        common = {"process_group": (group, "TP"), "profiling_name": "nccl:all_reduce", "is_p2p": False}
        return [
            {
                **common,
                "record_id": number,
                "collective_seq_id": number,
                "time_created_ns": 1_700_000_000_000_000_000 + number,
                "input_sizes": [[4096, 5120]],
                "output_sizes": [[4096, 5120]],
                "input_dtypes": ["BFloat16"],
                "output_dtypes": ["BFloat16"],
                "state": "completed" if number < 2000 else "scheduled",
                "frames": list(frames),
            }
            for number in range(1, count + 1)
        ]

    with tempfile.TemporaryDirectory() as folder:
        for rank in range(4096):
            group, first = str(1 + rank // 8), rank - rank % 8
            config = {"0": {"ranks": str(list(range(4096)))}, group: {"ranks": str(list(range(first, first + 8)))}}
            own = entries(group, 2000 if first == 72 and rank != 77 else 1999)
            Path(folder, f"trace_{rank}").write_bytes(pickle.dumps({"pg_config": config, "entries": own}))
            if rank % 8 == 7:
                entries.cache_clear()
        _measure("why on 4,096 dumps", folder, [77])


def _measure(name: str, job: str, culprits: list[int]) -> None:
    began = time.perf_counter()
    with subprocess.Popen([*BINDLAUNCH, "why", "--format", "json", job], stdout=subprocess.PIPE) as asker:
        assert asker.stdout and [cause["rank"] for cause in json.load(asker.stdout)["culprits"]] == culprits
        _, _, usage = os.wait4(asker.pid, 0)
    cost = f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss >> 10} MiB"
    show(name, {"bindlaunch": time.perf_counter() - began}, cost)
