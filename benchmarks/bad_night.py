"""A job's bad night beside torchrun, and what watching for hangs costs."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import time
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.measuring import BINDLAUNCH, Command, start
from tests.support.nodes import C10D, Network, network

TIMEOUT_S = int(os.environ.get("TIMEOUT", "4"))  # for a collective, a hang and a lost node, under both launchers
RESTARTS = 6
PATIENCE_S = 160
LOSS_STEP, BUG_STEP = 85, 115
JOB = f"""
import datetime, os, signal, socket, time
import torch
import torch.distributed as dist

age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - int(open("/proc/self/stat").read().split()[21]) / 100
born = time.time() - age_s
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
group = dist.new_group(timeout=datetime.timedelta(seconds={TIMEOUT_S}))
rank, model, done = dist.get_rank(), torch.nn.Linear(64, 64), 0
optimizer = torch.optim.AdamW(model.parameters())
if os.path.exists("last.pt"):
    done, weights, state = torch.load("last.pt")
    model.load_state_dict(weights), optimizer.load_state_dict(state)
dist.barrier()
parallel = torch.nn.parallel.DistributedDataParallel(model, process_group=group)

def once(fault):
    return not os.path.exists(fault) and open(fault, "w")

for step in range(done + 1, 1000):
    began = time.time()
    if rank == 1 and step == 25 and once("crash"):
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 1 and step == 55 and once("hang"):
        time.sleep(1000)
    if rank == 1 and step == {BUG_STEP}:
        raise KeyError("label")
    time.sleep(0.05)  # the device's part
    parallel(torch.randn(8, 64)).square().mean().backward()
    optimizer.step()
    if rank == 0 and step % 10 == 0:
        torch.save((step, model.state_dict(), optimizer.state_dict()), "new.pt")
        os.replace("new.pt", "last.pt")
    with open(f"stamps.{{rank}}", "a") as stamps:
        print(socket.gethostname()[1:], born, step, began, time.time(), file=stamps)
    if rank == 0:
        print(f"step {{step}}", flush=True)
"""
EIGHT = [*BINDLAUNCH, "--nproc-per-node", "8"]
BAR = r"""
import os, sys, time
for step in range(10**6):
    if os.environ["RANK"] != "0":
        pass
    elif sys.argv[1] == "bar":
        sys.stderr.write(f"\r  0%|          | {step}/1000000 [00:01<10:00,  1.00it/s]")
    elif sys.argv[1] == "file":
        print(step, file=open("log", "a"))
    time.sleep(0.1 if os.environ["RANK"] == "0" else 1)
"""


class Stamp(NamedTuple):
    node: float
    born: float  # its process
    step: float
    began: float
    ended: float


def _stamps(rank: int) -> list[Stamp]:
    path = Path(f"stamps.{rank}")
    return [Stamp(*map(float, line.split())) for line in (path.read_text().split("\n")[:-1] if path.exists() else ())]


def _kill(launcher: subprocess.Popen[bytes]) -> None:
    """Stop all first, so that none reacts to another's end."""
    with contextlib.suppress(psutil.NoSuchProcess):
        top = psutil.Process(launcher.pid)
        family = [top, *top.children(recursive=True)]
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    end(process)
    launcher.wait()


def _night(net: Network, command: Command) -> tuple[float, float]:
    """Run the job on two of three nodes. Return when it began and ended."""

    def on(node: int) -> subprocess.Popen[bytes]:
        words = [word.replace("IS_HOST", str(int(node == 0))) for word in command]
        with open(f"said.{node}", "wb") as said:
            place = [*map(str, net.on(node)), *words, "--local-addr", f"10.77.0.{node + 1}", "job.py"]
            return subprocess.Popen(place, stdin=subprocess.DEVNULL, stdout=said, stderr=said)

    def reach(step: float) -> None:
        while launchers[0].poll() is None and not any(each.step >= step for each in _stamps(0)[-1:]):
            if time.time() > began + PATIENCE_S:
                return print(f"  stopped after {PATIENCE_S} s, so it would have lost more", flush=True)
            time.sleep(0.05)
        return None

    Path("job.py").write_text(JOB)
    # While a node waits, torchrun may restart the others again and again. So its spare comes only when it is needed.
    began, launchers = time.time(), [on(node) for node in range(3 if "--warm" in command else 2)]
    try:
        reach(LOSS_STEP)
        lost = int(max(each.node for rank in (0, 1) for each in _stamps(rank)[-1:]))
        net.link(lost, "down")
        _kill(launchers[lost])
        launchers += [on(node) for node in range(len(launchers), 3)]
        reach(float("inf"))
        if _stamps(0)[-1].step != BUG_STEP - 1:
            raise RuntimeError(f"it ended at step {_stamps(0)[-1].step:g}: {Path('said.0').read_text()[-2000:]}")
        return began, time.time()
    finally:
        for launcher in launchers:
            if launcher.poll() is None:
                _kill(launcher)


def _by_stamps() -> dict[str, float]:
    stamps = _stamps(0)
    firsts = {each.step: each for each in reversed(stamps)}.values()
    useful_s = sum(each.ended - each.began for each in firsts)
    return {
        "useful_s": useful_s,
        "redone_s": sum(each.ended - each.began for each in stamps) - useful_s,
        "starting_s": sum(next(steps).began - born for born, steps in groupby(stamps, lambda each: each.born)),
    }


