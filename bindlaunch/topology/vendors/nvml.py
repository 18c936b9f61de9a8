"""Print a line for each GPU that NVML lets us use: address, UUID, model, then the UUIDs of its MIG devices.

This runs as a program of its own, because a call into a sick driver cannot be interrupted.
"""

from __future__ import annotations

import contextlib
import sys


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def main() -> None:
    import pynvml as nvml

    nvml.nvmlInit()
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            gpu = nvml.nvmlDeviceGetHandleByIndex(index)
        except nvml.NVMLError:  # the count includes GPUs that we may not open
            continue
        fields = [nvml.nvmlDeviceGetPciInfo(gpu).busId, nvml.nvmlDeviceGetUUID(gpu), nvml.nvmlDeviceGetName(gpu)]
        with contextlib.suppress(nvml.NVMLError):
            for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
                with contextlib.suppress(nvml.NVMLError):
                    fields.append(nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, slot)))
        print(*map(_text, fields), sep="\t")


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        sys.exit(str(error))
