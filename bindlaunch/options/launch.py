"""Every option of a launch, declared once for the command line, job files and the Python API."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Union

from bindlaunch.context.model import MAX_LOCAL_RANKS
from bindlaunch.errors import BindlaunchError, InputError, excerpt, suggestion
from bindlaunch.idlist import MAX_ID
from bindlaunch.options import values as v
from bindlaunch.policies.nics import CLUSTERS
from bindlaunch.topology.vendors import VENDORS

# Options as they were typed, by name: True for a flag, and several texts for one that may be repeated.
Given = Mapping[str, Union[str, bool, tuple[str, ...]]]


class Option(NamedTuple):
    name: str
    metavar: str = ""  # none for a flag
    parse: Callable[[str], Any] = v.nonempty
    help: str = ""  # none for those that are only there for other launchers' command lines
    aliases: tuple[str, ...] = ()
    repeats: bool = False

    @property
    def flag(self) -> str:
        return flag_of(self.name)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _choice(name: str, words: str, help: str = "") -> Option:
    return Option(name, words, v.one_of(*words.split("|")), help)


_RANK_COUNT = v.integer_or(MAX_LOCAL_RANKS, "auto", "gpu", "cpu", "numa", "socket")
_CPU_POLICY = v.policy_or_map("cpu", "auto", "exclusive", "exclusive,nosmt", "l3", "node", "socket", "off")
_SCOPE = v.one_of("auto", "node", "socket", "machine")
_SHARE = v.one_of("auto", "device", "grant")
_MEMORY_POLICY = v.policy_or_map("mem", "preferred", "node", "interleave", "off")
_IB_POLICY = v.one_of("off", "single", "near")
VENDOR_NAMES = [vendor.name for vendor in VENDORS]

MACHINE = (
    Option("topology", "PATH", help="a capture or hwloc XML in place of this machine"),
    Option("vendor", "NAME", v.one_of(*VENDOR_NAMES, "none"), f"whose devices to use: {', '.join(VENDOR_NAMES)}, none"),
)
PLACEMENT = (
    Option("nproc_per_node", "N", _RANK_COUNT, "ranks on this node: 1, N, auto, gpu, cpu, numa, socket"),
    Option("devices", "LIST", v.ordered_ids, "which of the visible devices to use, such as 2,3"),
    Option("devices_per_rank", "N", v.integer(1, 1024), "1; without --nproc-per-node the one rank has all"),
    Option("isolate_devices", help="show each rank only its own devices"),
    Option("cpu", "POLICY", _CPU_POLICY, "auto, exclusive[,nosmt], l3, node, socket, off, MAP.sh"),
    Option("no_hyperthreads", help="one hardware thread of each core"),
    Option("scope", "SCOPE", _SCOPE, "how far cores may lie: auto, node, socket, machine"),
    Option("share", "SHARE", _SHARE, "what is divided: auto, device (its part), grant (all)"),
    Option("cores_per_rank", "N", v.integer(1, MAX_ID), "this many cores in place of the rank's share"),
    Option("cpu_list", "LIST", v.ids, "use only these CPUs, such as 0-31,64-95"),
    Option("mem", "POLICY", _MEMORY_POLICY, "preferred, node (strict), interleave, off, MAP.sh"),
    Option("ib", "POLICY", lambda text: _IB_POLICY(text or "off"), "choose adapters: off, single, near"),
    Option("ib_devices", "LIST", v.names, "the adapters to choose from, such as mlx5_0,mlx5_1:1"),
    Option("threads", "N", v.integer_or(MAX_ID, "auto", "off"), "OMP_NUM_THREADS: auto, N, off"),
    Option("binder", "NAME", v.one_of("native", "numactl", "taskset"), "native (system calls), numactl, taskset"),
)
PROGRAM = (
    Option("module", help="TARGET is a Python module", aliases=("-m",)),
    Option("no_python", help="TARGET is a program, though its name ends in .py"),
    Option("expand", help="fill in {rank}, {device_id}, {cores}... in ARGS"),
    Option("local_rank_arg", "STYLE", v.local_rank_option, "pass --local-rank=N (dash) or --local_rank=N (underscore)"),
)
NODES = (
    Option("nnodes", "N", v.node_range, "not needed under srun, mpirun or Kubeflow, nor are the next"),
    Option("node_rank", "N", v.integer(0, 999_999), "this node's number, from 0"),
    Option("master_addr", "HOST", help="the host of rank 0"),
    Option("master_port", "PORT", v.integer(0, 65535), "a free one on one node"),
)
ASCEND = (
    Option("rank_table", "FILE", help="an HCCL rank table, or auto for this server"),
    Option("server_id", "ID", help="which of its servers this is, if it cannot be found"),
    Option("rank_table_timeout", "TIME", v.seconds, "how long to wait for Kubernetes to fill it in (30m)"),
    Option("hccn_conf", "FILE", help="the NPUs' addresses (/etc/hccn.conf)"),
    Option("hccl_connect_timeout", "S", v.integer(120, 7200), "HCCL_CONNECT_TIMEOUT, 120 to 7200"),
    Option("msrun", help="start MindSpore without a table, with its scheduler"),
)
SUPERVISION = (
    Option("grace", "TIME", v.seconds, "from TERM to KILL (30s)", ("--shutdown-timeout",)),
    Option("failure_grace", "TIME", v.seconds, "the same after a rank has failed"),
    Option("on_failure", "WHAT", v.one_of("stop", "stacks", "wait"), "the other ranks: stop, stacks (then stop), wait"),
    Option("max_restarts", "N", v.integer(0, 1_000_000), "start all ranks again after a failure or hang"),
    Option("timeout", "TIME", v.time_limit, "stop the job after this long"),
    Option("hang_timeout", "TIME", v.time_limit, "after this much silence, print stacks and stop"),
    Option("ulimit", "NAME=VALUE", v.limit, "set a limit, such as nproc=unlimited", repeats=True),
    Option("detach", help="return once the ranks are up"),
)
OUTPUT = (
    Option("label", help="start each line with its rank"),
    Option("log_dir", "DIR", help="keep each rank's output and a record of the run"),
    Option("local_ranks_filter", "LIST", lambda text: v.ids(text) if text else None, "show only these local ranks"),
    Option("stdin_rank", "N", v.integer(0, MAX_LOCAL_RANKS), "the local rank that reads standard input (0)"),
    Option("rank_dir", "DIR", help="run each rank in its own folder, such as 'LOG{rank}'"),
    Option("stage", "GLOB", help="copy these files into it first", repeats=True),
)
BIND_SH = (
    Option("cluster", "NAME", lambda text: v.one_of(*CLUSTERS)(text) if text else None),
    Option("no_membind"),
    Option("nsockets_per_node", "N", v.integer(1, MAX_ID)),
    Option("ncores_per_socket", "N", v.integer(1, MAX_ID)),
)
TORCHRUN = (
    Option("standalone"),
    Option("rdzv_endpoint", "HOST:PORT", v.endpoint),
    Option("rdzv_backend", "NAME"),
    Option("rdzv_id", "ID"),
    Option("role", "NAME"),
    _choice("numa_binding", "node|socket|exclusive|core-complex"),
    Option("virtual_local_rank"),
    Option("run_path"),
    Option("tee", "STREAMS", v.streams, aliases=("-t",)),
    Option("redirects", "STREAMS", v.streams, aliases=("-r",)),
    Option("log_line_prefix_template", "TEXT"),
    Option("duplicate_stdout_filters", "LIST", v.filters),
    Option("duplicate_stderr_filters", "LIST", v.filters),
    Option("signals_to_handle", "LIST", v.signals),
    # These configure an agent and a store that we do not have.
    Option("rdzv_conf", "TEXT", str),
    Option("local_addr", "HOST"),
    Option("monitor_interval", "TIME", v.seconds),
    Option("use_env"),
    _choice("start_method", "spawn|fork|forkserver"),
    _choice("logs_specs", "default"),
    _choice("event_log_handler", "null"),
)
SECTIONS = {
    "Placement": (*PLACEMENT, *MACHINE),
    "Program": PROGRAM,
    "Several nodes": NODES,
    "Supervision": SUPERVISION,
    "Output": OUTPUT,
    "Ascend": ASCEND,
    "Other launchers": (*BIND_SH, *TORCHRUN),
}
OPTIONS = {option.name: option for options in SECTIONS.values() for option in options}


def parse(given: Given, options: Mapping[str, Option] = OPTIONS) -> dict[str, Any]:
    """Return each option's value, leaving out those that mean "not set"."""
    parsed = {}
    for name, typed in given.items():
        option = options[name]
        try:
            if isinstance(typed, bool):
                value: Any = typed or None
            else:
                value = option.parse(typed) if isinstance(typed, str) else tuple(map(option.parse, typed))
        except BindlaunchError as error:
            raise error.about(option.flag) from None
        if value is not None:
            parsed[name] = value
    return parsed


