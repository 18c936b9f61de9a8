"""What the launcher and the parent agree on."""

from __future__ import annotations

import json
import re
import socket
from collections.abc import Sequence
from typing import Any

ORDERS = "BINDLAUNCH_WARM_ORDERS"  # the variable that tells a new parent what to do
INHERITED = "bindlaunch-inherited-bytes-"  # with their number, the name of a mapping in each rank
READ_AT_START = re.compile(r"(PYTHON|LD_|MALLOC_|GLIBC_|LC_).*|LANG|TZ")  # by Python and the C library
# What PyTorch, NumPy and their libraries read while they are loaded, in ways that the parent cannot watch.
READ_AT_LOAD = re.compile(
    r"(G?OMP|KMP|MKL|MKLDNN|I_MPI|DNNL|ONEDNN|OPENBLAS|GOTO|BLIS|GFORTRAN|NPY|NUMPY|ATEN|GLOG|KINETO|PYTORCH|THP|TQDM"
    r"|CUBLAS(LT)?(?!_WORKSPACE)|NVRTC|LIBNVVM|LLVM|PTXAS|HIP|HSA)_.*|CUDA_(LAUNCH_BLOCKING|PREFER_.*)"
    r"|TORCH_(?!NCCL_|FR_|HOME$|EXTENSIONS_DIR$).*|TRITON_(?!CACHE_DIR$).*"
)
PER_RANK = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|CROSS_|NODE_)?(RANK|WORLD_SIZE)|(LOCAL|CROSS|RANK)_SIZE|(RANK|DEVICE)_ID|MASTER_(ADDR|PORT)"
    r"|TORCHELASTIC_(RESTART_COUNT|ERROR_FILE|RUN_ID)|BINDLAUNCH_.*"
)
SIZE_BYTES, MOST_DESCRIPTORS = 4, 8
Document = dict[str, Any]


def as_bytes(text: str) -> bytes:
    """Words and variables travel as Latin-1, since the two Pythons need not agree on an encoding."""
    return text.encode("latin-1")


def send(channel: socket.socket, document: Document, descriptors: Sequence[int] = ()) -> None:
    body = json.dumps(document).encode()
    data = len(body).to_bytes(SIZE_BYTES, "big") + body
    sent = socket.send_fds(channel, [data], descriptors)
    if sent < len(data):
        channel.sendall(data[sent:])


def receive(channel: socket.socket) -> tuple[Document, list[int]]:
    """Return an empty document once the other side has gone."""
    try:
        size, descriptors, _, _ = socket.recv_fds(channel, SIZE_BYTES, MOST_DESCRIPTORS)
        return json.loads(channel.recv(int.from_bytes(size, "big"), socket.MSG_WAITALL) if size else ""), descriptors
    except (OSError, ValueError):
        return {}, []
