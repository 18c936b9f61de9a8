"""Results of many trials, metrics in a large log, and what a search and early stopping gain."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.measuring import BINDLAUNCH, medians, show

SEEDS = range(5)
# A child's peak size starts at its parent's, and this process may have loaded PyTorch.
PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def _trials(*options: object) -> list[dict]:
    command = [*BINDLAUNCH, "sweep", *map(str, options), "--format", "json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["trials"]


def results() -> None:
    Path("one.yaml").write_text("command: sh -c 'echo loss 1; echo {\\\"acc\\\":1} > $BINDLAUNCH_METRICS'")
    (trial,) = _trials("one.yaml", "--goal", "loss=min")
    model = Path("one.sweep", trial["id"])
    files = {path.name: path.read_bytes() for path in model.iterdir()}
    for number in range(10_000):
        (folder := Path("many.sweep", f"{number:016x}")).mkdir(parents=True)
        parameters = {f"k{place}": digit for place, digit in enumerate(f"{number:04}")}
        for name, data in {**files, "trial.json": json.dumps({"parameters": parameters}).encode()}.items():
            (folder / name).write_bytes(data)
    command = [*BINDLAUNCH, "sweep", "many.sweep", "--results", "--goal", "loss=min"]
    times = medians({"table": command, "JSON": [*command, "--format", "json"]}, 3)
    peak_kib = int(subprocess.run([sys.executable, "-c", PEAK, *command], capture_output=True, check=True).stdout)
    show("results of 10,000 trials", times, f"{peak_kib * 1024 / 1e6:.0f} MB")

    with open(model / "attempt-1.log", "wb") as log:
        log.write(b"speed 5\n")
        for _ in range(300):
            log.write(b"step 123456 of the training, loss 0.123456, lr 0.1\n" * 20_000)
    patterns = ["--metric", r"loss=loss (\S+),", "--metric", r"speed=^speed (\S+)"]
    commands = {"bindlaunch": [*BINDLAUNCH, "sweep", "one.sweep", *patterns], "wc -l": ["wc", "-l", log.name]}
    show("two patterns in 300 MB, one of them only in the first line", medians(commands, 3))
    os.remove(log.name)


def searching() -> None:
    Path("bowl.sh").write_text(
        """set -- $(echo $* | tr = ' '); awk "BEGIN { print \\"loss\\", ($2-1)^2 + ($4+2)^2 }" """
    )
    Path("bowl.yaml").write_text("command: sh bowl.sh\nhyperparameters: {x: &a {min: -5.0, max: 5.0}, y: *a}")
    for kind in ("random", "bayes"):
        options = ("bowl.yaml", "--goal", "loss=min", "--parallel", 1, "--trials", 60, "--search-type", kind)
        best = [_trials(*options, "--seed", seed, "--dir", f"{kind}{seed}")[0]["metrics"]["loss"] for seed in SEEDS]
        print(
            f"best of 60 {kind} trials on a bowl whose least value is 0: median {statistics.median(best):.3g} "
            f"({', '.join(f'{each:.3g}' for each in best)})",
            flush=True,
        )


def stopping_early() -> None:
    Path("curve.sh").write_text("for step in $(seq 27); do sleep 0.1; echo loss $(($2 + 270 / step)); done")
    Path("curve.yaml").write_text("command: sh curve.sh\nhyperparameters: {x: {min: 0, max: 999}}")
    options = ("curve.yaml", "--goal", "loss=min", "--parallel", 4, "--trials", 20, "--search-type", "random")
    times: dict[str, list[float]] = {"to the end": [], "stopped early": []}
    same = 0
    for seed in SEEDS[:3]:
        winners = set()
        for name, more in zip(times, ((), ("--early-stop", 2))):
            began = time.perf_counter()
            winners.add(_trials(*options, *more, "--seed", seed, "--dir", f"{name}{seed}")[0]["id"])
            times[name].append(time.perf_counter() - began)
        same += len(winners) == 1
    middle = {name: statistics.median(values) for name, values in times.items()}
    show("20 trials of 2.7 s, 4 at a time", middle, f"the same best trial with {same} of 3 seeds")
