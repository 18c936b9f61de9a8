"""The link of a node that joins others. The first to listen on the master's host runs the coordinator."""

import contextlib
import errno
import ipaddress
import os
import re
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, Optional

from bindlaunch.context.model import MAX_LOCAL_RANKS, Master
from bindlaunch.control.node import RELAYED
from bindlaunch.environment.commands import renumbered
from bindlaunch.errors import BindlaunchError, LaunchError
from bindlaunch.job import events
from bindlaunch.job.events import JobEnded, Lost, NodeEvent, Offer
from bindlaunch.job.local import Connection
from bindlaunch.job.spec import Joining
from bindlaunch.launch.channel import MOST_MESSAGE_BYTES, Client, Server
from bindlaunch.launch.coordination import LocalLink
from bindlaunch.launch.keys import Keys, job_keys
from bindlaunch.launch.observer import Context
from bindlaunch.notes import warning
from bindlaunch.options.supervision import KEY_VARIABLE
from bindlaunch.planning.spec import ADDRESS
from bindlaunch.policies.plan import Plan, Variables
from bindlaunch.system.network import claim_port, resolved

KNOCK_EVERY_S, KNOCK_S = 1.0, 3.0
STRANGER_S = 30.0  # a proxy may accept connections for a first node that has yet to start
HEAD_START_S = 5.0
FAREWELL_S = 3.0  # for the other nodes to hang up
Answer = Literal["greeting", "other", "refused", "none"]


class Preparation(NamedTuple):
    keys: Keys
    is_on_its_host: bool  # the coordinator's
    name_is_loopback: bool  # this host's own, as in Debian's /etc/hosts
    may_need_ipv6: bool  # to reach the coordinator


