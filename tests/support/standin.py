"""A stand-in for NCCL, for a machine without accelerators. It needs no torch, and its ranks share a working folder.

As with NCCL, a collective returns at once, and a thread plays the device. A rank waits where it needs a result, by
spinning in C. Nobody notices a dead peer: a watchdog aborts the rank when a collective times out. It also keeps a
flight recorder, by PyTorch's variables.
"""

import ctypes
import os
import pickle
import resource
import sys
import threading
import time
import traceback
from functools import partial
from pathlib import Path

LIBC = ctypes.CDLL(None)
CODES = {"all_reduce": b"r", "barrier": b"b"}


class Result:
    """`item` and `to` are C functions, so that a stack ends at the caller's line."""

    def __init__(self, name):
        self.name, self.created, self._lock = name, time.time(), ctypes.c_int()
        LIBC.pthread_spin_init(ctypes.byref(self._lock), 0)
        self.item = self.to = partial(LIBC.pthread_spin_lock, ctypes.byref(self._lock))
        self.item()

    def finish(self):
        LIBC.pthread_spin_unlock(ctypes.byref(self._lock))


class Backend:
    def __init__(self, timeout_s):
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._timeout_s, self._calls, self._completed = timeout_s, [], 0
        self._stem = f"standin.{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._pipe = None
        if stem := os.environ.get("TORCH_NCCL_DEBUG_INFO_PIPE_FILE"):
            Path(path := f"{stem}{self.rank}.pipe").unlink(missing_ok=True)
            os.mkfifo(path)
            self._pipe = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._sent = os.open(f"{self._stem}.{self.rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        while not all(os.path.exists(f"{self._stem}.{rank}") for rank in range(self.size)):
            time.sleep(0.02)
        sys.excepthook = self._print_exception
        threading.Thread(target=self._device, daemon=True).start()

    def all_reduce(self):
        return self._enqueue("all_reduce")

    def barrier(self):
        wait = self._enqueue("barrier").item
        wait()

    def destroy(self):
        """The peers learn nothing of it."""

    def _enqueue(self, name):
        self._calls.append(Result(name))
        os.write(self._sent, CODES[name])
        return self._calls[-1]

    def _device(self):
        has_dumped = False
        while True:
            time.sleep(0.01)
            if self._pipe is not None and self._is_asked():
                self._dump()
            if not has_dumped and os.path.exists(f"{self._stem}.timeout"):
                has_dumped = self._dump()
            for call in self._calls[self._completed : self._completed + 1]:
                if all(self._code_of(rank) == CODES[call.name] for rank in range(self.size)):
                    self._completed += 1
                    call.finish()
                elif time.time() > call.created + self._timeout_s:
                    self._abort(call)

    def _is_asked(self):
        try:
            return os.read(self._pipe, 128)
        except BlockingIOError:
            return False

    def _code_of(self, rank):
        with open(f"{self._stem}.{rank}", "rb") as sent:
            sent.seek(self._completed)
            return sent.read(1)

    def _dump(self):
        if prefix := os.environ.get("TORCH_FR_DUMP_TEMP_FILE"):
            entries = [
                {
                    "record_id": number,
                    "process_group": ("0", "default_pg"),
                    "collective_seq_id": number + 1,
                    "profiling_name": f"nccl:{call.name}",
                    "time_created_ns": int(call.created * 1e9),
                    "state": "completed" if number < self._completed else "scheduled",
                }
                for number, call in enumerate(self._calls)
            ]
            config = {"0": {"name": "0", "ranks": str(list(range(self.size)))}}
            with open(f"{prefix}{self.rank}", "wb") as file:
                pickle.dump({"version": "2.10", "pg_config": config, "entries": entries}, file)
        return True

    def _abort(self, call):
        work = f"WorkNCCL(SeqNum={self._completed + 1}, OpType={call.name.replace('_', '').upper()})"
        words = f"[Rank {self.rank}] Watchdog caught collective operation timeout: {work} timed out."
        os.write(2, f"[rank{self.rank}]:[E101 00:00:00.000000000 ProcessGroupNCCL.cpp:1] {words}\n".encode())
        open(f"{self._stem}.timeout", "a").close()
        self._dump()
        time.sleep(0.5)  # for the others to dump
        os.write(
            2, f"terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  {words}\n".encode()
        )
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()

    def _print_exception(self, *exception):
        lines = "".join(traceback.format_exception(*exception)).splitlines()
        os.write(2, "".join(f"[rank{self.rank}]: {line}\n" for line in lines).encode())
