"""`--hosts`: from the user's line to the line of each host's launcher."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Optional

from bindlaunch.context import hostlist
from bindlaunch.context.hostfile import MAX_HOSTFILE_MIB, parse_hostfile
from bindlaunch.environment.user import as_options
from bindlaunch.errors import InputError, counted, excerpt
from bindlaunch.notes import Notes
from bindlaunch.options.declaration import Given, as_words, options_of, read, without
from bindlaunch.options.launch import Hosts, LaunchOptions
from bindlaunch.options.rules import settled
from bindlaunch.options.supervision import Supervision
from bindlaunch.planning.observe import with_env_files
from bindlaunch.planning.spec import NODE_TIMEOUT_S
from bindlaunch.planning.target import interpreter
from bindlaunch.topology.vendors import VISIBILITY_VARIABLES
from bindlaunch.userfile import absolute, read_text

MOST_HOSTS = 1024
USER = r"(?:\w[\w.\\-]*@)?"
ENTRY = re.compile(rf"({USER}\w[\w.-]*)(?::([1-9][0-9]{{0,3}}))?|({USER}[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]+)")
# What makes it the same Python, and the settings of the libraries that span the nodes.
SENT = re.compile(r"PATH|LD_LIBRARY_PATH|VIRTUAL_ENV|(?:PYTHON|(?:CONDA|BINDLAUNCH|TORCH|[NH]CCL|GLOO)_)\w*", re.ASCII)


class HostsJob(NamedTuple):
    logins: Sequence[str]  # for each node, as ssh takes it
    slots: Sequence[Optional[int]]
    ssh: Sequence[str]
    folder: str
    umask: int
    variables: Mapping[str, str]
    words: Sequence[str]  # that all launchers get
    supervision: Supervision
    node_timeout_s: float

    def arguments(self, node: int) -> list[str]:
        """Of an option that is given twice, the last counts."""
        slots = [f"--nproc-per-node={self.slots[node]}"] if self.slots[node] else []
        return [f"--nnodes={len(self.logins)}", f"--node-rank={node}", "--join=on", *slots, *self.words]


def hosts_job(given: Given, target: Sequence[str], notes: Notes) -> HostsJob:
    hosts, options, env = read(Hosts, given), read(LaunchOptions, given), os.environ
    if not hosts.hosts:
        raise InputError("--ssh says how to reach the hosts of --hosts", remedy="name them")
    _refuse_conflicts(options)
    options, listed = settled(options, env), _listed(hosts.hosts)
    nnodes = options.nodes.nnodes
    if nnodes and nnodes.fewest > len(listed):
        text = f"--nnodes asks for {nnodes.fewest}, but --hosts names {counted(len(listed), 'host')}"
        raise InputError(text, remedy="leave --nnodes out")
    logins, slots = zip(*listed[: nnodes.most if nnodes else None])
    if len(logins) > MOST_HOSTS:
        raise InputError(f"--hosts names more than {MOST_HOSTS} hosts", remedy="start so many with a scheduler")
    if twice := next((login for login in logins if logins.count(login) > 1), None):
        notes.warn(f"{twice} is named twice, so two nodes share its devices", remedy=f"for two ranks, write {twice}:2")
    own, carriers = as_options(dict(with_env_files(options.program, env, notes).env))
    variables = {**{name: value for name, value in env.items() if _is_sent(name)}, **carriers}
    if (python := interpreter(env)) != sys.executable:
        variables["PYTHON_EXEC"] = python
    passed = {**without(given, {**options_of(Hosts), **dict.fromkeys(("env", "env_file", "env_from"))})}
    if nnodes and nnodes.most > len(logins):
        passed["nnodes"] = f"{nnodes.fewest}:{len(logins)}"
    words, timeout_s = [*as_words(passed), *own, "--", *target], options.nodes.node_timeout or NODE_TIMEOUT_S
    os.umask(umask := os.umask(0o077))
    return HostsJob(
        logins, slots, hosts.ssh, absolute(os.curdir), umask, variables, words, options.supervision, timeout_s
    )


def _is_sent(name: str) -> bool:
    return name in VISIBILITY_VARIABLES or bool(SENT.fullmatch(name))


def _refuse_conflicts(options: LaunchOptions) -> None:
    nodes = options.nodes
    conflicts = {
        "--node-rank": nodes.node_rank is not None,
        "--hostfile": nodes.hostfile,
        "--standalone": nodes.standalone,
        "--join off": nodes.join == "off",
    }
    if flag := next(filter(conflicts.get, conflicts), None):
        raise InputError(f"--hosts starts all nodes and joins them, so {flag} does not apply", remedy="leave it out")
    if options.supervision.detach:
        raise InputError("--detach does not go with --hosts", remedy="put nohup before the command, and & after it")


def _listed(text: str) -> list[tuple[str, Optional[int]]]:
    if "/" in text or os.path.isfile(text):
        entries = list(parse_hostfile(read_text(text, "hostfile", MAX_HOSTFILE_MIB), text).items())
    else:
        entries = [(name, None) for name, _ in zip(hostlist.hosts(text), range(MOST_HOSTS + 1))]
    listed = []
    for name, slots in entries or [(text, None)]:
        if not (found := ENTRY.fullmatch(name)):
            raise InputError(f"--hosts: {excerpt(name)} is not a host", remedy="write a,b or user@a:8,b:8, or a file")
        listed.append((found[1] or found[3], int(found[2]) if found[2] else slots))
    return listed
