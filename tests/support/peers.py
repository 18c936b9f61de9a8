"""Simulated nodes: sockets that speak to a real coordinator as launchers do, and say whatever they are told to."""

import contextlib
import os
from unittest import mock

import zmq
from zmq.utils import z85

from bindlaunch.job.codec import decode, encode
from bindlaunch.job.events import Order
from bindlaunch.job.spec import Joining
from bindlaunch.launch.keys import job_keys
from tests.support.running import PATIENCE_S


class Peers(contextlib.AbstractContextManager):
    def __init__(self, endpoint, secret, identity, count=1, has_client_key=True):
        with mock.patch.dict(os.environ, BINDLAUNCH_KEY=secret):
            keys = job_keys(Joining("", 0, identity, None, 0))
        server, client = (z85.encode(bytes.fromhex(key)) for key in keys[:2])
        client = client if has_client_key else zmq.curve_keypair()[1]
        self._context = zmq.Context()
        self._context.max_sockets, self._context.linger, self._context.rcvtimeo = count + 8, 0, PATIENCE_S * 1000
        self._context.curve_serverkey, self._context.curve_publickey = map(zmq.curve_public, (server, client))
        self._context.curve_secretkey = client
        self.sockets = [self._context.socket(zmq.DEALER) for _ in range(count)]
        self.monitor = self.sockets[0].get_monitor_socket()
        for socket in self.sockets:
            socket.connect(f"tcp://{endpoint}")

    def __exit__(self, *error):
        self._context.destroy(0)

    def send(self, event_of):
        """`event_of` gets a peer's place."""
        for place, socket in enumerate(self.sockets):
            socket.send(encode(event_of(place)))

    def expect(self, kind):
        """Return each peer's next order of this kind."""
        orders = [(decode(data, Order) for data in iter(socket.recv, None) if data) for socket in self.sockets]
        return [next(order for order in each if isinstance(order, kind)) for each in orders]