class JoinedLink:
    def __init__(self, context: Context, joining: Joining) -> None:
        self._context, self._loop, self._joining = context, context.loop, joining
        self._local: Optional[LocalLink] = None
        self._server: Optional[Server] = None
        self._client: Optional[Client] = None
        self._name_is_loopback = self._has_named_wrong_key = self._is_closed = False

    def open(self) -> None:
        self._loop.start(self._connect())

    def send(self, event: NodeEvent) -> None:
        if isinstance(event, Offer):
            event = event._replace(port=claim_port() or 0)
        if self._local:
            self._local.send(self._with_address(event, ""))
        elif self._client and not self._client.send(event):
            self._context.output.say(warning(f"this node's report exceeds {MOST_MESSAGE_BYTES >> 20} MiB, and is cut"))
            self._client.send(_cut(event))

    async def plan_for(self, start: events.Start) -> Plan:
        context, plan = self._context, self._context.spec.plan
        if not plan.recipe or plan.following:  # a followed target numbers its workers itself
            return plan
        job, master, inherited = plan.recipe.job, Master(start.address, start.port), context.workers.inherited
        if plan.recipe.options.ascend.msrun:
            master = master._replace(ip=await self._call(partial(_address_for_others, start), Optional[str]))
        if not job.table:
            ranks = tuple(range(start.first_rank, start.first_rank + len(job.ranks)))
            job = job._replace(ranks=ranks, world_size=start.world_size, nnodes=start.nnodes, node_rank=start.node_rank)
        plan = renumbered(plan, plan.recipe, job._replace(master=master), inherited)
        # gloo listens at the address of this host's name, which the other nodes could not reach.
        needs_it = self._name_is_loopback and start.neighbour and "GLOO_SOCKET_IFNAME" not in inherited
        if needs_it and (interface := await self._call(partial(_interface_to, start.neighbour), Optional[str])):
            with_it = (Variables({"GLOO_SOCKET_IFNAME": interface, **rank.env}) for rank in plan.ranks)
            plan = plan._replace(ranks=tuple(rank._replace(env=env) for rank, env in zip(plan.ranks, with_it)))
        return plan

    async def close(self, ended: JobEnded) -> None:
        self._is_closed = True
        if self._local and (server := self._server):
            await self._local.close(ended)
            await self._loop.until(lambda: not server.nodes, FAREWELL_S)
        for endpoint in filter(None, (self._server, self._client)):
            endpoint.close()

    async def _call(self, work: Callable[[], object], kind: object) -> Optional[str]:
        result: Optional[str] = await self._context.forks.call(work, kind, unless=self._context.is_stopping)
        return result

    async def _connect(self) -> None:
        context, joining = self._context, self._joining
        try:
            prepared: Optional[Preparation] = await context.forks.call(partial(_prepare, joining), Preparation)
            if not prepared:
                raise LaunchError("cannot start a process to read the job's key", remedy="see `ulimit -a`")
            if prepared.is_on_its_host and context.spec.offer.number:
                await self._let_node_0_go_first()
            is_first = context.spec.rules.terms.is_numbered and context.spec.offer.number == 0
            listener = _listener(joining.port) if is_first or prepared.is_on_its_host else None
        except BindlaunchError as error:
            return context.hear(Connection("failed", str(error)))
        if listener and not prepared.is_on_its_host and not await self._is_reached(listener):
            listener.close()
            listener = None
        if self._is_closed:
            return None
        keys, timeout_s, self._name_is_loopback = prepared.keys, joining.node_timeout_s, prepared.name_is_loopback
        if listener:
            self._server = Server(
                self._loop, keys, listener, timeout_s, self._from_node, partial(self._wrong_key, keys)
            )
            self._local = LocalLink(context, self._server.send)
            return self._local.open()
        endpoint, ipv6 = joining.endpoint, prepared.may_need_ipv6
        self._client = Client(self._loop, keys, endpoint, ipv6, timeout_s, context.hear, self._on_change)
        return await self._find_obstacles(self._client, prepared)

    async def _let_node_0_go_first(self) -> None:
        """It may be on this host too. Users expect that a job can outlive the loss of any other node."""
        deadline = time.monotonic() + HEAD_START_S
        while claim_port(self._joining.port) and time.monotonic() < deadline and not self._is_closed:
            await self._loop.sleep(0.02)

    async def _is_reached(self, listener: socket.socket) -> bool:
        """We are node 0, but the master's address is none of ours. It may lead here, as a service's does, or not."""
        knock, callers = partial(_knock, self._joining), list[bool]()
        self._loop.watch(listener.fileno(), lambda: callers.append(True))
        while not (callers or self._is_closed):
            answer = await self._context.forks.call(knock, tuple[Answer, str], unless=lambda: callers)
            if answer and answer[0] == "greeting":
                break
            await self._loop.until(lambda: callers, KNOCK_EVERY_S)
        self._loop.forget(listener.fileno())
        return bool(callers)

    def _from_node(self, node: str, event: "NodeEvent | Lost", address: str) -> None:
        if self._local and _is_possible(event):
            self._local.receive(node, event if isinstance(event, Lost) else self._with_address(event, address))

    def _with_address(self, event: NodeEvent, seen_at: str) -> NodeEvent:
        """A node on the coordinator's host goes by the name that all know."""
        if not isinstance(event, Offer) or event.address:
            return event
        address = seen_at.removeprefix("::ffff:")
        return event._replace(address=address if address and not _is_loopback(address) else self._joining.address)

    def _wrong_key(self, keys: Keys) -> None:
        """Once the job runs, a stranger is of no interest to it."""
        if not (self._has_named_wrong_key or self._context.workers.all):
            self._has_named_wrong_key = True
            text = "a launcher was refused, since it has another key or belongs to another job"
            self._context.output.say(
                warning(text, remedy=f"if it is one of this job's, {_same_key(keys, 'NODE', True)}")
            )

    def _on_change(self, is_connected: bool) -> None:
        text = "" if is_connected else f"lost the first node, at {self._joining.endpoint}"
        self._context.hear(Connection("up" if is_connected else "down", text))

    async def _find_obstacles(self, client: Client, prepared: Preparation) -> None:
        """ZeroMQ tries again and again, and does not say why it fails. So a plain connection looks, now and then."""
        joining, was_connected, stranger_since = self._joining, False, None
        while True:
            await self._loop.until(lambda: not client.is_connected)
            if await self._loop.until(lambda: client.is_connected, KNOCK_EVERY_S):
                was_connected = True
                continue
            result = await self._context.forks.call(partial(_knock, joining), tuple[Answer, str])
            if self._is_closed:
                return None
            answer, obstacle = result or ("none", "")
            stranger_since = (stranger_since or time.monotonic()) if answer == "other" else None
            if client.is_connected:
                was_connected = True
            elif answer == "greeting" and client.failed_handshakes > 2:
                text = f"{joining.endpoint} is taken by another job, or this node has another key than the first"
                way_out = f"if it is this job, {_same_key(prepared.keys, joining.address, False)}"
                return self._fail(f"{text}; for a job of its own, choose another port; {way_out}")
            elif stranger_since and (prepared.is_on_its_host or time.monotonic() > stranger_since + STRANGER_S):
                return self._fail(f"{joining.endpoint} is in use by another program; choose another port for this job")
            elif answer == "refused" and was_connected:
                return self._fail("the first node's launcher has gone, so the job ends")
            else:
                self._context.hear(Connection("down", obstacle))

    def _fail(self, text: str) -> None:
        self._context.hear(Connection("failed", text))


