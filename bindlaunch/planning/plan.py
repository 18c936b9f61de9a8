"""The second step, which is pure: from what was observed to a plan."""

from __future__ import annotations

from bindlaunch.context.hostlist import hosts
from bindlaunch.context.model import Job, Task
from bindlaunch.environment.commands import helpers_of
from bindlaunch.environment.placeholders import fill, placeholders
from bindlaunch.errors import counted
from bindlaunch.notes import Notes
from bindlaunch.options.placement import Placement
from bindlaunch.planning.host import inherited_table
from bindlaunch.planning.job import number_job, shared_folder
from bindlaunch.planning.launch import Launch, followed, with_commands
from bindlaunch.planning.master import place_in_step
from bindlaunch.planning.observe import Observed
from bindlaunch.policies.devices import job_devices
from bindlaunch.policies.plan import Plan, RankPlan
from bindlaunch.policies.planner import place_node
from bindlaunch.policies.slots import Packing, plan_slots
from bindlaunch.policies.tasks import place_task, with_step_cpus
from bindlaunch.topology.model import Topology


def plan(observed: Observed) -> Launch:
    options, host, notes = observed.options, observed.host, _first_notes(observed)
    if host.task and host.role == "node":
        host = host._replace(topology=with_step_cpus(host.topology, options.placement, host.task))
        observed = observed._replace(host=host)
    job, own = number_job(observed, notes)
    devices = job_devices(host.topology, options.placement)
    job = job._replace(devices=tuple(devices), python_path=observed.target.python_path)
    if options.program.framework == "tensorflow":
        job = job._replace(hosts=_hosts(observed, job))
    if job.master.mpi_size and not job.master.address:
        notes.remark("MASTER_ADDR and MASTER_PORT are agreed through MPI when the job starts")
    if job.is_joined:
        notes.remark("the nodes are joined: they agree on the ranks' numbers and MASTER_PORT when the job starts")
    placed = followed(_placed(observed, job, _place(observed, job, own, notes), notes), observed, job)
    return Launch(observed, job, own, with_commands(placed, observed, job))


def plan_side_by_side(observed: Observed, packing: Packing) -> Launch:
    """Plan the ranks of several small jobs on one node. The launch's `job` is what each of them looks like."""
    notes = _first_notes(observed)
    slots = plan_slots(observed.host.topology, observed.options.placement, packing, observed.env, notes)
    job = Job(tuple(range(len(slots[0]))), len(slots[0]))
    placed = _placed(observed, job, [rank for slot in slots for rank in slot], notes)
    return Launch(observed, job, None, with_commands(placed, observed, job))


def _first_notes(observed: Observed) -> Notes:
    options, host = observed.options, observed.host
    notes = Notes(*(host.task.warnings if host.task else ()), *observed.messages, *host.topology.messages)
    _check_typed_shape(options.placement, host.topology, notes)
    if options.ascend.msrun and inherited_table(options, host):
        notes.warn("the inherited RANK_TABLE_FILE may contradict the ranks of --msrun", remedy="unset it")
    return notes


def _hosts(observed: Observed, job: Job) -> tuple[str, ...]:
    """A step's nodes are counted from the master, whichever of them that is."""
    if not (task := observed.host.task) or not task.host_list:
        return tuple(observed.hosts)
    listed, first = list(hosts(task.host_list)), place_in_step(job.master.address or "", task)
    return (*listed[first:], *listed[:first])


def _check_typed_shape(placement: Placement, topology: Topology, notes: Notes) -> None:
    """Check the counts that bind_launch made its users type."""
    sockets = len({core.socket for core in topology.cores})
    cores = len(topology.cores) // sockets
    counts = (
        ("--nsockets_per_node", placement.nsockets_per_node, sockets),
        ("--ncores_per_socket", placement.ncores_per_socket, cores),
    )
    if wrong := " ".join(f"{flag} {typed}" for flag, typed, real in counts if typed not in (None, real)):
        shape = f"{counted(sockets, 'socket')} of {counted(cores, 'core')}"
        notes.warn(f"{wrong} does not match this machine, which has {shape}; going by the machine")


def _place(observed: Observed, job: Job, own: Task | None, notes: Notes) -> list[RankPlan]:
    topology, placement = observed.host.topology, observed.options.placement
    if (own or job.table) and len(job.ranks) > 1:
        placement = placement._replace(nproc_per_node=len(job.ranks))
    if own:
        placed = place_task(topology, placement, job, own, observed.env, notes)
    else:
        placed = place_node(topology, placement, job, observed.env, notes)
    ranks = [rank._replace(rank=job.ranks[rank.local_rank]) for rank in placed]
    pattern = observed.options.folders.rank_dir
    if pattern and len({fill(pattern, placeholders(rank, job.world_size)) for rank in ranks}) < len(ranks):
        raise shared_folder(pattern)
    return [rank for rank in ranks if not own or rank.local_rank == own.local_rank]


def _placed(observed: Observed, job: Job, ranks: list[RankPlan], notes: Notes) -> Plan:
    options, table = observed.options, observed.table
    return Plan(
        tuple(ranks),
        job.world_size,
        job.nnodes,
        options.placement.binder,
        tuple(notes),
        helpers=helpers_of(ranks, options),
        files=((table.real_path, table.unwritten_text),) if table and table.unwritten_text else (),
        stage=options.folders.stage,
    )