def as_given(
    values: Mapping[str, object], options: Mapping[str, Option] = OPTIONS
) -> dict[str, str | bool | tuple[str, ...]]:
    """Spell Python values as they would be typed."""
    given: dict[str, str | bool | tuple[str, ...]] = {}
    for key, value in values.items():
        name = key.lstrip("-").replace("-", "_")
        option = options.get("grace" if name == "shutdown_timeout" else name)
        if option is None:
            raise InputError(f"{excerpt(key)} is not an option here", remedy=suggestion(name, list(options)))
        if value is None or (value is False and not option.metavar):
            continue
        if isinstance(value, bool) == bool(option.metavar):
            raise InputError(f"{option.flag} takes {option.metavar or 'true or false'}, not {excerpt(value)}")
        items = tuple(map(str, value)) if isinstance(value, Iterable) and not isinstance(value, str) else (str(value),)
        given[option.name] = items if option.repeats else ",".join(items) if option.metavar else True
    return given


def as_words(given: Given, options: Mapping[str, Option] = OPTIONS) -> list[str]:
    """Return the command line that gives these options."""
    words = []
    for name, typed in given.items():
        flag = options[name].flag
        if isinstance(typed, bool):
            words.append(flag)
        else:
            words += [f"{flag}={text}" for text in ([typed] if isinstance(typed, str) else typed)]
    return words


def parse_own(given: Given, options: Sequence[Option]) -> dict[str, Any]:
    """Parse those of the given options that a command declares for itself."""
    own = {option.name: option for option in options}
    return parse({name: typed for name, typed in given.items() if name in own}, own)


def format_option(*formats: str) -> Option:
    return Option("format", "FORMAT", v.one_of(*formats), ", ".join(formats))
