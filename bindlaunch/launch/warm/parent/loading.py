"""Import libraries under watch, to find those that a fork would not inherit as its own import would have left them."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import ExtensionFileLoader, PathFinder
from types import FrameType

from .protocol import READ_AT_LOAD

HARMLESS_FILES = ("/dev/null", "/dev/urandom", "/dev/random")


class Unsafe(BaseException):
    """Ends an import, past a library's `except Exception`."""


class Loader:
    """An import cannot be undone. So once `unsafe` has grown, this process is of no use but to find more."""

    is_ours = True

    def __init__(self, is_own: Callable[[str], bool], is_varying: Callable[[str], object], unsafe: Mapping[str, str]):
        self._is_own, self._is_varying = is_own, is_varying
        self.unsafe = dict(unsafe)
        self.read: set[str] = set()  # the variables that the libraries have looked at
        self._unknown: set[str] = set()  # those to which the script gives a value that we cannot know
        self._step = ""
        self._listing: tuple[FrameType, int] | None = None
        self._held = _held()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        kind = type(os.environ)
        get, names = kind.__getitem__, kind.__iter__

        def watched_get(env: os._Environ[str], name: str) -> str:
            if _caller() != self._listing:  # whoever copies them all is as a rule about to start a program
                self._on_read(os.fsdecode(name))
            return get(env, name)

        def watched_names(env: os._Environ[str]) -> Iterator[str]:
            self._listing = _caller()
            return names(env)

        kind.__getitem__, kind.__iter__ = watched_get, watched_names  # type: ignore[method-assign]
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            kind.__getitem__, kind.__iter__ = get, names  # type: ignore[method-assign]
            sys.meta_path.remove(self)

    def load(self, step: str, unknown: set[str]) -> None:
        """Import `module`, or `module:attribute` as `from` does. Its packages are judged first, each for itself."""
        self._unknown = unknown
        module, _, attribute = step.partition(":")
        parts = module.split(".")
        for name in (".".join(parts[:depth]) for depth in range(1, len(parts) + 1)):
            if name not in sys.modules and ((name == parts[0] and self._is_own(name)) or not self._try(name, name)):
                return
        if attribute:
            self._try(step, module, attribute)

    def _try(self, step: str, module: str, *attributes: str) -> bool:
        if step in self.unsafe:
            return False
        self._step, before = step, len(sys.modules)
        try:
            __import__(module, fromlist=attributes)
        except BaseException as error:
            if isinstance(error, ModuleNotFoundError) and error.name == module and len(sys.modules) == before:
                return False
            self.unsafe.setdefault(step, f"fails with {type(error).__name__}")
        if len(sys.modules) != before and (held := _held()) != self._held:
            if new := sorted(held - self._held):
                self.unsafe.setdefault(step, new[0].partition("\0")[0])
            self._held = held
        if step in self.unsafe:
            sys.modules.pop(step, None)  # so that whatever imports it too is found out
        return step not in self.unsafe

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        """Find nothing, but hear of each import. A library that only asks whether a module exists may do so."""
        if sys._getframe(2).f_code.co_name != "_find_and_load_unlocked":
            return
        if name in self.unsafe:
            self._refuse(f"imports {name}")
        if path is None and self._is_own(name):
            self._refuse(f"imports {name}, which is your own")
        if variable := min(filter(READ_AT_LOAD.fullmatch, self._unknown), default=None):
            loader = getattr(PathFinder.find_spec(name, path), "loader", None)
            if isinstance(loader, ExtensionFileLoader) and "lib-dynload" not in loader.path:
                self._refuse(f"loads machine code, which may read the {variable} that the script sets")

    def _on_read(self, name: str) -> None:
        self.read.add(name)
        if name in self._unknown:
            self._refuse(f"reads {name}, which the script sets")
        if self._is_varying(name):
            self._refuse(f"reads {name}, which is not the same for every rank and start")

    def _refuse(self, reason: str) -> None:
        """Blame the innermost module whose import is under way, and the others for importing it."""
        frame: FrameType | None = sys._getframe()
        culprit = ""
        while frame and frame.f_code is not Loader._try.__code__:
            if frame.f_code.co_name == "<module>" and (spec := frame.f_globals.get("__spec__")):
                self.unsafe.setdefault(spec.name, reason)
                culprit = culprit or spec.name
                reason = f"imports {culprit}"
            frame = frame.f_back
        if frame:  # or this is a library's thread, for which it is blamed already
            self.unsafe.setdefault(self._step, reason)
            raise Unsafe


def _caller() -> tuple[FrameType, int]:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return frame, frame.f_lineno


def _held() -> set[str]:
    """Describe all that this process has which a fork would lack, or share with the others."""
    if len(os.listdir("/proc/self/task")) > 1:  # OpenBLAS, for one, ends its threads before a fork
        if (pid := os.fork()) == 0:
            os._exit(0)
        os.waitpid(pid, 0)
    held = {f"starts a thread\0{each}" for each in os.listdir("/proc/self/task")}
    with contextlib.suppress(ChildProcessError):
        if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
            held.add("starts a process")
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if (path := os.readlink(f"/proc/self/fd/{number}")) not in HARMLESS_FILES:
                held.add(f"opens {path}\0{number}")
    return held | {f"replaces sys.{name}\0{id(getattr(sys, name))}" for name in ("stdin", "stdout", "stderr")}
