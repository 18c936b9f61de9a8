"""The CPU's model and vector features. Asking py-cpuinfo takes over a second, so a launch never does."""

from __future__ import annotations

import re
from typing import NamedTuple

from bindlaunch.topology.source import LiveSource, Source
from bindlaunch.topology.stored import manifest

VECTOR_FEATURES = (
    "sse4_2", "avx", "avx2", "fma", "avx512f", "avx512_vnni", "avx512_bf16", "avx512_fp16", "avx_vnni",
    "amx_bf16", "amx_int8", "asimd", "asimdhp", "bf16", "i8mm", "sve", "sve2", "sme", "altivec", "vsx",
)  # fmt: skip


class Processor(NamedTuple):
    model: str | None
    features: tuple[str, ...]


def read_processor(source: Source) -> Processor:
    if isinstance(source, LiveSource):
        from cpuinfo import get_cpu_info

        info = get_cpu_info()
        model, flags = info.get("brand_raw"), info.get("flags", ())
    elif "cpu_features" in (stored := manifest(source)):
        model, flags = stored.get("cpu_model"), re.findall(r"\w+", str(stored["cpu_features"]))
    else:
        text = source.read("proc/cpuinfo") or ""
        named = re.search(r"^(?:model name|cpu)[ \t]*:[ \t]*(.+)", text, re.MULTILINE)
        listed = re.search(r"^(?:flags|Features)[ \t]*:(.*)", text, re.MULTILINE)
        model, flags = named and named[1], listed[1].split() if listed else ()
    return Processor(str(model).strip() if model else None, tuple(name for name in VECTOR_FEATURES if name in flags))
