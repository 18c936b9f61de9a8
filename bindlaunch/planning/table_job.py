"""The job that a rank table describes, as this server sees it."""

from __future__ import annotations

from bindlaunch.ascend.hccl import npus, shared_port_range
from bindlaunch.ascend.rules import chip_warnings
from bindlaunch.ascend.table import FoundTable, RankTable, Server
from bindlaunch.context.model import DEFAULT_PORT, LOOPBACK, Job, Master, TablePlace, Task
from bindlaunch.errors import InputError, counted, excerpt
from bindlaunch.notes import Notes
from bindlaunch.options.launch import LaunchOptions
from bindlaunch.planning.master import given_master, inherited_master, inherited_port
from bindlaunch.planning.membership import is_joined
from bindlaunch.planning.observe import Observed


def job_of_table(observed: Observed, found: FoundTable, notes: Notes) -> tuple[Job, Task | None]:
    """Return the job and, if our task is one rank of it and not a whole node, that task with the table's rank."""
    table, server, task = found.table, found.server, observed.own_task
    model = next((device.model for device in npus(observed.host.topology.devices)), None)
    notes.add(*table.warnings, *chip_warnings(table, model))
    notes.remark(f"the ranks are those of server {server.id} in {found.real_path}, version {table.version}")
    ranks = tuple(entry.rank for entry in server.entries)
    if task and found.own_rank in ranks:
        task = task._replace(local_rank=ranks.index(found.own_rank), local_size=len(ranks))
    _check_shape(observed.options, table, server, task)
    for name, count in (("RANK_SIZE", table.size), ("DEVICE_NUM", len(ranks))):
        if (inherited := observed.env.get(name, "").strip()) not in ("", str(count)):
            notes.warn(
                f"{name} is {excerpt(inherited)}, but the ranks get {count}, from {table.path}", remedy="unset it"
            )
    port_range = shared_port_range({each.id: each.lowest_device for each in table.servers})
    master = _master(observed, found, ranks[task.local_rank if task else 0] == 0, notes)
    job = Job(
        ranks=ranks,
        world_size=table.size,
        nnodes=len(table.servers),
        node_rank=table.servers.index(server),
        master=master,
        is_joined=bool(master.address) and is_joined(observed, len(table.servers)),
        table=TablePlace(found.real_path, tuple(entry.device_id for entry in server.entries), port_range),
    )
    return job, task and task._replace(rank=ranks[task.local_rank], local_size=len(ranks))


def _check_shape(options: LaunchOptions, table: RankTable, server: Server, task: Task | None) -> None:
    """Refuse counts and numbers, the user's or a launcher's, that contradict the table."""
    place, servers, ranks = table.servers.index(server), len(table.servers), len(server.entries)
    if options.nodes.node_rank not in (None, place):
        raise InputError(f"server {server.id} is number {place} of {table.path}", remedy="leave --node-rank out")
    count = (task.local_size if task else options.placement.nproc_per_node) or ranks
    nnodes = options.nodes.nnodes.most if options.nodes.nnodes else servers
    if (isinstance(count, int) and count != ranks) or nnodes != servers or (task and task.local_rank >= ranks):
        raise InputError(
            f"{table.path} has {counted(servers, 'server')} and gives this one {counted(ranks, 'rank')}, "
            f"not {count} on each of {nnodes}",
            remedy="let the table decide, or make another",
        )


def _master(observed: Observed, found: FoundTable, has_rank_0: bool, notes: Notes) -> Master:
    table, first, env = found.table, found.table.servers[0], observed.env
    address, given_port = given_master(observed.options.nodes)
    address = address or inherited_master(env, observed.host.task) or (LOOPBACK if found.is_borrowed else first.address)
    address = address or env.get("MASTER_ADDR")
    if not address:
        notes.warn(f"{table.path} has no address for server {first.id}, so MASTER_ADDR is not set; HCCL needs none")
    # Jobs that share a host have different devices.
    port = given_port or inherited_port(observed.env) or DEFAULT_PORT + first.lowest_device
    if not has_rank_0 or not (address or given_port):
        return Master(address, port)
    return Master(address, port, "required" if given_port else "wanted")
