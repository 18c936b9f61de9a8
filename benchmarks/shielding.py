"""What `--shield-cores` gains and costs, and whether `tune` can tell a gain from noise."""

from __future__ import annotations

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.measuring import BINDLAUNCH, start, wait_for_files

HOST_BOUND = """
import multiprocessing, random, sys, time
LOADERS, STEP_MS, STEPS, load_ms = 4, 5, 80, float(sys.argv[1])

def burn(ms):
    end = time.thread_time() + ms / 1000
    while time.thread_time() < end:
        pass

def load(queue, seed):
    sizes = random.Random(seed)
    while True:
        queue.put(burn(load_ms * sizes.uniform(0.2, 1.8)))

forks = multiprocessing.get_context("fork")
queues = [forks.Queue(2) for _ in range(LOADERS)]
for seed, queue in enumerate(queues):
    forks.Process(target=load, args=(queue, seed), daemon=True).start()
time.sleep(0.45)
began = time.perf_counter()
for step in range(STEPS):
    queues[step % LOADERS].get(), burn(STEP_MS)
print("step", (time.perf_counter() - began) / STEPS * 1000)
"""
REBORN = """
import os, sys, time
open(f"up.{os.getpid()}", "w").close()
while True:
    for _ in range(4):
        if not os.fork():
            time.sleep(float(sys.argv[1])), os._exit(0)
    for _ in range(4):
        os.wait()
"""
PLANTED = """
import os, sys, time
work = 2e6 * (1 - float(sys.argv[1]) * (os.environ["OMP_NUM_THREADS"] == "2"))
began = time.perf_counter()
sum(range(int(work)))
print("took", time.perf_counter() - began)
"""


def _tuned(*arguments: str) -> dict:
    done = subprocess.run([*BINDLAUNCH, "tune", "--format", "json", *arguments], capture_output=True, check=True)
    return json.loads(done.stdout)


def shielding() -> None:
    """One rank on two cores. Its main thread needs 5 ms of CPU a step, and the loaders less, as much, or more."""
    Path("loop.py").write_text(HOST_BOUND)
    options = ("--cores-per-rank", "2", "--try=--shield-cores 1", "--repeat", "6", "--warmup", "0")
    for load_ms in ("2", "4.5", "10"):
        found = _tuned(*options, "--metric", r"step (\S+)", "loop.py", load_ms)
        medians = ", ".join(f"{each['options']} {each['median']:.2f} ms" for each in found["settings"])
        print(f"a step with {load_ms} ms of loading: {medians} (winner: {found['winner']})", flush=True)


def shield_cost() -> None:
    """Eight ranks of two cores need a larger machine, so the eight are given the same two through the API."""
    Path("reborn.py").write_text(REBORN)
    launch = (
        "import bindlaunch, os, sys; cpus = tuple(sorted(os.sched_getaffinity(0))[:2]); "
        "plan = bindlaunch.make_plan(['reborn.py', sys.argv[1]], nproc_per_node=8, cpu='node'); "
        "bindlaunch.run(plan._replace(ranks=tuple(rank._replace(cpus=cpus, shielded=cpus[:1]) for rank in plan.ranks)))"
    )
    for epoch_s, name in (("1000", "stay"), ("5", "are reborn every 5 s")):
        launcher = start([sys.executable, "-c", launch, epoch_s])
        wait_for_files("up.", 8)
        supervisor = psutil.Process(int(next(Path().glob("up.*")).suffix[1:])).ppid()
        time.sleep(2)
        before = _cpu_seconds(supervisor)
        time.sleep(10)
        share = (_cpu_seconds(supervisor) - before) / 10
        launcher.terminate()
        launcher.wait()
        for path in Path().glob("up.*"):
            path.unlink()
        print(f"shielding 8 ranks whose 4 loaders {name}: {share:.2%} of a core", flush=True)


def _cpu_seconds(pid: int) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def tuning() -> None:
    """The wall time of a short loop, which one setting makes shorter, or not."""
    for gain in (0.05, 0):
        program = (sys.executable, "-S", "-c", PLANTED, str(gain))
        found = _tuned("--try=--threads 1", "--try=--threads 2", "--metric", r"took (\S+)", *program)
        runs, conclusion = len(found["settings"][0]["samples"]), "; ".join(found["conclusion"].splitlines())
        print(f"tune with {gain:.0%} less work under --threads=2, after {runs} runs each: {conclusion}", flush=True)
