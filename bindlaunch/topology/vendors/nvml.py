"""Print a line for each GPU that NVML lets us use: its address, then the answer to the question in our argument.

This runs as a program of its own, because a call into a sick driver cannot be interrupted.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

NODE_WORDS = 16


def identity(nvml: Any, gpu: object) -> Iterator[object]:
    """UUID, model, then the UUIDs of its MIG devices."""
    yield from (nvml.nvmlDeviceGetUUID(gpu), nvml.nvmlDeviceGetName(gpu))
    with contextlib.suppress(nvml.NVMLError):
        for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
            with contextlib.suppress(nvml.NVMLError):
                yield nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, slot))


def nodes(nvml: Any, gpu: object) -> Iterator[object]:
    """The NUMA nodes whose memory is nearest."""
    with contextlib.suppress(nvml.NVMLError):
        words = nvml.nvmlDeviceGetMemoryAffinity(gpu, NODE_WORDS, nvml.NVML_AFFINITY_SCOPE_NODE)
        yield from (64 * place + bit for place, word in enumerate(words) for bit in range(64) if word >> bit & 1)


def links(nvml: Any, gpu: object) -> Iterator[object]:
    """The other end of each NVLink that is up. A switch may have no address."""
    for link in range(nvml.NVML_NVLINK_MAX_LINKS):
        with contextlib.suppress(nvml.NVMLError):
            if nvml.nvmlDeviceGetNvLinkState(gpu, link):
                is_switch = False
                with contextlib.suppress(nvml.NVMLError):  # old drivers cannot tell
                    is_switch = (
                        nvml.nvmlDeviceGetNvLinkRemoteDeviceType(gpu, link) == nvml.NVML_NVLINK_DEVICE_TYPE_SWITCH
                    )
                yield "switch" if is_switch else nvml.nvmlDeviceGetNvLinkRemotePciInfo(gpu, link).busId


def users(nvml: Any, gpu: object) -> Iterator[object]:
    """The pid and the bytes of memory of each process on it."""
    for process in nvml.nvmlDeviceGetComputeRunningProcesses(gpu):
        yield from (process.pid, process.usedGpuMemory or 0)


def health(nvml: Any, gpu: object) -> Iterator[object]:
    """Those counters that this model has."""
    with contextlib.suppress(nvml.NVMLError):
        kind = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
        yield f"uncorrected={nvml.nvmlDeviceGetTotalEccErrors(gpu, kind, nvml.NVML_VOLATILE_ECC)}"
    with contextlib.suppress(nvml.NVMLError):
        *_, pending, failed = nvml.nvmlDeviceGetRemappedRows(gpu)
        yield from (f"rows_pending={pending}", f"rows_failed={failed}")
    with contextlib.suppress(nvml.NVMLError):
        yield f"pages_pending={nvml.nvmlDeviceGetRetiredPagesPendingStatus(gpu)}"
    with contextlib.suppress(nvml.NVMLError):  # by its old name, which every driver knows
        yield f"slowdown={nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)}"


def main(question: str = "identity") -> None:
    import pynvml as nvml

    ask = {each.__name__: each for each in (identity, nodes, links, users, health)}[question]
    nvml.nvmlInit()
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            gpu = nvml.nvmlDeviceGetHandleByIndex(index)
        except nvml.NVMLError as error:  # the count includes GPUs that we may not open
            if ask is health and error.value in (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_UNKNOWN):
                print(index, "lost=1", sep="\t")
            continue
        fields = [nvml.nvmlDeviceGetPciInfo(gpu).busId, *ask(nvml, gpu)]
        print(*(field.decode() if isinstance(field, bytes) else field for field in fields), sep="\t")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        sys.exit(str(error))
