"""Run a vendor's tool so that it can neither hang us nor answer in another language."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Sequence

# Where Ascend's driver puts npu-smi and hccn_tool; batch jobs often lack these on their PATH.
VENDOR_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/local/Ascend/driver/tools")


class ToolError(Exception):
    """A vendor's tool gave no answer. The message completes a sentence that begins with the tool's name."""


class ToolTimeoutError(ToolError):
    """The tool hangs, so asking it something else is no use."""


def run_tool(argv: Sequence[str], timeout_s: float) -> str:
    import subprocess  # most launches run no tool

    search = os.pathsep.join([os.environ.get("PATH", os.defpath), *VENDOR_FOLDERS])
    try:
        tool = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, "LC_ALL": "C", "PATH": search},
            start_new_session=True,
        )
    except FileNotFoundError:
        raise ToolError("is not installed") from None
    except OSError as error:
        raise ToolError(f"cannot be run ({error.strerror})") from None
    try:
        output, errors = tool.communicate(timeout=timeout_s)
    except subprocess.TimeoutExpired:
        raise ToolTimeoutError(f"gave no answer in {timeout_s:g} s") from None
    finally:
        if tool.returncode is None:
            os.killpg(tool.pid, signal.SIGKILL)
            # A tool that is stuck in the driver does not even die.
            with contextlib.suppress(subprocess.TimeoutExpired):
                tool.communicate(timeout=1)
    if tool.returncode:
        last_words = (errors.strip() or output.strip()).decode(errors="replace").rpartition("\n")[2][:200]
        raise ToolError(f"failed ({last_words or f'status {tool.returncode}'})")
    return output.decode(errors="replace")
