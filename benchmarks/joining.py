"""Joined nodes on loopback: two beside torchrun, 64 real launchers, and a real coordinator with simulated nodes."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.measuring import BINDLAUNCH, PATIENCE_S, show, start, wait_for_files
from bindlaunch.job import events
from bindlaunch.job.cause import Ending
from bindlaunch.system.network import claim_port
from tests.support.peers import Peers

LAUNCHERS = {"bindlaunch": BINDLAUNCH, "torchrun": [sys.executable, "-m", "torch.distributed.run"]}
# Like a rank in a collective, it fails when its peer dies. Without that, torchrun's other node would never notice.
PAIRED = """
import os, socket, time
port, is_first = int(os.environ["PEERS"]), os.environ["RANK"] == "0"
peer = socket.create_server(("localhost", port)).accept()[0] if is_first else None
while not peer:
    try: peer = socket.create_connection(("localhost", port))
    except OSError: time.sleep(0.005)
open(f"up.{os.getpid()}", "w").close()
raise SystemExit(peer.recv(1) or 1)
"""
IDLE = ["sh", "-c", "touch up.$$; exec sleep 1000"]
KEY = os.urandom(32).hex()


@contextlib.contextmanager
def running(commands: list[list[str]]) -> Iterator[list[subprocess.Popen[bytes]]]:
    os.chdir(tempfile.mkdtemp())
    os.environ.update(PEERS=str(claim_port()), BINDLAUNCH_KEY=KEY, BINDLAUNCH_HISTORY=os.path.abspath("history"))
    nodes = list(map(start, commands))
    try:
        yield nodes
    finally:
        for node in nodes:
            node.terminate()
        for node in nodes:
            node.wait(PATIENCE_S)


def c10d(count: int, restarts: int, port: int | None = None) -> list[str]:
    endpoint = f"--rdzv-backend c10d --rdzv-endpoint localhost:{port or claim_port()} --local-addr localhost"
    return f"--nnodes {count} {endpoint} --rdzv-id job --max-restarts {restarts} --no-python".split()


def kill_a_rank() -> float:
    time.sleep(0.5)
    os.kill(max(int(path.suffix[1:]) for path in Path().glob("up.*")), signal.SIGKILL)
    return time.perf_counter()


def two_nodes(launcher: list[str], restarts: int) -> tuple[float, float, float]:
    """Return the seconds to start, the larger node's megabytes, and the seconds from a death to the exit or restart."""
    began = time.perf_counter()
    with running([[*launcher, *c10d(2, restarts), sys.executable, "-S", "-c", PAIRED]] * 2) as nodes:
        wait_for_files("up.", 2)
        start_s, ranks = time.perf_counter() - began, {int(path.suffix[1:]) for path in Path().glob("up.*")}
        time.sleep(1)
        families = ([top, *top.children(recursive=True)] for top in (psutil.Process(node.pid) for node in nodes))
        size = max(sum(each.memory_full_info().pss for each in family if each.pid not in ranks) for family in families)
        began = kill_a_rank()
        if restarts:
            wait_for_files("up.", 4)
        else:
            for node in nodes:
                node.wait()
        return start_s, size / 1e6, time.perf_counter() - began


def joining() -> None:
    runs = {
        name: [[two_nodes(words, restarts) for _ in range(1 if name == "torchrun" else 5)] for restarts in (0, 1)]
        for name, words in LAUNCHERS.items()
    }

    def median(restarts: int, figure: int) -> dict[str, float]:
        return {name: statistics.median(run[figure] for run in both[restarts]) for name, both in runs.items()}

    show("two nodes, until their ranks run", median(1, 0))
    show("from a rank's death to both launchers' exit", median(0, 2))
    show("from a death to new ranks on both", median(1, 2))
    sizes = ", ".join(f"{name} {size:.1f} MB" for name, size in median(1, 1).items())
    print(f"once joined, PSS of all of the larger node's processes: {sizes}", flush=True)


def many_launchers(count: int = 64) -> None:
    began = time.perf_counter()
    with running([[*BINDLAUNCH, "--cpu", "off", *c10d(count, 1), *IDLE]] * count):
        wait_for_files("up.", count)
        start_s, began = time.perf_counter() - began, kill_a_rank()
        wait_for_files("up.", 2 * count)
        show(f"{count} real launchers on this host", {"start": start_s, "restart": time.perf_counter() - began})


def restart_cpu_s(count: int) -> float:
    """Return the coordinator's CPU time, with its threads and forks, from a failure to the next attempt's start."""
    port = claim_port()
    launcher = [*BINDLAUNCH, "--cpu", "off", *c10d(count, 1, port), *IDLE]
    with running([launcher]) as (first,), Peers(f"127.0.0.1:{port}", KEY, "id job", count - 1) as peers:
        offer = events.Offer(events.Terms(count, count, 1, is_numbered=False), "simulated", ranks=8, port=1)

        def attempt() -> list[range]:
            peers.send(lambda place: offer._replace(host=f"node{place}", console="one"))
            ranks = [range(each.first_rank, each.first_rank + 8) for each in peers.expect(events.Start)]
            peers.send(lambda place: events.Running([events.RankProcess(rank, 1, 1.7e9) for rank in ranks[place]]))
            time.sleep(1)
            return ranks

        def cpu_s() -> float:
            return float(sum(psutil.Process(first.pid).children()[0].cpu_times()[:4]))

        def ended(place: int) -> events.Ended:
            return events.Ended([Ending(rank, f"node{place}", 143, stopped=True) for rank in ranks[place]])

        ranks, began_s = attempt(), cpu_s()
        kill_a_rank()
        peers.expect(events.Stop)
        peers.send(ended)
        peers.expect(events.Ask)
        attempt()
        return cpu_s() - began_s


def many_nodes() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    times = {f"{count:,} nodes": restart_cpu_s(count) for count in (128, 256, 512, 1024)}
    show("the coordinator's CPU time for a restart, with 8 ranks on each simulated node", times)
