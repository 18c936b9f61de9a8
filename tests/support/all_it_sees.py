"""A rank that writes down all that it can see of itself, to compare a warm one with a cold one."""

import atexit
import ctypes
import faulthandler
import gc
import json
import os
import resource
import signal
import sys
import threading
import traceback
from pathlib import Path

import library

NEVER_THE_SAME = ("MASTER_PORT", "TORCHELASTIC_ERROR_FILE", "BINDLAUNCH_TEST_TAG")
STATUS = ("Name", "Umask", "Threads", "SigBlk", "SigIgn", "SigCgt", "Cpus_allowed", "Mems_allowed", "NoNewPrivs")


def own(name, pid="self"):
    return Path(f"/proc/{pid}/{name}").read_bytes().decode(errors="surrogateescape")


def steady(env):
    return {name: name in NEVER_THE_SAME or value for name, value in env}


def stream(text):
    kinds = [type(each).__name__ for each in (text, text.buffer, getattr(text.buffer, "raw", None))]
    abilities = text.isatty(), text.seekable(), text.buffer.seekable(), text.line_buffering, text.write_through
    return kinds, abilities, text.name, text.mode, text.encoding, text.errors, text.fileno()


def c_getenv(name):
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    return ascii(getenv(os.fsencode(name)))


death_signal = ctypes.c_int()
ctypes.CDLL(None).prctl(2, ctypes.byref(death_signal))
seen = {
    "argv": [sys.argv, getattr(sys, "orig_argv", None), own("cmdline")],
    "main": [__name__, __file__, __package__, type(__loader__).__name__, sorted(vars(sys.modules["__main__"]))],
    "stack": traceback.format_stack(),
    "python": [sys.path, str(sys.flags), sys.warnoptions, gc.isenabled(), faulthandler.is_enabled()],
    "site": [getattr(sys.modules.get("sitecustomize"), "__file__", None), getattr(sys, "customized", 0)],
    "ours": [name for name in sys.modules if "bindlaunch_warm" in name],
    "variables": steady(os.environ.items()),
    "variables in C": [c_getenv(name) for name in ("RANK", "PYTHONPATH", "OWN", "BINDLAUNCH_WARM_ORDERS")],
    "variables in /proc": steady(entry.split("=", 1) for entry in own("environ").split("\0")[:-1]),
    "folder": os.getcwd(),
    "streams": list(map(stream, (sys.stdin, sys.stdout, sys.stderr))),
    "input": sys.stdin.read(),
    "descriptors": sorted(os.listdir("/proc/self/fd")),
    "handlers": [str(signal.getsignal(number)) for number in range(1, 32)],
    "status": [line for line in own("status").splitlines() if line.startswith(STATUS)],
    "limits": [own("limits"), resource.getrlimit(resource.RLIMIT_NOFILE), os.nice(0)],
    "memory": own("numa_maps").split()[1] if os.path.exists("/proc/self/numa_maps") else None,
    "family": [os.getpgrp() == os.getpid(), os.getsid(0) == os.getppid(), death_signal.value],
    "threads": [threading.active_count(), threading.main_thread().native_id == os.getpid()],
    "library": library.THREADS,
}
Path(os.environ["SEEN"], os.environ["RANK"]).write_text(json.dumps({"is_warm": os.getpid() != library.PID, **seen}))
atexit.register(print, "the script's exit handler")
library.LOG.warning("through a handler that the library made")