def _is_possible(event: "NodeEvent | Lost") -> bool:
    """The codec has checked the types. These values go on into system calls."""
    if isinstance(event, Offer):
        is_address = not event.address or re.fullmatch(ADDRESS, event.address)
        return bool(is_address) and event.port in range(1 << 16) and event.ranks in range(1, MAX_LOCAL_RANKS + 1)
    if isinstance(event, (events.Failed, events.Ended)):
        return all((each.status or 0) in range(256) for each in event.endings)
    if isinstance(event, events.Leaving):
        return event.status in range(256)
    return not isinstance(event, events.Signal) or event.number in RELAYED


def _cut(event: NodeEvent) -> NodeEvent:
    if isinstance(event, (events.Failed, events.Ended)):
        return event._replace(endings=[each._replace(exception=None, last_lines=()) for each in event.endings])
    return event._replace(views=()) if isinstance(event, events.Stacks) else event


def _same_key(keys: Keys, other: str, is_first: bool) -> str:
    same_job = "and the same target or --rdzv-id"
    if keys.source in ("", KEY_VARIABLE):
        return f"give all nodes the same {KEY_VARIABLE}, {same_job}"
    ends = (keys.source, f"{other}:.config/bindlaunch/key")
    return f"give all nodes one key, with `scp -p {' '.join(ends if is_first else reversed(ends))}`, {same_job}"


def _listener(port: int) -> Optional[socket.socket]:
    """Return nothing if the port is taken, as it is for all but one of several launchers on a host."""
    try:
        if socket.has_dualstack_ipv6():
            listener = socket.create_server(("", port), family=socket.AF_INET6, backlog=4096, dualstack_ipv6=True)
        else:
            listener = socket.create_server(("", port), backlog=4096)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return None
        raise LaunchError(
            f"cannot listen on port {port}: {os.strerror(error.errno or 0)}", remedy="choose another"
        ) from None
    listener.setblocking(False)
    return listener


# These may block, so a fork calls them.


def _prepare(joining: Joining) -> Preparation:
    own, first = _addresses(os.uname().nodename), _addresses(joining.address)
    may_need_ipv6 = all(":" in each for each in first) and socket.has_dualstack_ipv6()
    return Preparation(job_keys(joining), any(map(_is_ours, first)), all(map(_is_loopback, own)), may_need_ipv6)


def _addresses(host: str) -> list[str]:
    try:
        return [str(each[4][0]) for each in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def _is_ours(address: str) -> bool:
    with contextlib.suppress(OSError), socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        probe.bind((address, 0))
        return _is_loopback(address) or _address_toward(address) == address  # a host may allow any address in bind
    return False


def _address_toward(host: str) -> Optional[str]:
    """Return our own on the route to the host. No packet is sent."""
    for address in _addresses(host):
        with contextlib.suppress(OSError), socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
            probe.connect((address, 1))
            return str(probe.getsockname()[0])
    return None


def _interface_to(host: str) -> Optional[str]:
    import psutil

    own = _address_toward(host)
    names = (name for name, addresses in psutil.net_if_addrs().items() if own in [each.address for each in addresses])
    return next(names, None) if own and not _is_loopback(own) else None


def _address_for_others(start: events.Start) -> str:
    """Return the master's address as a number, and not the loopback that its name may mean on its own host."""
    address = resolved(start.address)
    return (_is_loopback(address) and start.neighbour and _address_toward(start.neighbour)) or address


def _knock(joining: Joining) -> tuple[Answer, str]:
    """Return what answers at the coordinator's port, and the obstacle in words."""
    try:
        with socket.create_connection((joining.address, joining.port), KNOCK_S) as probe:
            probe.settimeout(KNOCK_S / 2)
            with contextlib.suppress(OSError):
                if probe.recv(1) == b"\xff":  # as ZeroMQ's greeting begins
                    return "greeting", ""
            return "other", "what listens there does not answer"
    except OSError as error:
        return "refused" if isinstance(error, ConnectionRefusedError) else "none", error.strerror or str(error)


def _family(address: str) -> int:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback
