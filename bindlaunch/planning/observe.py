"""The first step: read all that a plan depends on."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Optional

from bindlaunch.ascend.table import FoundTable
from bindlaunch.context.model import Task
from bindlaunch.errors import InputError
from bindlaunch.notes import Message, Notes
from bindlaunch.options.launch import LaunchOptions, Program
from bindlaunch.options.placement import BindMap, Placement
from bindlaunch.options.rules import settled
from bindlaunch.options.values import assignment
from bindlaunch.planning.accelerate import warn_of_bypassed_configuration
from bindlaunch.planning.follow import is_a_launcher, with_follow
from bindlaunch.planning.host import Host, inherited_table, linked
from bindlaunch.planning.platform import with_place
from bindlaunch.planning.target import Target, find_target
from bindlaunch.policies.mapfile import CPU_ARRAYS, MEMORY_ARRAYS, parse_map
from bindlaunch.userfile import read_text

MAX_MAP_MIB = 1


class Observed(NamedTuple):
    options: LaunchOptions  # with what the platform adds, what they imply, and the contents of the files they name
    env: Mapping[str, str]
    host: Host
    target: Target = Target()
    table: Optional[FoundTable] = None
    needs_supervisor: bool = False
    hosts: Sequence[str] = ()  # as a hostfile or the platform lists them
    messages: tuple[Message, ...] = ()

    @property
    def own_task(self) -> Optional[Task]:
        """Return our task if it is one rank, and not a whole node's launcher."""
        return self.host.task if self.host.role == "rank" else None


def observe(options: LaunchOptions, words: Sequence[str], host: Host) -> Observed:
    options = with_follow(options, words, host.role)
    if options.program.follow:  # what a platform says is meant for the target
        host = host._replace(platform=None)
    env, needs_supervisor = dict(os.environ), options.needs_supervisor
    notes = Notes()
    options, hosts = with_place(options, host, notes)
    options = settled(options, env)
    if options.placement.best_devices:
        host = host._replace(topology=linked(host.topology, options.machine))
    program = with_env_files(options.program, env, notes)
    options = options._replace(placement=_with_maps(options.placement), program=program)
    target = find_target(words, options, env)
    if not (options.program.framework or is_a_launcher(words, options)):
        warn_of_bypassed_configuration(target, env, notes)
    return Observed(options, env, host, target, _table(options, env, host), needs_supervisor, hosts, tuple(notes))


def _table(options: LaunchOptions, env: Mapping[str, str], host: Host) -> Optional[FoundTable]:
    if path := options.ascend.rank_table or (None if options.ascend.msrun else inherited_table(options, host)):
        from bindlaunch.planning.table import find_table  # it brings json, hashlib and socket

        return find_table(path, options, env, host)
    if options.ascend.server_id:
        raise InputError("--server-id chooses a server of a rank table", remedy="add --rank-table FILE")
    return None


def with_env_files(program: Program, env: Mapping[str, str], notes: Notes) -> Program:
    program = program._replace(env=(*(assignment(env.get(name, name)) for name in program.env_from), *program.env))
    if not program.env_file:
        return program
    from bindlaunch.planning.envfile import read_env_files  # it brings dotenv

    return program._replace(env=(*read_env_files(program.env_file, env, notes).items(), *program.env))


def _with_maps(placement: Placement) -> Placement:
    def loaded(file: BindMap, arrays: Sequence[str]) -> BindMap:
        return parse_map(read_text(file.path, "map file", MAX_MAP_MIB), file.path, arrays)

    cpu, mem = placement.cpu, placement.mem
    return placement._replace(
        cpu=loaded(cpu, CPU_ARRAYS) if isinstance(cpu, BindMap) else cpu,
        mem=loaded(mem, MEMORY_ARRAYS) if isinstance(mem, BindMap) else mem,
    )
