"""Run commands side by side, and describe the results."""

from __future__ import annotations

import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence

BINDLAUNCH = [sys.executable, "-m", "bindlaunch"]
BARE_LOOP = (
    "import os, sys\n"
    "pids = [os.posix_spawnp(sys.argv[2], sys.argv[2:], {**os.environ, 'RANK': str(n)})"
    " for n in range(int(sys.argv[1]))]\n"
    "for pid in pids: os.waitpid(pid, 0)"
)
PEERS = ("Open MPI", "torchrun")
PATIENCE_S = 60
Command = Sequence[str]


def launchers(ranks: int, program: Command, labelled: bool = False) -> dict[str, list[str]]:
    """Return the command with which each launcher that is installed starts these ranks."""
    count = str(ranks)
    commands = {"bindlaunch": [*BINDLAUNCH, "--nproc-per-node", count, *(["--label"] if labelled else [])]}
    if mpirun := shutil.which("mpirun.openmpi") or shutil.which("orterun"):
        tags = ["--tag-output"] if labelled else []
        commands["Open MPI"] = [mpirun, "--allow-run-as-root", "--oversubscribe", "-n", count, *tags]
    if importlib.util.find_spec("torch"):
        options = ["--standalone", "--local-addr", "localhost", "--no-python", *(["--tee", "3"] if labelled else [])]
        commands["torchrun"] = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", count, *options]
    if not labelled:
        commands["bare Python"] = [sys.executable, "-c", BARE_LOOP, count]
    return {name: [*command, *program] for name, command in commands.items()}


def start(command: Command, stdout: int = subprocess.DEVNULL) -> subprocess.Popen[bytes]:
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=subprocess.DEVNULL)


def seconds_to_run(command: Command) -> float:
    began = time.perf_counter()
    process = start(command)
    watchdog = threading.Timer(PATIENCE_S, process.kill)  # wait(timeout) polls, which would blur the figures
    watchdog.start()
    try:
        status = process.wait()
    finally:
        watchdog.cancel()
    seconds = time.perf_counter() - began
    if status:
        raise RuntimeError(f"{' '.join(command)} exited with {status} after {seconds:.0f} s")
    return seconds


def medians(
    commands: Mapping[str, Command], runs: int, measure: Callable[[Command], float] = seconds_to_run
) -> dict[str, float]:
    """Take turns, so that a busy moment hits all alike. torchrun, which takes seconds, gets at most three runs."""
    samples: dict[str, list[float]] = {name: [] for name in commands}
    for run in range(runs):
        for name, command in commands.items():
            if name == "torchrun" and run >= 3:
                continue
            try:
                samples[name].append(measure(command))
            except RuntimeError as error:
                if name not in PEERS:
                    raise
                print(f"  not counted: {error}", flush=True)  # Open MPI now and then hangs with 512 ranks
    return {name: statistics.median(values) for name, values in samples.items() if values}


def seconds_to_call(function: Callable[[], object], runs: int) -> float:
    samples = []
    for _ in range(runs):
        began = time.perf_counter()
        function()
        samples.append(time.perf_counter() - began)
    return statistics.median(samples)


def show(title: str, seconds: Mapping[str, float], remark: str = "") -> None:
    figures = ", ".join(f"{name} {value * 1000:,.1f} ms" for name, value in seconds.items())
    print(f"{title}: {figures}" + (f" ({remark})" if remark else ""), flush=True)


def wait_for_files(prefix: str, count: int) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while sum(name.startswith(prefix) for name in os.listdir()) < count:
        if time.monotonic() > deadline:
            raise RuntimeError("the ranks did not start")
        time.sleep(0.02)
