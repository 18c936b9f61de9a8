"""Two delays of PyTorch that a cold rank hardly notices, and that would be most of a warm one's time."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import errno
import gc
import io
import os
import socket
import sys
import time
import weakref

from .rank import libc, machine_code, read_own

STORE_WAIT_S, STORE_POLL_S, THREADS_WAIT_S = 2.0, 0.005, 0.5


def take_shortcuts() -> None:
    """Call this in the parent, when all is loaded."""
    if "torch" in sys.modules:
        _shorten_rendezvous()
        _shorten_shutdown()


def _shorten_rendezvous() -> None:
    """A rank that comes to the store before rank 0 serves it sleeps for most of a second. So it first waits for that.

    The function that is replaced is called just before the connection, and has returned by then. So a traceback or a
    stack shows nothing of ours.
    """
    rendezvous = getattr(sys.modules.get("torch.distributed.rendezvous"), "__dict__", {})
    uses_agent_store = rendezvous.get("_torchelastic_use_agent_store")

    def waiting() -> object:
        caller, deadline = sys._getframe(1).f_locals, time.monotonic() + STORE_WAIT_S
        if caller.get("rank") and "hostname" in caller and "port" in caller:
            while _is_refused(caller["hostname"], caller["port"]) and time.monotonic() < deadline:
                time.sleep(STORE_POLL_S)
        return uses_agent_store and uses_agent_store()

    rendezvous["_torchelastic_use_agent_store"] = waiting


def _is_refused(host: str, port: int) -> bool:
    with contextlib.suppress(OSError, ValueError), socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # in case the kernel gives it this very port
        probe.settimeout(STORE_WAIT_S)
        return probe.connect_ex((host, port)) == errno.ECONNREFUSED
    return False


def _shorten_shutdown() -> None:
    """To take apart what a rank has inherited copies every page, and takes over half a second."""
    for finalizer, info in weakref.finalize._registry.items():  # type: ignore[attr-defined]
        if getattr(info.func, "__module__", "") == "torch.library":  # it takes back each operator
            finalizer.atexit = False
    atexit.register(_let_threads_finish)
    vars(sys)["__interactivehook__"] = _BeforeTheModulesGo()


def _let_threads_finish() -> None:
    """Gloo's thread frees the last collective's tensors, and aborts the process if Python is shutting down by then.

    In a cold rank, the slow exit handlers that are skipped here give it the time.
    """
    deadline, quiet = time.monotonic() + THREADS_WAIT_S, 0
    while quiet < 2 and time.monotonic() < deadline:
        others = [each for each in os.listdir("/proc/self/task") if int(each) != os.getpid()]
        if not others:
            return
        time.sleep(0.001)  # one that waits for the GIL can take it
        with contextlib.suppress(OSError):  # one has just ended
            is_busy = any(read_own(f"task/{each}/stat").rpartition(b") ")[2][:1] in b"RD" for each in others)
            quiet = 0 if is_busy else quiet + 1


class _BeforeTheModulesGo:
    """Python drops this hook when the threads and exit handlers are done, and then clears what is in sys.modules."""

    def __init__(self) -> None:
        self._inherited = sys.modules.keys() - {"sys", "builtins", "__main__", "__mp_main__"}
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(map(sys.modules.get, self._inherited))))
        self._machine_code = machine_code()

    def __del__(self) -> None:
        if sys.is_finalizing():
            for name in self._inherited:
                sys.modules.pop(name, None)
            vars(sys)["_after_the_modules"] = _AfterTheModules()
            # PyTorch's C++ destructors are as slow. They can be skipped only along with all others.
            is_alone = machine_code() == self._machine_code and not os.environ.get("LD_PRELOAD")
            if is_alone and hasattr(libc, "on_exit"):
                libc.on_exit(libc._exit, None)
                libc["__cxa_atexit"](libc.fflush, None, None)  # handlers run last to first


class _AfterTheModules:
    """What the libraries still hold of the rank's own objects, such as an open file, has its end now."""

    def __del__(self) -> None:
        left = [each for each in gc.get_objects() if hasattr(type(each), "__del__") and each is not self]
        layers = (io.RawIOBase, io.BufferedWriter, io.BufferedRandom, io.BufferedIOBase, io.TextIOBase)

        def depth(each: object) -> int:  # a file is closed after those that write to it
            return next((place for place, layer in enumerate(layers) if issubclass(type(each), layer)), len(layers))

        for each in sorted(left, key=depth, reverse=True):
            ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(each))
