"""Only accelerate's own commands read its configuration, so a script that we start would lose that in silence."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping

from bindlaunch.notes import Notes
from bindlaunch.planning.target import Target

MOST_BYTES = 1 << 20
USES_ACCELERATE = rb"\b(accelerate|transformers|trl|diffusers)\b"
SETTINGS_THAT_MATTER = rb"(?i)\b(fp16|bf16|fp8|deepspeed|fsdp|megatron_lm|dynamo_backend|use_cpu: true)\b"


def warn_of_bypassed_configuration(target: Target, env: Mapping[str, str], notes: Notes) -> None:
    if not target.runs_python or any(name.startswith("ACCELERATE_") for name in env):
        return
    cache = env.get("XDG_CACHE_HOME") or "~/.cache"
    path = os.path.expanduser(f"{env.get('HF_HOME') or f'{cache}/huggingface'}/accelerate/default_config.yaml")
    settings = _start_of(path)
    if settings and (
        re.search(SETTINGS_THAT_MATTER, settings)
        or re.search(USES_ACCELERATE, os.fsencode(target.program[-1]) + b" " + _start_of(target.program[-1]))
    ):
        notes.warn(
            f"this launch does not use accelerate's configuration, {path}",
            remedy="put `accelerate launch` before the script to use it, or add --framework pytorch",
        )


def _start_of(path: str) -> bytes:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(MOST_BYTES)
    return b""
