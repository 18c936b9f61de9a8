"""The channel between a job's nodes and its coordinator. ZeroMQ encrypts, frames, reconnects and sends heartbeats.

A connection is a node's membership: when it closes or misses its heartbeats the node is lost, and one that connects
again is a new node. So no message is ever sent twice, and none is missed by a node that still counts.
"""

from __future__ import annotations

import contextlib
import socket
import struct
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import zmq
from zmq.utils import z85

from bindlaunch.job.codec import decode, encode
from bindlaunch.job.events import Lost, NodeEvent, Order
from bindlaunch.launch.keys import Keys
from bindlaunch.launch.loop import Loop

MOST_MESSAGE_BYTES = 16 << 20
RECONNECT_MS, RAREST_RECONNECT_MS = 20, 100
HANDSHAKE_MS = 10_000
LINGER_MS = 2000  # for the last messages to leave
AT_ONCE = 256  # messages, before the loop gets its turn again
PROBE_DELAYS_S = (0.0, 0.01, 0.1, 1.0, 5.0)
MONITOR_EVENT = struct.Struct("=HI")  # its kind, and a descriptor or an error
REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
WRONG_KEY = (zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC, 400)  # for the server's key, and for the client's

# ZeroMQ's two threads hold no lock that a fork of ours would take.
warnings.filterwarnings("ignore", ".* is multi-threaded, use of fork", DeprecationWarning)


