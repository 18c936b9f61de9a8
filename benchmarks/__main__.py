from __future__ import annotations

import compileall
import contextlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import psutil

import bindlaunch
from benchmarks import bad_night, warm
from benchmarks.following import following
from benchmarks.hardware import doctoring, locating
from benchmarks.joining import joining, many_launchers, many_nodes
from benchmarks.measuring import BINDLAUNCH, Command, launchers, medians, seconds_to_call, show, start, wait_for_files
from benchmarks.shielding import shield_cost, shielding, tuning
from benchmarks.spares import spares
from benchmarks.sweeps import results, searching, stopping_early
from benchmarks.why import asking, naming, reading_dumps, reading_logs
from tests.support.machines import dgx_a100
from tests.support.tables import table

IMPORT_CLICK = {"import click": [sys.executable, "-c", "import click"]}
IDLE = ["sh", "-c", "touch up.${$}; exec sleep 1000"]  # torchrun would turn $$ into $


def starting() -> None:
    times = medians({**launchers(8, ["true"]), "exec": [*BINDLAUNCH, "exec", "true"], **IMPORT_CLICK}, 60)
    click, one = times.pop("import click"), times.pop("exec")
    show("start of 8 ranks", times, f"{times['bindlaunch'] / click:.2f} x import click")
    show("exec", {"bindlaunch": one, "import click": click}, f"{one / click:.2f} x")


def scaling() -> None:
    few_files = ["sh", "-c", 'ulimit -n 1024; exec "$@"', "-"]
    ours = {f"{ranks} ranks": few_files + launchers(ranks, ["true"])["bindlaunch"] for ranks in (128, 256, 512)}
    show("start within 1,024 open files", medians(ours, 5))
    show("start of 512 ranks", medians(launchers(512, ["true"]), 3))


def planning() -> None:
    times = {}
    for size in (1, 10):
        plan = partial(
            bindlaunch.make_plan, topology=dgx_a100(size).write(f"dgx{size}"), nproc_per_node=8 * size, ib="single"
        )
        times[f"{size} x DGX A100"] = seconds_to_call(plan, 31)
    show("probe and plan, in process", times, f"{max(times.values()) / min(times.values()):.1f} x")


def relaying() -> None:
    def through_a_pipe(command: Command) -> float:
        began = time.perf_counter()
        with start(command, subprocess.PIPE) as launcher:
            count = sum(chunk.count(b"\n") for chunk in iter(partial(launcher.stdout.read1, 1 << 20), b""))
        if count < 1_000_000:
            print(f"  {count:,} of 1,000,000 lines came from {' '.join(command[:3])}")
        return time.perf_counter() - began

    program = ["seq", "-f", "step %.0f of the training, loss 0.123456", "250000"]
    commands = {**launchers(4, program, labelled=True), "bindlaunch, unlabelled": launchers(4, program)["bindlaunch"]}
    times = medians(commands, 5, through_a_pipe)
    ratio = f"{times['bindlaunch'] / times['Open MPI']:.2f} x Open MPI" if "Open MPI" in times else ""
    show("a million labelled lines from 4 ranks", times, ratio)


@contextlib.contextmanager
def running(command: Command, ranks: int) -> Iterator[tuple[subprocess.Popen[bytes], list[psutil.Process]]]:
    """Yield a launcher whose ranks are up, and the ranks."""
    launcher = start(command)
    wait_for_files("up.", ranks)
    up = [psutil.Process(int(path.suffix[1:])) for path in Path().glob("up.*")]
    time.sleep(0.3)
    try:
        yield launcher, up
    finally:
        for rank in up:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.kill()
        launcher.wait()
        for path in Path().glob("up.*"):
            path.unlink()


def failing() -> None:
    def from_failure_to_exit(command: Command) -> float:
        with running(command, 8) as (launcher, ranks):
            began = time.perf_counter()
            ranks[3].kill()
            launcher.wait()
            return time.perf_counter() - began

    commands = launchers(8, IDLE)
    del commands["bare Python"]  # it would wait for the others for ever
    show("from a failure to the exit, 8 ranks", medians(commands, 7, from_failure_to_exit))


