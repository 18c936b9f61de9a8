"""What the user asked for. The fields are the options of the same names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class BindMap(NamedTuple):
    """One array of a bind.sh map file: numactl's notation for each local rank."""

    path: str
    array: str
    entries: Mapping[int, str]


class Placement(NamedTuple):
    nproc_per_node: int | str | None = None
    devices: tuple[int, ...] | None = None
    devices_per_rank: int | None = None
    isolate_devices: bool = False
    virtual_local_rank: bool = False
    cpu: str | BindMap = "auto"
    no_hyperthreads: bool = False
    scope: str = "auto"
    share: str = "auto"
    cores_per_rank: int | None = None
    cpu_list: frozenset[int] | None = None
    mem: str | BindMap | None = None  # None is `preferred`, but may fall back
    ib: str = "off"
    ib_devices: tuple[str, ...] | None = None
    cluster: str | None = None
    threads: int | str = "auto"
    binder: str = "native"


class Command(NamedTuple):
    program: tuple[str, ...] = ()  # the interpreter and script, or the program alone
    arguments: tuple[str, ...] = ()
    expand: bool = False
    local_rank_arg: str | None = None  # the option through which to pass the local rank
    rank_dir: str | None = None
