"""Programs that start their own workers. Each worker prints its name, its CPUs and those of a thread and a child."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import threading

AT_START = sorted(os.sched_getaffinity(0))


def show(name):
    child = subprocess.run([sys.executable, "-c", "import os; print(*os.sched_getaffinity(0))"], capture_output=True)
    masks = {frozenset(os.sched_getaffinity(int(thread))) for thread in os.listdir("/proc/self/task")}
    (mask,) = {*masks, frozenset(map(int, child.stdout.split()))}
    os.write(1, f"{name} {sorted(mask)} {os.environ.get('UCX_NET_DEVICES', '')}\n".encode())


def spawned(index, method):
    show(f"{method} {index}" + (f" from the start {AT_START}" if method == "spawn" else ""))


def choosing(name, *devices):
    """As vLLM's workers do: forked, with no variable, and with threads before they choose."""
    import torch

    threading.Thread(target=threading.Event().wait, daemon=True).start()
    for device in devices:
        with contextlib.suppress(AttributeError, RuntimeError):  # there is no real one
            torch.cuda.set_device(device)
    show(name)


if __name__ == "__main__":
    import torch.multiprocessing

    if sys.argv[1] == "choose":
        for arguments in (("first", 0), ("second", torch.device("cuda:1")), ("both", "cuda:1", 0), ("foreign", 5)):
            worker = multiprocessing.get_context("fork").Process(target=choosing, args=arguments)
            worker.start()
            worker.join()
    else:
        for method in sys.argv[1:]:
            torch.multiprocessing.start_processes(spawned, (method,), nprocs=2, start_method=method)
    show("parent")
