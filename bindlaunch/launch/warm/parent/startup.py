"""The parent's first part: choose the libraries and load them, starting again without any that proves unsafe."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import re
import signal
import socket
import sys
from collections.abc import Iterator
from typing import NoReturn

from . import rank
from .hidden import COMPILER, LISTED, Compiler, Finder, Library, take_printed
from .protocol import ORDERS, PER_RANK, Document, send
from .script import beginning, is_installed, is_own, origin, search_path
from .server import Server
from .shortcuts import take_shortcuts
from .watch import COMPUTING, PRELOADED, Unsafe, Watch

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
    words = rank.read_own("cmdline").split(b"\0")[:-1]
    try:
        _show_as_the_parent(words[-1], env, orders["rank_variables"])
        loaded = Loaded(os.fsdecode(words[-1]), orders, early)
        os.sched_setaffinity(0, orders["cpus"])
        server = Server(channel, words, env, loaded.staleness)
        finder = loaded.hide(server)
    except Unsafe:
        _start_again(words, {**hooked, ORDERS.encode(): json.dumps(orders).encode()}, channel)
    except Refusal as refusal:
        _refuse(channel, str(refusal))
    except Exception as error:
        _refuse(channel, f"the warm parent failed with {type(error).__name__}: {error}")
    send(channel, loaded.report)
    server.serve()
    finder.hold_output()
    for stream, text in zip((sys.stdout, sys.stderr), loaded.printed):
        stream.write(os.fsdecode(text))
    gc.enable()


class Loaded:
    """All that the parent loads. What proves unsafe is added to the orders, with the reason, before `Unsafe`."""

    def __init__(self, program: str, orders: Document, early: set[str]) -> None:
        self._program, self._orders, self._path = program, orders, search_path(program)
        self._unsafe: dict[str, str] = orders.setdefault("unsafe", {})
        self._asked_for = {name.partition(".")[0] for name in orders["preload"]}
        self._read: set[str] = set()
        self._origins = {name: origin(name, self._path) for name in _packages() - early - {__package__}}
        if len(os.listdir("/proc/self/task")) > 1:
            raise Refusal("their Python starts a thread before the script, from a .pth file or sitecustomize")
        if hiding := sorted(name for name, place in self._origins.items() if is_own(place)):
            raise Refusal(f"your own module {hiding[0]} hides one of the standard library")
        self._beginning, known = beginning(program, self._path), set(sys.modules)
        path, sys.path[:] = sys.path[:], self._path
        self._load_first()
        self.printed = [take_printed(stream, 0) for stream in (1, 2)]
        self._hidden = list(self._load_hidden())
        sys.path[:] = path
        files = {name: _file(module) for name, module in sys.modules.items() if name not in known}
        # One string, since to go through many old objects would copy their pages at each start.
        self._files = "\0".join(file for file in files.values() if file and not is_own(file))
        self._on_disk = "\0".join(self._describe_disk())
        self.report = {
            "packages": sorted(name for name, file in files.items() if "." not in name and is_installed(file)),
            "count": sum(map(bool, files.values())),
            "left": self._unsafe,
            "wanted": ["torch", *orders["preload"]],
            "obstacle": "" if "torch" in sys.modules else self._beginning.obstacle,
            "read": sorted(self._read),
        }

    def _load_first(self) -> None:
        """Nothing runs before these imports, so the ranks can have them from the start."""
        for _, name, attributes in self._beginning.first:
            if name in self._unsafe or name.partition(".")[0] in self._asked_for:
                return
            with self._watch(name, COMPUTING) as watch:
                watch.load(name, attributes)

    def _load_hidden(self) -> Iterator[Library]:
        preload = [name for name in self._orders["preload"] if name != COMPILER]
        wanted = {*self._beginning.listed, *self._asked_for}
        if any(step.name in self._unsafe for step in self._beginning.first):
            wanted -= {"numpy"} - self._asked_for  # it saves too little to risk a cold start
        listed = [name for name in LISTED if name in wanted][:1]
        for name in dict.fromkeys([*listed, *preload]):
            place = origin(package := name.partition(".")[0], self._path)
            if name not in sys.modules and (is_own(place) or not (place or package in sys.builtin_module_names)):
                self._unsafe[name] = "is not an installed library"
            if name not in self._unsafe and name not in sys.modules:
                with self._watch(name, None if name in listed else PRELOADED) as watch:
                    yield Library(name, watch, is_asked_for=package in self._asked_for)
        if "torch" in sys.modules and COMPILER not in {*self._unsafe, *sys.modules}:
            with self._watch(COMPILER, None) as watch:
                yield Compiler(watch)

    @contextlib.contextmanager
    def _watch(self, name: str, calls: re.Pattern[str] | None) -> Iterator[Watch]:
        watch = Watch(lambda variable: PER_RANK.fullmatch(variable) or variable in self._orders["varying"], calls)
        try:
            yield watch
        except Unsafe as unsafe:
            self._unsafe[name] = str(unsafe)
            raise
        self._read |= watch.read
        self._origins.update(watch.origins)

    def hide(self, server: Server) -> Finder:
        for name in [name for name in sys.modules if name.startswith(__package__)]:
            del sys.modules[name]
        take_shortcuts()
        gc.freeze()  # or each collection would copy the pages that the ranks share
        return Finder(self._hidden, server.start_cold)

    def staleness(self) -> str:
        """Say what has changed on disk, if the parent would now load anything else."""
        if (on_disk := "\0".join(self._describe_disk())) != self._on_disk:
            return min({*on_disk.split("\0")} ^ {*self._on_disk.split("\0")}).rpartition(" ")[0]
        if beginning(self._program, self._path)[:2] != self._beginning[:2]:
            return "the beginning of the script"
        return ""

    def _describe_disk(self) -> Iterator[str]:
        """Yield each loaded file with its version, and all on the path that a sought module could come from."""
        for file in self._files.split("\0"):
            with contextlib.suppress(OSError):
                status = os.stat(file)
                yield f"{file} {status.st_ino},{status.st_size},{status.st_mtime_ns}"
        for folder in self._path:
            with contextlib.suppress(OSError):
                for name in sorted(os.listdir(folder)):
                    stem, _, suffix = name.partition(".")
                    if stem in self._origins and suffix.rpartition(".")[2] in ("", "py", "pyc", "so"):
                        # A folder of results may have the name of a module, but it cannot hide one.
                        is_module = suffix or os.path.exists(f"{folder}/{name}/__init__.py")
                        yield from [f"{folder}/{name} "] if is_module else []


def _packages() -> set[str]:
    return {name.partition(".")[0] for name in sys.modules}


def _file(module: object) -> str:
    """sys.modules also holds proxies and lazy modules, which a plain look would wake."""
    namespace = object.__getattribute__(module, "__dict__") if type(sys) in type(module).__mro__ else {}
    return str(namespace.get("__file__") or "")


def _show_as_the_parent(program: bytes, env: Variables, rank_variables: list[str]) -> None:
    """Without a rank's variables, nobody takes us for one."""
    shown = {name: value for name, value in env.items() if os.fsdecode(name) not in rank_variables}
    try:
        rank.show_as([b"bindlaunch: warm parent of", program], shown)
    except OSError as error:
        raise Refusal(f"this kernel does not let a fork show its own command line ({error.strerror})") from None


def _refuse(channel: socket.socket, reason: str) -> NoReturn:
    send(channel, {"refusal": reason})
    os._exit(0)


def _start_again(words: list[bytes], env: Variables, channel: socket.socket) -> NoReturn:
    for stream in (1, 2):
        os.ftruncate(stream, os.lseek(stream, 0, os.SEEK_SET))
    for child in rank.read_own(f"task/{os.getpid()}/children").split():
        os.kill(int(child), signal.SIGKILL)
        os.waitpid(int(child), 0)
    channel.set_inheritable(True)
    os.execve(sys.executable, words, env)
