"""The entry point, and the one place where errors are printed."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from bindlaunch import processes
from bindlaunch.errors import REFUSED, BindlaunchError
from bindlaunch.messages import say

INTERRUPTED, BROKEN_PIPE = 130, 141
SHELLS = ("bash", "sh", "dash", "zsh", "ksh", "fish", "tcsh")


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    gc.disable()  # imports make many objects and no garbage; commands that run long turn it on again
    try:
        status = _run(sys.argv[1:] if arguments is None else arguments)
        if sys.stdout:
            sys.stdout.flush()
    except BindlaunchError as error:
        say(str(error))
        status = error.status
    except KeyboardInterrupt:
        status = INTERRUPTED
    except BrokenPipeError:
        status = BROKEN_PIPE
    except OSError as error:
        say(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))
        status = REFUSED
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError):
            stream.flush()
    if status == INTERRUPTED and processes.read(os.getppid(), "comm").strip() in SHELLS:
        # A shell reports 130 either way, but leaves its loop only if the command died of the signal.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        os.kill(os.getpid(), signal.SIGINT)
    os._exit(status)  # the interpreter's teardown would add a fifth to a launch


def _run(arguments: Sequence[str]) -> int:
    processes.require_linux()
    if os.getpid() == 1:  # the kernel drops a signal to a container's first process unless that has a handler
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, lambda number, _: os._exit(128 + number))
    # Were one of the standard streams closed, the next pipe would take its number.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    from bindlaunch.cli.root import dispatch  # only now is a Ctrl-C during the imports handled

    return dispatch(list(arguments))
