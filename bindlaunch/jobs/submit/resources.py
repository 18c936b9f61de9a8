"""What to ask Slurm for. It follows from the launch options, or is checked against them, so the two cannot disagree."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Optional

from bindlaunch.ascend.files import read_table
from bindlaunch.errors import InputError, counted
from bindlaunch.idlist import whole_number
from bindlaunch.notes import Notes
from bindlaunch.options.declaration import chosen
from bindlaunch.options.jobs import Running, Slurm
from bindlaunch.options.launch import Ascend, LaunchOptions, Nodes
from bindlaunch.options.placement import Placement
from bindlaunch.options.supervision import Supervision
from bindlaunch.options.values import NodeRange
from bindlaunch.planning.table import AUTO, auto_is_for_one_server

Directives = dict[str, Optional[str]]  # sbatch's options by name, with None for a flag
ListNodes = Callable[[], Sequence[Mapping[str, str]]]
PLACE_OPTIONS = ("node_rank", "master_addr", "hostfile", "standalone", "rdzv_endpoint")
DEVICE_RESOURCES = ("gpu", "dcu", "npu", "hcu", "ascend")
# sbatch's options that we set, or that would contradict them, and the option of ours to use
RESERVED = {
    "nodes": "--nodes", "gres": "--gres", "gpus": "--gpus", "gpus-per-node": "--gpus", "gpus-per-task": "--gpus",
    "gpus-per-socket": "--gpus", "cpus-per-task": "--cores", "ntasks": "--nproc-per-node",
    "ntasks-per-node": "--nproc-per-node", "tasks-per-node": "--nproc-per-node", "ntasks-per-gpu": "--nproc-per-node",
    "threads-per-core": "--cores", "cpus-per-gpu": "--cores", "tres-per-task": "--gpus", "signal": "--signal",
    "mem": "--memory", "time": "--time", "array": "a job file", "wrap": "TARGET", "wait": "--wait", "chdir": "cd",
}  # fmt: skip


def device_request(slurm: Slurm, placement: Placement) -> tuple[str, int] | None:
    """Return the kind and number of accelerators on each node: those asked for, or those that the launch needs."""
    entries = [entry.split(":") for resource in _resources(slurm) for entry in resource.split(",")]
    requests = [
        (":".join(parts[:-1]), count) if count else (":".join(parts), 1)
        for parts in entries
        if parts[0].lower() in DEVICE_RESOURCES and (count := whole_number(parts[-1])) != 0
    ]
    ranks = placement.nproc_per_node or 1
    if len(requests) > 1:
        raise InputError("--gpus and --gres ask for accelerators twice", remedy="keep one")
    if requests or not placement.devices_per_rank or not isinstance(ranks, int):
        return next(iter(requests), None)
    return "gpu", ranks * placement.devices_per_rank


def device_count(slurm: Slurm, placement: Placement) -> int:
    return (device_request(slurm, placement) or ("", 0))[1]


def is_exclusive(slurm: Slurm) -> bool:
    return slurm.exclusive or any(len(option) > 6 and "--exclusive".startswith(option) for option in slurm.sbatch)


def _resources(slurm: Slurm) -> list[str]:
    return [resource for resource in (slurm.gpus, slurm.gres) if resource]


def cores_for_devices(slurm: Slurm, placement: Placement, list_nodes: ListNodes, notes: Notes) -> int | None:
    """Return the cores that go with the devices, unless the options settle the cores."""
    request = device_request(slurm, placement)
    if not request or slurm.cores or placement.cores_per_rank or is_exclusive(slurm):
        return None
    resource, count = request
    if (share := least_share(list_nodes(), slurm.partition, resource, count)) is None:
        notes.warn(
            f"Slurm shows no node with {resource}:{count} whose cores could be shared out, so each device gets one",
            remedy="--cores N asks for more",
        )
    return share


def least_share(nodes: Sequence[Mapping[str, str]], partitions: str | None, resource: str, wanted: int) -> int | None:
    """Return the devices' share of a node's cores, on the kind of node where that is least."""
    shares = []
    for node in nodes:
        offered = re.findall(rf"(?:^|,){re.escape(resource)}(?::[^:,(]+)?:([0-9]{{1,9}})", node.get("Gres", ""))
        is_open = not partitions or set(partitions.split(",")) & set(node.get("Partitions", "").split(","))
        cpus = whole_number(node.get("CPUEfctv") or node.get("CPUTot"))  # the first leaves out the system's cores
        threads = whole_number(node.get("ThreadsPerCore"))
        if is_open and cpus and threads and (devices := sum(map(int, offered))) >= wanted:
            shares.append(cpus // threads * wanted // devices)
    return min(shares, default=None)


def directives(slurm: Slurm, launch: LaunchOptions, share: int | None, trials: int | None = None) -> Directives:
    """Each node has one task, the launcher, unless MPI needs one for each rank.

    `share` is the number of cores that go with the devices, if that is known.
    """
    _refuse_what_slurm_decides(launch)
    placement = launch.placement
    devices = device_count(slurm, placement)
    ranks = _ranks_of(placement, devices, trials is not None) * (trials or 1)
    tasks = ranks if slurm.mpi else 1
    asked: Directives = {"nodes": str(node_count(slurm, launch)), "ntasks-per-node": str(tasks)}
    resources = _resources(slurm)
    if devices and not device_count(slurm, Placement()):
        resources.append(f"gpu:{devices}")
    if resources:
        asked["gres"] = ",".join(resources)
    asked.update(_core_directives(slurm, placement, ranks, tasks, share or devices))
    signal = slurm.signal and f"{'B:USR1' if slurm.continue_ else slurm.signal.name}@{slurm.signal.lead_s}"
    passed_on = {"mem": slurm.memory, "time": slurm.time, "partition": slurm.partition, "account": slurm.account}
    asked.update({name: value for name, value in {**passed_on, "signal": signal}.items() if value})
    if launch.nodes.is_elastic:  # the job goes on without a node
        asked["no-kill"] = None
    if slurm.requeue:
        asked["requeue"] = None
    asked["open-mode"] = "append"  # most sites requeue a job after a node's failure, whether or not it asks
    return {**asked, **_further_directives(slurm)}


def _core_directives(slurm: Slurm, placement: Placement, ranks: int, tasks: int, share: int) -> Directives:
    needed = ranks * (placement.cores_per_rank or 1)
    usual = needed if placement.cores_per_rank else max(needed, share)
    cores = slurm.cores or (usual if usual > 1 else None)
    if cores and cores < needed and placement.cpu not in ("node", "socket", "l3", "off"):
        raise InputError(f"--cores {cores} is too few for {counted(ranks, 'rank')}", remedy=f"ask for {needed} or more")
    if not is_exclusive(slurm):  # Slurm counts hardware threads unless told otherwise
        return {"cpus-per-task": str(max(1, cores // tasks)), "threads-per-core": "1"} if cores else {}
    # A step that names its cores gets no others, and the memory does not come by itself.
    fewest = {"mincpus": str(slurm.cores or needed)} if cores else {}
    memory = {} if any(option.startswith("--mem-per") for option in slurm.sbatch) else {"mem": "0"}
    return {"exclusive": None, **fewest, **memory}


def _refuse_what_slurm_decides(launch: LaunchOptions) -> None:
    decided = LaunchOptions(
        placement=Placement(cpu_list=launch.placement.cpu_list),
        nodes=Nodes(**{name: getattr(launch.nodes, name) for name in PLACE_OPTIONS}),
        supervision=Supervision(detach=launch.supervision.detach),
        ascend=Ascend(server_id=launch.ascend.server_id),
    )
    for option, _ in chosen(decided):
        raise InputError(f"{option.flag} has no place in a batch job, where Slurm decides it", remedy="leave it out")


def _further_directives(slurm: Slurm) -> Directives:
    also_ours = Slurm(partition=slurm.partition, account=slurm.account, job_name=slurm.job_name)
    reserved = {**RESERVED, **{option.flag[2:]: option.flag for option, _ in chosen(also_ours)}}
    if slurm.requeue:
        reserved["no-requeue"] = f"either it or {'--continue' if slurm.continue_ else '--requeue'}"
    asked = {}
    for option in slurm.sbatch:
        name, equals, value = option[2:].partition("=")
        # sbatch takes any unique start of a name.
        if ours := reserved.get(name) or next((reserved[full] for full in reserved if full.startswith(name)), None):
            raise InputError(f"--sbatch={option} could contradict the launch", remedy=f"use {ours}")
        asked[name] = value if equals else None
    return asked


def with_table_shape(slurm: Slurm, launch: LaunchOptions) -> LaunchOptions:
    """Add the numbers of nodes and ranks that a rank table gives, if it exists already."""
    path, nodes = launch.ascend.rank_table or "", node_count(slurm, launch)
    if path == AUTO and nodes > 1:
        raise auto_is_for_one_server()
    if path == AUTO or not os.path.isfile(path):
        return launch
    sizes = [len(server.entries) for server in read_table(path).servers]
    if (slurm.nodes or launch.nodes.nnodes) and nodes != len(sizes):
        raise InputError(
            f"{path} has {counted(len(sizes), 'server')}, not {nodes}", remedy="let the table decide the nodes"
        )
    ranks = launch.placement.nproc_per_node or max(sizes)
    if isinstance(ranks, int) and set(sizes) != {ranks} and launch.placement.nproc_per_node:
        raise InputError(f"{path} does not give each server {counted(ranks, 'rank')}", remedy="let the table decide")
    return launch._replace(
        placement=launch.placement._replace(nproc_per_node=ranks),
        nodes=launch.nodes._replace(nnodes=NodeRange(len(sizes), len(sizes))),
    )


def trials_at_once(slurm: Slurm, running: Running, placement: Placement) -> int:
    """Return how many trials an element of the array runs side by side."""
    if not (devices := device_count(slurm, placement)):
        if running.trials_per_device:
            raise InputError(
                "--trials-per-device needs accelerators, and none is asked for", remedy="add --gpus N or --gres"
            )
        return running.parallel or 1
    groups = max(1, devices // (_ranks_of(placement, devices, packs_trials=True) * (placement.devices_per_rank or 1)))
    room = groups * (running.trials_per_device or 1)
    wanted = running.parallel or room
    if wanted > room:
        raise InputError(
            f"--parallel {wanted}: the devices asked for have room for {room}",
            remedy="ask for more, or share them with --trials-per-device",
        )
    for flag, count in (("--parallel", wanted), ("--trials-per-job", slurm.array.trials_per_job or room)):
        if count < groups:
            raise InputError(
                f"{flag} {count} would leave some of the {devices} devices idle", remedy="ask for fewer of them"
            )
    return wanted


def node_count(slurm: Slurm, launch: LaunchOptions) -> int:
    stated = launch.nodes.nnodes
    nodes = slurm.nodes or (stated.most if stated else 1)
    if stated and launch.nodes.is_elastic and nodes < stated.most:
        raise InputError(f"--nnodes goes up to {stated.most}, but --nodes is {nodes}", remedy="leave --nodes out")
    if stated and not launch.nodes.is_elastic and nodes != stated.most:
        raise InputError(f"--nnodes is {stated.most}, but --nodes is {nodes}", remedy="give --nodes alone")
    return nodes


def _ranks_of(placement: Placement, devices: int, packs_trials: bool) -> int:
    """Return how many ranks each node will have, as far as is known here, and check them against its devices."""
    wanted, each = placement.nproc_per_node, placement.devices_per_rank or 1
    if placement.devices and sorted(placement.devices) != list(range(devices)):
        raise InputError(
            "an allocation numbers its devices from 0, whichever they are", remedy="use --gpus in place of --devices"
        )
    if not devices and (wanted == "gpu" or placement.isolate_devices or placement.devices_per_rank):
        raise InputError("the launch needs accelerators, and none is asked for", remedy="add --gpus N or --gres dcu:N")
    if wanted in ("auto", "gpu"):
        ranks = max(1, devices // each)
    elif isinstance(wanted, int) or placement.devices_per_rank:
        ranks = wanted if isinstance(wanted, int) else 1
    else:
        return 1  # a lone rank has all the devices, and the others count what they find
    if devices and (devices % (ranks * each) if packs_trials else devices != ranks * each):
        raise InputError(
            f"{counted(ranks, 'rank')} of {counted(each, 'device')} would not fit the {devices} asked for on each node",
            remedy="make them agree, or use --nproc-per-node auto",
        )
    return ranks
