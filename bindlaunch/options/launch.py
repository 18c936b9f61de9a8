"""All options of a launch, as one record."""

from typing import Annotated, Literal, NamedTuple, Optional

from bindlaunch.options import values as v
from bindlaunch.options.declaration import Option, chosen, given_by
from bindlaunch.options.placement import Machine, Placement
from bindlaunch.options.supervision import Supervision

HCCN_CONF = Option("FILE", "the NPUs' addresses (/etc/hccn.conf)")


class Program(NamedTuple):
    module: Annotated[bool, Option(help="TARGET is a Python module", aliases=("-m",))] = False
    no_python: Annotated[bool, Option(help="TARGET is a program, though its name ends in .py")] = False
    expand: Annotated[bool, Option(help="fill in {rank}, {device_id}, {cores}... in ARGS")] = False
    local_rank_arg: Annotated[
        Optional[str], Option("STYLE", "pass --local-rank=N (dash) or --local_rank=N (underscore)", v.local_rank_option)
    ] = None
    follow: Annotated[bool, Option(help="start TARGET once, and bind the workers that it starts")] = False
    framework: Annotated[
        Optional[Literal["pytorch", "jax", "tensorflow", "lightning"]], Option("NAME", "set its variables: {choices}")
    ] = None
    env: Annotated[
        tuple[tuple[str, str], ...],
        Option("NAME=VALUE", "set a variable in each rank, such as 'LOG=r{rank}.txt'", v.assignment, repeats=True),
    ] = ()
    env_file: Annotated[tuple[str, ...], Option("FILE", "the same from a file, one a line", repeats=True)] = ()
    env_from: Annotated[tuple[str, ...], Option("VARIABLE", repeats=True)] = ()  # see environment.user.as_options
    wrap: Annotated[
        tuple[str, ...], Option("COMMAND", "start each rank under it, such as 'nsys profile -o r{rank}'", v.command)
    ] = ()
    wrap_ranks: Annotated[Optional[frozenset[int]], Option("LIST", "wrap only these ranks", v.ids)] = None
    # torchrun
    run_path: Annotated[bool, Option()] = False


class Folders(NamedTuple):
    rank_dir: Annotated[Optional[str], Option("DIR", "run each rank in its own folder, such as 'LOG{rank}'")] = None
    stage: Annotated[tuple[str, ...], Option("GLOB", "copy these files into it first", repeats=True)] = ()


class Nodes(NamedTuple):
    nnodes: Annotated[
        Optional[v.NodeRange], Option("N", "or MIN:MAX; srun, mpirun and pods give this and the next", v.node_range)
    ] = None
    node_rank: Annotated[Optional[int], Option("N", "this node's number, from 0", v.integer(0, 999_999))] = None
    master_addr: Annotated[Optional[str], Option("HOST", "the host of rank 0")] = None
    master_port: Annotated[Optional[int], Option("PORT", "a free one on one node", v.integer(0, 65535))] = None
    hostfile: Annotated[Optional[str], Option("FILE", "in place of the above: DeepSpeed's or Open MPI's")] = None
    join: Annotated[
        Literal["auto", "on", "off"], Option("WHEN", "the nodes' launchers act as one: auto (if needed), on, off")
    ] = "auto"
    join_timeout: Annotated[Optional[float], Option("TIME", "how long to wait for nodes (10m)", v.positive_seconds)] = (
        None
    )
    node_timeout: Annotated[
        Optional[float], Option("TIME", "after this long without a word, a node is lost (30s)", v.positive_seconds)
    ] = None
    # torchrun
    standalone: Annotated[bool, Option()] = False
    rdzv_endpoint: Annotated[Optional[v.Endpoint], Option("HOST:PORT", parse=v.endpoint)] = None
    rdzv_backend: Annotated[Optional[str], Option("NAME")] = None
    rdzv_id: Annotated[Optional[str], Option("ID")] = None
    rdzv_conf: Annotated[str, Option("TEXT", parse=str)] = ""
    local_addr: Annotated[Optional[str], Option("HOST")] = None
    role: Annotated[str, Option("NAME", parse=str)] = "default"

    @property
    def is_elastic(self) -> bool:
        return self.nnodes is not None and self.nnodes.fewest < self.nnodes.most

    @property
    def is_numbered(self) -> bool:
        """Say whether each node brings its own number, as under torchrun's static backend."""
        return self.rdzv_backend in (None, "static") and not self.is_elastic


class Hosts(NamedTuple):
    hosts: Annotated[Optional[str], Option("a,b|FILE", "start the launchers of all nodes from here")] = None
    ssh: Annotated[tuple[str, ...], Option("COMMAND", "how to reach them (ssh)", v.command)] = ("ssh",)
    remote: Annotated[Optional[str], Option("SETTINGS")] = None  # see launch.remote


class Ascend(NamedTuple):
    rank_table: Annotated[Optional[str], Option("FILE", "an HCCL rank table, or auto for this server")] = None
    server_id: Annotated[Optional[str], Option("ID", "which of its servers this is, if it cannot be found")] = None
    rank_table_timeout: Annotated[
        float, Option("TIME", "how long to wait for Kubernetes to fill it in (30m)", v.seconds)
    ] = 1800.0  # as long as HCCL itself waits
    hccn_conf: Annotated[Optional[str], HCCN_CONF] = None
    hccl_connect_timeout: Annotated[
        Optional[int], Option("S", "HCCL_CONNECT_TIMEOUT, 120 to 7200", v.integer(120, 7200))
    ] = None
    msrun: Annotated[bool, Option(help="start MindSpore without a table, with its scheduler")] = False


class Ignored(NamedTuple):
    """These configure parts of torchrun that we do not have."""

    monitor_interval: Annotated[Optional[float], Option("TIME", parse=v.seconds)] = None
    use_env: Annotated[bool, Option()] = False
    start_method: Annotated[Literal["spawn", "fork", "forkserver"], Option()] = "spawn"
    logs_specs: Annotated[Literal["default"], Option()] = "default"
    event_log_handler: Annotated[Literal["null"], Option()] = "null"


class LaunchOptions(NamedTuple):
    placement: Placement = Placement()
    machine: Machine = Machine()
    program: Program = Program()
    folders: Folders = Folders()
    nodes: Nodes = Nodes()
    supervision: Supervision = Supervision()
    ascend: Ascend = Ascend()
    ignored: Ignored = Ignored()
    doctor: Annotated[bool, Option(help="check the node first, and refuse a broken device or port")] = False

    @property
    def needs_supervisor(self) -> bool:
        """Say whether they ask for something that a rank which replaces us could not have."""
        supervised = any(value for _, value in chosen(self.supervision._replace(ulimit=())))
        supervised |= bool(self.placement.shield_cores)
        return supervised or bool(self.folders.rank_dir) or self.ascend.msrun or self.program.follow


WITHOUT_WAITING = given_by(Ascend(rank_table_timeout=0))  # the default of those who only look
WITH_DOCTOR = given_by(LaunchOptions(doctor=True))
