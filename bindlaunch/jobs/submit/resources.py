"""What to ask Slurm for. It follows from the launch options, or is checked against them, so the two cannot disagree."""

from __future__ import annotations

import os

from bindlaunch.ascend.files import AUTO_IS_FOR_ONE_SERVER, read_table
from bindlaunch.errors import InputError, counted
from bindlaunch.idlist import whole_number
from bindlaunch.options.launch import flag_of
from bindlaunch.planning.request import Options

DEVICE_RESOURCES = ("gpu", "dcu", "npu", "hcu", "ascend")
# sbatch's options that we set, or that would contradict them, and the option of ours to use
RESERVED = {
    "nodes": "--nodes", "gres": "--gres", "gpus": "--gpus", "gpus-per-node": "--gpus", "gpus-per-task": "--gpus",
    "gpus-per-socket": "--gpus", "cpus-per-task": "--cores", "ntasks": "--nproc-per-node",
    "ntasks-per-node": "--nproc-per-node", "tasks-per-node": "--nproc-per-node", "ntasks-per-gpu": "--nproc-per-node",
    "threads-per-core": "--cores", "cpus-per-gpu": "--cores", "tres-per-task": "--gpus", "signal": "--signal",
    "mem": "--memory", "time": "--time", "array": "a job file", "wrap": "TARGET", "wait": "--wait", "chdir": "cd",
}  # fmt: skip
ALSO_OURS = ("partition", "account", "job_name")  # free for --sbatch unless they are given too
DECIDED_BY_SLURM = ("node_rank", "master_addr", "standalone", "rdzv_endpoint", "cpu_list", "server_id", "detach")
PASSED_ON = {"memory": "mem", "time": "time", "partition": "partition", "account": "account", "signal": "signal"}


def device_count(slurm: Options, launch: Options) -> int:
    """Return the accelerators on each node: those asked for, or those that the launch options need."""
    entries = [entry.split(":") for name in ("gpus", "gres") if name in slurm for entry in slurm[name].split(",")]
    counts = [whole_number(parts[-1]) or 1 for parts in entries if parts[0].lower() in DEVICE_RESOURCES]
    ranks = launch.get("nproc_per_node", 1)
    if len(counts) > 1:
        raise InputError("--gpus and --gres ask for accelerators twice", remedy="keep one")
    if counts or "devices_per_rank" not in launch or not isinstance(ranks, int):
        return sum(counts)
    return int(ranks * launch["devices_per_rank"])


