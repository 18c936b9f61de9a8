"""The supervisor's side: hear from workers, look for those that cannot speak, and bind them."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from bindlaunch import processes
from bindlaunch.errors import BindlaunchError
from bindlaunch.idlist import whole_number
from bindlaunch.job.local import Exited
from bindlaunch.launch.follow.hook import sitecustomize as hook
from bindlaunch.launch.follow.places import NO_WORKER, THROUGH_PDSH, Places, Signs
from bindlaunch.launch.follow.wire import MOST_BYTES, WHO, fields_of, listing
from bindlaunch.launch.observer import Context, Observer, Seen
from bindlaunch.launch.workers import Worker
from bindlaunch.messages import encoded
from bindlaunch.notes import Message, warning
from bindlaunch.policies.plan import Following, RankPlan
from bindlaunch.system import kernel
from bindlaunch.system.binding import bind_threads
from bindlaunch.topology.probe import open_source
from bindlaunch.topology.vendors import VENDORS

FIRST_LOOK_S, RAREST_LOOK_S = 0.5, 30.0
FIRST_DRIVER_LOOK_S = 2.0  # asking a driver can cost a second, and no worker has opened a device sooner


class Followed(NamedTuple):
    place: RankPlan
    rank: int  # in the whole job, if its variables say so
    start_ticks: int
    has_spoken: bool  # for itself; a shell around it may have been found before
    has_chosen: bool = False


class Follower(Observer):
    def __init__(self, context: Context, following: Following) -> None:
        self._following, self._loop, self._say = following, context.loop, context.output.say
        self._forks, self._tree, self._target = context.forks, context.tree, context.spec.plan.ranks[0]
        self._env = env = {**context.workers.inherited, **self._target.env}
        loop, context.workers.followed = context.loop, self._as_ranks
        self._places = Places(following, env)
        self._sign_variables = ("LOCAL_RANK", *self._places.variables)
        self._workers: dict[int, Followed] = {}
        self._named: set[int] = set()
        self._pause_s = FIRST_LOOK_S
        self._is_asking_driver = False
        self._owes_a_word = True  # until a worker is found, or we have said that none is
        self._name = f"bindlaunch-follow-{os.urandom(8).hex()}"
        self._server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._server.bind("\0" + self._name)
        self._server.listen(socket.SOMAXCONN)
        loop.watch(self._server.fileno(), self._accept)

    def variables(self, rank: RankPlan) -> Mapping[str, str]:
        """They make the target's Pythons report here."""
        self._pause_s = FIRST_LOOK_S
        self._loop.call_later(self._look, self._pause_s)
        return {
            hook.FOLLOW: " ".join([self._name, *self._sign_variables]),
            hook.PLACED_BY: self._placed_by(self._env),
            "PYTHONPATH": os.pathsep.join(filter(None, (os.path.dirname(hook.__file__), self._env.get("PYTHONPATH")))),
        }

    def see(self, record: Seen) -> None:
        if isinstance(record, Exited):
            self._loop.cancel(self._look)
            self._say_unbound(NO_WORKER)

    def _say_unbound(self, note: Message) -> None:
        if self._owes_a_word and not self._named:
            self._say(note)
        self._owes_a_word = False

    def workers(self) -> dict[int, Followed]:
        """Return those that are alive, by pid."""
        self._workers = {pid: each for pid, each in self._workers.items() if _start_ticks(pid) == each.start_ticks}
        return self._workers

    def _as_ranks(self) -> list[Worker]:
        ranks = sorted(self.workers().items(), key=lambda pair: pair[1].rank)
        return [Worker(each.place._replace(rank=each.rank, argv=self._target.argv), pid) for pid, each in ranks]

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            channel, _ = self._server.accept()
            channel.setblocking(False)
            self._loop.watch(channel.fileno(), partial(self._answer, channel))

    def _answer(self, channel: socket.socket) -> None:
        self._loop.forget(channel.fileno())
        with channel, contextlib.suppress(OSError):
            pid, user, _ = struct.unpack("3i", channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            question = channel.recv(MOST_BYTES)
            if question == WHO and user in (0, os.getuid()):
                channel.send(listing({pid: (each.rank, each.place) for pid, each in self.workers().items()}))
            elif os.getpid() in processes.ancestors(pid):
                channel.send(_orders(self._bind(pid, fields_of(question), has_spoken=True), self._following))

    def _bind(self, pid: int, facts: Mapping[str, str], has_spoken: bool) -> RankPlan | None:
        known, above = self.workers(), set(processes.ancestors(pid))
        signs = self._signs_in(facts)
        try:
            place = self._places.of(signs)
            if not place or any(each.place == place and each.has_spoken for up, each in known.items() if up in above):
                return None
            if pid in known and known[pid].has_chosen:
                if place != known[pid].place:
                    self._name_once(pid, warning("it uses several devices, and stays next to the first"))
                return None
            bind_threads(pid, place.cpus)
        except BindlaunchError as error:
            self._name_once(pid, warning(f"it is left alone, as {error.message.text}", remedy=error.message.remedy))
            return None
        self._owes_a_word = False
        self._workers = {up: each for up, each in known.items() if up not in above or each.has_spoken}
        rank = whole_number(facts.get("RANK")) if facts.get("LOCAL_RANK") else None
        if start_ticks := _start_ticks(pid):
            self._workers[pid] = Followed(
                place, place.local_rank if rank is None else rank, start_ticks, has_spoken, signs.chosen is not None
            )
        return place

    def _signs_in(self, facts: Mapping[str, str]) -> Signs:
        local_rank = facts.get("LOCAL_RANK") if facts.get("LOCAL_RANK") != self._env.get("LOCAL_RANK") else None
        return Signs(
            number=whole_number(facts.get("index") or local_rank),
            siblings=whole_number(next(filter(None, map(facts.get, hook.COUNTS)), None)),
            world=whole_number(facts.get("WORLD_SIZE")),
            chosen=whole_number(facts.get("device")),
            visible=self._places.visible(facts),
            address=facts.get("address"),
        )

    def _name_once(self, pid: int, note: Message) -> None:
        if pid not in self._named:
            self._named.add(pid)
            self._say(note.about(f"worker {processes.read(pid, 'comm').strip()} (pid {pid})"))

    def _placed_by(self, env: Mapping[str, str]) -> str:
        return " ".join(env.get(name, "") for name in self._sign_variables)

    def _look(self) -> None:
        """Programs that are not Python, or that run it with -I or -E, do not report."""
        known = self.workers()
        wrappers = {above for pid in known for above in processes.ancestors(pid)}
        for process in processes.descendants(os.getpid(), {*known, *self._tree.own}):  # parents first
            if process.name == "pdsh":
                self._say_unbound(THROUGH_PDSH)
            env = {} if process.pid in wrappers else processes.environment(process.pid)
            is_new = hook.FOLLOW in env and self._placed_by(env) != self._placed_by(self._env)
            if is_new and self.workers().keys().isdisjoint(processes.ancestors(process.pid)):
                self._bind(process.pid, env, has_spoken=False)
        devices = self._following.area.devices
        if len(self.workers()) < len(devices) and self._pause_s >= FIRST_DRIVER_LOOK_S and not self._is_asking_driver:
            self._loop.start(self._ask_driver(devices[0].vendor))
        self._pause_s = min(2 * self._pause_s, RAREST_LOOK_S)
        self._loop.call_later(self._look, self._pause_s)

    async def _ask_driver(self, vendor: str) -> None:
        """A fork asks which device each process uses, because a driver can take seconds, or hang."""
        if not (users := next(each.users for each in VENDORS if each.name == vendor)):
            return

        def ask() -> dict[int, str]:
            # Workers often leave a stray context on device 0, so the device with most of their memory counts.
            uses = sorted(users(open_source(self._following.options.machine.topology)), key=lambda use: use[2])
            return {pid: address for pid, address, _ in uses}

        self._is_asking_driver, addresses = True, None
        with contextlib.suppress(BindlaunchError):
            addresses = await self._forks.call(ask, Mapping[int, str], unless=lambda: not self._tree.running)
        self._is_asking_driver = False
        known = self.workers()
        for process in processes.descendants(os.getpid()):
            if process.pid not in known and (address := (addresses or {}).get(process.pid)):
                self._bind(process.pid, {"address": address}, has_spoken=False)


def _start_ticks(pid: int) -> int | None:
    process = processes.describe(pid)
    return process.start_ticks if process and process.state != "Z" else None


def _orders(place: RankPlan | None, following: Following) -> bytes:
    if not place:
        return b""
    # With one NUMA node a policy changes nothing, and the worker is spared the import of ctypes.
    is_needed = len(following.area.nodes) > 1 and following.workers[0].memory.policy != "off"
    call = kernel.memory_policy_words(*place.memory) if is_needed and place.memory.policy != "off" else []
    return encoded("\0".join([" ".join(map(str, call)), *(f"{name}={value}" for name, value in place.env.items())]))
