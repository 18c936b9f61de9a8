"""Carries a node's letters through PyTorch's TCPStore, and serves the store on the node that hosts it.

It runs in the ranks' Python, which may be old and have no bindlaunch. Standard input and output are a socket to the
supervisor. The first line on it has the settings, and each further one is a mailbox, a blank and a letter.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

JOB_KEY, HOST_KEY = "bindlaunch/job", "bindlaunch/host"
COORDINATOR = "coordinator"
SKIPPED = b"-"
MAX_LETTER_BYTES = 16 << 20
KNOCK_S, GREETING_S, GAP_S = 0.1, 30.0, 0.25
FOREVER = timedelta(days=20)  # the store counts milliseconds in an int


class Mailbox:
    """Numbered keys with one reader, who deletes them. Only PyTorch 2.8 and later have a queue of their own."""

    def __init__(self, name: str) -> None:
        self._prefix = f"bindlaunch/{name}/"
        self._next = self._stalled_at = 1

    def post(self, store: Any, letter: bytes) -> None:
        while store.compare_set(f"{self._prefix}{store.add(self._prefix, 1)}", "", letter) == SKIPPED:
            pass

    def take(self, store: Any) -> bytes:
        key = f"{self._prefix}{self._next}"
        letter: bytes = store.get(key)
        self._next += 1
        if letter == SKIPPED:
            return self.take(store)
        store.delete_key(key)
        return letter

    def skip_a_gap(self, store: Any) -> None:
        """A node that dies with a number drawn must not hold up the rest. If it was only slow, it draws another."""
        awaited = self._next
        if store.add(self._prefix, 0) >= awaited:
            if awaited == self._stalled_at:
                store.compare_set(f"{self._prefix}{awaited}", "", SKIPPED)
            self._stalled_at = awaited


class Helper:
    def __init__(self, settings: dict[str, Any], orders: queue.Queue[bytes]) -> None:
        self._settings, self._orders = settings, orders
        self._endpoint = (settings["address"], settings["port"])
        self._writing = threading.Lock()
        self.is_connected = False

    def run(self) -> None:
        from torch.distributed import TCPStore  # type: ignore[attr-defined, unused-ignore]

        def connect(host: str = self._endpoint[0], serves: bool = False) -> Any:
            return TCPStore(host, self._endpoint[1], is_master=serves, timeout=FOREVER, wait_for_workers=False)

        server = None
        if self._settings["is_first"] or _is_this_host(self._endpoint[0]):
            with contextlib.suppress(RuntimeError):  # of several launchers on that host, the first gets the port
                server = connect("localhost", serves=True)
        if server:
            server.set(HOST_KEY, self._settings["node"])
            server.set(JOB_KEY, self._settings["job"])
        address = self._knock()
        stranger = threading.Timer(GREETING_S, self._give_up, ("stranger",))
        stranger.start()
        store = connect()
        if store.get(JOB_KEY) != self._settings["job"].encode():
            self._give_up("other job")
        stranger.cancel()
        is_host = store.get(HOST_KEY) == self._settings["node"].encode()  # two nodes may both take themselves for it
        inbox, reader = Mailbox(COORDINATOR if is_host else self._settings["node"]), connect()
        self.is_connected = True
        self._report(["Connected", [is_host, address]])
        self.in_background(self._deliver, inbox, reader)
        if is_host:
            self.in_background(_mind_gaps, inbox, server)
        for order in iter(self._orders.get, b""):
            name, _, letter = order.rstrip().partition(b" ")
            Mailbox(name.decode()).post(store, letter)
        Mailbox(COORDINATOR).post(store, json.dumps([self._settings["node"], "Gone", []]).encode())
        os._exit(0)

    def in_background(self, work: Callable[..., None], *arguments: object) -> None:
        def guarded() -> None:
            try:
                work(*arguments)
            except Exception as error:
                self._give_up("lost" if self.is_connected else "error", str(error).partition("\n")[0])

        threading.Thread(target=guarded, daemon=True).start()

    def _knock(self) -> str:
        """Return our address on the way to the store. PyTorch's own retries pause for many seconds."""
        while True:
            try:
                with socket.create_connection(self._endpoint, 5) as probe:
                    if probe.getsockname() != probe.getpeername():  # TCP lets a socket connect to itself
                        self._report(["Knocking", ["what listens there does not answer"]])
                        return str(probe.getsockname()[0])
            except OSError as error:
                self._report(["Knocking", [error.strerror or str(error)]])
            time.sleep(KNOCK_S)

    def _deliver(self, inbox: Mailbox, store: Any) -> None:
        while True:
            letter = inbox.take(store)
            if len(letter) <= MAX_LETTER_BYTES and b"\n" not in letter:
                self._write(b"+" + letter)

    def _give_up(self, kind: str, detail: str = "") -> None:
        self._report(["Disconnected", [kind, detail]])
        os._exit(1)

    def _report(self, letter: list[object]) -> None:
        self._write(b"!" + json.dumps(["helper", *letter]).encode())

    def _write(self, line: bytes) -> None:
        with self._writing, contextlib.suppress(OSError), open(1, "wb", closefd=False) as supervisor:
            supervisor.write(line + b"\n")


def _mind_gaps(inbox: Mailbox, store: Any) -> None:
    while True:
        time.sleep(GAP_S)
        inbox.skip_a_gap(store)


def _is_this_host(name: str) -> bool:
    if name.partition(".")[0] == socket.gethostname().partition(".")[0]:
        return True
    with contextlib.suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return True
    return False


def main() -> None:
    orders: queue.Queue[bytes] = queue.Queue()
    helper = Helper(json.loads(sys.stdin.buffer.readline()), orders)
    helper.in_background(helper.run)
    with contextlib.suppress(OSError):
        for order in sys.stdin.buffer:
            orders.put(order)
    orders.put(b"")
    time.sleep(1 if helper.is_connected else 0)  # for the farewell, unless the link is down
    os._exit(0)


if __name__ == "__main__":
    main()
