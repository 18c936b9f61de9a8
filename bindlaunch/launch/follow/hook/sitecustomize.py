"""Runs in every Python below a followed target, and tells the supervisor as soon as the process shows itself a worker.

It is the ranks' Python, 3.7 or later, so this needs only the standard library, and imports little of that.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

FOLLOW = "BINDLAUNCH_FOLLOW"  # the supervisor's socket, then the names of the variables that tell of a worker's place
PLACED_BY = "BINDLAUNCH_PLACED_BY"  # their values in the process above that was last looked at
BOUND_WITH = "BINDLAUNCH_BOUND_WITH"  # the variables that a bound worker got from us
SPAWN_INDEX, SPAWN_COUNT = "BINDLAUNCH_SPAWN_INDEX", "BINDLAUNCH_SPAWN_COUNT"
COUNTS = (SPAWN_COUNT, "LOCAL_WORLD_SIZE", "LOCAL_SIZE")
PATIENCE_S = 30
_given = os.environ.get(FOLLOW, "").split()  # read once, since the program may clear its variables
_chosen: set[tuple[int, int]] = set()  # pids and devices


def _signs() -> dict[str, str]:
    return {name: os.environ.get(name, "") for name in _given[1:]}


def _report(**facts: object) -> None:
    """The supervisor binds our threads. It answers with what only a process can do for itself."""
    import _socket

    signs = _signs()
    os.environ[PLACED_BY] = " ".join(signs.values())
    facts.update(signs, **{name: os.environ.get(name, "") for name in (*COUNTS, "RANK", "WORLD_SIZE")})
    channel = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    try:
        channel.settimeout(PATIENCE_S)
        channel.connect("\0" + _given[0])
        channel.send(os.fsencode("\0".join(f"{name}={value}" for name, value in facts.items())))
        answer = os.fsdecode(channel.recv(1 << 16))
        if answer:
            _adopt(*answer.split("\0"))
    except OSError as error:
        print(f"bindlaunch: process {os.getpid()} may be a worker, and is not bound: {error}", file=sys.stderr)
    finally:
        channel.close()


def _adopt(memory_call: str, *assignments: str) -> None:
    variables, ours = dict(each.split("=", 1) for each in assignments), os.environ.get(BOUND_WITH, "").split()
    ours.append("CPU_AFFINITY_CONF")  # it is what the user set, with the worker's CPUs added
    variables = {name: value for name, value in variables.items() if name in ours or name not in os.environ}
    os.environ.update(variables, **{BOUND_WITH: " ".join(variables)})
    torch = sys.modules.get("torch")
    if torch and "OMP_NUM_THREADS" in variables:  # it read the variable when it was imported
        torch.set_num_threads(int(variables["OMP_NUM_THREADS"]))
    if memory_call:
        import ctypes

        number, mode, bits, *words = map(int, memory_call.split())
        mask, libc = (ctypes.c_ulong * len(words))(*words), ctypes.CDLL(None, use_errno=True)
        if libc.syscall(ctypes.c_long(number), ctypes.c_long(mode), mask, ctypes.c_long(bits)):
            raise OSError(ctypes.get_errno(), "its memory policy is refused")


def _report_if_changed(*_: object, **__: object) -> None:
    """A data loader has its worker's variables, and so stays with it."""
    if " ".join(_signs().values()) != os.environ.get(PLACED_BY):
        _report()


def _on_set_device(*given: object, **named: object) -> None:
    device = (*given, *named.values(), "")[0]
    number = str(device).rpartition(":")[2]
    if number.isdigit() and (os.getpid(), int(number)) not in _chosen:
        _chosen.add((os.getpid(), int(number)))
        _report(device=number)


def _on_spawned(_function: object, index: int, *_: object) -> None:
    if BOUND_WITH not in os.environ:  # what a worker spawns are its helpers
        _report(index=index)


def _before(owner: Any, name: str, notice: Callable[..., None]) -> None:
    from functools import wraps

    original = getattr(owner, name, None)
    if original:

        @wraps(original)
        def noticed(*given: object, **named: object) -> object:
            notice(*given, **named)
            return original(*given, **named)

        setattr(owner, name, noticed)


def _watch_spawn(module: Any) -> None:
    """A forked worker reports when it is called. A spawned one has imported all by then, so it is told before."""
    from multiprocessing.process import BaseProcess

    def count(fn: object, args: object = (), nprocs: int = 1, *_: object, **__: object) -> None:
        """Its parameters have PyTorch's names, by which they may be passed."""
        os.environ[SPAWN_COUNT] = str(nprocs)

    def index(process: Any) -> None:
        os.environ[SPAWN_INDEX] = str(process._args[1]) if process._target is module._wrap else ""

    _before(module, "_wrap", _on_spawned)
    _before(module, "start_processes", count)
    _before(BaseProcess, "start", index)


PATCHES: dict[str, Callable[[Any], None]] = {
    "torch.cuda": lambda module: _before(module, "set_device", _on_set_device),
    "torch.xpu": lambda module: _before(module, "set_device", _on_set_device),
    "torch_npu.npu": lambda module: _before(module, "set_device", _on_set_device),
    "torch.accelerator": lambda module: _before(module, "set_device_index", _on_set_device),
    # Lightning's first process makes itself rank 0 as it runs. By this call, it has started the others.
    "torch.distributed.distributed_c10d": lambda module: _before(module, "init_process_group", _report_if_changed),
    "torch.multiprocessing.spawn": _watch_spawn,
}


class _Patcher:
    """Finds nothing itself, and patches the modules above once they have been imported."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in PATCHES:
            return None
        finders = [each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                if module.__name__ == name:  # an archive's modules share their loader
                    PATCHES[name](module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _run_the_hidden_one() -> None:
    """Python imports only the first sitecustomize on its path."""
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    if _given:
        sys.meta_path.insert(0, _Patcher())
        _index = os.environ.pop(SPAWN_INDEX, "")
        if _index and "--multiprocessing-fork" in getattr(sys, "argv", ()):
            _on_spawned(None, int(_index))
        _report_if_changed()
    _run_the_hidden_one()
