"""Two joined nodes on loopback beside torchrun, and many simulated nodes on a real TCPStore."""

from __future__ import annotations

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
from bindlaunch.launch.join.coordinator import Coordinator
from bindlaunch.launch.join.helper import COORDINATOR, Mailbox
from bindlaunch.launch.join.link import HELPER
from bindlaunch.launch.join.meeting import Patience
from bindlaunch.launch.supervise.decisions import FIRST_BACK_OFF_S

from benchmarks.measuring import BINDLAUNCH, PATIENCE_S, show, start, wait_for_files
from bindlaunch.job.cause import Ending
from bindlaunch.launch.join import letters
from bindlaunch.system.network import claim_port

LAUNCHERS = {"bindlaunch": BINDLAUNCH, "torchrun": [sys.executable, "-m", "torch.distributed.run"]}
# Like a rank in a collective, it fails when its peer dies. Without that, torchrun's other node would never notice.
RANK = """
import os, socket, time
port, is_first = int(os.environ["PEERS"]), os.environ["RANK"] == "0"
peer = socket.create_server(("localhost", port)).accept()[0] if is_first else None
while not peer:
    try: peer = socket.create_connection(("localhost", port))
    except OSError: time.sleep(0.005)
open(f"up.{os.getpid()}", "w").close()
raise SystemExit(peer.recv(1) or 1)
"""
RUNS = 3


@contextlib.contextmanager
def two_nodes(launcher: list[str], restarts: int) -> Iterator[tuple[list[subprocess.Popen[bytes]], int]]:
    """Yield the launchers, and the pid of a rank."""
    os.chdir(tempfile.mkdtemp())
    os.environ["PEERS"] = str(claim_port())
    options = f"--nnodes 2 --rdzv-backend c10d --rdzv-endpoint localhost:{claim_port()} --local-addr localhost"
    words = [*options.split(), "--max-restarts", str(restarts), "--no-python", sys.executable, "-S", "-c", RANK]
    nodes = [start([*launcher, *words]) for _ in range(2)]
    try:
        wait_for_files("up.", 2)
        time.sleep(0.5)
        yield nodes, max(int(path.suffix[1:]) for path in Path().glob("up.*"))
    finally:
        for node in nodes:
            node.terminate()
        for node in nodes:
            node.wait(PATIENCE_S)


def seconds_after_a_death(launcher: list[str], restarts: int) -> float:
    with two_nodes(launcher, restarts) as (nodes, rank):
        began = time.perf_counter()
        os.kill(rank, signal.SIGKILL)
        if restarts:
            wait_for_files("up.", 4)
        else:
            for node in nodes:
                node.wait()
        return time.perf_counter() - began


def agent_megabytes(launcher: list[str]) -> float:
    with two_nodes(launcher, 0) as (nodes, _):
        top = psutil.Process(nodes[0].pid)
        agent = next((each for each in top.children(recursive=True) if HELPER in each.cmdline()), top)
        return float(agent.memory_info().rss / 1e6)


def joining() -> None:
    def median(restarts: int) -> dict[str, float]:
        return {
            name: statistics.median(seconds_after_a_death(words, restarts) for _ in range(RUNS))
            for name, words in LAUNCHERS.items()
        }

    show("two nodes, from a rank's death to both launchers' exit", median(0))
    show("from a death to new ranks on both", median(1), f"ours includes a back-off of {FIRST_BACK_OFF_S} s")
    sizes = ", ".join(f"{name} {agent_megabytes(words):.0f} MB" for name, words in LAUNCHERS.items())
    print(f"resident size of the helper, and of the agent: {sizes}")


class CountingStore:
    def __init__(self, store: Any) -> None:
        self._store, self.calls, self.bytes = store, 0, 0

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: object) -> Any:
            result = getattr(self._store, name)(*arguments)
            self.calls += 1
            self.bytes += sum(len(each) for each in (*arguments, result) if isinstance(each, (str, bytes)))
            return result

        return call


def simulate(count: int) -> tuple[list[CountingStore], CountingStore, float]:
    """Nodes of 8 ranks join, beat, fail, restart and succeed. Return the stores, and the coordinator's CPU time."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined, unused-ignore]

    server = TCPStore("localhost", 0, is_master=True, timeout=timedelta(seconds=PATIENCE_S), wait_for_workers=False)
    stores = [CountingStore(TCPStore("localhost", server.port, timeout=server.timeout)) for _ in range(count)]
    terms = letters.Terms(count, count, 1, True)

    def node(number: int) -> None:
        box, store = f"n{number}", stores[number]
        inbox = Mailbox(box)

        def exchange(letter: letters.Letter, answer: type) -> None:
            Mailbox(COORDINATOR).post(store, letters.sealed(box, letter))
            while not isinstance((letters.opened(inbox.take(store)) or (None, None))[1], answer):
                pass

        for status in (1, 0):
            exchange(letters.Ready(terms, box, number, 8, 8, 8, "same", "localhost", 1), letters.Start)
            if status:
                exchange(letters.Trouble("failure", status) if number == 1 else letters.Quiet(None), letters.Stop)
            exchange(letters.Beat(), letters.Beat)
            endings = [
                Ending(8 * number + local, box, status, stopped=number != 1 and bool(status)) for local in range(8)
            ]
            exchange(letters.Ended(endings), letters.Verdict)

    threads = [threading.Thread(target=node, args=(number,), daemon=True) for number in range(count)]
    for thread in threads:
        thread.start()
    coordinator, inbox, own = (
        Coordinator("n0", terms, count, Patience(), None, 0),
        Mailbox(COORDINATOR),
        CountingStore(server),
    )
    began = time.thread_time()
    while not coordinator.end:
        if found := letters.opened(inbox.take(own)):
            for box, letter in coordinator.hear(*found, 0):
                Mailbox(box).post(own, letters.sealed("n0", letter))
    cpu_s = time.thread_time() - began
    for thread in threads:
        thread.join()
    if coordinator.end.status:
        raise RuntimeError(f"the simulated job ended with {coordinator.end}")
    return stores, own, cpu_s


def many_nodes() -> None:
    for count in (4, 32, 256):
        stores, own, cpu_s = simulate(count)
        print(
            f"{count} nodes through a restart: each makes at most {max(store.calls for store in stores)} calls of "
            f"{max(store.bytes for store in stores):,} bytes; for each, the coordinator makes {own.calls / count:.0f} "
            f"and takes {cpu_s / count * 1000:.1f} ms of CPU"
        )
