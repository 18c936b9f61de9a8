"""Spare a rank the taking apart of what it inherited, which copies every page: over half a second with PyTorch."""

from __future__ import annotations

import ctypes
import gc
import io
import os
import sys
import weakref

from .rank import libc, machine_code


def shorten_shutdown() -> None:
    """Call this in the parent, when all is loaded."""
    gc.freeze()  # or each collection would copy the pages that the ranks share
    if "torch" not in sys.modules:
        return
    for finalizer, info in weakref.finalize._registry.items():  # type: ignore[attr-defined]
        if getattr(info.func, "__module__", "") == "torch.library":  # it takes back each operator
            finalizer.atexit = False
    vars(sys)["__interactivehook__"] = _BeforeTheModulesGo()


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
