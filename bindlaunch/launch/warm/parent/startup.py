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
from .cache import Cache
from .learning import Learner
from .leaving import leave_quickly
from .loading import Loader
from .protocol import ORDERS, PER_RANK, Document, send
from .script import Script
from .server import Server

# What a library imports only when it is first used: every optimizer of PyTorch brings in its compiler.
LOADED_LATER = {"torch": "torch._dynamo", "numpy": "numpy.random"}
MOST_PASSES = 8


def main(early: set[str]) -> None:
    """Return in each rank, and nowhere else. `early` are the modules that Python had loaded before us."""
    gc.disable()
    words = rank.own("cmdline").split(b"\0")[:-1]
    hooked = rank.shown_variables()
    orders, env = json.loads(os.environ[ORDERS]), dict(hooked)
    for each in (env, os.environb):
        del each[ORDERS.encode()]
        _, had_one, each[b"PYTHONPATH"] = each[b"PYTHONPATH"].partition(b":")
        if not had_one:
            del each[b"PYTHONPATH"]
    channel = socket.socket(fileno=orders["channel"])
    channel.set_inheritable(False)

    def is_varying(name: str) -> bool:
        return bool(PER_RANK.fullmatch(name)) or name in orders["varying"]

    try:  # without a rank's variables, so that nobody takes us for one
        rank.show_as(
            [b"bindlaunch: warm parent of", words[-1]], {n: env[n] for n in env if os.fsdecode(n) not in orders["own"]}
        )
    except OSError as error:
        _refuse(channel, f"this kernel does not let a fork show its own command line ({error.strerror})")
    if len(os.listdir("/proc/self/task")) > 1:
        _refuse(channel, "their Python starts a thread before the script, from a .pth file or sitecustomize")
    script, before = Script(os.fsdecode(words[-1]), is_varying), set(sys.modules)
    for name in filter(script.is_own, {name.partition(".")[0] for name in before} - early):
        _refuse(channel, f"your own module {name} hides one of the standard library")
    cache = Cache(script.identity, orders["varying"], orders["preload"])
    learned, variables, unsafe = cache.read()
    unsafe.update(orders["unsafe"])
    loader = Loader(script.is_own, is_varying, unsafe)
    _load(script, loader, [*orders["preload"], *learned], variables)
    loaded = [
        name for name, module in sys.modules.copy().items() if name not in before and script.is_library(name, module)
    ]
    if loader.unsafe != unsafe:
        if orders["pass"] == MOST_PASSES:
            _refuse(channel, f"their libraries are still not safe to share after {MOST_PASSES} tries")
        cache.add(loaded, [], loader.unsafe)  # what an unsafe library imports may well be safe
        hooked[ORDERS.encode()] = json.dumps({**orders, "unsafe": loader.unsafe, "pass": orders["pass"] + 1}).encode()
        _start_again(words, hooked, channel)
    for name in [name for name in sys.modules if name.startswith(__package__)]:
        del sys.modules[name]
    os.sched_setaffinity(0, orders["cpus"])
    leave_quickly()
    server = Server(channel, words, env, partial(Learner, cache, script))
    send(channel, _report(script, loader, loaded, orders["preload"]))
    server.serve()
    gc.enable()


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


def _report(script: Script, loader: Loader, loaded: list[str], preload: list[str]) -> Document:
    left = {name: reason for name, reason in loader.unsafe.items() if name not in sys.modules}
    missed = {name: left.get(name, "is not an installed library") for name in preload if name not in sys.modules}
    return {
        "packages": sorted(
            name for name in loaded if "." not in name and "-packages/" in str(sys.modules[name].__file__)
        ),
        "count": len(loaded),
        # Between a package and the culprit deep within it lies a chain of modules that nobody needs to hear of.
        "left": {
            name: why for name, why in left.items() if "." not in name or why.removeprefix("imports ") not in left
        },
        "missed": {} if script.is_cut_short else missed,
        "obstacle": script.obstacle if script.is_cut_short else "",
        "read": sorted(loader.read),
    }


def _refuse(channel: socket.socket, reason: str) -> NoReturn:
    send(channel, {"refusal": reason})
    os._exit(0)


def _start_again(words: list[bytes], env: dict[bytes, bytes], channel: socket.socket) -> NoReturn:
    for stream in (1, 2):
        os.ftruncate(stream, 0)
        os.lseek(stream, 0, os.SEEK_SET)
    for child in rank.own(f"task/{os.getpid()}/children").split():
        os.kill(int(child), signal.SIGKILL)
        os.waitpid(int(child), 0)
    channel.set_inheritable(True)
    os.execve(sys.executable, words, env)
