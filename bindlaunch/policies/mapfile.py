"""bind.sh's map files: bash arrays with numactl's notation for each local rank. They are parsed, never run."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from bindlaunch.errors import InputError, PlacementError, excerpt
from bindlaunch.idlist import format_ids, parse_ids
from bindlaunch.options.placement import BindMap
from bindlaunch.policies.dealing import narrowed
from bindlaunch.topology.model import Core

CPU_ARRAYS = ("bind_cpu_cores", "bind_cpu_nodes")
MEMORY_ARRAYS = ("bind_mem",)

GAP = r"(?:[\s;\u200b]|\\\n|#[^\n]*)*"
ASSIGNMENT = r"(?:(?:declare|export|readonly|typeset)(?: +-[a-zA-Z]+)* +)?(\w+)(?:\[([0-9]{1,9})\])?=(\()?"
POSITION = r"\[([0-9]{1,9})\]="
LITERAL = r""""([^"$`\\]*)"|'([^']*)'|([\w,!+:./-]+)|(?=[\s;)]|\Z)"""


def parse_map(text: str, path: str, wanted: Sequence[str]) -> BindMap:
    """Return the first of the `wanted` arrays that the file fills."""
    arrays = _arrays(text.translate({0x201C: '"', 0x201D: '"', 0x2018: "'", 0x2019: "'", 0x2013: "-"}), path)
    for name in wanted:
        if any(arrays.get(name, {}).values()):
            return BindMap(path, name, arrays[name])
    raise InputError(
        f"{path} does not set {' or '.join(wanted)}", remedy=f'write it as {wanted[0]}=([0]="..." [1]="...")'
    )


def _arrays(text: str, path: str) -> dict[str, dict[int, str]]:
    arrays: dict[str, dict[int, str]] = {}
    at = 0

    def take(pattern: str) -> re.Match[str]:
        nonlocal at
        found = re.compile(pattern).match(text, at)
        if not found:
            line, rest = text.count("\n", 0, at) + 1, text[at : at + 80].partition("\n")[0]
            raise InputError(
                f"{path}, line {line}: {excerpt(rest) if rest else 'the end'} is not part of a plain assignment",
                remedy="map files are read, not run, so write the values out",
            )
        at = found.end()
        return found

    def literal() -> str:
        return "".join(filter(None, take(LITERAL).groups())).strip()

    while take(GAP).end() < len(text):
        name, subscript, is_array = take(ASSIGNMENT).groups()
        if not is_array:
            arrays.setdefault(name, {})[int(subscript or 0)] = literal()
            continue
        entries = arrays[name] = {}
        position = 0
        while not text.startswith(")", take(GAP).end()):
            if text.startswith("[", at) or at == len(text):
                position = int(take(POSITION)[1])
            entries[position] = literal()
            position += 1
        at += 1
    return arrays


def require_entries(bind_map: BindMap, local_ranks: Iterable[int]) -> None:
    for local_rank in local_ranks:
        if not bind_map.entries.get(local_rank):
            raise PlacementError(
                f"{bind_map.path}, {bind_map.array}[{local_rank}] is missing", remedy="add it, or start fewer ranks"
            )


def mapped_ids(bind_map: BindMap, local_rank: int, allowed: frozenset[int], noun: str) -> frozenset[int]:
    """Read a rank's entry: a list, `all`, `!list` for all but those, or `+list` for positions among the allowed."""
    require_entries(bind_map, [local_rank])
    where = f"{bind_map.path}, {bind_map.array}[{local_rank}]"
    entry = bind_map.entries[local_rank]
    listed = entry.removeprefix("!")
    try:
        ids = allowed if listed == "all" else parse_ids(listed.removeprefix("+"))
    except InputError as error:
        raise error.about(where) from None
    if listed.startswith("+") and max(ids, default=0) < len(allowed):
        ids = frozenset(map(sorted(allowed).__getitem__, ids))
    elif listed.startswith("+"):
        ids = frozenset([-1])
    if entry.startswith("!"):
        ids = allowed - ids
    if not ids or not ids <= allowed:
        raise PlacementError(
            f"{where} is {excerpt(entry)}, but this job may use {noun} {format_ids(allowed)}",
            remedy="correct the file, or leave it out to let bindlaunch choose",
        )
    return ids


def mapped_cores(bind_map: BindMap, local_rank: int, granted: list[Core]) -> list[Core]:
    if bind_map.array == "bind_cpu_nodes":
        nodes = mapped_ids(bind_map, local_rank, frozenset(core.node or 0 for core in granted), "the cores of nodes")
        return [core for core in granted if (core.node or 0) in nodes]
    return narrowed(
        granted, mapped_ids(bind_map, local_rank, frozenset(cpu for core in granted for cpu in core.cpus), "CPUs")
    )