class Endpoint:
    """What the two ends have in common."""

    def __init__(self, loop: Loop, kind: int, node_timeout_s: float) -> None:
        self._loop, self._zmq = loop, zmq.Context()
        self._readers: dict[zmq.Socket[bytes], Callable[[list[zmq.Frame]], None]] = {}
        self._socket: zmq.Socket[bytes] = self._zmq.socket(kind)
        self._socket.maxmsgsize, self._socket.sndhwm, self._socket.linger = MOST_MESSAGE_BYTES, 0, LINGER_MS
        self._socket.handshake_ivl = HANDSHAKE_MS
        self._socket.heartbeat_ivl = max(1, round(1000 * min(node_timeout_s / 5, 2)))
        self._socket.heartbeat_timeout = max(1, round(1000 * min(node_timeout_s, 1e6)))

    def close(self) -> None:
        """Deliver what is still to be sent. This blocks for up to two seconds."""
        self._loop.cancel(self._read)
        for each in self._readers:
            self._loop.forget(each.fileno())
        self._readers.clear()
        self._socket.disable_monitor()
        self._zmq.destroy()

    def _listen(self, source: zmq.Socket[bytes], reader: Callable[[list[zmq.Frame]], None]) -> None:
        self._readers[source] = reader
        self._loop.watch(source.fileno(), self._read)
        self._loop.call_later(self._read, 0)

    def _monitor(self, kinds: int, on_event: Callable[[int, int], None]) -> None:
        self._listen(
            self._socket.get_monitor_socket(kinds), lambda frames: on_event(*MONITOR_EVENT.unpack(frames[0].bytes))
        )

    def _read(self) -> None:
        """A socket's descriptor only says that something has changed, so all are read until they are empty."""
        for source, reader in list(self._readers.items()):
            for frames in self._waiting(source):
                reader(frames)

    def _waiting(self, source: zmq.Socket[bytes]) -> Iterator[list[zmq.Frame]]:
        with contextlib.suppress(zmq.Again):
            for _ in range(AT_ONCE):
                yield source.recv_multipart(zmq.NOBLOCK, copy=False)
            self._loop.call_later(self._read, 0)

    def _send(self, *frames: bytes) -> bool:
        """Return whether the other end is connected."""
        if not self._readers:
            return False
        self._loop.call_later(self._read, 0)  # sending can use up the descriptor's notice
        try:
            self._socket.send_multipart(frames, zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        return True


class Server(Endpoint):
    def __init__(
        self,
        loop: Loop,
        keys: Keys,
        listener: socket.socket,
        node_timeout_s: float,
        hear: Callable[[str, NodeEvent | Lost, str], None],
        on_wrong_key: Callable[[], None],
    ) -> None:
        """`hear` gets a node's id, its event and its address."""
        super().__init__(loop, zmq.ROUTER, node_timeout_s)
        self._hear, self._on_wrong_key, self._node_timeout_s = hear, on_wrong_key, node_timeout_s
        self._descriptors: dict[int, set[str]] = {}  # the nodes that are, or were, connected through each
        self.nodes: set[str] = set()
        # CURVE alone admits whoever knows the server's public key. ZeroMQ asks this socket about each client (RFC 27).
        self._client_key, self._gate = z85.decode(zmq.curve_public(_z85(keys.client))), self._zmq.socket(zmq.REP)
        self._gate.bind("inproc://zeromq.zap.01")
        self._listen(self._gate, self._admit)
        self._socket.curve_server, self._socket.curve_secretkey = True, _z85(keys.server)
        self._socket.zap_domain, self._socket.router_mandatory = b"bindlaunch", True
        self._socket.ipv6, self._socket.use_fd = listener.family == socket.AF_INET6, listener.fileno()
        self._listen(self._socket, self._receive)
        self._monitor(zmq.EVENT_DISCONNECTED | REFUSALS, self._on_event)
        self._socket.bind(f"tcp://*:{listener.getsockname()[1]}")
        listener.detach()

    def send(self, nodes: Sequence[str], order: Order) -> None:
        data = encode(order) if nodes else b""
        for node in nodes:
            if not self._send(bytes.fromhex(node), data):
                self._probe(node)

    def _admit(self, request: list[zmq.Frame]) -> None:
        version, number, *_, key = (frame.bytes for frame in request)
        self._gate.send_multipart([version, number, b"200" if key == self._client_key else b"400", b"", b"", b""])

    def _receive(self, frames: list[zmq.Frame]) -> None:
        node, body = frames[0].bytes.hex(), frames[-1]
        if node not in self.nodes:
            self.nodes.add(node)
            self._descriptors.setdefault(int(body.get(zmq.SRCFD)), set()).add(node)
            self._probe(node)  # it may have gone before we knew its descriptor
        with contextlib.suppress(ValueError):
            self._hear(node, decode(body.bytes, NodeEvent), str(body.get("Peer-Address")))

    def _on_event(self, kind: int, value: int) -> None:
        if kind == zmq.EVENT_DISCONNECTED:
            self._descriptors[value] = self._descriptors.get(value, set()) & self.nodes
            for node in self._descriptors[value]:
                self._probe(node)
        elif value in WRONG_KEY:
            self._on_wrong_key()

    def _probe(self, node: str) -> None:
        """Descriptors are reused, so an event is only a hint. A node is lost when ZeroMQ has no route to it.

        That is so a moment after its last message has been read.
        """
        for delay_s in PROBE_DELAYS_S:
            self._loop.call_later(partial(self._check, node), delay_s)

    def _check(self, node: str) -> None:
        if node in self.nodes and self._readers and not self._send(bytes.fromhex(node), b""):
            self.nodes.discard(node)
            text = f"its connection has closed, or was silent for {self._node_timeout_s:g} s (--node-timeout)"
            self._hear(node, Lost(text), "")


class Client(Endpoint):
    def __init__(
        self,
        loop: Loop,
        keys: Keys,
        endpoint: str,
        ipv6: bool,
        node_timeout_s: float,
        hear: Callable[[Order], None],
        on_change: Callable[[bool], None],
    ) -> None:
        """`on_change` is told whether there is a connection now."""
        super().__init__(loop, zmq.DEALER, node_timeout_s)
        self._hear, self._on_change = hear, on_change
        self.is_connected, self.failed_handshakes = False, 0
        self._socket.curve_serverkey = zmq.curve_public(_z85(keys.server))
        self._socket.curve_publickey = zmq.curve_public(_z85(keys.client))
        self._socket.curve_secretkey = _z85(keys.client)
        self._socket.reconnect_ivl, self._socket.reconnect_ivl_max = RECONNECT_MS, RAREST_RECONNECT_MS
        self._socket.connect_timeout = HANDSHAKE_MS // 2  # the kernel's own pauses between tries grow to a minute
        self._socket.ipv6 = ipv6  # it then prefers a name's IPv6 address, and tries no other
        self._listen(self._socket, self._receive)
        self._monitor(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED, self._on_event)
        self._socket.connect(f"tcp://{endpoint}")

    def send(self, event: NodeEvent) -> bool:
        """Return False if the event is too large."""
        data = encode(event)
        if self.is_connected and len(data) < MOST_MESSAGE_BYTES:
            self._send(data)
        return len(data) < MOST_MESSAGE_BYTES

    def close(self) -> None:
        self._socket.linger = LINGER_MS if self.is_connected else 0
        super().close()

    def _receive(self, frames: list[zmq.Frame]) -> None:
        with contextlib.suppress(ValueError):  # a probe is empty
            self._hear(decode(frames[-1].bytes, Order))

    def _on_event(self, kind: int, _: int) -> None:
        if kind == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.is_connected, self.failed_handshakes = True, 0
            return self._on_change(True)
        if not self.is_connected:
            self.failed_handshakes += 1
            return None
        for frames in self._waiting(self._socket):  # the last orders may have come since we looked
            self._receive(frames)
        self.is_connected = False
        return self._on_change(False)


def _z85(key: str) -> bytes:
    encoded: bytes = z85.encode(bytes.fromhex(key))
    return encoded
