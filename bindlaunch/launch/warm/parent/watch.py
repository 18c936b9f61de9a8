"""Import a library in the parent, and refuse it if each rank's own import could have come out differently."""

from __future__ import annotations

import contextlib
import os
import random
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partialmethod
from importlib.machinery import ExtensionFileLoader, PathFinder
from types import FrameType
from typing import Any, NoReturn

from .script import is_installed, is_own, origin

# With those that PyTorch imports if it finds them. The tests hold what their machine code reads against READ_AT_LOAD.
KNOWN_MACHINE_CODE = ("torch", "numpy", "cuda", "triton", "optree")
# The built-in functions that an import may call. Any library may compute.
COMPUTING = re.compile(
    r"(builtins|c?math|_abc|_bisect|_codecs|_collections|collections|_functools|_heapq|itertools|_json|_operator|re"
    r"|_sre|_string|_struct|_weakref|atexit|binascii|unicodedata|zlib)\.(?!input$|breakpoint$)\w+"
    r"|_thread\.(allocate_lock|get_ident|acquire|release|__e.*)|_io\.(write|flush)|posix\.(fspath|(put|unset)env|register_at_fork)"
    r"|sys\.(intern|exc_info|getrecursionlimit|get\w*encod\w*)"
)
# One that the user names may also use files, programs and the clock.
PRELOADED = re.compile(
    r"(?!posix\.(urandom|getrandom|getcwdb?|\w*isatty|get_terminal_size|sched_\w+)$|_io\.isatty$|_random\.|_uuid\.).*"
)
# In older releases, such as 2.8, it puts a temporary folder on sys.path. Each rank gets a new one.
TEMPLATES = "torch.distributed.nn.jit.instantiator"
CLASS_MAKERS = ("collections", "enum", "typing")  # they look at the stack for the module of a new class
OUR_FOLDER = os.path.dirname(__file__)
HARMLESS_FILES = ("/dev/null", "/dev/urandom", "/dev/random")


class Unsafe(BaseException):
    """Ends an import, past a library's `except Exception`. Its text is the reason."""


class Watch:
    """One import. It cannot be undone, so after `Unsafe` this process is of no more use."""

    is_ours = True

    def __init__(self, is_varying: Callable[[str], object], calls: re.Pattern[str] | None) -> None:
        """`calls` is None for a listed library, whose import the tests hold against cold runs."""
        self._is_varying, self._calls = is_varying, calls
        self.read: set[str] = set()  # variables
        self.origins: dict[str, str] = {}  # of the top-level modules that it looked for
        self._reason, self._path = "", sys.path[:]
        self._listing: tuple[FrameType, int] | None = None

    def load(self, name: str, attributes: Sequence[str] = ()) -> None:
        held = _held()
        try:
            with self._watching():
                __import__(name, fromlist=attributes)
        except BaseException as error:
            self._reason = self._reason or f"fails with {type(error).__name__}"
        changes = [what for what, state in _held().items() if state != held.get(what)]
        if reason := self._reason or next((what for what in changes if what in held or "generator" not in what), ""):
            raise Unsafe(reason.partition("\0")[0])

    def _refuse(self, reason: str) -> NoReturn:
        self._reason = self._reason or reason
        raise Unsafe(reason)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        kind: Any = type(os.environ)
        real = {name: vars(kind)[name] for name in ("__getitem__", "__setitem__", "__delitem__", "__iter__")}
        main = vars(sys.modules["__main__"])

        def watched(env: object, method: str, *arguments: Any) -> object:
            if method == "__iter__" and self._calls:
                self._refuse("reads all variables")
            elif method == "__iter__":  # a listed library does so only to start a program, or for those of READ_AT_LOAD
                self._listing = _caller()
            elif self._calls or _caller() != self._listing:
                self._on_use(os.fsdecode(arguments[0]))
            return real[method](env, *arguments)

        def watched_attribute(owner: str, name: str) -> NoReturn:
            if name in removed or (owner == "__main__" and self._calls):
                self._refuse(f"reads {owner}.{name}")
            raise AttributeError(name)

        removed = {name: vars(sys).pop(name) for name in ("argv", "orig_argv") if hasattr(sys, name)}
        vars(sys)["__getattr__"] = lambda name: watched_attribute("sys", name)
        main["__getattr__"] = lambda name: watched_attribute("__main__", name)
        for name in real:
            setattr(kind, name, partialmethod(watched, name))
        sys.meta_path.insert(0, self)
        sys.setprofile(self._on_call if self._calls else None)
        try:
            yield
        finally:
            sys.setprofile(None)
            sys.meta_path.remove(self)
            for name, method in real.items():
                setattr(kind, name, method)
            del main["__getattr__"], vars(sys)["__getattr__"]
            vars(sys).update(removed)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        """Find nothing, but hear of each import."""
        if path is None:
            self.origins[name] = origin(name, self._path)
            # PyTorch asks whether some modules exist, such as `tree`, without importing them.
            is_import = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"
            if is_own(self.origins[name]) and (is_import or self._calls):
                self._refuse(f"looks for {name}, which is your own")
        if self._calls and name in KNOWN_MACHINE_CODE:
            self._refuse(f"imports {name}, whose use cannot be watched")
        if (self._calls or name.partition(".")[0] not in KNOWN_MACHINE_CODE) and is_machine_code(name, path):
            self._refuse(f"loads the machine code of {name}, which cannot be watched")

    def _on_use(self, variable: str) -> None:
        self.read.add(variable)
        if self._is_varying(variable):
            self._refuse(f"uses {variable}, which is not the same for every rank and start")

    def _on_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and self._calls and not self._calls.fullmatch(name := _full_name(function)):
            is_for_a_class = name.startswith("sys._getframe") and frame.f_globals.get("__name__") in CLASS_MAKERS
            if not is_for_a_class and _is_for_the_library(frame):
                self._refuse(f"calls {name}")
        elif self._calls is PRELOADED and "modules" in frame.f_code.co_names and _is_library(frame):
            self._refuse("looks at sys.modules")  # and what the script will have imported by then is unknown


