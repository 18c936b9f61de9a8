"""`--warm` beside a cold start and torchrun. REPEATS in the environment is the number of runs of each (3)."""

from __future__ import annotations

import os
import shutil
import socket
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

from benchmarks.measuring import BINDLAUNCH, Command, start

PATIENCE_S = 300
# Each rank leaves a file when its first step is done.
JOB = """
import os, signal, time
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.AdamW(model.parameters())
model(torch.randn(8, 64)).square().mean().backward()
optimizer.step()
open(f"step.{os.environ['TORCHELASTIC_RESTART_COUNT']}.{dist.get_rank()}.{os.getpid()}", "w").close()
signal.pause()
"""
TRIAL = """
import sys
import torch

model = torch.nn.Linear(64, 64)
optimizer = torch.optim.AdamW(model.parameters(), lr=float(sys.argv[-1].split("=")[-1]))
for _ in range(20):
    optimizer.zero_grad()
    model(torch.randn(8, 64)).square().mean().backward()
    optimizer.step()
"""
Figures = Mapping[str, float]


def _steps(attempt: int, count: int) -> list[psutil.Process]:
    """Wait for every rank's first step, and return the ranks in order."""
    deadline = time.monotonic() + PATIENCE_S
    while len(paths := list(Path().glob(f"step.{attempt}.*"))) < count:
        if time.monotonic() > deadline:
            raise RuntimeError("the ranks made no step")
        time.sleep(0.01)
    return [psutil.Process(pid) for _, pid in sorted(tuple(map(int, path.name.split(".")[2:])) for path in paths)]


def _job(commands: list[Command], count: int) -> Figures:
    Path("job.py").write_text(JOB)
    began, launchers = time.perf_counter(), [start([*command, "job.py"]) for command in commands]
    try:
        ranks = _steps(0, count)
        figures = {"first step, s": time.perf_counter() - began}
        figures["the ranks' PSS, MB"] = sum(rank.memory_full_info().pss for rank in ranks) / 1e6
        below = [each for launcher in launchers for each in psutil.Process(launcher.pid).children(recursive=True)]
        alive = [each for each in below if each.status() != psutil.STATUS_ZOMBIE]
        figures["PSS of all below the launcher, MB"] = sum(each.memory_full_info().pss for each in alive) / 1e6
        if "--max-restarts" in commands[0]:
            began = time.perf_counter()
            ranks[-1].kill()
            _steps(1, count)
            figures["crash to next step, s"] = time.perf_counter() - began
        return figures
    finally:
        for launcher in launchers:
            launcher.terminate()
        for launcher in launchers:
            launcher.wait()
        for path in Path().glob("step.*"):
            path.unlink()


def _compare(title: str, measure: Callable[[list[str]], Figures], **peers: Callable[[], Figures]) -> None:
    ways = {**peers, "cold": lambda: measure([]), "warm": lambda: measure(["--warm"])}
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(int(os.environ.get("REPEATS", "3"))):
        for way, run in ways.items():
            for name, value in run().items():
                samples[name][way].append(value)
    for name, by_way in samples.items():
        medians = {way: statistics.median(values) for way, values in by_way.items()}
        figures = ", ".join(f"{way} {value:.{2 if value < 100 else 0}f}" for way, value in medians.items())
        ratios = ", ".join(f"{way} {medians[way] / medians['warm']:.1f} x" for way in medians if way != "warm")
        print(f"{title}, {name}: {figures} ({ratios})", flush=True)


def _one_node(count: int) -> None:
    ranks = ["--nproc-per-node", str(count)]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "localhost", *ranks]
    _compare(
        f"{count} DDP ranks",
        lambda options: _job([[*BINDLAUNCH, *ranks, "--max-restarts", "1", *options]], count),
        torchrun=lambda: _job([torchrun], count),
    )


def warm_ranks() -> None:
    _one_node(8)


def warm_rank_a_core() -> None:
    _one_node(len(os.sched_getaffinity(0)))


def warm_two_nodes() -> None:
    def job(options: list[str]) -> Figures:
        with socket.create_server(("127.0.0.1", 0)) as free:
            master = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
        node = [*BINDLAUNCH, "--nnodes", "2", *master, "--nproc-per-node", "2", "--max-restarts", "1", *options]
        return _job([[*node, "--node-rank", number] for number in "01"], 4)

    _compare("two nodes on this one, with 2 DDP ranks each", job)


def warm_trials() -> None:
    def sweep(options: list[str]) -> Figures:
        shutil.rmtree("trials.sweep", ignore_errors=True)
        began = time.perf_counter()
        if start([*BINDLAUNCH, "sweep", "trials.yaml", *options, "trial.py"]).wait():
            raise RuntimeError("a trial failed")
        return {"s": time.perf_counter() - began}

    Path("trial.py").write_text(TRIAL)
    Path("trials.yaml").write_text(f"hyperparameters:\n  lr: {[step / 1000 for step in range(1, 25)]}\n")
    _compare("24 short trials", sweep)


BENCHMARKS = {each.__name__: each for each in (warm_ranks, warm_rank_a_core, warm_two_nodes, warm_trials)}
