"""A task of mpirun and its relatives."""

from collections.abc import Mapping
from typing import NamedTuple, Optional

from bindlaunch.context.model import Ancestor, Process, Scheduler, Task


class Flavour(NamedTuple):
    """The names that one launcher gives its variables; of several in one field, the first that is set counts."""

    launcher: str
    rank: str
    size: str
    local_rank: str
    local_size: str
    nnodes: str = ""
    job: str = ""


def _world(launcher: str, prefix: str, nnodes: str = "", job: str = "") -> Flavour:
    return Flavour(
        launcher, f"{prefix}_RANK", f"{prefix}_SIZE", f"{prefix}_LOCAL_RANK", f"{prefix}_LOCAL_SIZE", nnodes, job
    )


FLAVOURS = (
    _world("jsrun", "JSM_NAMESPACE", job="LSB_JOBID"),
    _world("mpirun", "OMPI_COMM_WORLD", "OMPI_MCA_orte_num_nodes OMPI_MCA_num_nodes", "PMIX_NAMESPACE"),
    _world("mpirun", "MV2_COMM_WORLD", job="MPIRUN_ID"),
    Flavour("mpirun", "PMI_RANK PMI_ID", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    Flavour(
        "PALS", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID PMI_LOCAL_RANK", "PALS_LOCAL_SIZE PMI_LOCAL_SIZE",
        job="PALS_APID",
    ),
    Flavour("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", "", "FLUX_JOB_NNODES", "FLUX_JOB_ID"),
)  # fmt: skip
DAEMONS = ("mpirun", "mpiexec", "orterun", "orted", "prterun", "prte", "hydra_pmi_proxy", "pmi_proxy")
PINNING_TOOLS = ("taskset", "numactl", "hwloc-bind")


def read(process: Process) -> list[Task]:
    # Slurm's mpi/cray_shasta sets the variables of PALS too, and gives its job and step as the application's id.
    step = f"{process.env.get('SLURM_JOB_ID')}.{process.env.get('SLURM_STEP_ID')}"
    tasks = (_read(flavour, process) for flavour in FLAVOURS)
    return [task for task in tasks if task and (task.launcher, task.job_key) != ("PALS", step)]


def _read(flavour: Flavour, process: Process) -> Optional[Task]:
    markers = (*flavour.rank.split(), *flavour.local_rank.split())
    local_rank = process.number(*flavour.local_rank.split())
    rank = None if local_rank is None else process.number(*flavour.rank.split())
    if rank is None or local_rank is None:
        return None
    size, local_size, nnodes = (
        process.number(*names.split()) for names in (flavour.size, flavour.local_size, flavour.nnodes)
    )
    if local_size is None and size and nnodes and size % nnodes == 0 and local_rank < size // nnodes:
        local_size = size // nnodes
    nodes_are_guessed = nnodes is None and size != local_size
    if nnodes is None and size and local_size:
        nnodes = -(-size // local_size)
    wrappers, daemon = process.lineage(markers)
    narrowed = daemon is not None and process.cpus < daemon.cpus
    by_user = any(wrapper.cpus != process.cpus for wrapper in wrappers) or _names_pinning_tool(process.env)
    by_mpirun = flavour.launcher == "mpirun" and daemon is not None and daemon.name.startswith(DAEMONS)
    says_pinned = "OMPI_MCA_orte_bound_at_launch" in process.env
    job_key = next((process.env[name] for name in flavour.job.split() if name in process.env), None)
    task = Task(
        flavour.launcher,
        markers,
        rank,
        local_rank,
        size,
        local_size,
        nnodes,
        node_rank=_node_rank(rank, local_rank, local_size, nnodes),
        nodes_are_guessed=nodes_are_guessed,
        job_key=job_key or (str(daemon.pid) if daemon and nnodes == 1 else None),
        step_cpus=daemon.cpus if daemon and by_mpirun and _pins(process.env) and not by_user else None,
        pinned=not by_user and (says_pinned if flavour.launcher == "mpirun" else narrowed),
        splits_devices=flavour.launcher == "jsrun",
        has_mpi=True,
    )
    return _with_slurms_nodes(task, daemon) if nodes_are_guessed and by_mpirun and daemon else task


def _with_slurms_nodes(task: Task, daemon: Ancestor) -> Task:
    """Within Slurm, MPICH starts its daemons as a step with one on each node, which counts and numbers the nodes."""
    step = Process(daemon.env)
    nnodes, node_rank = step.number("SLURM_STEP_NUM_NODES"), step.number("SLURM_NODEID")
    if "pmi_proxy" not in daemon.name or step.number("SLURM_TASK_PID") != daemon.pid or not nnodes:
        return task
    host_list = daemon.env.get("SLURM_STEP_NODELIST", "")
    return task._replace(nnodes=nnodes, node_rank=node_rank, nodes_are_guessed=False, host_list=host_list)


def _node_rank(rank: int, local_rank: int, local_size: Optional[int], nnodes: Optional[int]) -> Optional[int]:
    """No variable has it: OMPI_COMM_WORLD_NODE_RANK is a local rank. It shows in block and cyclic layouts."""
    if not local_size or not nnodes:
        return None
    first = rank - local_rank
    if first % local_size == 0 and 0 <= first // local_size < nnodes:
        return first // local_size
    return rank % nnodes if rank // nnodes == local_rank else None


def _pins(env: Mapping[str, str]) -> bool:
    if "OMPI_MCA_orte_launch" in env:
        return "OMPI_MCA_orte_bound_at_launch" in env
    if "OMPI_COMM_WORLD_RANK" in env:  # version 5 pins by default and does not say so
        return True
    return any(name in env for name in ("HYDRA_USER_PROVIDED_BINDING", "HYDRA_BINDING", "I_MPI_PIN_INFO"))


def _names_pinning_tool(env: Mapping[str, str]) -> bool:
    """A tool that execs us leaves no trace but in the command line, which Open MPI passes on."""
    command = f"{env.get('OMPI_COMMAND', '')} {env.get('OMPI_ARGV', '')}".partition("bindlaunch")[0]
    return any(tool in command for tool in PINNING_TOOLS)


MPI = Scheduler(read)