def idling() -> None:
    figures = []
    for name, command in {**launchers(8, IDLE), "bindlaunch --label": launchers(8, IDLE, True)["bindlaunch"]}.items():
        with running(command, 8) as (launcher, ranks):
            top = psutil.Process(launcher.pid)
            own = [process for process in (top, *top.children(recursive=True)) if process not in ranks]
            before = _wake_ups(own)
            time.sleep(2)
            megabytes = sum(process.memory_full_info().pss for process in own) / 1e6
            figures.append(f"{name} {megabytes:.1f} MB and {_wake_ups(own) - before} wake-ups")
    print(f"idle for 2 s, PSS of all its processes: {', '.join(figures)}", flush=True)


def _wake_ups(processes: list[psutil.Process]) -> int:
    statuses = (
        path.read_text() for process in processes for path in Path(f"/proc/{process.pid}/task").glob("*/status")
    )
    return sum(int(line.split()[1]) for status in statuses for line in status.splitlines() if "ctxt_switches" in line)


def checking() -> None:
    with running(launchers(8, IDLE)["bindlaunch"], 8) as (launcher, _):
        command = [*BINDLAUNCH, "check", "--interval", "0", str(launcher.pid)]
        show("check of 8 ranks, less its interval", {"bindlaunch": seconds_to_call(lambda: start(command).wait(), 9)})


def rank_tables() -> None:
    Path("big.json").write_text(json.dumps(table(*((f"server{n}", range(8)) for n in range(2048))), indent=2))
    show("ranktable check of 16,384 ranks", medians({"bindlaunch": [*BINDLAUNCH, "ranktable", "check", "big.json"]}, 5))


def sweeping() -> None:
    def grid(axes: int) -> list[str]:
        Path("g.yaml").write_text("hyperparameters:\n" + "".join(f"  k{n}: {list(range(10))}\n" for n in range(axes)))
        return [*BINDLAUNCH, "sweep", "g.yaml"]

    for axes in (3, 6):
        began = time.perf_counter()
        with start([*grid(axes), "--print", "true"], subprocess.PIPE) as printer:
            printer.stdout.readline()
            first, peak = time.perf_counter() - began, 0
            while printer.stdout.read(1 << 14):
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, psutil.Process(printer.pid).memory_info().rss)
        show(
            f"printing {10**axes:,} points",
            {"first line": first, "all": time.perf_counter() - began},
            f"{peak / 1e6:.0f} MB",
        )
    times = {}
    for name, options in (("a slot a core", []), ("one slot", ["--parallel", "1"])):
        shutil.rmtree("g.sweep", ignore_errors=True)
        times[name] = medians({name: [*grid(3), *options, "true"]}, 1)[name] / 1000
    show("each of 1,000 trials of true", times)


BENCHMARKS = {
    each.__name__: each
    for each in (
        starting,
        scaling,
        planning,
        relaying,
        failing,
        joining,
        many_launchers,
        many_nodes,
        idling,
        checking,
        asking,
        rank_tables,
        sweeping,
        following,
        locating,
        doctoring,
        results,
        searching,
        stopping_early,
        shielding,
        shield_cost,
        tuning,
    )
}
ON_REQUEST = {
    "naming": naming,
    "spares": spares,
    "reading_logs": reading_logs,
    "reading_dumps": reading_dumps,
    **warm.BENCHMARKS,
    **bad_night.BENCHMARKS,
}


def main() -> None:
    names = sys.argv[1:] or list(BENCHMARKS)
    known = {**BENCHMARKS, **ON_REQUEST}
    if not set(names) <= known.keys():
        sys.exit(f"choose from {', '.join(known)}")
    # The peers listen on every address, so where we may, we move into a network that has only loopback.
    is_connected = any(each.isup for name, each in psutil.net_if_stats().items() if name != "lo")
    if is_connected and not subprocess.run(["sh", "-c", "unshare --net ip link"], capture_output=True).returncode:
        inside = 'ip link set lo up && exec "$@"'
        os.execvp("unshare", ["unshare", "--net", "sh", "-c", inside, "-", sys.executable, "-m", "benchmarks", *names])
    compileall.compile_dir(bindlaunch.__path__[0], quiet=2)  # as an installation does
    os.environ.pop("PYTHONUNBUFFERED", None)
    print(f"{len(os.sched_getaffinity(0))} CPUs, {platform.machine()}, Python {platform.python_version()}; medians")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TMPDIR"] = folder
        for name in names:
            os.chdir(tempfile.mkdtemp(dir=folder))  # or one would find another's files
            known[name]()


if __name__ == "__main__":
    main()
