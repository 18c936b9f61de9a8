"""The parent's first part: choose the libraries and load them, starting again without any that prove unsafe."""

from __future__ import annotations

import gc
import json
import os
import signal
import socket
import sys
from functools import partial
from typing import NoReturn

from . import rank
from .cache import Cache, Learned
from .learning import Learner
from .leaving import leave_quickly
from .loading import Loader
from .origins import Origins
from .protocol import ORDERS, PER_RANK, Document, send
from .script import Script
from .server import Server

# What a library imports only when it is first used: every optimizer of PyTorch brings in its compiler.
LOADED_LATER = {"torch": "torch._dynamo", "numpy": "numpy.random"}
MOST_PASSES = 8
Variables = dict[bytes, bytes]


class Refusal(Exception):
    """Its text says why the ranks have to start cold."""


def main(early: set[str]) -> None:
    """Return in each rank, and nowhere else. `early` are the modules that Python had loaded before us."""
    gc.disable()
    hooked = rank.shown_variables()
    orders, env = json.loads(os.environ[ORDERS]), dict(hooked)
    for each in (env, os.environb):
        del each[ORDERS.encode()]
        _, had_one, each[b"PYTHONPATH"] = each[b"PYTHONPATH"].partition(b":")
        if not had_one:
            del each[b"PYTHONPATH"]
    channel = socket.socket(fileno=orders["channel"])
    channel.set_inheritable(False)
    try:
        server = _prepare(channel, orders, early, env, hooked)
    except Refusal as refusal:
        _refuse(channel, str(refusal))
    except Exception as error:
        _refuse(channel, f"the warm parent failed with {type(error).__name__}: {error}")
    server.serve()
    gc.enable()


def _prepare(channel: socket.socket, orders: Document, early: set[str], env: Variables, hooked: Variables) -> Server:
    """`env` has the job's variables, and `hooked` those with which we were started."""

    def is_varying(name: str) -> bool:
        return bool(PER_RANK.fullmatch(name)) or name in orders["varying"]

    words = rank.read_own("cmdline").split(b"\0")[:-1]
    _show_as_the_parent(words[-1], env, orders["rank_variables"])
    origins = Origins(program := os.fsdecode(words[-1]))
    script = Script(program, origins, is_varying)
    _require_a_clean_start(origins, early)
    cache = Cache(script.identity, orders["varying"], orders["preload"])
    learned, before = cache.read(), set(sys.modules)
    unsafe = {**learned.unsafe, **orders["unsafe"]}
    loader = Loader(origins.is_own, is_varying, unsafe)
    _load(script, loader, [*orders["preload"], *learned.modules], learned.variables)
    loaded = origins.libraries_since(before)
    if loader.unsafe != unsafe:
        if orders["pass"] == MOST_PASSES:
            raise Refusal(f"their libraries are still not safe to share after {MOST_PASSES} tries")
        cache.add(Learned(list(loaded), [], loader.unsafe))  # what an unsafe library imports may well be safe
        again = json.dumps({**orders, "unsafe": loader.unsafe, "pass": orders["pass"] + 1})
        _start_again(words, {**hooked, ORDERS.encode(): again.encode()}, channel)
    for name in [name for name in sys.modules if name.startswith(__package__)]:
        del sys.modules[name]
    os.sched_setaffinity(0, orders["cpus"])
    leave_quickly()
    server = Server(channel, words, env, partial(Learner, cache, origins, script.settings))
    send(channel, _report(script, loader, loaded, orders["preload"]))
    return server


def _show_as_the_parent(program: bytes, env: Variables, rank_variables: list[str]) -> None:
    """Without a rank's variables, nobody takes us for one."""
    shown = {name: value for name, value in env.items() if os.fsdecode(name) not in rank_variables}
    try:
        rank.show_as([b"bindlaunch: warm parent of", program], shown)
    except OSError as error:
        raise Refusal(f"this kernel does not let a fork show its own command line ({error.strerror})") from None


def _require_a_clean_start(origins: Origins, early: set[str]) -> None:
    if len(os.listdir("/proc/self/task")) > 1:
        raise Refusal("their Python starts a thread before the script, from a .pth file or sitecustomize")
    if hiding := sorted(filter(origins.is_own, {name.partition(".")[0] for name in sys.modules} - early)):
        raise Refusal(f"your own module {hiding[0]} hides one of the standard library")


def _load(script: Script, loader: Loader, later: list[str], set_by_ranks: list[str]) -> None:
    """Import each library with the variables that the script would have set by then, and then take those back."""
    original = {name: os.environ.get(name) for name in script.settings}

    def load(step: str, settings: dict[str, str | None], unknown: set[str]) -> None:
        os.environ.update({name: value for name, value in settings.items() if value is not None})
        loader.load(step, unknown | {name for name, value in settings.items() if value is None})

    uncertain = {*script.set_later, *set_by_ranks}
    with loader.watching():
        for step, settings in script.imports.items():
            load(step, settings, set())
            if step.partition(":")[0] not in sys.modules:  # then its own imports come before the later settings
                uncertain.update(name for name, _ in script.settings.items() - settings.items())
        for step in [] if script.is_cut_short else later:
            load(step, script.settings, uncertain)
        for library, step in {} if script.is_cut_short else LOADED_LATER.items():
            if library in sys.modules:
                load(step, script.settings, uncertain)
    for name, value in original.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})


def _report(script: Script, loader: Loader, loaded: dict[str, str], preload: list[str]) -> Document:
    left = {name: reason for name, reason in loader.unsafe.items() if name not in sys.modules}
    missed = {name: left.get(name, "is not an installed library") for name in preload if name not in sys.modules}
    return {
        "packages": sorted(name for name, file in loaded.items() if "." not in name and "-packages/" in file),
        "count": len(loaded),
        # Between a package and the culprit deep within it lies a chain of modules that nobody needs to hear of.
        "left": {
            name: why for name, why in left.items() if "." not in name or why.removeprefix("imports ") not in left
        },
        "missed": {} if script.is_cut_short else missed,
        "obstacle": script.obstacle if script.is_cut_short else None,
        "read": sorted(loader.read),
    }


def _refuse(channel: socket.socket, reason: str) -> NoReturn:
    send(channel, {"refusal": reason})
    os._exit(0)


def _start_again(words: list[bytes], env: Variables, channel: socket.socket) -> NoReturn:
    for stream in (1, 2):
        os.ftruncate(stream, 0)
        os.lseek(stream, 0, os.SEEK_SET)
    for child in rank.read_own(f"task/{os.getpid()}/children").split():
        os.kill(int(child), signal.SIGKILL)
        os.waitpid(int(child), 0)
    channel.set_inheritable(True)
    os.execve(sys.executable, words, env)