def _hold_against_stamps(began: float, ended: float) -> None:
    """A rank cannot stamp its own death, so hung and waiting are compared as one."""
    why = subprocess.run([*BINDLAUNCH, "why", "last", "--format", "json"], capture_output=True, check=False)
    told, stamped = json.loads(why.stdout)["time"], _by_stamps()
    stamped["starting_s"] += _stamps(0)[0].born - began  # the warm parent loads before the first ranks exist
    told["hung and waiting"] = told["hung_s"] + told["waiting_s"]
    stamped |= {"hung and waiting": ended - began - sum(stamped.values()), "total_s": ended - began}
    for name, seconds in stamped.items():
        error = f"{(told[name] - seconds) / seconds:+.1%}, or {abs(told[name] - seconds) / (ended - began):.1%}"
        print(f"  {name.removesuffix('_s')}: why {told[name]:.2f} s, stamps {seconds:.2f} s ({error} of the night)")


def bad_night() -> None:
    both = ["--nnodes", "2", "--nproc-per-node", "1", *C10D, "--rdzv-id", "night", "--max-restarts", str(RESTARTS)]
    limits = ["--hang-timeout", str(TIMEOUT_S), "--node-timeout", str(TIMEOUT_S), "--start-timeout", "60"]
    beats = f"is_host=IS_HOST,keep_alive_interval=1,keep_alive_max_attempt={TIMEOUT_S},last_call_timeout=1"
    commands = {
        "--warm": [*BINDLAUNCH, "--warm", "--cpu", "off", *both, *limits, "--progress", r"^step (?P<step>\d+)"],
        "torchrun": [sys.executable, "-m", "torch.distributed.run", *both, "--rdzv-conf", beats],
    }
    # With its shared store, torchrun's restarted ranks find the addresses of those that have died.
    os.environ.update(TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1", GLOO_SOCKET_IFNAME="eth0", OMP_NUM_THREADS="1")
    os.environ.update(BINDLAUNCH_KEY=os.urandom(16).hex(), BINDLAUNCH_HISTORY=os.path.abspath("history"))
    lost, folder = {}, Path.cwd()
    for name, command in commands.items():
        os.mkdir(folder / name.strip("-"))
        os.chdir(folder / name.strip("-"))
        with network(3) as net:
            began, ended = _night(net, command)
        stamps, useful_s = _stamps(0), _by_stamps()["useful_s"]
        lost[name], attempts = ended - began - useful_s, len({each.born for each in stamps})
        at_the_bug = next(each.ended for each in stamps if each.step == BUG_STEP - 1)
        print(
            f"bad night, {name}: {attempts} attempts made steps; lost {lost[name]:.1f} s of {ended - began:.1f},"
            f" {ended - at_the_bug:.1f} of them on the bug",
            flush=True,
        )
        if name == "--warm":
            _hold_against_stamps(began, ended)
    print(f"with timeouts of {TIMEOUT_S} s, --warm loses {lost['--warm'] / lost['torchrun']:.2f} of what torchrun does")


def watching() -> None:
    """All jobs run at once, since this counts CPU time. That of the supervisor includes its forks and py-spy.

    The journal is left out: it is written often only in a job's first minutes.
    """
    Path("job.py").write_text(BAR)
    os.environ["BINDLAUNCH_HISTORY"] = "off"
    unwatched = "from bindlaunch.launch import supervisor; supervisor.WATCH_AFTER_S = 1e9"
    unwatched += "; from bindlaunch.cli.main import main; main()"
    jobs = {
        "bars, only relayed": [sys.executable, "-c", unwatched, "--nproc-per-node", "8", "job.py", "bar"],
        "bars, no option": [*EIGHT, "job.py", "bar"],
        "bars, --hang-timeout auto": [*EIGHT, "--hang-timeout", "auto", "job.py", "bar"],
        "logs to a file, --hang-timeout 4m": [*EIGHT, "--hang-timeout", "4m", "job.py", "file"],
        "writes nothing, --hang-timeout 4m": [*EIGHT, "--hang-timeout", "4m", "job.py", "nothing"],
    }
    launchers = {name: start(command) for name, command in jobs.items()}

    def cpu_s(launcher: subprocess.Popen[bytes]) -> float:
        (supervisor,) = psutil.Process(launcher.pid).children()
        own_s = int(Path(f"/proc/{supervisor.pid}/schedstat").read_text().split()[0]) / 1e9
        return own_s + sum(supervisor.cpu_times()[2:4])

    try:
        time.sleep(10)
        began, before = time.monotonic(), {name: cpu_s(launcher) for name, launcher in launchers.items()}
        time.sleep(120)  # a silent job is looked at once in half its limit
        shares = {name: (cpu_s(each) - before[name]) / (time.monotonic() - began) for name, each in launchers.items()}
        print(
            "share of a core, to relay and watch 8 ranks:", *(f"{name} {share:.3%};" for name, share in shares.items())
        )
    finally:
        for launcher in launchers.values():
            launcher.terminate()
            launcher.wait()


BENCHMARKS = {"bad_night": bad_night, "watching": watching}