def _is_library(frame: FrameType) -> bool:
    return is_installed(file := frame.f_code.co_filename) and not file.startswith(OUR_FOLDER)


def _is_for_the_library(frame: FrameType | None) -> bool:
    """Say whether a library has caused this call, and not Python's import system or the import of a standard module."""
    while frame and not _is_library(frame):
        if "importlib._bootstrap" in frame.f_code.co_filename or frame.f_code.co_name == "<module>":
            return False
        frame = frame.f_back
    return bool(frame)


def is_machine_code(name: str, path: Sequence[str] | None) -> bool:
    """Say whether this is an extension module outside the standard library."""
    loader = getattr(PathFinder.find_spec(name, path), "loader", None)
    return isinstance(loader, ExtensionFileLoader) and "/lib-dynload/" not in loader.path


def _full_name(function: Any) -> str:
    """A method counts for the module of the built-in class that has it."""
    owner, name = function.__self__, function.__name__
    if owner is None or type(owner) is type(sys):
        return f"{function.__module__ or 'builtins'}.{name}"
    classes = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
    built_in = (each for each in classes if "_descriptor" in type(vars(each).get(name)).__name__)
    return f"{next(built_in, object).__module__}.{name}"


def _caller() -> tuple[FrameType, int]:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return frame, frame.f_lineno


def _held() -> dict[str, object]:
    """Describe all that a fork would lack, share with the others, or renew. Each key words a change of its value."""
    if len(os.listdir("/proc/self/task")) > 1:  # OpenBLAS, for one, ends its threads before a fork
        if (pid := os.fork()) == 0:
            os._exit(0)
        os.waitpid(pid, 0)
    held: dict[str, object] = {f"starts a thread\0{each}": True for each in os.listdir("/proc/self/task")}
    with contextlib.suppress(ChildProcessError):
        if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
            held["starts a process"] = True
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if (path := os.readlink(f"/proc/self/fd/{number}")) not in HARMLESS_FILES:
                held[f"opens {path}\0{number}"] = True
    held.update({f"replaces sys.{name}": id(getattr(sys, name)) for name in ("stdin", "stdout", "stderr")})
    templates = getattr(sys.modules.get(TEMPLATES), "INSTANTIATED_TEMPLATE_DIR_PATH", None)
    held["changes sys.path"] = [each for each in sys.path if each != templates]
    held["uses the generator of random"] = random.getstate()
    if numpy := sys.modules.get("numpy.random"):
        held["uses NumPy's generator"] = [getattr(each, "tobytes", each.__repr__)() for each in numpy.get_state()]
    if torch := sys.modules.get("torch"):
        held["uses PyTorch's generator"] = torch.default_generator.get_state().tolist()
    return held