def directives(slurm: Options, launch: Options, trials: int | None = None) -> dict[str, str | None]:
    """Return sbatch's options by name. Each node has one task, the launcher, unless MPI needs one for each rank."""
    if misplaced := launch.keys() & DECIDED_BY_SLURM:
        raise InputError(
            f"{flag_of(min(misplaced))} has no place in a batch job, where Slurm decides it", remedy="leave it out"
        )
    devices = device_count(slurm, launch)
    ranks = _ranks_of(launch, devices, trials is not None) * (trials or 1)
    tasks = ranks if "mpi" in slurm else 1
    asked: dict[str, str | None] = {"nodes": str(_nodes(slurm, launch)), "ntasks-per-node": str(tasks)}
    resources = [slurm[name] for name in ("gpus", "gres") if name in slurm]
    if devices and not device_count(slurm, {}):
        resources.append(f"gpu:{devices}")
    if resources:
        asked["gres"] = ",".join(resources)
    needed = ranks * launch.get("cores_per_rank", 1)
    cores = slurm.get("cores", needed if needed > 1 else None)
    if cores and cores < needed and launch.get("cpu") not in ("node", "socket", "l3", "off"):
        raise InputError(
            f"--cores {cores} is too few for {counted(ranks, 'rank')} that need {needed}", remedy="ask for that many"
        )
    if cores:  # Slurm counts hardware threads unless told otherwise
        asked.update({"cpus-per-task": str(max(1, cores // tasks)), "threads-per-core": "1"})
    asked.update({theirs: slurm[ours] for ours, theirs in PASSED_ON.items() if ours in slurm})
    if "requeue" in slurm:
        asked.update({"requeue": None, "open-mode": "append"})
    reserved = {**RESERVED, **{flag_of(name)[2:]: flag_of(name) for name in slurm.keys() & ALSO_OURS}}
    for option in slurm.get("sbatch", ()):
        name, equals, value = option[2:].partition("=")
        # sbatch takes any unique start of a name.
        if ours := reserved.get(name) or next((reserved[full] for full in reserved if full.startswith(name)), None):
            raise InputError(f"--sbatch={option} could contradict the launch", remedy=f"use {ours}")
        asked[name] = value if equals else None
    return asked


def with_table_shape(slurm: Options, launch: Options) -> Options:
    """Add the numbers of nodes and ranks that a rank table gives, if it exists already."""
    path, nodes = launch.get("rank_table", ""), _nodes(slurm, launch)
    if path == "auto" and nodes > 1:
        raise InputError(AUTO_IS_FOR_ONE_SERVER)
    if path == "auto" or not os.path.isfile(path):
        return launch
    sizes = [len(server.entries) for server in read_table(path).servers]
    if ("nodes" in slurm or "nnodes" in launch) and nodes != len(sizes):
        raise InputError(
            f"{path} has {counted(len(sizes), 'server')}, not {nodes}", remedy="let the table decide the nodes"
        )
    return {"nproc_per_node": max(sizes), **launch, "nnodes": (len(sizes), len(sizes))}


def trials_at_once(slurm: Options, sweep: Options, devices: int) -> int:
    """Return how many trials an element of the array runs side by side."""
    if not devices:
        if "trials_per_device" in sweep:
            raise InputError(
                "--trials-per-device needs accelerators, and none is asked for", remedy="add --gpus N or --gres"
            )
        return int(sweep.get("parallel", 1))
    groups = max(1, devices // (_ranks_of(sweep, devices, packs_trials=True) * sweep.get("devices_per_rank", 1)))
    room = groups * sweep.get("trials_per_device", 1)
    wanted = sweep.get("parallel", room)
    if wanted > room:
        raise InputError(
            f"--parallel {wanted}: the devices asked for have room for {room}", remedy="see --trials-per-device"
        )
    for flag, count in (("--parallel", wanted), ("--trials-per-job", slurm.get("trials_per_job", room))):
        if count < groups:
            raise InputError(
                f"{flag} {count} would leave some of the {devices} devices idle", remedy="ask for fewer of them"
            )
    return int(wanted)


def _nodes(slurm: Options, launch: Options) -> int:
    nodes: int = slurm.get("nodes") or launch.get("nnodes", (1, 1))[1]
    if launch.get("nnodes", (nodes, nodes)) != (nodes, nodes):
        raise InputError(f"--nnodes does not say {nodes} as --nodes does", remedy="give --nodes alone")
    if nodes > 1 and launch.get("max_restarts"):
        raise InputError("--max-restarts cannot be agreed between several nodes", remedy="use --requeue")
    return nodes


def _ranks_of(launch: Options, devices: int, packs_trials: bool) -> int:
    """Return how many ranks each node will have, as far as is known here, and check them against its devices."""
    wanted, each = launch.get("nproc_per_node"), launch.get("devices_per_rank", 1)
    if "devices" in launch and sorted(launch["devices"]) != list(range(devices)):
        raise InputError(
            "an allocation numbers its devices from 0, whichever they are", remedy="use --gpus in place of --devices"
        )
    if not devices and (wanted == "gpu" or launch.keys() & {"isolate_devices", "devices_per_rank"}):
        raise InputError("the launch needs accelerators, and none is asked for", remedy="add --gpus N or --gres dcu:N")
    if wanted in ("auto", "gpu"):
        ranks = max(1, devices // each)
    elif isinstance(wanted, int) or "devices_per_rank" in launch:
        ranks = wanted if isinstance(wanted, int) else 1
    else:
        return 1  # a lone rank has all the devices, and the others count what they find
    if devices and (devices % (ranks * each) if packs_trials else devices != ranks * each):
        raise InputError(
            f"{counted(ranks, 'rank')} of {counted(each, 'device')} would not fit the {devices} asked for on each node",
            remedy="make them agree, or use --nproc-per-node auto",
        )
    return int(ranks)
